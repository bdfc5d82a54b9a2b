"""Training on boxes, from a folder to `map50` and back to pixels."""

import json
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy.stats import logistic

import samestep
from samestep.cli import main
from samestep.readers.image_text.schema.chats import text_message
from samestep.tasks.vlm.data.batches import pack
from samestep.tasks.vlm.data.datasets import ChatEncoder
from samestep.tasks.vlm.families.pointer import Mixture
from samestep.tasks.vlm.generation.confidence import confident_boxes
from samestep.tasks.vlm.generation.decoding import generate_answers, prompt_for
from samestep.tasks.vlm.objectives.cross_entropy import Head
from samestep.tasks.vlm.saving import open_model
from tests.cases import detection, vlm_families
from tests.cases.vlm import write_examples
from tests.engine.test_launches import FSDP
from tests.support.commands import refusal
from tests.support.processes import samestep as launch
from tests.support.runs import assert_same_steps

SHORT = ("--batch_size", 7, "--max_steps", 4, "--log_every", 1, "--image_dropout", 0.2, "--max_new_tokens", 7)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("detection")


def words(folder, name, *more):
    return [str(word) for word in ("train", "vlm", *detection.flags(folder), "--checkpoint_dir", folder / name, *more)]


def train(folder, name, *more):
    main(words(folder, name, *more))
    return folder / name


