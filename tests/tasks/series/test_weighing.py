"""How a run chooses, weighs and keeps its heads."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import samestep
from samestep.cli import main
from samestep.readers.series.signal.recording import Recording, Signal
from samestep.readers.series.signal.windows import Windows
from samestep.tasks.series.closed_form import filter_bank, fixed_heads
from samestep.tasks.series.closed_form.cv_groups import CvGroups, choose_windows
from samestep.tasks.series.closed_form.mix import Mix
from samestep.tasks.series.config import ModelConfig
from samestep.tasks.series.data import WindowDataset
from samestep.tasks.series.model import Classifier

SMALL = ("--width", 16, "--layers", 1, "--heads", 2)
MODEL_CONFIG = ModelConfig(("x",), (0.0,), (1.0,), 4, 16, 1, 2, classes=("a", "b"))


def train(task, folder, *flags):
    main(["train", task, "--checkpoint_dir", *map(str, (folder, *flags, *SMALL))])
    return json.loads((folder / "results.json").read_text())


def examples_of(*recordings):
    """Each is (file, label, group, windows)."""
    made = [
        Recording(Signal(np.zeros((4 * windows, 1))), ("x",), file, label=label, group=group)
        for file, label, group, windows in recordings
    ]
    for each in made:
        each.survey()
    return WindowDataset(Windows(made, 4, 4), MODEL_CONFIG)


def write_people(folder, people, length=256):
    """People differ in gain and mixing, and the class only in one channel's amplitude."""
    for person in people:
        random = np.random.default_rng(person)
        mixing = (np.eye(6) + 0.1 * random.normal(size=(6, 6))) * np.exp(0.5 * random.normal())
        for label, gain in (("rest", 1.0), ("work", 1.8)):
            (folder / label).mkdir(parents=True, exist_ok=True)
            values = random.normal(size=(length, 6)) @ mixing * [gain, 1, 1, 1, 1, 1]
            np.save(folder / label / f"s{person}.npy", values)
    return folder


@pytest.mark.parametrize(
    ("groups", "files", "kind", "units"),
    [("ppqq", "1234", "group", 2), ("pqpq", "1234", "recording", 4), ([None] * 4, "1212", "stretch of time", 10)],
)
def test_the_unit_is_the_largest_that_leaves_each_class_behind(groups, files, kind, units):
    found = CvGroups.of(examples_of(*zip(files, "abab", groups, [10] * 4, strict=True)))
    assert (found.kind, len(set(found.numbers))) == (kind, units)
    held = found.held_out(0.2, seed=0)
    assert set(found.labels[held]) == set(found.labels[~held]) == {0, 1}
    assert not set(found.numbers[held]) & set(found.numbers[~held])


def test_a_rare_class_keeps_its_windows_and_its_weight():
    examples = examples_of(("1", "a", None, 190), ("2", "b", None, 10))
    sample = CvGroups.of(examples).sample(examples, choose_windows(examples, 40, 0), np.array([1.0, 2.0]), 0)
    assert sample.targets.sum(0).tolist() == [30, 10]
    assert (sample.weights @ sample.targets / 40).tolist() == pytest.approx([190 / 210, 20 / 210])


@pytest.mark.parametrize("step", [3, 4])
def test_held_out_windows_train_the_share_and_not_the_transformer_until_it_is_settled(step):
    model = Classifier(MODEL_CONFIG)
    config = ModelConfig(**vars(MODEL_CONFIG) | {"features": ("spectrum",), "landmarks": 2, "bank_length": 8})
    model.mix = Mix(fixed_heads.FixedHeads(config), examples=2, steps=3)
    model.begin_step(step, 100)
    held = torch.ones(2, dtype=torch.bool)
    batch = {"values": torch.randn(2, 1, 8), "lengths": torch.tensor([8, 8]), "labels": torch.tensor([0, 1])}
    model(batch | {"held": held, "weighs": held, "fixed": torch.eye(2)})["loss"].backward()
    assert (bool(model.mix.share_logit.grad.any()), bool(model.head.weight.grad.any())) == (step == 3, step == 4)


