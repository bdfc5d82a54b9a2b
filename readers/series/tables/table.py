"""Tables of samples: one recording, or many told apart by an id; a row for each time step or recording."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from samestep.readers.series.limits import MOST_CHANNELS, MOST_RECORDINGS, check_size
from samestep.readers.series.options import RecordingOptions
from samestep.readers.series.people import find_person_column
from samestep.readers.series.signal.channels import split_names
from samestep.readers.series.signal.clock import seconds_in_unit, times_of_day, timing
from samestep.readers.series.signal.events import Events
from samestep.readers.series.signal.recording import (
    MISSING,
    Annotation,
    Array,
    Found,
    Recording,
    Signal,
    label_text,
    positions,
)
from samestep.readers.series.signal.triggers import trigger_events
from samestep.readers.series.tables.archive import read_ucr, starts_with_classes, without_padding
from samestep.readers.series.tables.columns import (
    EXPECTED,
    Roles,
    column_roles,
    is_bookkeeping,
    is_id,
    is_time,
    looks_like_a_class,
)
from samestep.readers.series.tables.logs import event_rows, log_table, open_log, without_margins
from samestep.readers.series.tables.messages import open_messages
from samestep.readers.series.tables.numbers import Numbers, read_numbers
from samestep.readers.series.targets import TARGET, are_targets, target_column
from samestep.readers.splits.names import split_in
from samestep.readers.tables.table import (
    JSON_SUFFIXES,
    PARQUET_SUFFIXES,
    ROW,
    OpenTable,
    column_names,
    plain_name,
    read_table,
    to_arrow,
)
from samestep.utils.errors import BadExample, UserError
from samestep.utils.text.compression import inner_suffix
from samestep.utils.text.phrases import counted, listed

_KIND_COLUMNS = ("channel", "variable", "sensor", "sensortype", "sensorname")


def read_samples(path: Path, options: RecordingOptions, alone: bool) -> Found:
    """`alone` says that the file is a data set by itself, and not one of a folder of recordings."""
    expected = [*EXPECTED, *options.channels, *options.id_column, options.label_column or "label"]
    found, ragged = Found(), list[BadExample]()
    messages = None
    if inner_suffix(path) in (*JSON_SUFFIXES, *PARQUET_SUFFIXES):
        log, header, table = OpenTable([], iter(())), True, read_table(path, bad=ragged, encoding=options.encoding)
    elif _may_hold_messages(options) and (messages := open_messages(path, options.encoding, found.notes)):
        log, header, table = messages, True, to_arrow(messages, ragged)
    else:
        log, header = open_log(path, options.encoding, expected, found.notes)
        named = options.label_column or options.time_column or options.events
        has_roles = named or (options.id_column and not options.labels)
        if not header and options.layout != "long" and not has_roles:
            archive_name = path.suffix.lower() in (".tsv", ".txt") and path.stem.endswith(("_TRAIN", "_TEST"))
            if options.layout == "rows" or archive_name:
                return read_ucr(path, options.encoding)
            if (alone or split_in(path.stem)) and starts_with_classes(path, options.encoding):
                found.notes.append(f"{path}: each row is read as a class and a recording. If not, add --layout long.")
                found.add(read_ucr(path, options.encoding))
                return found
        table = log_table(path, log, ragged)
    if not len(table):
        raise ragged[0] if ragged else BadExample(str(path), "has no rows under its header")
    if not header:
        table = table.rename_columns([*positions(len(log.columns)), ROW])
    events = Events.of(options)
    roles = column_roles(column_names(table), options, str(path), events.column, _person_column(table, options))
    if log.delimiter:
        table = without_margins(table, roles.rest, found.notes)
    columns = {name: _decoded(table[name]) for name in roles.rest}
    numbers = read_numbers(columns, options.decimal, log.delimiter, str(path))
    reader = _SampleTable(str(path), table, roles, numbers, found, holds_messages=messages is not None)
    if options.layout == "rows" or (options.layout == "auto" and alone and reader.has_whole_rows()):
        found.skipped += ragged
        reader.read_rows()
    else:
        reader.note_ragged(ragged, log.short_rows)
        reader.read_long(options.channels, "none" if options.events else options.targets, events)
    return found


def _may_hold_messages(options: RecordingOptions) -> bool:
    """Not if the user gives the columns other roles, by their positions."""
    return options.layout != "rows" and not (options.label_column or options.time_column or options.events)


def _person_column(table: pa.Table, options: RecordingOptions) -> str | None:
    """`pid` or `speaker` may be a signal, so such a column must hold words, or integers that seldom change."""
    chosen = set(map(plain_name, options.channels))
    name = find_person_column(each for each in column_names(table) if plain_name(each) not in chosen)
    if name is None or options.group or not options.auto_group:
        return None
    if is_id(name):
        return name
    numbers = read_numbers({name: _decoded(table[name])}, "point", "", "")[name]
    known = numbers.values[np.isfinite(numbers.values)]
    seldom_changes = np.count_nonzero(np.diff(known)) <= len(table) / 4
    return name if numbers.is_text or (seldom_changes and not (known % 1).any()) else None


def _decoded(column: Any) -> Any:
    return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column


class _SampleTable:
    def __init__(
        self, file: str, table: pa.Table, roles: Roles, numbers: dict[str, Numbers], found: Found, holds_messages: bool
    ) -> None:
        self.file, self.table, self.roles, self.numbers, self.found = file, table, roles, numbers, found
        self.holds_messages, self.people = holds_messages, _filled_down(self._texts(roles.person))
        self.lines = table[ROW].to_numpy()
        self.labels, self.groups = self._texts(roles.label), _filled_down(self._texts(roles.group))
        ids = [_filled_down(self._texts(name)) for name in roles.ids]
        self.ids = [column for column in ids if any(column)]

    def has_whole_rows(self) -> bool:
        """Columns numbered like time steps (0, t1, X2), in a table whose rows cannot be the steps of recordings."""
        stems = {re.sub(r"_?\d+$", "#", name.lower()) for name, each in self.numbers.items() if not each.is_text}
        if len(self.numbers) < 4 or len(stems) != 1 or not min(stems).endswith("#") or self.roles.label is None:
            return False
        if self.ids:
            return len(set(zip(*self.ids, strict=True))) == len(self.table)
        return stems <= {"t#", "time#", "att#"} or (self.labels[1:] != self.labels[:-1]).mean() > 0.3

    def read_rows(self) -> None:
        names = [name for name, each in self.numbers.items() if not each.is_text and not name.startswith("column ")]
        # Among t0, t1 and so on, a column such as age is no sample.
        numbered = [name for name in names if re.search(r"\d$", name)]
        names = numbered if len(numbered) > len(names) / 2 else names
        check_size(self.file, len(self.table), MOST_RECORDINGS, "recordings", "Divide it into several files")
        values = self._values(names)
        unreadable = np.any([self.numbers[name].unreadable for name in names], 0)
        self._note_unused(names, {})
        self.found.notes.append(f"{self.file}: each row is read as one recording. If not, add --layout long.")
        for index in range(len(values)):
            if not (unreadable[index] and self._unreadable(names, np.array([index]))):
                signal = Signal(without_padding(values[index : index + 1]), "ct")
                self._add(signal, ("0",), index, self._id(index) or str(index), self.labels[index])

    def note_ragged(self, unread: list[BadExample], short: list[int]) -> None:
        """A malformed row costs one sample, not a recording. Only many of them count as bad examples."""
        if len(unread) > max(3, 0.05 * len(self.table)):
            self.found.skipped += unread
        elif unread:
            self.found.notes.append(f"warning: {counted(len(unread), 'malformed row')} ignored, such as {unread[0]}.")
        last = column_names(self.table)[-1]
        if len(short) >= len(self.table) or (short and last in self.numbers and not self.numbers[last].is_text):
            self.found.notes.append(
                f"warning: {self.file}: the table has {self.table.num_columns - 1} columns, and "
                f"{counted(len(short), 'row')} fewer cells (first: row {short[0]}). The last cells are read as missing."
            )

    def read_long(self, chosen: tuple[str, ...], targets: str, marks: Events) -> None:
        # An id that differs on every row only counts the rows.
        self.ids = [column for column in self.ids if len(set(column)) < len(column)]
        parts = _parts(self.ids, len(self.table))
        check_size(self.file, len(parts), MOST_RECORDINGS, "recordings", "Check --id_column")
        if not chosen:
            fix = "If each row is a recording, add --layout rows. Otherwise choose with --channels"
            check_size(self.file, len(self.numbers), MOST_CHANNELS, "columns to read as channels", fix)
        names, time = self._channels(max(parts, key=len), chosen)
        values, (clock, unit), kinds = self._values(names), self._clock(time), self._kinds(names)
        ticks, unit = (times_of_day(self.table[time]), 1.0) if time and clock is None else (clock, unit)
        markers = self._texts(self.roles.marker) if self.roles.marker else None
        if (events := event_rows(self.numbers, names, time)).any():
            self.found.notes.append("Event rows, which hold a remark or a marker and no sample, are ignored.")
        by_position = all(map(str.isdecimal, names)) and set(names) != set(",".join(chosen).split(","))
        channels = positions(len(names)) if by_position else tuple(names)
        regression = targets == "numbers" or (targets == "auto" and are_targets(list(filter(None, self.labels))))
        for all_rows in parts:
            rows = all_rows[~events[all_rows]]
            if not len(rows) or self._unreadable(names, rows):
                continue
            rows = _in_time_order(rows, clock) if kinds is None else rows
            stretches = list(self._stretches(rows))
            stretches = [(0, rows, None)] if targets == "none" and len(stretches) > 1 else stretches
            varying = target_column(self.labels[rows]) if regression and len(stretches) > 1 and kinds is None else None
            stretches = stretches if varying is None else [(0, rows, None)]
            timed: dict[str, Any] = {}
            if ticks is not None:
                moments = ticks[rows] if kinds is None else np.unique(ticks[rows])
                timed = timing(moments, unit)._asdict() | {"time_column": time}
            if markers is not None and kinds is None:
                ordered = _in_time_order(all_rows, clock)
                found = trigger_events(markers[ordered], marks, self.found.notes, is_column=True)
                timed["events"] = _at_samples(found, events[ordered])
            for offset, part, label in stretches:
                if len(stretches) > 1 and not label and np.isnan(values[part]).all():  # a gap between two classes
                    continue
                signal, own = Signal(values[part]), channels
                if varying is not None:
                    signal, own = Signal(np.column_stack([values[part], varying])), (*channels, TARGET)
                if kinds is not None:
                    times = None if clock is None else clock[part]
                    signal, own = _unstacked(values[part], names, kinds[part], times, self.holds_messages)
                self._add(signal, own, part[0], self._id(part[0]), label, None if len(stretches) == 1 else offset)
                self.found.recordings[-1] = replace(self.found.recordings[-1], regression=regression, **timed)

    def _channels(self, rows: Array, chosen: tuple[str, ...]) -> tuple[list[str], str | None]:
        """The columns that hold signals, and the one that orders the rows."""
        wanted = set(map(plain_name, split_names(chosen, self.numbers)))
        times = [self.roles.time] if self.roles.time else []
        for index, (name, each) in enumerate(self.numbers.items()):
            dated = pa.types.is_temporal(self.table[name].type)
            asked = plain_name(name) in wanted and not name.isdecimal()
            if not asked and (dated or is_time(name, each.values[rows], index == 0)):
                times.append(name)
        rest = [name for name in self.numbers if name not in (*times, self.roles.marker)]
        names = [name for name in rest if not self.numbers[name].is_text or plain_name(name) in wanted]
        if not chosen:
            names = [name for name in names if not is_bookkeeping(name, self.numbers[name].values[rows])] or names
        codes = [name for name in names if looks_like_a_class(self.numbers[name].values)]
        unclear = bool(codes) and self._has_unnamed_words()
        if unclear and not chosen:
            row = ", ".join(f"{name}: {self.table[name][0]}" for name in column_names(self.table))
            raise UserError(
                f"{self.file} has no header, and not all of its columns are signals ({row}). Give their roles by "
                "position, with --channels and, for classes or subjects, --label_column and --group."
            )
        # Positions count the channels. They are the file's columns where only that reading makes sense.
        by_name = not all(map(str.isdecimal, wanted)) or unclear or any(int(each) >= len(names) for each in wanted)
        if wanted and by_name and wanted <= set(map(plain_name, names)):
            names = [name for name in names if plain_name(name) in wanted]
        self._note_unused(names, dict.fromkeys(times, " (time)"))
        if not chosen and (steps := [name for name in codes if _varies(self.numbers[name].values)]):
            self.found.notes.append(
                f"warning: these columns look like classes or ids, and are read as signals: {listed(steps)}. "
                "If that is wrong, set --label_column, --id_column or --channels."
            )
        return names, next(iter(times), None)

    def _has_unnamed_words(self) -> bool:
        first = self.table[:1].drop_columns(ROW).to_pylist()[0]
        words = (cell for cell in first.values() if str(cell)[:1].isalpha() and str(cell).lower() not in MISSING)
        return all(map(str.isdecimal, first)) and any(words)

    def _note_unused(self, channels: list[str], roles: dict[str, str]) -> None:
        roles = dict.fromkeys(self.roles.ids, " (id)") | {self.roles.label or "": " (label)"} | roles
        roles[self.roles.marker or ""] = " (events)"
        used = set(channels)
        if unused := [name + roles.get(name, "") for name in column_names(self.table) if name not in used]:
            self.found.notes.append(f"Columns ignored as inputs: {listed(unused, 200)}.")

    def _kinds(self, names: list[str]) -> Array | None:
        """Each row's channel or sensor, in a table whose rows take turns between several."""
        column = next((name for name in self.numbers if plain_name(name) in _KIND_COLUMNS), None)
        if column is None:
            return None
        kinds = self._texts(column)
        one_value = [plain_name(name) for name in names if name != column] == ["value"]
        several = self.numbers[column].is_text and len(set(kinds) - {None}) > 1
        if not (one_value or several):
            return None
        check_size(self.file, len(set(kinds)), MOST_CHANNELS, f"channels in the column {column}", "Keep fewer of them")
        return kinds

    def _values(self, names: list[str]) -> Array:
        if not names:
            raise BadExample(self.file, f"has no column of numbers (found: {listed(column_names(self.table))})")
        with np.errstate(over="ignore"):
            return np.stack([self.numbers[name].values.astype(np.float32) for name in names], 1)

    def _clock(self, name: str | None) -> tuple[Array | None, float | None]:
        """The times, and the seconds in their unit."""
        if name is None:
            return None, None
        column = self.table[name]
        numbers = self.numbers.get(name) or read_numbers({name: column}, "auto", ";", self.file)[name]
        if not numbers.is_text:
            return numbers.values, seconds_in_unit(name, numbers.values)
        for kind in (pa.timestamp("ns"), pa.timestamp("ns", "UTC"), pa.duration("ns")):
            with suppress(pa.ArrowException):
                return np.asarray(pc.cast(pc.cast(column, kind), pa.int64()).to_numpy()), 1e-9
        return None, None

    def _stretches(self, rows: Array) -> Iterator[tuple[int, Array, str | None]]:
        labels = self.labels[rows]
        if not any(labels[1:]):  # written once, on the first row
            yield 0, rows, labels[0]
            return
        for start, stop in pairwise([0, *(np.flatnonzero(labels[1:] != labels[:-1]) + 1).tolist(), len(rows)]):
            yield start, rows[start:stop], labels[start]

    def _unreadable(self, names: list[str], rows: Array) -> bool:
        for name in names:
            if len(wrong := rows[self.numbers[name].unreadable[rows]]):
                cell = str(self.table[name][int(wrong[0])])[:30]
                reason = f"column {name} holds '{cell}', not a number; leave the cell empty if the value is missing"
                self.found.skipped.append(BadExample(self.file, reason, int(self.lines[wrong[0]])))
                return True
        return False

    def _texts(self, name: str | None) -> Array:
        if name is None:
            return np.full(len(self.table), None, object)
        try:
            coded = pc.dictionary_encode(_decoded(self.table[name]), null_encoding="encode").combine_chunks()
        except pa.ArrowException:
            raise BadExample(self.file, f"column {name} must hold words or numbers") from None
        return np.asarray(
            np.array([label_text(value) for value in coded.dictionary.to_pylist()], object)[coded.indices.to_numpy()]
        )

    def _id(self, index: int) -> str:
        return "/".join(column[index] or "" for column in self.ids)

    def _add(
        self, signal: Signal, names: tuple[str, ...], index: int, id: str, label: str | None, offset: int | None = None
    ) -> None:
        row = int(self.lines[index]) if id or offset is not None else None
        recording = Recording(signal, names, self.file, id, label, self.groups[index], row, offset)
        if self.people[index]:
            recording.person, recording.person_source = self.people[index], f"the column {self.roles.person}"
        self.found.recordings.append(recording)


