"""Recordings that a saved model is applied to: cut as in training, and compared with the training data."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from samestep.readers.series.options import RecordingOptions, WindowOptions
from samestep.readers.series.recording import Recording, Signal, counted
from samestep.readers.series.signal.windows import Windows, settle_window
from samestep.readers.series.tables.clock import same_rate
from samestep.tasks.series.config import Card
from samestep.tasks.series.inheritance import read_for_model
from samestep.tasks.series.signals import moments
from samestep.utils.errors import UserError

_OTHER_UNITS = 8  # times larger or smaller: below the 9.8 of g and m/s², and above what differs between people
_OTHER_LEVEL = 8  # standard deviations of the training data


def read_windows(card: Card, paths: Sequence[str], options: RecordingOptions, cutting: WindowOptions) -> Windows:
    """Notes and warnings go to standard error."""
    found = read_for_model(card, paths, options)
    windows = _cut(card, found.recordings, cutting)
    warnings = [f"warning: {each}" for each in differences(card, found.recordings)]
    if 0 < 2 * card.bank_length < (longest := windows.lengths.max()):
        cause = f"a window has {longest:,} samples, and none in training had over {card.bank_length:,}"
        warnings.append(f"warning: {cause}. Set --window.")
    for line in (*found.notes, *warnings, *(f"left out: {problem}" for problem in found.skipped)):
        print(line, file=sys.stderr)
    return windows


def array_windows(card: Card, data: Any, rate: float | None, preprocess: bool) -> Windows:
    """`data` is [recordings, channels, time], at `rate` or else at that of the training files."""
    values = np.asarray(data, np.float32)
    if values.ndim != 3 or values.shape[1] != len(card.channels) or not values.size:
        wanted = f"[batch, {len(card.channels)} channels, time]"
        raise UserError(f"The model takes {wanted}, or one such recording, not {list(values.shape)}.")
    recordings = []
    for index, each in enumerate(values):
        own_rate = rate
        if preprocess and card.preprocessing.steps:
            each, own_rate = card.preprocessing.apply(each, card.channels, rate), card.preprocessing.resample or rate
        recordings.append(Recording(Signal(each, "ct"), card.channels, "the array", str(index), rate=own_rate))
        recordings[-1].survey()
    return _cut(card, recordings, WindowOptions())


def differences(card: Card, recordings: Sequence[Recording]) -> list[str]:
    """Ways in which these are unlike the training data, and which the model's output would not show."""
    found, rate = [], card.rate
    if other := next((each for each in recordings if rate and each.rate and not same_rate(each.rate, rate)), None):
        found.append(
            f"{other.file} is sampled at {other.rate:g} Hz, and the model at {rate:g}, so its results mean little. "
            "A model that is trained with --resample takes any sampling rate."
        )
    files = defaultdict(list)
    for each in recordings:
        files[each.file].append(each)
    if unlike := {file: cause for file, own in files.items() if (cause := _other_scale(card, own))}:
        file, cause = next(iter(unlike.items()))
        others = f" (and {counted(len(unlike) - 1, 'more file')})" if len(unlike) > 1 else ""
        found.append(f"{file}{others}: {cause}. If the units differ, convert them, or the results mean little.")
    return found


def usual_stretch(recordings: Sequence[Recording]) -> int:
    """For `Card.stretch`. Pieces between gaps are no such stretches, since they share their recording's class."""
    labels = defaultdict(set)
    for each in recordings:
        labels[each.file, each.id].add(None if each.targets else each.label)
    lengths = [each.length for each in recordings if len(labels[each.file, each.id]) > 1]
    return int(np.median(lengths)) if lengths else 0


def _other_scale(card: Card, recordings: Sequence[Recording]) -> str | None:
    """By the median channel. Units scale the root mean square, which a quiet recording keeps if it has an offset."""
    mean, std = map(np.array, moments(recordings))
    ratio = float(np.median(np.hypot(mean, std) / np.hypot(card.mean, card.std)))
    if not 1 / _OTHER_UNITS < ratio < _OTHER_UNITS:
        factor = float(f"{max(ratio, 1 / ratio):.2g}")
        size = f"{factor:,.0f} times {'larger' if ratio > 1 else 'smaller'}"
        return f"the values are about {size} than in training"
    shift = float(np.median(np.abs(mean - card.mean) / card.std))
    return f"the values lie {shift:,.0f} standard deviations from the training mean" if shift > _OTHER_LEVEL else None


def _cut(card: Card, recordings: Sequence[Recording], cutting: WindowOptions) -> Windows:
    """Where each stretch of one class was a window, new data gets windows of their usual length."""
    window = card.stretch if cutting.window is None and card.stretch and not card.window else cutting.window
    return Windows(recordings, *settle_window(card.cutting(window, cutting.stride), recordings))
