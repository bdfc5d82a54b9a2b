"""Near copies: a recording again in other units, rounded, with a little noise, or cut at other places.

As in audio fingerprinting, the spacings of a few peaks in a row make a key, and equal keys propose a pair and a lag.
The samples then decide.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from samestep.readers.series.signal.cache import remembered
from samestep.readers.series.signal.recording import Array, Recording

_PEAKS = 12  # in a key
_TRIES = 3  # proposals for each recording
_SHORTEST, _ENOUGH, _COMPARED = 32, 512, 1024  # samples that two recordings share
_MISMATCH = 0.15  # one minus the correlation of their steps
_CLOSER = 10  # times, than a rhythm is to its own later self, or a shape to other examples of it
_PEERS = 16


def near_copies(recordings: Sequence[Recording]) -> dict[str, str]:
    """For the digest of each that has a copy in another recording, a digest that all of those copies share."""
    if len({(each.file, each.id) for each in recordings}) < 2:
        return {}
    key = ("copies", [(each.digest, each.file, each.id) for each in recordings])
    values = sum(each.length * len(each.channels) + 2000 for each in recordings)  # each has a cost of its own too
    return dict(remembered(key, values, lambda: _families(recordings)))


def _families(recordings: Sequence[Recording]) -> dict[str, str]:
    from scipy.cluster.hierarchy import DisjointSet

    families, tries = DisjointSet(), Counter[int]()
    peers = [recordings[index] for index in np.unique(np.linspace(0, len(recordings) - 1, _PEERS).astype(int))]
    for first, second, at, lag in _proposals(recordings):
        one, other = recordings[first], recordings[second]
        tries.update((first, second))
        if min(tries[first], tries[second]) <= _TRIES and _is_copy(one, other, at, lag, peers):
            families.add(one.digest)
            families.add(other.digest)
            families.merge(one.digest, other.digest)
    return {digest: least for family in families.subsets() for least in [min(family)] for digest in family}


def _proposals(recordings: Sequence[Recording]) -> Iterator[list[int]]:
    """Two recordings, a place in the first, and how much later it is in the second. Those with most keys come first."""
    found = [_keys(each) for each in recordings]
    keys, places = (np.concatenate(each) for each in zip(*found, strict=True))
    owners = np.repeat(np.arange(len(found)), [len(own) for own, _ in found])
    numbers: dict[tuple[str, str], int] = {}
    wholes = np.array([numbers.setdefault((each.file, each.id), len(numbers)) for each in recordings])
    order = np.argsort(keys, kind="stable")
    one, other = order[:-1], order[1:]
    shared = (keys[one] == keys[other]) & (wholes[owners[one]] != wholes[owners[other]])
    one, other = one[shared], other[shared]
    rows = np.stack([owners[one], owners[other], places[one], places[other] - places[one]], 1)
    _, firsts, votes = np.unique(rows[:, [0, 1, 3]], axis=0, return_index=True, return_counts=True)
    yield from rows[firsts[np.argsort(-votes, kind="stable")]].tolist()


def _keys(recording: Recording) -> tuple[Array, Array]:
    """Of the first and the last channel, since one may be broken. Neither a gain nor an offset changes them."""
    keys, places = [], []
    columns = recording.signal.columns or range(len(recording.channels))
    for column in {columns[0], columns[-1]}:
        values = np.nan_to_num(np.asarray(recording.signal.view()[column], np.float32), posinf=0, neginf=0)
        if len(values) < _SHORTEST:
            continue
        steps = np.diff(values)
        middle = steps[2:-2]
        is_peak = (middle > steps[:-4]) & (middle > steps[1:-3]) & (middle >= steps[3:-1]) & (middle >= steps[4:])
        peaks = np.flatnonzero(is_peak)
        # A short or smooth recording has few peaks, so where its extremes lie is a key too.
        keys.append(
            _hashed(np.array([[len(values), values.argmax(), values.argmin(), steps.argmax(), steps.argmin()]]))
        )
        places.append(np.zeros(1, int))
        if len(peaks) >= _PEAKS:
            own = _hashed(sliding_window_view(np.diff(peaks), _PEAKS - 1))
            kept = (own >> 32) % (1 if len(values) < 1 << 14 else 8 if len(values) < 1 << 20 else 64) == 0
            keys.append(own[kept])
            places.append(peaks[: len(own)][kept])
    return np.concatenate([np.zeros(0, np.uint64), *keys]), np.concatenate([np.zeros(0, int), *places])


def _hashed(rows: Array) -> Array:
    hashes = np.zeros(len(rows), np.uint64)
    for column in rows.T:
        hashes += column.astype(np.uint64)
        hashes *= np.uint64(0x9E3779B97F4A7C15)
    return hashes


def _is_copy(one: Recording, other: Recording, at: int, lag: int, peers: Sequence[Recording]) -> bool:
    first, last = max(0, -lag), min(one.length, other.length - lag)
    if last - first < max(_SHORTEST, min(_ENOUGH, min(one.length, other.length) // 2)):
        return False
    start = max(first, min(at, last - _COMPARED))
    stop = min(last, start + _COMPARED)
    own, steps = _steps(one, start, stop), _steps(other, start + lag, stop + lag)
    mismatch = _mismatch(own, steps)
    if mismatch > _MISMATCH:
        return False
    shifts = range(6, min(70, own.shape[1] // 2))
    by_rhythm = min(_mismatch(own[:, shift:], steps[:, :-shift]) for shift in shifts)
    others = [each for each in peers if each is not one and each is not other and each.length >= stop]
    by_shape = sorted(_mismatch(own, _steps(each, start, stop)) for each in others)
    # The closest peers may be further copies.
    return _CLOSER * mismatch < min([by_rhythm, *by_shape[2:3]])


def _steps(recording: Recording, start: int, stop: int) -> Array:
    """Large steps are clipped: two heartbeats share their spike, and only copies share what lies between spikes."""
    steps = np.nan_to_num(np.diff(recording.signal.read(start, stop).astype(np.float64)))
    limit = np.quantile(np.abs(steps), 0.75, axis=1, keepdims=True)
    return np.asarray(steps.clip(-limit, limit))


def _mismatch(one: Array, other: Array) -> float:
    """Of the median channel that varies in both. A channel that only climbs, as a counter does, says nothing."""
    one, other = one - one.mean(1, keepdims=True), other - other.mean(1, keepdims=True)
    norms = np.sqrt((one**2).sum(1) * (other**2).sum(1))
    varies = norms > 0
    return float(np.median(1 - (one * other).sum(1)[varies] / norms[varies])) if varies.any() else 1.0
