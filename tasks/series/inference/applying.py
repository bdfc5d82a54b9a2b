"""Running a model over windows, from files or from arrays."""

import warnings
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from samestep.readers.series.signal.recording import Array
from samestep.readers.series.signal.windows import Windows
from samestep.tasks.series.config import ModelConfig
from samestep.tasks.series.data import WindowDataset
from samestep.tasks.series.evaluation.metrics import by_recording
from samestep.tasks.series.inference.new_data import array_windows, differences
from samestep.utils.errors import UserError

Function = Callable[[Tensor, Tensor], Tensor]  # from values and lengths to a row for each window
Per = Literal["recording", "window"]


@torch.no_grad()
def over_windows(function: Function, config: ModelConfig, windows: Windows, batch_size: int = 64) -> Array:
    """[windows, outputs]"""
    examples, order = WindowDataset(windows, config), np.argsort(windows.lengths, kind="stable")
    batches = (examples.batch(indices.tolist()) for indices in torch.from_numpy(order).split(batch_size))
    rows = torch.cat([function(batch["values"], batch["lengths"]).float().cpu() for batch in batches])
    return np.asarray(rows.numpy()[np.argsort(order)])


def over_arrays(
    function: Function, config: ModelConfig, data: Any, per: Per, rate: float | None, preprocess: bool
) -> Array:
    """[batch, outputs], or [batch, windows, outputs] with NaN for an empty window. One recording has no batch."""
    if per not in ("recording", "window"):
        raise UserError(f"per must be 'recording' or 'window', not {per!r}.")
    data = data.detach().cpu() if isinstance(data, Tensor) else np.asarray(data)
    windows = array_windows(config, data[None] if data.ndim == 2 else data, rate, preprocess)
    for difference in differences(config, windows.recordings):
        warnings.warn(difference, stacklevel=3)
    rows = over_windows(function, config, windows)
    if per == "recording":
        found = by_recording(rows, windows.owners).astype(rows.dtype)
    else:
        places = windows.starts // (windows.stride or 1)
        found = np.full((len(windows.recordings), places.max() + 1, rows.shape[1]), np.nan, rows.dtype)
        found[windows.owners, places] = rows
    return np.asarray(found[0] if data.ndim == 2 else found)
