"""What happens to a window before any layer sees it: it is normalised, and its masked values are dropped."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from samestep.readers.series.signal.cache import remembered
from samestep.readers.series.signal.recording import Array, Recording

_LIMIT = 50.0  # standard deviations: a recorder's fault must not dominate a step's loss


def moments(recordings: Sequence[Recording]) -> tuple[list[float], list[float]]:
    """Each channel's mean and standard deviation. A constant channel gets one that makes it zero."""
    values = sum(each.length * len(each.channels) for each in recordings)
    mean, std = remembered(("moments", [each.digest for each in recordings]), values, lambda: _moments(recordings))
    return mean, std


def _moments(recordings: Sequence[Recording]) -> tuple[list[float], list[float]]:
    def blocks() -> Iterator[Array]:
        return (block.astype(np.float64) for each in recordings for block in each.signal.blocks())

    count = np.maximum(1, np.sum([each.length - np.array(each.missing) for each in recordings], 0))
    mean = sum(np.nansum(block, 1) for block in blocks()) / count
    std = np.sqrt(sum(np.nansum((block - mean[:, None]) ** 2, 1) for block in blocks()) / count)
    return mean.tolist(), np.where(std <= 1e-7 * np.abs(mean), np.maximum(1, np.abs(mean)), std).tolist()


class Scaling(nn.Module):
    """From the recordings' units to values around 0. NaN stays NaN, and an infinite value is missing too."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean)[:, None], persistent=False)
        self.register_buffer("std", torch.tensor(std)[:, None], persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        values = values.to(self.mean.dtype).nan_to_num(torch.nan, torch.nan, torch.nan)
        return ((values - self.mean) / self.std).clamp(-_LIMIT, _LIMIT)

    def undo(self, values: Tensor) -> Tensor:
        return values * self.std + self.mean


class Visible(NamedTuple):
    """All that a layer may know of a batch of windows."""

    values: Tensor  # [batch, channels, time]: a straight line across each gap, and 0 after the window's end
    seen: Tensor  # [batch, channels, time]
    inside: Tensor  # [batch, time]


def visible(values: Tensor, lengths: Tensor, masks: Tensor | None = None) -> Visible:
    """Drop what is missing (NaN), masked or past `lengths`. This comes first, so that no filter can leak it."""
    size = values.shape[2]
    time = torch.arange(size, device=values.device)
    inside = time < lengths[:, None]
    seen = inside[:, None] & ~values.isnan()
    seen = seen if masks is None else seen & ~masks.bool()
    known = torch.where(seen, values, 0)
    before = torch.where(seen, time, -1).cummax(2).values
    after = torch.where(seen, time, size).flip(2).cummin(2).values.flip(2)
    before, after = torch.where(before < 0, after, before), torch.where(after == size, before, after)
    left, right = (known.gather(2, index.clamp(0, size - 1)) for index in (before, after))
    filled = left + (right - left) * ((time - before) / (after - before).clamp(min=1))
    return Visible(filled * inside[:, None], seen, inside)
