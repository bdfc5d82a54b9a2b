"""Windows over recordings. A window is a recording's number and a start: no sample is copied until one is read."""

from collections.abc import Sequence

import numpy as np
import xxhash

from samestep.readers.series.options import WindowOptions, in_seconds
from samestep.readers.series.signal.clock import same_rate, usual_rate
from samestep.readers.series.signal.recording import Array, Recording
from samestep.utils.errors import UserError
from samestep.utils.text.phrases import counted

_LONGEST_WHOLE, _USUAL_WINDOW = 3000, 512


def settle_window(options: WindowOptions, recordings: Sequence[Recording], epochs: bool = False) -> tuple[int, int]:
    """The window and the stride in samples; both are 0 where each recording is one window, as `epochs` usually are."""
    window, stride = _samples("window", options.window, recordings), _samples("stride", options.stride, recordings)
    if window is None:
        window = _USUAL_WINDOW if not epochs and max(each.length for each in recordings) > _LONGEST_WHOLE else 0
    if stride and not window:
        raise UserError("--stride needs a --window: as it is, each recording is one window.")
    return window, stride or window


def without_remnants(recordings: list[Recording], window: int, notes: list[str]) -> list[Recording]:
    """What gaps and bad spans leave of a long recording is no example unless it fills a window."""
    long = {(each.file, each.id, each.label) for each in recordings if each.length >= window}
    kept = [
        each
        for each in recordings
        if each.length >= window or not (each.gaps or each.rejected) or (each.file, each.id, each.label) not in long
    ]
    if count := len(recordings) - len(kept):
        notes.append(f"{counted(count, 'piece')} between gaps or bad spans left out, as shorter than a window.")
    return kept


def _samples(name: str, length: int | str | None, recordings: Sequence[Recording]) -> int | None:
    seconds, rate = in_seconds(length), usual_rate(recordings)
    if seconds is None:
        return None if length is None else int(length)
    if rate is None:
        cause = f"--{name} {length} needs the sampling rate, which {recordings[0].file} does not give"
        raise UserError(f"{cause}. Give it with --rate HZ, or count samples.")
    if other := next((each for each in recordings if each.rate and not same_rate(each.rate, rate)), None):
        cause = f"{other.file} is sampled at {other.rate:g} Hz and others at {rate:g}"
        raise UserError(f"--{name} {length} needs one sampling rate, and {cause}. Train with --resample {rate:g}.")
    if not round(seconds * rate):
        raise UserError(f"--{name} {length} is shorter than a sample at {rate:g} Hz. Lengthen it.")
    return round(seconds * rate)


class Windows:
    """A recording that is shorter than the window is one short window. Windows without any value are left out."""

    def __init__(self, recordings: Sequence[Recording], window: int, stride: int) -> None:
        self.recordings, self.window, self.stride = list(recordings), window, stride
        starts = [self._starts(each) for each in recordings]
        self.starts = np.concatenate([np.zeros(0, int), *starts])
        self.owners = np.repeat(np.arange(len(starts)), np.array([len(each) for each in starts], int))
        sizes = [min(window or each.length, each.length) for each in recordings]
        self.lengths = np.array(sizes, int)[self.owners]

    def __len__(self) -> int:
        return len(self.starts)

    def recording(self, index: int) -> Recording:
        return self.recordings[int(self.owners[index])]

    def read(self, index: int) -> Array:
        """[channels, time], with NaN where a value is missing."""
        start = int(self.starts[index])
        return self.recording(index).signal.read(start, start + int(self.lengths[index]))

    @property
    def fingerprint(self) -> str:
        described = [(each.digest, each.label) for each in self.recordings]
        return xxhash.xxh3_64_hexdigest(repr((described, self.window, self.stride)).encode())

    def _starts(self, recording: Recording) -> Array:
        if not 0 < self.window < recording.length:
            return np.zeros(1, int)
        starts = np.arange(0, recording.length - self.window + 1, self.stride)
        if min(recording.missing) < self.window:
            return starts
        filled = np.flatnonzero(np.concatenate([~np.isnan(block).all(0) for block in recording.signal.blocks()]))
        kept = starts[np.searchsorted(filled, starts + self.window) > np.searchsorted(filled, starts)]
        return kept if len(kept) else np.minimum(filled[:1], recording.length - self.window)
