"""`samestep eval` gives a run's own numbers, and a model that was trained on classes remembers them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from PIL import Image

import samestep
from samestep.cli import main
from samestep.tasks.contrastive import evaluation
from samestep.tasks.contrastive.comparison.data import read_scored_data
from samestep.tasks.contrastive.comparison.scorecard import score_model
from samestep.tasks.contrastive.comparison.table import differences_table, scorecard_table
from tests.cases.contrastive import COLOURS, write_catalogue
from tests.support.commands import refusal
from tests.support.stand_in import StandIn


def evaluated(capsys, *words):
    capsys.readouterr()
    main(["eval", *map(str, words), "--jsonl"])
    printed = capsys.readouterr()
    return [json.loads(line) for line in printed.out.splitlines()], printed.err


def assert_same_scores(found, run, split):
    results = json.loads((run / "results.json").read_text())
    expected = {key.replace(f"{split}/", ""): value for key, value in results.items() if f"{split}/" in key}
    expected = {key: value for key, value in expected.items() if not key.startswith("overlap/")}
    assert {"text_to_image_r1", "ci95_low/mean_recall", "loss"} <= set(expected)
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-4)


@pytest.fixture
def classes(files, tmp_path):
    """The test split lacks one of the five classes."""
    for number in range(30):
        name = f"dark_{COLOURS[number % 10 // 2]}"
        split = "test" if number >= 22 else "val" if number >= 14 else "train"
        (folder := tmp_path / "classes" / split / name).mkdir(parents=True, exist_ok=True)
        shutil.copy(files / "pictures" / f"{number:03d}.png", folder)
    return tmp_path / "classes"


def test_a_run_is_scored_on_what_it_held_out_and_read_as_it_read(files, train, tmp_path, capsys):
    table = write_catalogue(shutil.copytree(files / "pictures", tmp_path / "shop"))
    run = train("--train_data", table, "--group_column", "sku", "--val_fraction", 0.4, "--matryoshka_dims", 4)
    (best, final), notes = evaluated(capsys, run, run / "model", "--data", table)
    assert (best["model"], final["model"], best["split"]) == (str(run), str(run / "model"), "held_out")
    assert_same_scores(best, run, "val")
    assert "held out" in notes and "--group_column sku" in notes and "optimistic" not in notes
    assert best["size_bytes"] == 4 * sum(each.numel() for each in samestep.load(run).parameters())
    assert best["ms_per_image"] > 0 < best["ms_per_text"]

    (whole,), notes = evaluated(capsys, run, "--data", table, "--split", "all")
    assert whole["examples"] == 30 and "too optimistic" in notes
    assert "does not exist" in refusal(capsys, f"eval {run} {run}-2 --data {table}")
    assert "has no test split" in refusal(capsys, f"eval {run} --data {table} --split test")
    assert "remembers no classes" in refusal(capsys, f"classify {run} {files / 'pictures'}")
    assert yaml.safe_load((run / "config.yaml").read_text())["criterion"] == "mean_recall"


def test_a_run_on_classes_remembers_them_and_is_scored_as_its_test_was(classes, train, capsys, monkeypatch):
    drawn, draw = [], evaluation.confusion_image
    monkeypatch.setattr(evaluation, "confusion_image", lambda *given: drawn.append(given) or draw(*given))
    flags = "--train_data", classes, "--class_template", "a very {}", "--zero_shot_templates", "something {}"
    run = train(*flags)
    assert yaml.safe_load((run / "config.yaml").read_text())["criterion"] == "top1"
    for data in (classes, classes / "test"):
        (found,), notes = evaluated(capsys, run, "--data", data)
        assert_same_scores(found, run, "test")
        assert found["chance/top1"] == pytest.approx(1 / 5)
        assert ("the test split of" in notes) == (data == classes)
    assert_same_scores(evaluated(capsys, run, "--data", classes, "--split", "val")[0][0], run, "val")

    main(["classify", str(run), str(classes / "test")])
    lines = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    pairs = [(Path(path).parent.name, label) for path, label, _ in lines]
    assert sum(true == label for true, label in pairs) / len(pairs) == found["top1"]
    model, names = samestep.load(run), sorted(f"dark_{colour}" for colour in COLOURS)
    texts = sum(model.encode_texts([f"{words} dark {name[5:]}" for name in names]) for words in ("a very", "something"))
    scores = model.encode_images([line[0] for line in lines]) @ torch.nn.functional.normalize(texts).T
    assert [label for _, label in pairs] == [names[at] for at in scores.argmax(1)]

    levels, shown = drawn[-1]
    in_matrix = [tuple(shown[at].replace(" ", "_") for at in cell) for cell in zip(*levels["images"], strict=True)]
    assert sorted(in_matrix) == sorted(pairs) and (run / "pictures/test_confusion.png").exists()


def test_a_chosen_criterion_stays_when_the_run_goes_on_without_it(classes, train):
    train("--train_data", classes, "--max_steps", 1, "--criterion", "mean_recall")
    run = train("--train_data", classes, "--max_steps", 2)
    assert yaml.safe_load((run / "config.yaml").read_text())["criterion"] == "mean_recall"


def test_any_model_that_encodes_gets_a_scorecard(tmp_path):
    colours = ["red", "lime", "blue"]
    for colour in colours:
        Image.new("RGB", (8, 8), colour).save(tmp_path / f"{colour}.png")
        (tmp_path / f"{colour}.txt").write_text(colour)

    def model(order):
        def of_texts(texts):
            return torch.eye(3)[[order[colours.index(text)] for text in texts]]

        made = StandIn(lambda pixels: pixels[:, :, 0, 0], of_texts, width=3)
        made.size_bytes = 2_500_000
        return made

    examples = read_scored_data([str(tmp_path)]).examples
    cards = [score_model("right", model([0, 1, 2]), examples), score_model("crossed", model([0, 2, 1]), examples)]
    assert [card.scores["text_to_image_r1"] for card in cards] == pytest.approx([1, 1 / 3])
    rows = [line.split() for line in scorecard_table(cards).splitlines()]
    assert rows[0] == ["right", "crossed"] and ["size", "2.5", "MB", "2.5", "MB"] in rows
    assert " ".join(rows[1]) == "text_to_image_r1 1.000 (0.439 to 1.000) 0.333 (0.061 to 0.792)"  # Wilson's
    assert "-0.667" in differences_table(cards)
