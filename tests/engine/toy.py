"""A tiny task with a script's shape. Its loss is a mean over a varying number of tokens, and it fails on demand."""

import os
import signal
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from samestep.engine import build_optimizer, do_train, is_sharded, make_loader, start_run
from samestep.utils.options import TrainOptions, option
from samestep.utils.options.parsing import parse_options
from samestep.utils.script import run_script
from tests.support.processes import Job

FAULTS = ("fault", "fault_steps", "fault_rank")


@dataclass
class Options(TrainOptions):
    batch_size: int = 10
    max_epoch: int | None = 3
    base_lr: float = 0.01
    log_every: int = 1
    warm_lr_iters: int | None = 2
    clip_gradient: float = 0.5
    num_workers: int | None = 0  # `Data.reads` sees only this process
    examples: int = 23
    data_seed: int = option(0, resume="free")
    blocks: int = option(2, resume="free")
    dropout: float = 0.0
    noise: float = 0.0
    double: bool = False
    fault: str = option("", resume="once")
    fault_steps: tuple[int, ...] = option((), resume="once")
    fault_rank: int = option(0, resume="once")


class Data(torch.utils.data.Dataset):
    def __init__(self, count, seed, noise=0.0):
        random = torch.Generator().manual_seed(seed)
        self.x, self.noise = torch.randn(count, 6, 4, generator=random), noise
        self.y = (self.x * torch.arange(4)).sum(-1).sin()
        self.mask = torch.arange(6) < torch.randint(1, 7, (count, 1), generator=random)
        self.reads = []

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.reads.append(index)
        shift = self.noise * (torch.randn(4) + np.random.randn())
        return {"x": self.x[index] + shift, "y": self.y[index], "mask": self.mask[index]}


class Model(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.args, self.step = args, 0
        self.frozen = nn.Linear(4, 8).requires_grad_(False)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Tanh(), nn.Dropout(args.dropout))
            for _ in range(args.blocks)
        )
        self.head = nn.Linear(8, 1)
        self.to(torch.float64 if args.double else torch.float32)

    def begin_step(self, step, total):
        self.step = step

    def count(self, batch):
        return batch["mask"].sum()

    def forward(self, batch):
        hidden = self.frozen(batch["x"].to(self.frozen.weight.dtype))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        errors = (self.head(hidden)[..., 0] - batch["y"]) * batch["mask"]
        loss = errors.square().sum() / batch["mask"].sum()
        if self.training and self.step in self.args.fault_steps and rank() == self.args.fault_rank:
            loss = self.fail(loss)
        return {"loss": loss, "mean_x": batch["x"].double().mean()}

    def fail(self, loss):
        fault = self.args.fault
        if fault == "nan_loss":
            return loss + torch.nan
        if fault == "nan_gradient":
            return loss + (loss * 0).sqrt()
        if fault == "error":
            raise ZeroDivisionError("the real cause")
        os.kill(os.getpid(), getattr(signal, fault))
        return loss


def rank():
    return int(os.environ.get("RANK", "0"))


def main(args):
    accelerator, logger = start_run(args)
    model, data = Model(args), Data(args.examples, args.data_seed, args.noise)
    loaders = {"train": make_loader(data), "test": [make_loader(Data(7, 100))]}
    best = do_train(args, model, accelerator, build_optimizer(args, model), loaders, {}, logger)
    for tracker in accelerator.trackers:
        tracker.finish()
    logger.log_messages(f"threads={torch.get_num_threads()}")
    kind = accelerator.distributed_type.value
    logger.log_messages(f"processes={accelerator.num_processes} kind={kind} sharded={is_sharded(model)}")
    return best, data


def flags(folder, **options):
    words = ["--checkpoint_dir", folder]
    for name, value in options.items():
        words += [f"--{name}", *(() if value is True else value if isinstance(value, tuple) else (value,))]
    return [str(word) for word in words]


def train(folder, **options):
    """In this process."""
    return main(parse_options(Options, flags(folder, **options)))


def start(folder, processes=1, env=None, **options):
    return Job(run_script, main, Options, flags(folder, **options), processes=processes, env=env)


if __name__ == "__main__":
    run_script(main, Options)
