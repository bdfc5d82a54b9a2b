import csv
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import samestep
from samestep.cli import main
from tests.cases.finetune import write_recordings

SMALL = ("--width", 16, "--layers", 1, "--heads", 2)


def train(task, folder, *flags):
    main(["train", task, "--checkpoint_dir", *map(str, (folder, *flags))])
    return json.loads((folder / "results.json").read_text())


def refusal(capsys, *words):
    with pytest.raises(SystemExit) as stopped:
        main(list(map(str, words)))
    assert stopped.value.code == 2
    return capsys.readouterr().err


def predictions(capsys, *words):
    capsys.readouterr()
    main(["predict", *map(str, words)])
    return list(csv.DictReader(capsys.readouterr().out.splitlines()))


def weights(folder):
    return load_file(folder / "model/model.safetensors")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The test recordings are the eight longest, and are not among the training ones."""
    folder = tmp_path_factory.mktemp("series")
    for file in write_recordings(folder / "train").glob("*/s[67]_*"):
        (folder / "test" / file.parent.name).mkdir(parents=True, exist_ok=True)
        file.rename(folder / "test" / file.parent.name / file.name)
    return folder


@pytest.fixture(scope="module")
def pretrained(data):
    flags = ("--train_data", data / "train", "--window", 28, "--stride", 4, "--lr", 0.01, "--mask_span", 4)
    train("pretrain", data / "pre", *flags, "--max_steps", 100, *SMALL)
    return data / "pre"


@pytest.fixture(scope="module")
def tuned(data, pretrained):
    flags = ("--train_data", data / "train", "--test_data", data / "test", "--pretrained_weights", pretrained)
    train("finetune", data / "tuned", *flags, "--window", 20, "--stride", 10, "--max_steps", 60)
    return data / "tuned"


def test_pretraining_beats_a_straight_line_and_draws_what_it_rebuilt(pretrained):
    results = json.loads((pretrained / "results.json").read_text())
    assert results["val/loss"] < results["val/interpolation_loss"]
    assert (pretrained / "pictures/val_rebuilt.png").exists()


def test_a_classifier_learns_from_shorter_windows_than_pretraining_had(tuned):
    results = json.loads((tuned / "results.json").read_text())
    for name in ("accuracy", "balanced_accuracy", "macro_f1"):
        assert min(results[f"test/{name}"], results[f"test/recording_{name}"]) > 0.9
    assert results["test/encoder_accuracy"] > 0.9
    assert (tuned / "pictures/test_confusion.png").exists()
    config = samestep.load(tuned).card
    assert (config.classes, config.channels) == (("fast", "middle", "slow"), ("x", "y"))


def test_predict_writes_the_labels_and_probabilities_of_the_saved_model(tuned, data, capsys):
    rows = predictions(capsys, tuned, data / "test")
    assert [row["label"] for row in rows] == [row["file"].split("/")[-2] for row in rows] and len(rows) == 8
    file = rows[0]["file"]
    windows = predictions(capsys, tuned, file, "--per", "window")
    values = torch.tensor(np.genfromtxt(file, delimiter=",", skip_header=1)[:, 1:].T)
    expected = samestep.load(tuned)(values.unfold(1, 20, 10).transpose(0, 1)).softmax(1).detach()
    got = [[float(row[f"p_{name}"]) for name in ("fast", "middle", "slow")] for row in (*windows, rows[0])]
    np.testing.assert_allclose(got, torch.cat([expected, expected.mean(0, keepdim=True)]), atol=1e-3)
    assert [int(row["start"]) for row in windows] == list(range(0, 10 * len(expected), 10))


def test_scoring_a_saved_model_again_gives_the_same_figures(tuned, data, tmp_path):
    again = train("finetune", tmp_path, "--test_only", "--test_ckpt", tuned, "--test_data", data / "test")
    first = json.loads((tuned / "results.json").read_text())
    assert again == pytest.approx({name: first[name] for name in again})


def test_test_data_changes_no_weight_and_no_normalisation(data, tmp_path):
    flags = ("--train_data", data / "train", "--val_fraction", 0, "--max_steps", 2, "--features", "covariance", *SMALL)
    train("finetune", tmp_path / "a", *flags)
    train("finetune", tmp_path / "b", *flags, "--test_data", data / "test")
    torch.testing.assert_close(weights(tmp_path / "a"), weights(tmp_path / "b"), atol=0, rtol=0)
    rows = np.concatenate([np.genfromtxt(f, delimiter=",", skip_header=1) for f in (data / "train").glob("*/*")])[:, 1:]
    config = samestep.load(tmp_path / "b").card
    np.testing.assert_allclose([config.mean, config.std], [np.nanmean(rows, 0), np.nanstd(rows, 0)], rtol=1e-4)


@pytest.mark.parametrize(("steps", "moved"), [(2, False), (4, True)])
def test_the_frozen_phase_trains_only_the_heads(data, pretrained, tmp_path, steps, moved):
    flags = ("--train_data", data / "train", "--pretrained_weights", pretrained / "model", "--landmarks", 0)
    train("finetune", tmp_path, *flags, "--freeze_steps", 2, "--max_steps", steps)
    before, after = weights(pretrained), weights(tmp_path)
    assert any(not torch.equal(before[name], after[name]) for name in before if name.startswith("encoder")) == moved
    assert after["head.weight"].any()


@pytest.mark.parametrize("task", ["pretrain", "finetune"])
def test_constant_channels_gaps_and_tiny_recordings_train(task, tmp_path):
    values = np.random.default_rng(0).normal(size=(12, 3, 20))
    values[:, 0], values[0, 1], values[1, :, 4:9], values[2, :, 1:], values[3, 2, 5] = (
        7.1,
        np.nan,
        np.nan,
        np.nan,
        np.inf,
    )
    np.savez(tmp_path / "a.npz", X=values, y=np.arange(12) % 2)
    extra = ("--landmarks", 4) if task == "finetune" else ("--masking", "patches")
    results = train(task, tmp_path / "run", "--train_data", tmp_path / "a.npz", "--max_steps", 3, *SMALL, *extra)
    assert np.isfinite(results["val/loss"])
    assert "skipped_steps" not in (tmp_path / "run/metrics.jsonl").read_text()


def test_chosen_channels_travel_with_the_model(tmp_path, capsys):
    values = np.random.default_rng(0).normal(size=(6, 3, 12))
    np.savez(tmp_path / "all.npz", X=values, y=np.arange(6) % 2 * 2 - 1)
    np.savez(tmp_path / "two.npz", X=values[:, [2, 0]])
    train(
        "finetune", tmp_path / "run", "--train_data", tmp_path / "all.npz", "--channels", 2, 0, "--max_steps", 5, *SMALL
    )
    whole, chosen = (predictions(capsys, tmp_path / "run", tmp_path / name) for name in ("all.npz", "two.npz"))
    assert [row["p_1"] for row in whole] == [row["p_1"] for row in chosen]
    assert {row["label"] for row in whole} == {"-1", "1"}


@pytest.mark.parametrize("task", ["pretrain", "finetune"])
def test_without_data_a_script_runs_on_simulated_signals_and_says_so(task, tmp_path, capsys):
    results = train(
        task, tmp_path, "--max_steps", 1, *SMALL, *("--landmarks" if task == "finetune" else "--feature_weight", 0)
    )
    assert "simulated" in capsys.readouterr().out
    assert np.isfinite(results["test/loss"])


def test_mistakes_are_explained(data, pretrained, tuned, tmp_path, capsys):
    other = tmp_path / "other.csv"
    other.write_text("a,b,c,label\n1,2,3,up\n3,1,2,up\n")
    run = ("train", "finetune", "--checkpoint_dir", tmp_path / "run", "--train_data")
    message = refusal(capsys, *run, other, "--pretrained_weights", pretrained)
    assert "has 3 channels (a, b, c), and --pretrained_weights has 2 channels (x, y)" in message
    assert "the model has 2 channels (x, y)" in refusal(capsys, "predict", tuned, other)
    assert "a classifier needs two" in refusal(capsys, *run, other)
    assert "gives no classes" in refusal(capsys, *run, data / "train/slow")
    assert "--pretrained_weights has 16" in refusal(
        capsys, *run, data / "train", "--pretrained_weights", pretrained, "--width", 8
    )
    assert "The classes are fast, middle, slow" in refusal(capsys, *run, data / "train", "--class_weights", "quick=2")
    assert "knows no classes" in refusal(capsys, "predict", pretrained, other)
    shutil.copytree(tuned / "model", tmp_path / "cut")
    (tmp_path / "cut/model.safetensors").write_bytes(b"")
    assert "damaged" in refusal(capsys, "predict", tmp_path / "cut", data / "test")
