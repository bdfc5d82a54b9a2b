"""The sampling rate and the gaps of a recording, from its time column."""

import math
import re
from collections.abc import Sequence
from statistics import median_low
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from samestep.readers.series.signal.recording import Array, Gap, Recording

# Seconds in a unit, by the words of a column's name.
_UNITS = {
    r"ns|nanos?(ec(ond)?s?)?": 1e-9,
    r"us|[µμ]s|usecs?|micros?(ec(ond)?s?)?": 1e-6,
    r"t?ms|msecs?|millis?(ec(ond)?s?)?": 1e-3,
    r"s|t?secs?|seconds?": 1.0,
    r"mins?|minutes?": 60.0,
    r"h|hours?": 3600.0,
    r"days?": 86400.0,
}
_COUNTS = re.compile(r"\b(index|idx|samples?|frames?|rows?|steps?|n|i|unnamed|counter|epoch)\b")
_GAP = 4.5  # times the longest usual step: a weekend among working days, or a lost sample or two, is no gap
_CATCHING_UP = 64  # samples, within which a late packet's clock is back on time
_SAME_RATE = 0.02
_LATEST, _FINEST = 1e20, 1e-20  # in any unit: beyond these, a reading or a step is damage


class Timing(NamedTuple):
    rate: float | None = None  # rounded to what the recorder was probably set to
    drift: float = 1.0
    gaps: tuple[Gap, ...] = ()


def seconds_in_unit(name: str, clock: Array) -> float | None:
    """By the column's name, by the size of a Unix time, or because steps below 1 are seconds. Else None."""
    words = " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-zµμ]+", name)).lower()
    for spellings, seconds in _UNITS.items():
        if re.search(rf"\b({spellings})\b", words):
            return seconds
    known = clock[np.abs(clock) < _LATEST]
    if len(known) < 2:
        return None
    for seconds in (1.0, 1e-3, 1e-6, 1e-9):
        if 6e8 < known[0] * seconds < 4e9:  # the years 1989 to 2096
            return seconds
    return 1.0 if np.median(np.diff(known)) < 1 and (known % 1).any() and not _COUNTS.search(words) else None


def times_of_day(column: Any) -> Array | None:
    """The seconds in texts such as 14:05:09.25, whatever date is written with them."""
    pattern = r"(?P<h>\d\d?):(?P<m>\d\d):(?P<s>\d\d(?:\.\d+)?)"
    try:
        parts = pc.extract_regex(pc.replace_substring(pc.cast(column, pa.string()), ",", "."), pattern)
    except pa.ArrowException:
        return None
    hours, minutes, seconds = (pc.cast(pc.struct_field(parts, name), pa.float64()).to_numpy() for name in "hms")
    return np.asarray(3600 * hours + 60 * minutes + seconds)


def timing(clock: Array, unit: float | None) -> Timing:
    """A clock may jitter, tick more slowly than the samples come, stamp whole packets, or start again."""
    ticks = np.flatnonzero(np.abs(clock) < _LATEST)
    ticks = ticks[np.diff(clock[ticks], prepend=-np.inf) != 0]  # the samples at which it shows a new time
    times = clock[ticks] - clock[ticks[:1]]
    steps, samples = np.diff(times), np.diff(ticks)
    if len(steps) > 2 and np.median(samples) > 1:  # the recording began somewhere within the first tick
        ticks, times, steps, samples = ticks[1:], times[1:], steps[1:], samples[1:]
    forward = steps[steps > _FINEST]
    if not len(forward):
        return Timing()
    rare = min(max(3, len(forward) // 100), len(forward) // 2)
    limit = _GAP * np.partition(forward, -1 - rare)[-1 - rare]
    usual = np.abs(steps) <= limit
    period = steps[usual & (steps > 0)].sum() / samples[usual & (steps > 0)].sum()
    is_even = np.median(np.abs(forward - np.median(forward))) <= np.median(forward) / 2
    if not is_even and not (unit and period * unit < 0.2):  # times of occurrences, and not of sampling
        return Timing()

    lag = times - ticks * period
    jumps = [at for at in np.flatnonzero(steps > limit) if _lasting_rise(lag, int(at) + 1) > limit / 2]
    elapsed = np.ones(len(steps), bool)
    elapsed[jumps] = False
    elapsed[steps < -min(limit, 2 * np.median(forward))] = False
    period = steps[elapsed].sum() / samples[elapsed].sum()
    if period <= 0:
        return Timing()
    lost = np.cumsum(steps[jumps] / period - samples[jumps])
    gaps = tuple(Gap(int(ticks[at + 1]), float(count)) for at, count in zip(jumps, lost, strict=True))
    if unit is None:
        return Timing(gaps=gaps)
    # Times are rounded or late by up to about a step's spread, which a short recording cannot average out.
    rate = _nominal(1 / (period * unit), float(np.std(steps[elapsed]) * 2 / steps[elapsed].sum()))
    return Timing(rate, float(rate * period * unit), gaps)


def same_rate(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_SAME_RATE)


def usual_rate(recordings: Sequence[Recording]) -> float | None:
    rates = [each.rate for each in recordings if each.rate]
    return median_low(rates) if rates else None


def _lasting_rise(lag: Array, at: int) -> float:
    return float(lag[at : at + _CATCHING_UP].min() - lag[max(0, at - _CATCHING_UP) : at].min())


def _nominal(measured: float, error: float) -> float:
    """256 for 256.02: the roundest number that the measurement allows."""
    candidates = [2.0 ** round(math.log2(measured)), *(float(f"{measured:.{digits}g}") for digits in range(1, 5))]
    tolerance = min(max(6e-4, error), _SAME_RATE / 2)
    return next(each for each in candidates if math.isclose(each, measured, rel_tol=tolerance))
