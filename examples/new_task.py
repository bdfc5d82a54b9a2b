"""A template for a task of your own: options, data, model, optimizer, `do_train`. It fits a curve.

python examples/new_task.py --help
accelerate launch examples/new_task.py --width 128
"""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch
from safetensors.torch import load_model
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from samestep.engine import build_optimizer, do_test, do_train, make_loader, start_run, starting_model
from samestep.utils.options import TrainOptions, option
from samestep.utils.script import run_script


@dataclass
class Options(TrainOptions):
    """Each field is a flag and a key of --config, beside those that every script has."""

    task: ClassVar[str] = "new_task"

    base_lr: float = 0.01
    width: int = option(64, least=1)
    """The hidden layer's size."""


class Model(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Dropout(0.05), nn.Linear(width, 1))

    def forward(self, batch: list[Tensor]) -> dict[str, Tensor]:
        inputs, targets = batch
        errors = self.layers(inputs) - targets
        return {"loss": errors.square().mean(), "mae": errors.abs().mean()}


def points(count: int, seed: int) -> TensorDataset:
    inputs = torch.randn(count, 3, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())


def main(args: Options) -> None:
    accelerator, logger = start_run(args)

    def load(folder: Path | None) -> Model:
        model = Model(args.width)
        if folder is not None:
            load_model(model, folder / "model.safetensors")
        return model

    train, val, test = (make_loader(points(count, seed)) for seed, count in enumerate([2000, 200, 200]))
    model = load(starting_model(args))
    if not args.test_only:
        optimizer = build_optimizer(args, model)
        do_train(args, model, accelerator, optimizer, {"train": train, "test": [val]}, {}, logger)
    do_test(args, model, accelerator, test, logger, load=load, val=val)


if __name__ == "__main__":
    run_script(main, Options)
