"""One recording, whose samples stay where they are: in memory or in a mapped file."""

import math
import re
import unicodedata
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from samestep.readers.io.mapping import map_array
from samestep.readers.io.versions import check_version, version_of
from samestep.readers.series.signal.preprocessing import SignalProcessing
from samestep.utils.errors import BadExample
from samestep.utils.outages import patiently
from samestep.utils.text.phrases import listed

Array = NDArray[Any]
_DASHES = ("-", "--", "\N{EN DASH}", "\N{EM DASH}")
MISSING = ("", "?", ".", *_DASHES, "na", "n/a", "n.a.", "nan", "null", "none", "#n/a", "<na>")
_BLOCK = 1 << 16


@dataclass(frozen=True)
class Signal:
    """A stretch of an array, or of an .npy file. `axes` names the array's axes: n, c and t, as in --axes."""

    source: Array | Path
    axes: str = "tc"
    item: int = 0
    start: int = 0
    stop: int | None = None
    columns: tuple[int, ...] | None = None
    gain: float = 1.0  # --scale
    version: int = field(default=0, repr=False, compare=False)  # of the file. A map would show any later change to it

    def __post_init__(self) -> None:
        if isinstance(self.source, Path) and not self.version:
            object.__setattr__(self, "version", version_of(self.source))

    def view(self) -> Array:
        """[channels, time], before `columns` and `gain` are applied. Nothing is copied."""
        if isinstance(array := self.source, Path):
            patiently(partial(check_version, array, self.version))
            array = _mapped(array, self.version)
        array = array[self.item] if self.axes[0] == "n" else array
        array = array.T if self.axes.endswith("tc") else np.atleast_2d(array)
        return array[:, self.start : self.stop]

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        """A float32 copy of these samples alone, with NaN wherever a value is missing or infinite."""
        part = self.view()[:, start:stop]
        with np.errstate(over="ignore"):
            values = np.array(part if self.columns is None else part[list(self.columns)], np.float32, order="C")
            if self.gain != 1:
                values *= self.gain
        values[~np.isfinite(values)] = np.nan
        return values

    def part(self, start: int, stop: int) -> "Signal":
        return replace(self, start=self.start + start, stop=self.start + stop)

    def blocks(self) -> Iterator[NDArray[np.float32]]:
        return (self.read(start, start + _BLOCK) for start in range(0, self.view().shape[1], _BLOCK))


@lru_cache(maxsize=64)  # each map holds a file open
def _mapped(path: Path, _version: int) -> Array:
    return map_array(path)


class Gap(NamedTuple):
    sample: int  # the first one after it
    lost: float  # how many samples would fit into this gap and all before it


class Annotation(NamedTuple):
    onset: float  # in samples, like the duration
    duration: float
    label: str

    def scaled(self, ratio: float) -> "Annotation":
        return Annotation(self.onset * ratio, self.duration * ratio, self.label)


