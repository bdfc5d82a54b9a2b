"""A script as PyTorch's users write one: a Namespace, a plain Accelerator, and their own loaders and optimizers."""

import argparse
from contextlib import suppress

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from samestep.engine import do_train
from samestep.utils import Logger


class Crash(Exception):
    pass


class Regression(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.body, self.head = nn.Linear(3, 5).double(), nn.Linear(5, 1).double()

    def predict(self, x):
        return self.head(self.body(x).tanh())

    def forward(self, batch):
        return {"loss": (self.predict(batch[0]) - batch[1]).square().mean()}


def data(count=24, seed=0):
    x = torch.randn(count, 3, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return TensorDataset(x, x.sum(1, keepdim=True).sin(), torch.arange(count))


def loader(count=24, batch_size=4, seed=0):
    return DataLoader(data(count, seed), batch_size=batch_size)


def sgd(model, lr=0.1):
    return torch.optim.SGD(model.parameters(), lr=lr, momentum=0.5)


def fit(folder, model, optimizer=None, train=None, val=None, crash_after=None, prepare=False, more=None, **options):
    """At a constant learning rate unless the options say otherwise, with a checkpoint and a log line at every step."""
    accumulation = options.pop("accumulation", 1)
    accelerator = options.pop("accelerator", None) or Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
    optimizer, train = optimizer or sgd(model), loader() if train is None else train
    if prepare:
        model, optimizer, train = accelerator.prepare(model, optimizer, train)

    class CrashingLogger(Logger):
        def log_scalars(self, scalars, step, prefix="", epoch=None):
            if crash_after is not None and step > crash_after:
                raise Crash
            super().log_scalars(scalars, step, prefix, epoch)

    args = argparse.Namespace(**{"max_epoch": 2, "log_every": 1, "save_every": 1, "final_lr": 1e9} | options)
    with suppress(Crash):
        logger = CrashingLogger(folder, accelerator)
        return do_train(args, model, accelerator, optimizer, {"train": train, "test": [val]}, {}, logger, **more or {})


def plain_loop(model, optimizers, batches, schedulers=(), clip=None):
    """Returns each step's loss."""
    losses = []
    for step, batch in enumerate(batches, 1):
        if hasattr(model, "begin_step"):
            model.begin_step(step, len(batches))
        loss = model(batch)["loss"]
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        for each in (*optimizers, *schedulers):
            each.step()
        for each in (model, *optimizers):
            each.zero_grad()
        losses.append(loss.item())
    return losses


def assert_same_weights(model, expected, tolerance=0.0):
    found, wanted = (dict(each.named_parameters()) for each in (model, expected))
    torch.testing.assert_close(found, wanted, rtol=0, atol=tolerance)
