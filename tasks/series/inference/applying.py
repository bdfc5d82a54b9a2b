"""Running a model over new files or arrays, which are cut as in training and compared with the training data."""

import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from samestep.engine.toolkit import all_gather_objects
from samestep.readers.series.options import NewDataOptions, WindowOptions
from samestep.readers.series.preparing import Reading, resampling_to
from samestep.readers.series.reader import read_recordings
from samestep.readers.series.signal.clock import same_rate
from samestep.readers.series.signal.preprocessing import SignalProcessing
from samestep.readers.series.signal.recording import Array, Recording, Signal
from samestep.readers.series.signal.windows import Windows, settle_window
from samestep.tasks.series.config import ModelConfig
from samestep.tasks.series.data import WindowDataset
from samestep.tasks.series.evaluation.metrics import by_recording
from samestep.tasks.series.signals import moments
from samestep.tasks.series.units import other_units
from samestep.utils.errors import UserError
from samestep.utils.progress import Progress
from samestep.utils.text.phrases import counted
from samestep.utils.text.terminal import say

Function = Callable[[Tensor, Tensor], Tensor]  # from values and lengths to a row for each window
Per = Literal["recording", "window"]
_OTHER_LEVEL = 8  # standard deviations of the training data
_COMPARED = 16  # of a file's recordings


@torch.no_grad()
def over_windows(
    function: Function,
    config: ModelConfig,
    windows: Windows,
    batch_size: int = 64,
    accelerator: Accelerator | None = None,
    progress: Progress | None = None,
) -> Array:
    """[windows, outputs]. With an `accelerator`, all processes call this, and each takes some of the batches."""
    examples, order = WindowDataset(windows, config), np.argsort(windows.lengths, kind="stable")
    rank, ranks = (accelerator.process_index, accelerator.num_processes) if accelerator else (0, 1)
    parts = {}
    for number, indices in enumerate(torch.from_numpy(order).split(batch_size)):
        if number % ranks == rank:
            batch = examples.batch(indices.tolist())
            parts[number] = function(batch["values"], batch["lengths"]).float().cpu()
        if progress:
            progress.advance(len(indices))
    for theirs in all_gather_objects(accelerator, parts) if accelerator else ():
        parts |= theirs
    rows = torch.cat([parts[number] for number in sorted(parts)])
    return np.asarray(rows.numpy()[np.argsort(order)])


def over_arrays(
    function: Function,
    config: ModelConfig,
    data: Any,
    per: Per,
    rate: float | None,
    preprocess: bool,
    scale: float | None,
) -> Array:
    """[batch, outputs], or [batch, windows, outputs] with NaN for an empty window. One recording has no batch."""
    if per not in ("recording", "window"):
        raise UserError(f"per must be 'recording' or 'window', not {per!r}.")
    data = data.detach().cpu() if isinstance(data, Tensor) else np.asarray(data)
    if scale is not None and not 0 < scale < np.inf:
        raise UserError(f"scale must be a number above 0, not {scale!r}.")
    batch = np.asarray(data[None] if data.ndim == 2 else data, np.float32) * np.float32(scale or 1)
    windows = array_windows(config, batch, rate, preprocess)
    if scale != 1 and (refusal := other_units(config, windows, "scale=")):
        raise UserError(refusal)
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
    options, reading = replace(options, targets="none", **events), Reading(config.preprocessing, rate=config.rate)
    found = read_recordings(paths, options, "test", config.channels, "the model", config.selected, reading)
    windows = _cut(config, found.recordings, options)
    if options.scale != 1 and (refusal := other_units(config, windows)):
        raise UserError(refusal)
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
    if rate is not None and not 0 < rate < np.inf:
        raise UserError(f"rate is in Hz and must be above 0, not {rate!r}.")
    filters = config.preprocessing if preprocess else SignalProcessing()
    recordings = []
    for index, each in enumerate(values):
        recording = Recording(Signal(each, "ct"), config.channels, "the array", str(index), rate=rate or filters.rate)
        processing = filters if filters.resample else resampling_to(config.rate, filters, recording)
        if processing.steps:
            recording.signal = Signal(processing.apply(each, config.channels, recording.rate), "ct")
            recording.rate = processing.resample or recording.rate
        recording.survey()
        recordings.append(recording)
    return _cut(config, recordings, WindowOptions())


def differences(config: ModelConfig, recordings: Sequence[Recording]) -> list[str]:
    """Ways in which these are unlike the training data, and which the model's output would not show."""
    found, rate = [], config.rate
    if other := next((each for each in recordings if rate and each.rate and not same_rate(each.rate, rate)), None):
        found.append(
            f"{other.file} is sampled at {other.rate:g} Hz, and the model at {rate:g}, and it is not resampled."
        )
    files = defaultdict(list)
    for each in recordings:
        files[each.file].append(each)
    if unlike := {file: cause for file, own in files.items() if (cause := _other_offset(config, own))}:
        file, cause = next(iter(unlike.items()))
        others = f" (and {counted(len(unlike) - 1, 'more file')})" if len(unlike) > 1 else ""
        found.append(f"{file}{others}: {cause}. If the units differ, convert them, or the results mean little.")
    return found


def _other_offset(config: ModelConfig, recordings: Sequence[Recording]) -> str | None:
    """By the median channel. Of a file's many epochs, a few that are evenly spaced show it."""
    mean = np.array(moments(recordings[:: 1 + len(recordings) // _COMPARED])[0])
    shift = float(np.median(np.abs(mean - config.mean) / config.std))
    return f"the values lie {shift:,.0f} standard deviations from the training mean" if shift > _OTHER_LEVEL else None


def _cut(config: ModelConfig, recordings: Sequence[Recording], cutting: WindowOptions) -> Windows:
    """Where each stretch of one class was a window, new data gets windows of their usual length."""
    window = config.stretch if cutting.window is None and config.stretch and not config.window else cutting.window
    return Windows(recordings, *settle_window(config.cutting(window, cutting.stride), recordings))
