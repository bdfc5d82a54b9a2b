"""A run that starts from a trained model has to beat it."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import default_collate

from samestep.cli import main
from samestep.engine.randomness.seeding import seed_globals
from tests.engine import toy
from tests.support.commands import enter_copy
from tests.support.runs import assert_identical, logged

HARMFUL = {"eval_on_start": True, "base_lr": 3, "final_lr": 3, "keep_checkpoints": 2}


@pytest.fixture(scope="module")
def harmed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harmed")
    toy.train(folder, **HARMFUL)
    return folder


def test_best_is_the_start_if_training_only_harms(harmed):
    seed_globals(0, "model")
    model = toy.Model(toy.Options())
    loss = pytest.approx(model(default_collate(list(toy.Data(7, 100))))["loss"].item())
    results = json.loads((harmed / "results.json").read_text())
    assert (results["best_step"], results["start/loss"], results["val/loss"]) == (0, loss, loss)
    torch.testing.assert_close(load_file(harmed / "best/model.safetensors"), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("start_epoch", [None, 0, 2])
def test_the_start_comes_back_after_a_rewind_or_a_deleted_best(harmed, tmp_path, start_epoch):
    copy = shutil.copytree(harmed, tmp_path / "copy")
    shutil.rmtree(copy / "best")
    toy.train(copy, start_epoch=start_epoch, **HARMFUL)
    assert_identical(copy, harmed)


def test_a_run_that_fails_before_its_first_checkpoint_starts_again(harmed, tmp_path):
    with pytest.raises(ZeroDivisionError):
        toy.train(tmp_path, fault="error", fault_steps=(2,), **HARMFUL)
    toy.train(tmp_path, **HARMFUL)
    assert_identical(tmp_path, harmed)


def test_patience_counts_the_evaluations_after_the_start(tmp_path):
    toy.train(tmp_path, early_stopping_patience=2, **HARMFUL)
    assert list(logged(tmp_path, "val/loss")) == [0, 3, 6]


@pytest.mark.parametrize(
    ("task", "is_trained"),
    [
        ("pretrain", True),
        ("finetune", False),
        *(pytest.param(task, True, marks=pytest.mark.slow) for task in ("contrastive", "exif", "vlm", "mesh")),
    ],
)
def test_pretrained_weights_are_evaluated_first_unless_the_head_is_new(task, is_trained, tmp_path, monkeypatch, capsys):
    enter_copy(task, tmp_path, monkeypatch)
    words = "--config run/config.yaml --pretrained_weights run --checkpoint_dir tuned --max_steps 1"
    main(["train", task, *words.split()])
    assert (0 in logged(tmp_path / task / "tuned", "val/loss")) == is_trained
    assert ("  difference" in capsys.readouterr().out) == is_trained
