"""Seeded draws of models, losses, samplers, optimizers, micro-batches, processes and crashes, against a plain loop."""

import itertools
import random
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils import data as td

from samestep.utils import UserError
from tests.engine import losses
from tests.engine import test_users_state as state
from tests.engine.habits import Regression, assert_same_weights, fit, plain_loop
from tests.engine.test_users_options import Masked
from tests.support.processes import Job
from tests.support.runs import logged

MODELS = [Regression, state.WithTeacher, state.WithExtraState, state.Thawing, state.WithUnusedLayer, Masked]
MODELS += [*losses.EXACT, *losses.STOPPED, *losses.MIXING]
OPTIMIZERS = [
    lambda parameters: torch.optim.SGD(parameters, lr=0.05, momentum=0.9, nesterov=True),
    lambda parameters: torch.optim.AdamW(parameters, lr=0.02, amsgrad=True),
    lambda parameters: torch.optim.RMSprop(parameters, lr=0.005, momentum=0.5),
    lambda parameters: torch.optim.Adagrad([{"params": parameters[:1], "lr": 0.01}, {"params": parameters[1:]}], 0.05),
    lambda parameters: torch.optim.NAdam(parameters, lr=0.02),
]
SCHEDULERS = [
    None,
    lambda optimizer: lr_scheduler.StepLR(optimizer, 3, 0.5),
    lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 4),
]


class ByEpoch(td.Sampler):
    """With repeats. Every window of five holds an example that `Masked` counts."""

    def __init__(self, count):
        self.count, self.epoch = count, 0

    def __len__(self):
        return self.count

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        chance = random.Random(self.epoch)
        return (chance.randrange(0, self.count, 1 if at % 5 else 5) for at in range(self.count))


class Bundles(td.BatchSampler):
    pass


class Script:
    def __init__(self, seed):
        chance = random.Random(seed)
        self.kind, self.count, self.batch_size = chance.choice(MODELS), chance.randint(17, 29), chance.choice([5, 10])
        self.sampler = chance.choice(["sequential", "by epoch", "batches"])
        self.optimizers = chance.sample(OPTIMIZERS, chance.choice([1, 1, 2]))
        self.scheduler, self.clip = chance.choice(SCHEDULERS), chance.choice([0, 0.3])
        self.drop_last = chance.random() < 0.3
        crashes = [*sorted(chance.sample(range(1, 9), chance.randint(0, 2))), None]
        self.attempts = [(step, chance.choice([None, 1, 2, 3]), chance.choice([1, 2, 3])) for step in crashes]
        if self.kind in (*losses.MIXING, *losses.STOPPED):  # one size for the whole run
            self.attempts = [(step, self.attempts[0][1] or 3, processes) for step, _, processes in self.attempts]

    def build(self):
        model = self.kind()
        parameters = list(model.parameters())
        parts = [parameters] if len(self.optimizers) == 1 else [parameters[:2], parameters[2:]]
        optimizers = [make(part) for make, part in zip(self.optimizers, parts, strict=True)]
        dataset = losses.data(self.count)
        sampler = td.SequentialSampler(dataset) if self.sampler == "sequential" else ByEpoch(self.count)
        batches = (Bundles if self.sampler == "batches" else td.BatchSampler)(sampler, self.batch_size, self.drop_last)
        schedulers = [self.scheduler(each) for each in optimizers] if self.scheduler else []
        return model, optimizers, schedulers, td.DataLoader(dataset, batch_sampler=batches)

    def plain(self):
        model, optimizers, schedulers, loader = self.build()
        batches = []
        for epoch in range(3):
            getattr(loader.batch_sampler.sampler, "set_epoch", int)(epoch)
            batches += loader
        if self.kind in losses.MIXING:
            model.forward = partial(accumulated, model.forward, self.attempts[0][1])
        return model, plain_loop(model, optimizers, batches, schedulers, self.clip)


def accumulated(forward, size, batch):
    """In micro-batches of that size, of which the last has two examples in place of one."""
    full, rest = divmod(len(batch[0]), size)
    sizes = (
        [size] * (full - 1) + [size - 1, 2] if full and rest == 1 and size > 2 else [size] * full + [rest] * bool(rest)
    )
    pieces = zip(*(each.split(sizes) for each in batch), strict=True)
    return {"loss": sum(forward(piece)["loss"] * len(piece[0]) for piece in pieces) / len(batch[0])}


def attempt(folder, number, seeds):
    """The attempt of that number for each script, all on the processes that this runs on."""
    for seed in seeds:
        script = Script(seed)
        crash_after, micro, _ = script.attempts[number]
        model, optimizers, schedulers, loader = script.build()
        options = {"batch_size": script.batch_size, "micro_batch_size": micro, "clip_gradient": script.clip}
        more = {"scheduler": schedulers}
        with pytest.raises(UserError, match="def count") if script.kind in losses.STOPPED else nullcontext():
            fit(
                folder / str(seed),
                model,
                optimizers,
                loader,
                crash_after=crash_after,
                max_epoch=3,
                more=more,
                **options,
            )


@pytest.mark.parametrize("seeds", [range(5), pytest.param(range(5, 200), marks=pytest.mark.slow)], ids=["few", "many"])
def test_any_script_takes_the_steps_of_a_plain_loop(tmp_path, seeds):
    for number, processes in itertools.product(range(3), (1, 2, 3)):
        due = [seed for seed in seeds if [each[2] for each in Script(seed).attempts[number:]][:1] == [processes]]
        if due:
            Job(attempt, tmp_path, number, due, processes=processes).finish()
    for seed in (each for each in seeds if Script(each).kind not in losses.STOPPED):
        log = (tmp_path / str(seed) / "train.log").read_text()
        assert ("hyperparameter" in log) == (Script(seed).kind in losses.MIXING) and "could not check" not in log, seed
        expected, steps = Script(seed).plain()
        assert list(logged(tmp_path / str(seed), "train/loss").values()) == pytest.approx(steps, rel=1e-8), seed
        model, optimizers, schedulers, loader = Script(seed).build()
        options = {"batch_size": Script(seed).batch_size, "max_epoch": 3, "more": {"scheduler": schedulers}}
        fit(tmp_path / str(seed), model, optimizers, loader, **options)  # a finished run only loads its last state
        assert_same_weights(model, expected, 1e-8)
