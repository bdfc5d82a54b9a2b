"""One recording, whose samples stay where they are: in memory or in a mapped file."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from samestep.utils.errors import BadExample

Array = NDArray[Any]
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

    def view(self) -> Array:
        """[channels, time], before `columns` is applied. Nothing is copied."""
        array = _mapped(self.source, self.source.stat().st_mtime_ns) if isinstance(self.source, Path) else self.source
        array = array[self.item] if self.axes[0] == "n" else array
        array = array.T if self.axes.endswith("tc") else np.atleast_2d(array)
        return array[:, self.start : self.stop]

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        """A float32 copy of these samples alone, with NaN wherever a value is missing or infinite."""
        part = self.view()[:, start:stop]
        with np.errstate(over="ignore"):
            values = np.array(part if self.columns is None else part[list(self.columns)], np.float32, order="C")
        values[~np.isfinite(values)] = np.nan
        return values

    def blocks(self) -> Iterator[NDArray[np.float32]]:
        return (self.read(start, start + _BLOCK) for start in range(0, self.view().shape[1], _BLOCK))


@lru_cache(maxsize=64)  # each map holds a file open
def _mapped(path: Path, _version: int) -> Array:
    return np.asarray(np.load(path, mmap_mode="r"))


@dataclass
class Recording:
    """A recording or, where its class changes on the way, one stretch of it."""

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

    @property
    def name(self) -> str:
        return self.file + (f"#{self.id}" if self.id else "") + ("" if self.offset is None else f"@{self.offset}")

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


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def listed(names: Iterable[object], limit: int = 12) -> str:
    names = list(names)
    return ", ".join(map(str, names[:limit])) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")
