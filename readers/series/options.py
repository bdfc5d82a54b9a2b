"""The options that say how recordings are read, filtered, and cut into windows."""

import re
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from samestep.utils.errors import UserError
from samestep.utils.options import OptionGroup, TextOptions, option
from samestep.utils.options.values import read_values

_DURATION = re.compile(r"(\d{1,9}\.?\d*|\.\d+) ?(ms|s|sec|min)")
_SECONDS = {"ms": 1e-3, "s": 1.0, "sec": 1.0, "min": 60.0}


@dataclass
class RecordingOptions(TextOptions):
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
    """Keep each subject on one side of a split: a column, 'folder', or a pattern on the file name, like 's(\\d+)'.
    Default: the people that a column such as subject names, or a file's name such as sub-01."""
    layout: Literal["auto", "long", "rows"] = "auto"
    """A table's row is one time step (long), or one single-channel recording (rows)."""
    axes: Literal["auto", "nct", "ntc", "nt", "tc", "ct"] = "auto"
    """An array's axes: n for recordings, c for channels, t for time. Default: time is the longer one."""
    decimal: Literal["auto", "point", "comma"] = "auto"
    """The decimal mark, for tables in which every number is ambiguous, as 1,234 is."""
    targets: Literal["auto", "classes", "numbers", "none"] = "auto"
    """Whether the labels are classes, or numbers to regress on. With none, they do not cut a recording either.
    Default: numbers if they are many different fractions, or if a .ts file declares them so."""
    _: KW_ONLY
    rate: float | None = option(None, most=2**32)
    """The sampling rate in Hz. Default: what the file's header or time column says."""
    match_rates: bool = True
    """Resample a recording of another sampling rate to the model's, or to that of most of the training data."""
    scale: float | None = option(None, above=0, most=1e30)
    """Multiply all values by this, as 1e6 turns volts into microvolts. 1 says that the units are right as they are."""
    auto_group: bool = True
    """Without --group, look for people in columns and file names, and keep each on one side of a split."""
    events: str | None = None
    """Where the events are, which become the classes: a marker column or trigger channel, 'annotations',
    or a table of onset, duration and trial_type. events.tsv finds each recording's own, as in BIDS."""
    event_window: tuple[float, float] | None = option(None, most=2**32)
    """The epoch around each event: its start and stop, in seconds. Default: the event's own duration."""
    event_classes: tuple[str, ...] = ()
    """The events to use. EVENT=CLASS renames or merges them, as in 1=frequent 2=rare. Default: all."""
    triggers: Literal["onsets", "changes"] | None = None
    """A trigger channel's events: each step up, as mne.find_events gives, or each change to a value other than 0.
    Default: onsets, or as in training."""


@dataclass(kw_only=True)
class PreprocessingOptions(OptionGroup):
    """A model saves these, and `samestep predict` applies them."""

    band: tuple[float, float] | None = option(None, most=2**32)
    """Band-pass filter: the low and high edges in Hz, where 0 leaves a side open. Default: as in pre-training."""
    notch: float | None = option(None, most=2**32)
    """Remove mains noise at this frequency in Hz, and at its harmonics. Default: as in pre-training."""
    resample: float | None = option(None, most=2**32)
    """Resample every recording to this sampling rate, in Hz. Default: as in pre-training."""
    reference: Literal["average"] | None = None
    """Subtract the mean of the EEG channels from each of them. Default: as in pre-training."""


@dataclass
class WindowOptions(OptionGroup):
    window: int | str | None = None
    """The window length, in samples or as a time such as 5s; 0 is the full recording or epoch.
    Default: 0, or 512 if a recording is over 3,000 samples long."""
    stride: int | str | None = None
    """From one window's start to the next, in samples or as a time such as 0.5s. Default: the window's length."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.window, self.stride = _length("window", self.window, 0), _length("stride", self.stride, 1)


@dataclass
class NewDataOptions(WindowOptions, RecordingOptions):
    """For the recordings that a saved model is applied to."""

    window: int | str | None = None
    """The window length, in samples or as a time such as 5s; 0 is the full recording. Default: as in training."""
    stride: int | str | None = None
    """From one window's start to the next, in samples or as a time. Default: as in training."""


def in_seconds(length: object) -> float | None:
    """None for a number of samples."""
    match = _DURATION.fullmatch(str(length).strip().lower())
    return float(match[1]) * _SECONDS[match[2]] if match else None


def _length(name: str, given: int | str | None, least: int) -> int | str | None:
    if given is None or in_seconds(given):
        return given
    try:
        samples: int | None = read_values([str(given)], int | None)
    except ValueError:
        raise UserError(
            f"--{name} takes a number of samples, such as 250, or a time such as 2s, not '{given}'."
        ) from None
    if samples is not None and samples < least:
        raise UserError(f"--{name} counts samples and must be at least {least}, not {samples}.")
    return samples
