"""Classify 8 x 8 digits, with class weights, augmentation, and metrics that need all predictions at once.

python examples/image_classifier.py
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import accuracy_score, f1_score
from torch import Tensor, nn
from torch.utils.data import Dataset

from samestep.engine import build_optimizer, do_train, make_loader, start_run
from samestep.utils.options import TrainOptions
from samestep.utils.script import run_script


@dataclass
class Options(TrainOptions):
    task: ClassVar[str] = "image_classifier"

    base_lr: float = 5e-3
    criterion: str = "macro_f1"


@dataclass
class Digits(Dataset[dict[str, Tensor]]):
    images: Tensor  # [examples, 1, 8, 8]
    labels: Tensor
    noise: float = 0.0

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        """The engine seeds the global generators for each example."""
        return {"images": self.images[index] + self.noise * torch.randn(1, 8, 8), "labels": self.labels[index]}


class Classifier(nn.Module):
    def __init__(self, class_weights: Tensor) -> None:
        super().__init__()
        # GroupNorm looks at one image at a time. With BatchNorm, the step would depend on the micro-batch size.
        self.features = nn.Sequential(nn.Conv2d(1, 32, 3), nn.GroupNorm(4, 32), nn.GELU(), nn.Conv2d(32, 32, 3))
        self.head = nn.Sequential(nn.GELU(), nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 4 * 4, 10))
        self.criterion = nn.CrossEntropyLoss(class_weights)

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        logits = self.head(self.features(batch["images"]))
        return {"loss": self.criterion(logits, batch["labels"]), "logits": logits}


def compute_metrics(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    predicted = logits.argmax(1)
    return {"accuracy": accuracy_score(labels, predicted), "macro_f1": f1_score(labels, predicted, average="macro")}


def main(args: Options) -> None:
    accelerator, logger = start_run(args)
    digits = load_digits()
    images, labels = torch.tensor(digits.images[:, None], dtype=torch.float32) / 16, torch.tensor(digits.target)
    train = make_loader(Digits(images[300:], labels[300:], noise=0.1))
    val = make_loader(Digits(images[:300], labels[:300]))

    model = Classifier(class_weights=1 / labels[300:].bincount())
    optimizer = build_optimizer(args, model)
    loaders = {"train": train, "test": [val]}
    do_train(args, model, accelerator, optimizer, loaders, {}, logger, compute_metrics=compute_metrics)


if __name__ == "__main__":
    run_script(main, Options)
