"""What each column of a table of samples is for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from samestep.readers.series.options import RecordingOptions
from samestep.readers.series.signal.recording import Array
from samestep.readers.tables.table import find_column, plain_name
from samestep.utils.errors import BadExample, UserError

LABELS = ("label", "class", "activity", "target", "labels", "class_label", "class_name", "class_id", "activity_id",
          "activity_label", "label_id", "category", "gesture", "condition", "state", "stage")  # fmt: skip
_UNITS = ("recording", "record", "rec", "series", "sequence", "seq", "instance", "case", "trial", "segment", "window",
          "session", "run", "experiment", "subject", "subj", "participant", "patient", "person", "user",
          "group")  # fmt: skip
FILES = ("file_name", "file", "path", "file_path")
_NAMED = [f"{unit}_{end}" for unit in _UNITS for end in ("id", "name")]
IDS = ("id", "unique_id", "sample_id", "item_id", *FILES, *_UNITS, *_NAMED)
_PLAIN_IDS, _PLAIN_LABELS = set(map(plain_name, IDS)), set(map(plain_name, LABELS))
_TIMES = ("time", "times", "timestamp", "timestamps", "datetime", "date", "timestep", "unnamed0", "indexlevel0")
_MAYBE_TIME = re.compile(
    r"time|date|elapsed|zeit|tiempo|^temps|utc|clock|^(t|ts|t?m?s|t?secs?|(milli)?seconds?|millis|minutes?|hours?|days?"
    r"|n|i|index|idx|row|steps?|ticks?|epoch|counter|(sample|frame|measurement)s?(index|idx|number|num|no)?)$"
)
EXPECTED = (*LABELS, *IDS, *_TIMES)
# What recorders write beside their signals. These are matched against a name's words: EEG.RawCq is "eeg raw cq".
_BOOKKEEPING = re.compile(
    r"^(eeg )?(status|trigger|marker|event ?marker|events|counter|sample index|battery( percent| level)?)$"
    r"|\b(cq|hsi)\b|^time stamp\b"
)
_MAYBE_CODE = re.compile(
    r"\b(markers?|trig(gers?)?|events?|stim(ulus)?|sti|status|annotations?|labels?|class|battery|interpolated|eq"
    r"|signal quality|head band on|validation|not used|digital channel|sampl(e|ing) rate)\b"
)
_MAYBE_COUNTER = re.compile(r"\b(counter|index|idx|packet|package|seq|sequence|sample|frame|number|num)\b")
_MOST_CODES = 32


@dataclass
class Roles:
    ids: list[str]
    label: str | None
    group: str | None
    time: str | None
    rest: list[str]
    marker: str | None = None  # the column of --events
    person: str | None = None


def column_roles(
    names: Sequence[str], options: RecordingOptions, file: str, marker: str | None = None, person: str | None = None
) -> Roles:
    """A column that --labels may hold instead is not required here."""
    kept = {plain_name(name) for name in options.channels}
    free = [name for name in names if plain_name(name) not in kept]

    def find(usual: Sequence[str], chosen: str | None, flag: str, required: bool = True) -> str | None:
        if chosen and not required and plain_name(chosen) not in map(plain_name, names):
            return None
        return find_column(names if chosen else free, usual, chosen, file=file, what=flag, flag=flag, required=False)

    try:
        marker = find((), marker, "events")
    except UserError as error:  # it may be a table of subjects among the recordings
        raise BadExample(file, str(error).removeprefix(f"{file} ")) from None
    free = [name for name in free if name != marker]
    label = find(LABELS, options.label_column, "label_column", required=False)
    group = find((), options.group, "group", required=False)
    time = find((), options.time_column, "time_column")
    id_like = [name for name in free if (is_id(name) or name == person) and name not in (label, time)]
    ids = [name for chosen in options.id_column if (name := find((), chosen, "id_column"))] or id_like
    # A second column of classes, or a subject's number, would give the answer away.
    unused = {*ids, *id_like, label, group, time, *(name for name in free if _base(name) in _PLAIN_LABELS)}
    rest = [name for name in names if name not in unused and plain_name(name) not in ("split", "fold")]
    return Roles(list(dict.fromkeys([*ids, *([group] if group else [])])), label, group, time, rest, marker, person)


def is_id(name: str) -> bool:
    return _base(name) in _PLAIN_IDS


def _base(name: str) -> str:
    return plain_name(re.sub(r" \(\d+\)$", "", name))


def _words(name: str) -> str:
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()


def may_be_bookkeeping(name: str) -> bool:
    return any(pattern.search(_words(name)) for pattern in (_BOOKKEEPING, _MAYBE_CODE, _MAYBE_COUNTER))


def is_bookkeeping(name: str, values: Array) -> bool:
    """A marker, trigger, counter or device status. Such a column often gives the class away.

    Where the name leaves doubt (marker_x may be motion capture), the values must be codes or count.
    """
    words = _words(name)
    if _MAYBE_CODE.search(words) and (_are_codes(values) or _rarely_changes(values)):
        return True
    if re.fullmatch(r"Other( \(\d+\))?", name) and _are_codes(values):  # OpenBCI's packet types and digital inputs
        return True
    may_count = _MAYBE_COUNTER.search(words) or name == "0"
    return bool(_BOOKKEEPING.search(words) or (may_count and counts(values, 0.7 if words else 0.9)))


def looks_like_a_class(values: Array) -> bool:
    """A few integers in long runs. Zeros alone are an unused input."""
    return _rarely_changes(values) and _are_codes(values) and bool(np.nan_to_num(values).any())


def _are_codes(values: Array) -> bool:
    distinct = np.unique(values[np.isfinite(values)])
    return 0 < len(distinct) <= _MOST_CODES and not (distinct % 1).any()


def _rarely_changes(values: Array) -> bool:
    known = values[np.isfinite(values)]
    return bool(np.count_nonzero(known[1:] != known[:-1]) <= 0.1 * len(values))


@np.errstate(over="ignore", invalid="ignore")  # steps between numbers at the ends of float64
def counts(values: Array, share: float) -> bool:
    """Whether that share of the steps are equal and upward. A counter may wrap around, and repeat within a packet."""
    steps = np.diff(values[np.isfinite(values)])
    steps = steps[steps != 0]
    if len(steps) < max(3, len(values) / 3):
        return False
    return bool(np.median(steps) > 0 and np.isclose(steps, np.median(steps), rtol=0.01).mean() > share)


@np.errstate(over="ignore", invalid="ignore")
def is_time(name: str, values: Array, first: bool) -> bool:
    """By its name or, where that leaves doubt (T may be a temperature), by how one recording's `values` move."""
    plain = _base(name)
    if plain in _TIMES:
        return True
    values = values[np.isfinite(values)]
    if len(values) < 2 or not (first or values[0] > 1e9 or _MAYBE_TIME.search(plain)):
        return False
    steps, gaps = np.diff(values), np.diff(np.sort(values))
    rises = (steps >= 0).mean() > 0.95 and (steps > 0).mean() > 0.5
    even = np.median(gaps) > 0 and np.isclose(gaps, np.median(gaps), rtol=0.3).mean() > 0.9
    if _MAYBE_TIME.search(plain):
        restarts = np.median(steps) > 0 and np.isclose(steps, np.median(steps), rtol=0.01).mean() > 0.7
        coarse = steps.min() == 0 < steps.max()  # ticks more slowly than the samples come
        return bool(rises or even or restarts or coarse)
    if first and plain == "column1":  # pandas' index, whose name is empty
        return bool(rises and even)
    unnamed = first and plain == "0"
    return bool(rises and len(values) > 3 and (values[0] > 1e9 or (unnamed and even)))
