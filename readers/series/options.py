"""The options that say how recordings are read, and cut into windows."""

from dataclasses import dataclass
from typing import Literal

from samestep.utils.errors import UserError


@dataclass
class RecordingOptions:
    """Shared by training, `samestep inspect` and `samestep predict`."""

    channels: tuple[str, ...] = ()
    """The channels to use, by name or by position from 0.
    Default: all numeric columns but times, ids, labels, markers, counters and device status.
    '*' keeps the last three too."""
    id_column: tuple[str, ...] = ()
    """The columns that identify the recordings in a long table. Default: id, recording, trial, subject and the like."""
    label_column: str | None = None
    """The column, or an .npz file's array, with the class. Default: label, class, activity, target and the like."""
    time_column: str | None = None
    """A time column that is not recognised as one."""
    labels: tuple[str, ...] = ()
    """Tables that give the class of each file or id. Default: labels.csv or metadata.csv in the data's folder."""
    label_pattern: str | None = None
    """A regular expression whose first group is the class in a file's name, such as '-([a-z]+)-'."""
    group: str | None = None
    """Keep each subject on one side of a split: a column, 'folder', or a pattern on the file name, like 's(\\d+)'."""
    layout: Literal["auto", "long", "rows"] = "auto"
    """A table's row is one time step (long), or one single-channel recording (rows)."""
    axes: Literal["auto", "nct", "ntc", "nt", "tc", "ct"] = "auto"
    """An array's axes: n for recordings, c for channels, t for time. Default: time is the longer one."""
    decimal: Literal["auto", "point", "comma"] = "auto"
    """The decimal mark, for tables in which every number is ambiguous, as 1,234 is."""
    targets: Literal["auto", "classes", "numbers", "none"] = "auto"
    """Whether the labels are classes, or numbers to regress on. With none, they do not cut a recording either.
    Default: numbers if they are many different fractions, or if a .ts file declares them so."""


@dataclass
class WindowOptions:
    window: int | None = None
    """The window length in samples; 0 is the full recording. Default: 0, or 512 if a recording is over 3,000 long."""
    stride: int | None = None
    """Samples from one window's start to the next. Default: the window's length."""

    def __post_init__(self) -> None:
        for name, value, least in (("window", self.window, 0), ("stride", self.stride, 1)):
            if value is not None and value < least:
                raise UserError(f"--{name} counts samples and must be at least {least}, not {value}.")
