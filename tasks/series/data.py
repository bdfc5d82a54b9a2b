"""From windows to batches: augmentation, masks and padding. The engine seeds NumPy for each example."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.readers.series.signal.recording import Array
from samestep.readers.series.signal.windows import Windows
from samestep.readers.series.targets import window_targets
from samestep.tasks.series.config import ModelConfig

Batch = dict[str, Tensor]
FEATURES = 32
_TRIM, _GAIN = 0.1, 0.1


def span_masks(channels: int, length: int, ratio: float, span: float) -> Array:
    """Runs of geometric length with mean `span` that hide `ratio` of each channel, independently of the others."""
    between = max(1.0, span * (1 - ratio) / ratio)
    span = between * ratio / (1 - ratio)
    pairs = math.ceil(2 * length / (span + between)) + 8
    hidden = (np.arange(2 * pairs) + (np.random.random((channels, 1)) < ratio)) % 2 == 1
    means = np.where(hidden, max(1.0, span), between).clip(max=1e12)  # a longer run overflows as it is drawn
    runs = np.random.geometric(1 / means).clip(max=length)
    runs[:, -1] = length
    return np.stack([np.repeat(row, counts)[:length] for row, counts in zip(hidden, runs, strict=True)])


def patch_masks(channels: int, length: int, ratio: float, patch: int) -> Array:
    """`ratio` of the patches, and at least one, in all channels at once."""
    count = math.ceil(length / patch)
    hidden = np.random.permutation(count) < max(1, round(ratio * count))
    return np.broadcast_to(hidden.repeat(patch)[:length], (channels, length))


def class_numbers(windows: Windows, known: Sequence[str]) -> tuple[list[str], Array]:
    """The classes, and each window's place among them. Those that are not `known` come last, and count as mistakes."""
    labels = ["" if each.regression else each.label or "" for each in windows.recordings]
    numbers = {name: number for number, name in enumerate(dict.fromkeys([*known, *labels]))}
    return list(numbers), np.array([numbers[label] for label in labels], int)[windows.owners]


@dataclass
class WindowDataset:
    """The dataset of both scripts: masks if there is `masker`, and labels or targets if the model has a head."""

    windows: Windows
    config: ModelConfig
    augment: bool = False
    masker: Callable[[int, int], Array] | None = None
    features: Mapping[int, Tensor] | None = None  # what pre-training predicts of some windows, beside their values
    columns: Mapping[str, Tensor] | None = None  # more of each example, with a row for each window

    def __post_init__(self) -> None:
        self.lengths, self.fingerprint = self.windows.lengths, self.windows.fingerprint
        self._mean = np.array(self.config.mean, np.float32)[:, None]
        self.labels = class_numbers(self.windows, self.config.classes)[1]
        if self.config.target:
            mean, std = self.config.target
            self.targets = ((window_targets(self.windows) - mean) / std).astype(np.float32)  # by window, standardised

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        values = self.windows.read(index)
        if self.augment:
            first, last = (np.random.random(2) * _TRIM * values.shape[1]).astype(int)
            gain = math.exp(_GAIN * np.random.standard_normal())
            values = (values[:, first : values.shape[1] - last] - self._mean) * gain + self._mean
        example: dict[str, Any] = {"values": values}
        if self.masker is not None:
            example["masks"] = self.masker(*values.shape) & ~np.isnan(values)
        if self.config.classes:
            example["labels"] = self.labels[index]
        if self.config.target:
            example["targets"] = self.targets[index]
        example |= {name: column[index] for name, column in (self.columns or {}).items()}
        if self.features is not None:
            example |= {
                "features": self.features.get(index, torch.zeros(FEATURES)),
                "described": index in self.features,
            }
        return example

    def collate(self, examples: Sequence[dict[str, Any]]) -> Batch:
        lengths = [example["values"].shape[1] for example in examples]
        size = math.ceil(max(lengths) / self.config.patch) * self.config.patch
        batch = {"lengths": torch.tensor(lengths)}
        for name, first in examples[0].items():
            if name in ("values", "masks"):
                padded = np.zeros((len(examples), len(first), size), first.dtype)
                for row, example, length in zip(padded, examples, lengths, strict=True):
                    row[:, :length] = example[name]
                batch[name] = torch.from_numpy(padded)
            else:
                column = [example[name] for example in examples]
                batch[name] = torch.stack(column) if isinstance(first, Tensor) else torch.from_numpy(np.array(column))
        return batch

    def batch(self, indices: Sequence[int]) -> Batch:
        return self.collate([self[index] for index in indices])
