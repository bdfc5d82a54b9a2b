"""--bitwise: the same bytes on any number of processes."""

import random

import pytest
import torch
from torch import nn

from samestep.utils.errors import UserError
from tests.engine import toy
from tests.engine.habits import Regression, fit, loader
from tests.engine.test_launches import FSDP
from tests.support.processes import Job
from tests.support.runs import assert_identical, assert_same_steps

OPTIONS = {"dropout": 0.3, "noise": 0.5, "batch_size": 11, "micro_batch_size": 2, "bitwise": True}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    toy.start(folder, **OPTIONS).finish()
    return folder


def test_it_takes_the_ordinary_steps(tmp_path, alone):
    toy.train(tmp_path, **{name: value for name, value in OPTIONS.items() if name != "bitwise"})
    assert_same_steps(alone, tmp_path, 1e-5)


def test_a_run_that_moves_between_process_counts_ends_bit_identical(tmp_path, alone):
    """Each epoch's last step has one micro-batch, so most processes then have none."""
    for processes, step in ((3, 4), (4, 7)):
        toy.start(tmp_path, processes, fault="SIGTERM", fault_steps=(step,), **OPTIONS).wait()
    assert "Resuming from" in toy.start(tmp_path, 2, **OPTIONS).finish()
    assert_identical(tmp_path, alone)


class Unruly(Regression):
    """Randomness that cannot be keyed, a parameter that few examples use, and a loss that only those return."""

    def __init__(self):
        super().__init__()
        self.rare = nn.Parameter(torch.ones(1))
        self.float()

    def count(self, batch):
        return len(batch[0]) / 3

    def forward(self, batch):
        x = batch[0].float() + random.random() * torch.randn(batch[0].shape)
        outputs = super().forward([x, batch[1].float()])
        if 7 in batch[2]:
            outputs["rare_loss"] = self.rare.square().sum()
            outputs["loss"] = outputs["loss"] + outputs["rare_loss"]
        return outputs


def train_unruly(folder):
    model = Unruly()
    options = {"batch_size": 13, "micro_batch_size": 1, "bitwise": True, "clip_gradient": 0.5}
    fit(folder, model, torch.optim.AdamW(model.parameters(), 0.05), loader(30), loader(9), prepare=True, **options)


@pytest.mark.slow
def test_so_does_a_users_model_whatever_it_draws(tmp_path):
    for processes in (1, 3):
        Job(train_unruly, tmp_path / str(processes), processes=processes).finish()
    assert_identical(tmp_path / "3", tmp_path / "1")


def test_what_it_cannot_cover_is_refused_by_name(tmp_path):
    model = Regression()
    model.body = nn.Sequential(model.body, nn.BatchNorm1d(5).double())
    with pytest.raises(UserError, match="BatchNorm's batch statistics"):
        fit(tmp_path / "norm", model, bitwise=True)
    model = Regression()
    model.register_buffer("centre", torch.zeros(()))
    model.register_forward_pre_hook(lambda layer, inputs: [layer.centre.add_(inputs[0][0].mean()), None][1])
    with pytest.raises(UserError, match="centre, which the forward pass changes"):
        fit(tmp_path / "buffer", model, bitwise=True)
    with pytest.raises(UserError, match="in place of auto"):
        toy.train(tmp_path / "auto", bitwise=True, micro_batch_size="auto")
    job = toy.start(tmp_path / "fsdp", 2, FSDP, bitwise=True)
    assert job.wait() == [2, 2]
    assert "--bitwise cannot cover FSDP" in job.output