def test_the_transformer_takes_over_from_a_head_that_cannot_tell_the_classes_apart(tmp_path):
    """A sawtooth and its mirror image have one spectrum."""
    random, labels = np.random.default_rng(0), np.arange(160) % 2
    teeth = (np.arange(32) + random.integers(8, size=(160, 1))) % 8 - 3.5
    values = (teeth * (2 * labels[:, None] - 1) + random.normal(size=(160, 32)))[:, None]
    np.savez(tmp_path / "train.npz", X=values[:120], y=labels[:120])
    np.savez(tmp_path / "test.npz", X=values[120:], y=labels[120:])
    data = ("--train_data", tmp_path / "train.npz", "--test_data", tmp_path / "test.npz", "--patch", 8)
    results = train("finetune", tmp_path / "run", *data, "--features", "spectrum", "--max_steps", 80)
    assert results["test/fixed_accuracy"] < 0.7 and results["test/accuracy"] > 0.95
    assert samestep.load(tmp_path / "run").mix.share_logit.sigmoid() > 0.25  # from 0.05


def test_a_second_start_fits_nothing_and_validation_is_measured_once(tmp_path, monkeypatch, capsys):
    flags = ("--train_data", write_people(tmp_path / "data", range(4)), "--window", 32, "--group", r"s(\d+)")
    flags += ("--features", "covariance", "within", "--eval_every_iteration", 1)
    calls, forward = [], fixed_heads.FixedHeads.forward
    monkeypatch.setattr(fixed_heads.FixedHeads, "forward", lambda *given: calls.append(1) or forward(*given))
    train("finetune", tmp_path / "run", *flags, "--max_steps", 3)
    assert len(calls) == 1
    first = next(line for line in capsys.readouterr().out.splitlines() if "on a held-out group" in line)
    monkeypatch.delattr(fixed_heads.FixedHeads, "fit")
    train("finetune", tmp_path / "run", *flags, "--max_steps", 4)
    assert first in capsys.readouterr().out


@pytest.mark.parametrize("window", [1000, pytest.param(8000, marks=pytest.mark.slow)])
def test_the_filters_work_is_bounded_whatever_the_length(window, tmp_path, monkeypatch):
    np.savez(tmp_path / "a.npz", X=np.random.default_rng(0).normal(size=(2, 1, 20 * window)), y=[0, 1])
    positions, distances = [], filter_bank._squared_distances
    monkeypatch.setattr(
        filter_bank, "_squared_distances", lambda *given: positions.append(given[2].numel()) or distances(*given)
    )
    flags = ("--train_data", tmp_path / "a.npz", "--window", window, "--val_fraction", 0, "--max_steps", 1)
    train("finetune", tmp_path / "run", *flags, "--features", "filters", "--landmarks", 8)
    assert 2000 < sum(positions) / 24 <= 8 * 700  # twelve scales, with two kinds of shape


def test_finetuning_takes_what_pretraining_learned_within_groups(tmp_path, capsys):
    cutting = ("--window", 32, "--val_fraction", 0, "--max_steps", 1)
    unlabelled = ("--train_data", write_people(tmp_path / "many", range(24)), "--group", r"s(\d+)")
    train("pretrain", tmp_path / "pre", *unlabelled, *cutting, "--feature_weight", 0)
    few, new = write_people(tmp_path / "few", [0], 96), write_people(tmp_path / "new", range(30, 40))
    flags = ("--train_data", few, "--test_data", new, *cutting)
    scratch = train("finetune", tmp_path / "scratch", *flags, "--features", "covariance", "spectrum")
    flags += ("--features", "within")
    tuned = train("finetune", tmp_path / "tuned", *flags, "--pretrained_weights", tmp_path / "pre")
    assert tuned["test/auroc"] > scratch["test/auroc"] + 0.05
    before, after = (load_file(tmp_path / name / "model/model.safetensors") for name in ("pre", "tuned"))
    assert torch.equal(
        before["for_fixed_heads.within.projection.directions"],
        after["mix.fixed.heads.within.features.projection.directions"],
    )

    with pytest.raises(SystemExit):
        train("finetune", tmp_path / "refused", *flags)
    assert "--features within needs --group" in capsys.readouterr().err
