"""Running a model over new files or arrays, which are cut as in training and compared with the training data."""

import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from samestep.readers.series.options import NewDataOptions, WindowOptions
from samestep.readers.series.preparing import Reading
from samestep.readers.series.reader import read_recordings
from samestep.readers.series.signal.clock import same_rate
from samestep.readers.series.signal.recording import Array, Recording, Signal, counted
from samestep.readers.series.signal.windows import Windows, settle_window
from samestep.tasks.series.config import ModelConfig
from samestep.tasks.series.data import WindowDataset
from samestep.tasks.series.evaluation.metrics import by_recording
from samestep.tasks.series.signals import moments
from samestep.utils.errors import UserError
from samestep.utils.terminal import say

Function = Callable[[Tensor, Tensor], Tensor]  # from values and lengths to a row for each window
Per = Literal["recording", "window"]
_OTHER_UNITS = 8  # times larger or smaller: below the 9.8 of g and m/s², and above what differs between people
_OTHER_LEVEL = 8  # standard deviations of the training data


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


def read_windows(config: ModelConfig, paths: Sequence[str], options: NewDataOptions) -> Windows:
    """With the model's channels and preprocessing, and never cut by their labels. Notes go to standard error.

    A model of epochs gets epochs. Events that last, such as sleep stages, are labels, and are read only on request.
    """
    events = config.events.unless_given(options) if config.events.window else {}
    options, reading = replace(options, targets="none", **events), Reading(config.preprocessing)
    found = read_recordings(paths, options, "test", config.channels, "the model", config.selected, reading)
    windows = _cut(config, found.recordings, options)
    warnings = [f"warning: {each}" for each in differences(config, found.recordings)]
    if 0 < 2 * config.bank_length < (longest := windows.lengths.max()):
        cause = f"a window has {longest:,} samples, and none in training had over {config.bank_length:,}"
        warnings.append(f"warning: {cause}. Set --window.")
    for line in (*found.notes, *warnings, *(f"left out: {problem}" for problem in found.skipped)):
        say(line, file=sys.stderr)
    return windows


def array_windows(config: ModelConfig, data: Any, rate: float | None, preprocess: bool) -> Windows:
    """`data` is [recordings, channels, time], at `rate` or else at that of the training files."""
    values = np.asarray(data, np.float32)
    if values.ndim != 3 or values.shape[1] != len(config.channels) or not values.size:
        wanted = f"[batch, {len(config.channels)} channels, time]"
        raise UserError(f"The model takes {wanted}, or one such recording, not {list(values.shape)}.")
    recordings = []
    for index, each in enumerate(values):
        own_rate = rate
        if preprocess and config.preprocessing.steps:
            each, own_rate = (
                config.preprocessing.apply(each, config.channels, rate),
                config.preprocessing.resample or rate,
            )
        recordings.append(Recording(Signal(each, "ct"), config.channels, "the array", str(index), rate=own_rate))
        recordings[-1].survey()
    return _cut(config, recordings, WindowOptions())


def differences(config: ModelConfig, recordings: Sequence[Recording]) -> list[str]:
    """Ways in which these are unlike the training data, and which the model's output would not show."""
    found, rate = [], config.rate
    if other := next((each for each in recordings if rate and each.rate and not same_rate(each.rate, rate)), None):
        found.append(
            f"{other.file} is sampled at {other.rate:g} Hz, and the model at {rate:g}, so its results mean little. "
            "A model that is trained with --resample takes any sampling rate."
        )
    files = defaultdict(list)
    for each in recordings:
        files[each.file].append(each)
    if unlike := {file: cause for file, own in files.items() if (cause := _other_scale(config, own))}:
        file, cause = next(iter(unlike.items()))
        others = f" (and {counted(len(unlike) - 1, 'more file')})" if len(unlike) > 1 else ""
        found.append(f"{file}{others}: {cause}. If the units differ, convert them, or the results mean little.")
    return found


def _other_scale(config: ModelConfig, recordings: Sequence[Recording]) -> str | None:
    """By the median channel. Units scale the root mean square, which a quiet recording keeps if it has an offset."""
    mean, std = map(np.array, moments(recordings))
    ratio = float(np.median(np.hypot(mean, std) / np.hypot(config.mean, config.std)))
    if not 1 / _OTHER_UNITS < ratio < _OTHER_UNITS:
        factor = float(f"{max(ratio, 1 / ratio):.2g}")
        size = f"{factor:,.0f} times {'larger' if ratio > 1 else 'smaller'}"
        return f"the values are about {size} than in training"
    shift = float(np.median(np.abs(mean - config.mean) / config.std))
    return f"the values lie {shift:,.0f} standard deviations from the training mean" if shift > _OTHER_LEVEL else None


def _cut(config: ModelConfig, recordings: Sequence[Recording], cutting: WindowOptions) -> Windows:
    """Where each stretch of one class was a window, new data gets windows of their usual length."""
    window = config.stretch if cutting.window is None and config.stretch and not config.window else cutting.window
    return Windows(recordings, *settle_window(config.cutting(window, cutting.stride), recordings))