def answers(run):
    return [json.loads(line) for line in (run / "test_answers.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def trained(folder):
    return train(folder, "trained", "--batch_size", 8, "--max_steps", 100, "--shuffled_images", "--criterion", "map50")


@pytest.fixture(scope="module")
def alone(folder):
    return train(folder, "alone", *SHORT)


def test_a_new_model_finds_boxes_and_pycocotools_gives_its_answers_the_same_score(folder, trained):
    results = json.loads((trained / "results.json").read_text())
    assert results["test/map50"] > 0.6 > 0.3 > results["test/shuffled_map50"]
    coco = COCO(folder / "boxes/test/_annotations.coco.json")
    found = [
        {
            "image_id": int(line["image"].removesuffix(".png")),
            "category_id": detection.COLOURS.index(each["label"]),
            "bbox": [*each["box"][:2], *np.subtract(each["box"][2:], each["box"][:2])],
            "score": each["confidence"],
        }
        for line in answers(trained)
        for each in line["boxes"]
    ]
    theirs = COCOeval(coco, coco.loadRes(found), "bbox")
    theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    assert [results["test/map"], results["test/map50"]] == pytest.approx(theirs.stats[:2])


def test_the_saved_model_needs_no_prompt_and_gives_the_tests_boxes(folder, trained):
    lines = answers(trained)
    found = samestep.load(trained).detect([folder / "boxes/test" / line["image"] for line in lines], batch_size=3)
    for boxes, line in zip(found, lines, strict=True):
        assert [box.label for box in boxes] == [each["label"] for each in line["boxes"]]
        for box, each in zip(boxes, line["boxes"], strict=True):
            assert box.pixels((64, 48)) == pytest.approx(each["box"], abs=0.51)
            assert box.confidence == pytest.approx(each["confidence"], rel=1e-3)


@pytest.mark.parametrize("beams", [1, 2])
def test_generation_points_with_the_probabilities_that_training_maximises(folder, trained, beams):
    model, seen = samestep.load(trained), {}
    model.prompting.num_beams = beams

    def record(ids, scores):
        seen.update({tuple(row): own for row, own in zip(ids.tolist(), scores.clone(), strict=True)})
        return scores

    generate = model.generate
    model.generate = lambda batch, config, *_: generate(batch, config, [record])
    question = prompt_for(model, [text_message("user", "", images=1)], [Image.open(folder / "boxes/test/1.png")])
    (ids,) = model.format.answer_ids(list(generate_answers(model, [question], 1)))
    with torch.no_grad():
        taught = model.outputs(pack([question], [ids], model.format.pad)).log_probabilities()
    assert len(ids) > 6
    generated = [seen[(*question.ids, *ids[:place])][token].item() for place, token in enumerate(ids)]
    assert generated == pytest.approx(taught.tolist(), abs=2e-3)


def test_a_mixture_is_scipys_logistic_distribution_cut_into_locations():
    weights, middles, spreads = np.array([[0.3, 0.7], [0.01, 0.6], [0.05, 0.002]])
    mixture = Mixture(*(torch.tensor(each).expand(1, 1024, 2) for each in (np.log(weights), middles, spreads)))
    borders = np.array([-np.inf, *(np.arange(1023) + 0.5) / 1023, np.inf])
    expected = np.diff(logistic.cdf(borders[:, None], middles, spreads) @ weights)
    assert np.allclose(mixture.log_probability(torch.arange(1024)[None]).exp()[0], expected, atol=1e-9)
    assert np.allclose(mixture.probabilities()[0, 0], expected, atol=1e-5)


def test_a_search_prefers_the_likeliest_cell_to_the_images_border():
    weights, middles, spreads = [[[0.1, 0.9]]], [[[0.0, 0.5]]], [[[0.01, 0.01]]]
    mixture = Mixture(torch.tensor(weights).log(), torch.tensor(middles), torch.tensor(spreads))
    assert mixture.probabilities().argmax() == 0
    assert (mixture.probabilities() * mixture.near_best_cell()).argmax() in (511, 512)


@pytest.mark.parametrize(("chance", "stops"), [(0.4, True), (0.2, False)])
def test_a_search_stops_before_stopping_is_the_likeliest_token(folder, trained, monkeypatch, chance, stops):
    model = samestep.load(trained)
    probabilities = torch.zeros(1, len(model.format.tokenizer))
    probabilities[0, [model.format.stop, model.first_location]] = torch.tensor([chance, 1 - chance])
    monkeypatch.setattr(Head, "logits", lambda *_: probabilities.log())
    assert (model.answer(folder / "boxes/test/1.png") == [""]) == stops


@pytest.mark.slow
def test_a_frozen_towers_cache_keeps_the_step(folder):
    still = (*SHORT, "--freeze", "image", "--min_crop_area", 1, "--box_flips", "none")
    assert_same_steps(train(folder, "cached", *still), train(folder, "uncached", *still, "--no_image_cache"), 2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("env", [None, FSDP], ids=["ddp", "fsdp"])
def test_two_processes_take_the_same_step_and_find_the_same_boxes(folder, alone, env):
    name = "sharded" if env else "two"
    launch(*words(folder, name, *SHORT, "--micro_batch_size", 3), processes=2, env=env).finish()
    assert_same_steps(folder / name, alone, 1e-4)
    assert [len(line["boxes"]) for line in answers(folder / name)] == [len(line["boxes"]) for line in answers(alone)]


@pytest.mark.parametrize(
    ("family", "format"),
    [
        ("paligemma", "loc"),
        ("smolvlm", "json_1000"),
        ("qwen2_5_vl", "json_pixels"),
        pytest.param("qwen3_vl", "json_1000", marks=pytest.mark.slow),
    ],
)
def test_each_family_learns_its_own_convention_and_is_saved_with_it(folders, tmp_path, family, format):
    model = folders.get(family) or getattr(vlm_families, f"save_{family}")(tmp_path / family)
    data = detection.write_coco(tmp_path / "data", 2, size=(100, 60))
    more = ["--val_fraction", "0", "--max_steps", "1", "--max_new_tokens", "2", "--box_flips", "both"]
    sources = f"--model {model} --train_data {data} --test_data {data}".split()
    main(["train", "vlm", *sources, "--checkpoint_dir", str(tmp_path / "run"), *more])
    saved = samestep.load(tmp_path / "run")
    assert (saved.prompting.box_format, saved.prompting.prompt) == (format, "detect blue ; red")
    first = json.loads(data.read_text())["annotations"][0]
    (x, y, w, h), label = first["bbox"], detection.COLOURS[first["category_id"]]
    fractions = np.array([x, y, x + w, y + h]) / [100, 60, 100, 60]
    if format == "loc":
        expected = "".join(f"<loc{round(1023 * each):04d}>" for each in fractions[[1, 0, 3, 2]]) + f" {label}"
    else:
        scale = [1000, 1000]
        if format == "json_pixels":
            images = saved.processor.image_processor
            scale = (images(Image.new("RGB", (100, 60)))["image_grid_thw"][0][[2, 1]] * images.patch_size).tolist()
        expected = json.dumps([{"bbox_2d": [round(each) for each in fractions * (scale * 2)], "label": label}])
    assert answers(tmp_path / "run")[0]["references"] == [expected]


def test_location_tokens_are_converted_only_on_request_and_the_saved_model_remembers(folders, tmp_path):
    data = write_examples(tmp_path / "examples", 3)
    common = f"train vlm --test_data {data} --max_new_tokens 1"
    training = f"--model {folders['smolvlm']} --train_data {data} --val_fraction 0 --max_steps 1"
    main(f"{common} --model {folders['smolvlm']} --test_only --checkpoint_dir {tmp_path}/kept".split())
    main(f"{common} {training} --box_format json_1000 --checkpoint_dir {tmp_path}/run".split())
    main(f"{common} --model {tmp_path}/run --test_only --checkpoint_dir {tmp_path}/again".split())
    assert answers(tmp_path / "kept")[2]["references"] == ["<loc0000><loc0002><loc0500><loc0900> spot"]
    assert answers(tmp_path / "again")[2]["references"] == ['[{"bbox_2d": [2, 0, 880, 489], "label": "spot"}]']


@pytest.mark.parametrize("family", ["paligemma", "smolvlm"])
def test_a_confidence_is_the_geometric_mean_of_the_probabilities_that_transformers_gives(folders, family):
    model, picture = open_model(folders[family]).eval(), Image.new("RGB", (24, 20), "red")
    first, second = {
        "paligemma": ("<loc0001><loc0002><loc0003><loc0004> a", " ; <loc0005><loc0006><loc0007><loc0008> cat"),
        "smolvlm": ('[{"bbox_2d": [1, 2, 3, 4], "label": "a"}', ', {"bbox_2d": [5, 6, 7, 8], "label": "cat"}'),
    }[family]
    question = prompt_for(model, [text_message("user", "detect", images=1)], [picture])
    (boxes,) = confident_boxes(model, [(question, first + second, picture.size)], 1)
    start, ids = (each[:-1] for each in model.format.answer_ids([first, first + second]))
    if family == "paligemma":
        inputs = dict(model.processor(text="<image>detect", images=picture, suffix=first + second, return_tensors="pt"))
        del inputs["labels"]
    else:
        pixels = model.processor.image_processor([[picture]], return_tensors="pt")
        inputs = {"input_ids": torch.tensor([question.ids + ids]), **pixels}
    with torch.no_grad():
        logits = model.network(**inputs).logits[0, len(question.ids) - 1 :].log_softmax(1)
    values = logits[range(len(ids)), ids]
    expected = [each.mean().exp().item() for each in (values[: len(start)], values[len(start) :])]
    assert [box.confidence for box in boxes] == pytest.approx(expected, rel=1e-3)


def test_what_cannot_work_is_refused_before_the_first_step(folder, tmp_path, capsys, monkeypatch):
    rows = write_examples(tmp_path / "examples", 6).read_text().splitlines()
    captions = tmp_path / "examples/captions.jsonl"
    captions.write_text("\n".join(row for row in rows if "<loc" not in row))
    plain = f"train vlm --train_data {captions} --image_model tiny --checkpoint_dir {tmp_path}/run"
    assert "--box_pointer writes boxes, and the data has none" in refusal(capsys, f"{plain} --box_pointer")
    assert "the training data has none" in refusal(capsys, f"{plain} --box_flips both")
    assert "more than the tower's 3" in refusal(capsys, f"{plain} --image_layers 4")
    monkeypatch.setitem(sys.modules, "pycocotools.coco", None)
    assert "pip install pycocotools" in refusal(capsys, " ".join(words(folder, "refused")))


def test_boxes_within_a_chat_are_trained_and_asked_in_the_model_s_format(tmp_path, monkeypatch):
    rows = []
    for number in range(6):
        Image.new("RGB", (40, 20), (40 * number, 0, 0)).save(tmp_path / f"{number}.png")
        row = {"image": f"{number}.png", "question": "What is at <bbox>?", "answer": "A <ref-object>."}
        rows.append(json.dumps(row | {"objects": {"ref": ["mug"], "bbox": [[4, 5, 30, 10]]}}))
    (data := tmp_path / "chats.jsonl").write_text("\n".join(rows))
    asked, encode = set(), ChatEncoder.encode
    monkeypatch.setattr(
        ChatEncoder, "encode", lambda self, each, *more: asked.add(each.prompt) or encode(self, each, *more)
    )
    more = (
        "--train_data",
        data,
        "--val_data",
        data,
        "--test_data",
        data,
        "--box_format",
        "json_1000",
        "--no_box_pointer",
        "--box_flips",
        "none",
    )
    run = train(tmp_path, "run", *SHORT, "--max_steps", 1, *more)
    assert asked == {"What is at [100, 250, 750, 500]?"}
    main(["caption", str(run), str(data), "--max_new_tokens", "2"])
    assert len((tmp_path / "chats_answers.jsonl").read_text().splitlines()) == 6
