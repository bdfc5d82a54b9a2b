"""A loss of several terms, each a mean over its own count."""

import argparse

import pytest
import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from samestep.engine import do_train
from samestep.tasks.common.objective import with_total
from samestep.utils import Logger
from tests.support.processes import Job
from tests.support.runs import logged

INPUTS = torch.randn(7, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
IS_LABELLED = torch.tensor([True, False, False, False, True, True, False])


class TwoTerms(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(3, 2, dtype=torch.float64)

    def forward(self, batch):
        inputs, is_labelled = batch
        outputs = super().forward(inputs)
        return with_total(
            {"label_loss": outputs[is_labelled, 0].square().mean(), "size_loss": outputs[:, 1].abs().mean()}
        )

    def count(self, batch):
        return {"label_loss": batch[1].sum(), "size_loss": len(batch[1])}


def train(folder, micro_batch_size):
    accelerator, model = Accelerator(cpu=True), TwoTerms()
    args = argparse.Namespace(max_steps=1, batch_size=7, micro_batch_size=micro_batch_size, eval_on_start=True)
    loader = DataLoader(TensorDataset(INPUTS, IS_LABELLED))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    do_train(args, model, accelerator, optimizer, {"train": loader, "test": [loader]}, {}, Logger(folder, accelerator))


@pytest.mark.parametrize(("processes", "micro_batch_size"), [(1, 1), (1, 3), (2, 2)])
def test_each_term_is_the_mean_over_its_own_count_in_any_split(processes, micro_batch_size, tmp_path):
    model = TwoTerms()
    expected = model((INPUTS, IS_LABELLED))
    expected["loss"].backward()
    norm = torch.cat([each.grad.flatten() for each in model.parameters()]).norm()

    Job(train, tmp_path, micro_batch_size, processes=processes).finish()

    assert logged(tmp_path, "train/grad_norm")[1] == pytest.approx(norm.item(), rel=1e-6)
    for name, value in expected.items():
        assert logged(tmp_path, f"train/{name}")[1] == pytest.approx(value.item(), rel=1e-6)
        assert logged(tmp_path, f"val/{name}")[0] == pytest.approx(value.item(), rel=1e-6)
