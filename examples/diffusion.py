"""A diffusion model of 8 x 8 digits. It draws its timesteps and its noise inside `forward`, with torch's own functions.

python examples/diffusion.py

The engine ties each draw to its example, so micro-batches do not change it. Samples are in the run's pictures/.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import Tensor, nn

from samestep.engine import Evaluation, build_optimizer, do_train, make_loader, start_run
from samestep.utils.options import TrainOptions
from samestep.utils.script import run_script

STEPS = 50
# The share of the signal that is left at each timestep.
SIGNAL = torch.linspace(0.03, 1.5, STEPS).cos().square()


@dataclass
class Options(TrainOptions):
    task: ClassVar[str] = "diffusion"
    default_epochs: ClassVar[int] = 100

    base_lr: float = 2e-3
    width: int = 256
    """The size of the hidden layers."""


class Denoiser(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.pixels, self.timesteps = nn.Linear(64, width), nn.Embedding(STEPS, width)
        self.layers = nn.Sequential(nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 64))

    def denoise(self, noisy: Tensor, timesteps: Tensor) -> Tensor:
        clean: Tensor = self.layers(self.pixels(noisy) + self.timesteps(timesteps))
        return clean

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        timesteps = torch.randint(STEPS, (len(images),), device=images.device)
        return {"loss": nn.functional.mse_loss(self.denoise(add_noise(images, timesteps), timesteps), images)}

    def evaluate(self, evaluation: Evaluation) -> dict[str, float]:
        sums = [(self(images)["loss"] * len(images), len(images)) for images in evaluation]
        total, count = evaluation.sum([sum(loss for loss, _ in sums), sum(size for _, size in sums)])
        evaluation.log_image("samples", self.sample(16))
        return {"loss": total / count}

    def sample(self, count: int) -> Image.Image:
        images = torch.zeros(count, 64, device=self.pixels.weight.device)
        for step in reversed(range(STEPS)):
            timesteps = torch.full((count,), step, device=images.device)
            images = self.denoise(add_noise(images, timesteps), timesteps).clamp(-1, 1)
        row = images.view(count, 8, 8).transpose(0, 1).flatten(1)
        return Image.fromarray(((1 - row) * 127.5).byte().cpu().numpy()).resize((48 * count, 48))


def add_noise(images: Tensor, timesteps: Tensor) -> Tensor:
    signal = SIGNAL.to(images.device)[timesteps, None]
    return signal.sqrt() * images + (1 - signal).sqrt() * torch.randn_like(images)


def main(args: Options) -> None:
    accelerator, logger = start_run(args)
    digits = torch.tensor(load_digits().data, dtype=torch.float32) / 8 - 1
    train, val = make_loader(digits[100:]), make_loader(digits[:100])
    model = Denoiser(args.width)
    do_train(args, model, accelerator, build_optimizer(args, model), {"train": train, "test": [val]}, {}, logger)


if __name__ == "__main__":
    run_script(main, Options)
