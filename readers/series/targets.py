"""Labels that are numbers to regress on, and not classes."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from samestep.readers.series.signal.recording import Array, Recording
from samestep.readers.series.signal.windows import Windows
from samestep.utils.errors import BadExample, UserError

# A parser gives a target that changes over time as one more channel, so that it is cached and cut with the samples.
TARGET = "\0target"
_FRACTION = re.compile(r"[-+]?\d*[.,]\d+(e[-+]?\d+)?")
_USUAL_CLASSES = 10  # up to so many integers are classes, which needs no remark


def are_targets(labels: Sequence[str | None]) -> bool:
    """Fractions that seldom repeat are values to regress on. A few that do, such as speeds, are classes."""
    distinct = set(filter(None, labels))
    fractions = sum(bool(_FRACTION.fullmatch(label)) for label in distinct)
    return fractions > len(distinct) / 2 and len(distinct) > min(100, max(4, len(labels) / 2))


def holds_targets(recordings: Sequence[Recording]) -> bool:
    """A subject's score counts once, however many recordings repeat it."""
    owned = {(each.group or (each.file, each.id), each.label) for each in recordings}
    return any(each.regression for each in recordings) or are_targets([label for _, label in owned])


def note_choice(recordings: Sequence[Recording], as_targets: bool) -> list[str]:
    """For labels that could be taken either way."""
    if as_targets:
        return ["The labels are numbers to predict, so the model is a regressor. For classes: --targets classes."]
    values = [number(label) for label in {each.label for each in recordings} if label]
    if any(map(math.isnan, values)) or (len(values) <= _USUAL_CLASSES and all(map(float.is_integer, values))):
        return []
    return [f"The labels are {len(values):,} numbers, and each is a class. For a regressor: --targets numbers."]


def number(label: str | None) -> float:
    """NaN for anything but a finite number."""
    try:
        value = float((label or "").replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return math.nan
    return value if math.isfinite(value) else math.nan


def target_column(labels: Array) -> Array | None:
    """A target for each row. Those between two that have one, as with a slower sensor, are interpolated."""
    values = np.array([number(label) for label in labels])
    known = np.flatnonzero(~np.isnan(values))
    return np.interp(np.arange(len(values)), known, values[known]).astype(np.float32) if len(known) else None


def set_targets_apart(recording: Recording) -> None:
    """Take TARGET out of the channels, before anything can read it as an input."""
    if recording.channels[-1] == TARGET:
        *inputs, last = recording.signal.columns or range(len(recording.channels))
        recording.targets = replace(recording.signal, columns=(last,))
        recording.signal, recording.channels = replace(recording.signal, columns=tuple(inputs)), recording.channels[:-1]
        recording.label = repr(float(recording.targets.read().mean(dtype=float)))


def keep_numbers(recordings: Sequence[Recording]) -> tuple[list[Recording], list[BadExample]]:
    """The recordings that have a target, marked so, and the faults of the others."""
    kept, bad = [], []
    for each in recordings:
        if not math.isnan(number(each.label)):
            kept.append(replace(each, regression=True))
        elif each.label:
            bad.append(each.problem(f"has the target '{each.label[:20]}', which is not a number"))
        elif each.offset is None:
            bad.append(each.problem("has no target"))
    return kept, bad


def describe_targets(windows: Windows) -> str:
    targets = window_targets(windows)
    varying = " (each the mean over its window)" if any(each.targets for each in windows.recordings) else ""
    return f"targets from {targets.min():.4g} to {targets.max():.4g}{varying}"


def window_targets(windows: Windows) -> Array:
    """A target that changes over time is averaged over each window."""
    targets = np.array([number(each.label) for each in windows.recordings], float)[windows.owners]
    for owner, recording in enumerate(windows.recordings):
        if recording.targets is not None:
            own = slice(*np.searchsorted(windows.owners, [owner, owner + 1]))
            sums = np.r_[0, recording.targets.read()[0].cumsum(dtype=float)]
            # In the targets' own samples, since the recording may have been resampled.
            edges = np.stack([windows.starts[own], windows.starts[own] + windows.lengths[own]])
            edges = edges * ((len(sums) - 1) / recording.length)
            before, after = np.interp(edges, np.arange(len(sums)), sums)
            targets[own] = (after - before) / (edges[1] - edges[0])
    return targets


def target_moments(train: Windows) -> tuple[float, float]:
    targets = window_targets(train)
    if not np.ptp(targets):
        raise UserError(f"All training data has the target {targets[0]:g}. Check the labels, and --window.")
    return float(targets.mean()), float(targets.std())