def _at_samples(marks: tuple[Annotation, ...], is_event_row: Array) -> tuple[Annotation, ...]:
    """A marker on a row of its own belongs to the next sample."""
    before = np.cumsum(~is_event_row) - ~is_event_row
    return tuple(each._replace(onset=int(before[int(each.onset)])) for each in marks)


def _filled_down(column: Array) -> Array:
    """A spreadsheet's merged cells leave an id on the first of its rows alone."""
    return np.asarray(column[np.maximum.accumulate(np.where(column.astype(bool), np.arange(len(column)), 0))])


def _parts(ids: list[Array], count: int) -> list[Array]:
    """The rows of each recording, in the order in which the recordings first appear."""
    if not ids:
        return [np.arange(count)]
    codes: dict[tuple[Any, ...], int] = {}
    coded = np.fromiter((codes.setdefault(key, len(codes)) for key in zip(*ids, strict=True)), int, count)
    return np.split(np.argsort(coded, kind="stable"), np.cumsum(np.bincount(coded))[:-1])


def _in_time_order(rows: Array, clock: Array | None) -> Array:
    """Sort rows that are shuffled or newest first. A clock that jitters or starts again leaves them as written."""
    if clock is None or len(rows) < 2 or (clock[rows[1:]] < clock[rows[:-1]]).mean() < 0.25:
        return rows
    return rows[np.argsort(clock[rows], kind="stable")]


def _unstacked(
    values: Array, columns: list[str], kinds: Array, clock: Array | None, skips_empty: bool
) -> tuple[Signal, tuple[str, ...]]:
    """From rows that each name their channel or sensor, to [time, channels]."""
    moments = np.zeros(len(kinds), int) if clock is None else np.unique(clock, return_inverse=True)[1]
    # Without a clock that tells a sensor's rows apart, only their order can.
    timed = len(set(zip(kinds, moments, strict=True))) == len(kinds)
    measured = [(index, name) for index, name in enumerate(columns) if plain_name(name) not in _KIND_COLUMNS]
    channels = {}
    for kind, (index, name) in product(filter(None, dict.fromkeys(kinds)), measured):
        own = kinds == kind
        if skips_empty and np.isnan(values[own, index]).all():
            continue
        channel = np.full(len(values), np.nan, np.float32)
        channel[moments[own] if timed else np.arange(own.sum())] = values[own, index]
        channels[kind if len(measured) == 1 else f"{kind} {name}"] = channel
    return Signal(without_padding(np.array(list(channels.values()))).copy(), "ct"), tuple(channels)


def _varies(values: Array) -> bool:
    return bool(np.nanmin(values) < np.nanmax(values))