@dataclass
class Recording:
    """A recording or one stretch of it: of one class, between two gaps, or around an event."""

    signal: Signal
    channels: tuple[str, ...]  # "0", "1" and so on where the file names none
    file: str
    id: str = ""  # empty where the file is the recording
    label: str | None = None
    group: str | None = None
    row: int | None = None
    offset: int | None = None  # where the stretch starts; None for a whole recording
    rate: float | None = None  # samples a second, where the file says
    regression: bool = False  # the file gives a number to predict, and no class
    targets: Signal | None = None  # that number over time, where it changes; `label` is then its mean
    # Set by `survey`:
    length: int = 0
    missing: tuple[int, ...] = ()
    digest: str = ""
    # These count samples from the start of the whole recording, as `offset` does:
    gaps: tuple[Gap, ...] = ()
    rejected: tuple[tuple[float, float], ...] = ()  # the spans that annotations mark as bad
    events: tuple[Annotation, ...] | None = None  # those of --events, until it is cut at them
    unused_events: tuple[str, ...] = ()  # the names of annotations that nobody asked for
    time_column: str | None = None  # if that gave the sampling rate
    drift: float = 1.0  # how long its clock takes for a second's worth of samples
    origin: str = ""  # once it is preprocessed: a digest of what went in, and of what was done
    family: str = ""  # shared with its near copies, where those have been looked for
    preprocessing: SignalProcessing | None = None  # what it has been through
    person: str | None = None  # as a column or the file's name suggests. A run decides whether that is its group.
    person_source: str = ""  # such as "the column subject"
    has_unit: bool = False  # the file states its unit

    @property
    def name(self) -> str:
        return self.file + (f"#{self.id}" if self.id else "") + ("" if self.offset is None else f"@{self.offset}")

    def seconds(self, sample: int = 0) -> float | None:
        """The time of one of its samples, from the start of the whole recording. Gaps count."""
        offset = self.offset or 0
        before = bisect_right(self.gaps, (offset, math.inf))
        lost = self.gaps[before - 1].lost if before else 0
        return (offset + lost + sample) * self.drift / self.rate if self.rate else None

    def in_samples(self, spans: Iterable[tuple[float, float, str]]) -> Iterator[tuple[float, float, str]]:
        """From onsets and durations in seconds, each with a text. What falls into a gap is left out."""
        scale, gaps = (self.rate or 0) / self.drift, [Gap(0, 0), *self.gaps]
        resumed = [gap.sample + gap.lost - 0.5 for gap in self.gaps]

        def place(seconds: float) -> tuple[float, bool]:
            before = bisect_right(resumed, seconds * scale)
            sample, end = (
                seconds * scale - gaps[before].lost,
                self.gaps[before].sample if before < len(resumed) else np.inf,
            )
            return min(sample, end), sample >= end

        for onset, duration, text in spans:
            if np.isfinite(onset):
                (start, in_gap), (stop, _) = place(onset), place(onset + (duration if 0 < duration < np.inf else 0))
                if stop > start or not in_gap:
                    yield start, stop - start, text

    def part(self, start: int, stop: int) -> "Recording":
        """A stretch, which shares the samples. It has not been surveyed."""
        offset, signal = (self.offset or 0) + start, self.signal.part(start, stop)
        part = replace(self, signal=signal, offset=offset, length=stop - start, digest="")
        if self.targets:
            scale = self.targets.view().shape[1] / self.length  # they are never resampled
            part.targets = self.targets.part(math.floor(start * scale), math.ceil(stop * scale - 1e-6))
            part.label = repr(float(part.targets.read().mean(dtype=float)))
        return part

    def survey(self) -> None:
        """One pass over the samples, for their number, their gaps and a digest of their content."""
        digest, missing = xxhash.xxh3_64(), np.zeros(len(self.channels), int)
        for block in self.signal.blocks():
            digest.update(block.tobytes())
            missing += np.isnan(block).sum(1)
        self.length, self.missing = self.signal.view().shape[1], tuple(missing.tolist())
        self.digest = digest.hexdigest()

    def problem(self, reason: str) -> BadExample:
        return BadExample(self.file, f"recording {self.id} {reason}" if self.id else reason, self.row)


@dataclass
class Found:
    """What reading gave: recordings, what was left out, and the choices made that the user should know of."""

    recordings: list[Recording] = field(default_factory=list)
    skipped: list[BadExample] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, other: "Found") -> None:
        self.recordings += other.recordings
        self.skipped += other.skipped
        self.notes += [note for note in other.notes if note not in self.notes]


def positions(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def label_text(value: object) -> str | None:
    """One spelling for each class or id: 1, 1.0 and 1.0000000e+00 are all "1"."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    text = unicodedata.normalize("NFC", " ".join(re.sub(r"\x1b\[[\d;]*m|\x00", "", text).split()))
    if re.fullmatch(r"[-+]?\d+(\.\d+e[-+]\d\d|[.,]0+)", text):
        number = float(text.replace(",", "."))
        return str(int(number)) if number.is_integer() else text
    return None if value is None or text.casefold() in ("", "?", "nan", "n/a", "#n/a", "<na>") else text


def natural_order(text: str) -> list[tuple[float, str]]:
    """A sort key under which 2 comes before 10."""
    return [(float(part), part) if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", text)]


def tally(names: Iterable[str | None]) -> str:
    counts = Counter(filter(None, names))
    return listed((f"{name} ({counts[name]:,})" for name in sorted(counts, key=natural_order)), 30)
