"""Tables of samples: one recording, or many told apart by an id; a row for each moment, or for each recording."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from samestep.readers.series.archive import read_ucr, starts_with_classes, without_padding
from samestep.readers.series.columns import EXPECTED, Roles, column_roles, is_time
from samestep.readers.series.numbers import MISSING, NUMBER, Numbers, read_numbers
from samestep.readers.series.options import RecordingOptions
from samestep.readers.series.recording import Array, Found, Recording, Signal, label_text, listed, positions
from samestep.readers.split_names import split_in
from samestep.readers.tables.table import ROW, column_names, open_table, plain_name, read_table
from samestep.utils.errors import BadExample

_MARGIN = 4
_SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum|mean|average")


def read_samples(path: Path, options: RecordingOptions, alone: bool) -> Found:
    """`alone` says that the file is a data set by itself, and not one of a folder of recordings."""
    expected = [*EXPECTED, *options.channels, *options.id_column, options.label_column or "label"]
    peek = open_table(path, expected)
    header = not peek.delimiter or _is_header(peek.columns)
    if not header and options.layout != "long" and options.label_column is None:
        archive_name = path.suffix.lower() in (".tsv", ".txt") and path.stem.endswith(("_TRAIN", "_TEST"))
        could_be = alone or split_in(path.stem) is not None
        if options.layout == "rows" or archive_name or (could_be and starts_with_classes(path)):
            return read_ucr(path)
    found = Found()
    table = read_table(path, expected, header, found.skipped)
    if not len(table):
        raise found.skipped[0] if found.skipped else BadExample(str(path), "has no rows under its header")
    if not header:
        table = _numbered(table)
    roles = column_roles(column_names(table), options, str(path))
    if peek.delimiter:
        table = _without_margins(table, roles.rest, found)
    columns = {name: _decoded(table[name]) for name in roles.rest}
    reader = _Reader(str(path), table, roles, read_numbers(columns, options.decimal, peek.delimiter, str(path)), found)
    if options.layout == "rows" or (options.layout == "auto" and alone and reader.has_whole_rows()):
        reader.read_rows()
    else:
        reader.read_long(options.channels)
    return found


def _is_header(names: list[str]) -> bool:
    cells = [re.sub(r" \(\d+\)$|^column \d+$", "", name).lower() for name in names]
    values = " ".join(cells[1:] or cells).replace(",", ".").split()
    values = [value.strip("()-\N{MINUS SIGN}") for value in values]  # however a negative number is written
    numbers = sum(bool(re.match(NUMBER, value)) or value in MISSING for value in values)
    counted = len(cells) > 1 and [cell for cell in cells if cell] == list(positions(sum(map(bool, cells))))
    named = any(plain_name(name) in map(plain_name, EXPECTED) for name in (names[0], names[-1]))
    return counted or named or not numbers or numbers < len(values) - 1


def _without_margins(table: pa.Table, channels: list[str], found: Found) -> pa.Table:
    """Drop a row of units under the header, and totals or remarks under the last sample."""

    def is_remark(row: dict[str, Any]) -> bool:
        cells = [(row[name] or "").lower() for name in column_names(table)]
        worded = any(cell not in MISSING for cell in cells)
        numeric = any(re.match(r"\W?\s*[.,]?\d[^a-z]*(e[-+]?\d+)?$", (row[name] or "").lower()) for name in channels)
        return bool(_SUMMARY.fullmatch(cells[0])) or (worded and not numeric and not re.match(r"\d", cells[0]))

    top = len(list(takewhile(is_remark, table[:_MARGIN].to_pylist())))
    bottom = len(list(takewhile(is_remark, reversed(table[-_MARGIN:].to_pylist()))))
    if top + bottom >= len(table) or _MARGIN in (top, bottom):  # these are samples, with their values missing
        return table
    if top or bottom:
        found.notes.append("Rows of units, totals or remarks above or below the samples are passed over.")
    return table[top : len(table) - bottom]


def _numbered(table: pa.Table) -> pa.Table:
    """Name the columns of a table without a header by position, and part those that only spaces separate."""
    columns = [table[name] for name in column_names(table)]
    if len(columns) == 1:
        rows = [cell.split() for cell in columns[0].to_pylist()]
        columns = [pa.array([row[n] if n < len(row) else "" for row in rows]) for n in range(max(map(len, rows)))]
    return pa.table({**dict(zip(positions(len(columns)), columns, strict=True)), ROW: table[ROW]})


def _decoded(column: Any) -> Any:
    return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column


class _Reader:
    def __init__(self, file: str, table: pa.Table, roles: Roles, numbers: dict[str, Numbers], found: Found) -> None:
        self.file, self.table, self.roles, self.numbers, self.found = file, table, roles, numbers, found
        self.lines = table[ROW].to_numpy()
        self.labels, self.groups = self._texts(roles.label), _filled_down(self._texts(roles.group))
        ids = [_filled_down(self._texts(name)) for name in roles.ids]
        self.ids = [column for column in ids if any(column)]

    def has_whole_rows(self) -> bool:
        """Columns numbered like moments (0, t1, X2), in a table whose rows cannot be the moments of recordings."""
        stems = {re.sub(r"_?\d+$", "#", name.lower()) for name, each in self.numbers.items() if not each.is_text}
        if len(self.numbers) < 4 or len(stems) != 1 or not min(stems).endswith("#") or self.roles.label is None:
            return False
        if self.ids:
            return len(set(zip(*self.ids, strict=True))) == len(self.table)
        return stems <= {"t#", "time#", "att#"} or (self.labels[1:] != self.labels[:-1]).mean() > 0.3

    def read_rows(self) -> None:
        names = [name for name, each in self.numbers.items() if not each.is_text and not name.startswith("column ")]
        values = self._values(names)
        self.found.notes.append(f"{self.file}: each row is read as one recording. If not, add --layout long.")
        for index in range(len(values)):
            if not self._unreadable(names, np.array([index])):
                signal = Signal(without_padding(values[index : index + 1]), "ct")
                self._add(signal, ("0",), index, self._id(index) or str(index), self.labels[index])

    def read_long(self, chosen: tuple[str, ...]) -> None:
        # An id that differs on every row only counts the rows.
        self.ids = [column for column in self.ids if len(set(column)) < len(column)]
        parts = _parts(self.ids, len(self.table))
        names, time = self._channels(max(parts, key=len), chosen)
        values = self._values(names)
        clock = self._clock(time)
        kinds = next((name for name in self.numbers if plain_name(name) in ("channel", "variable", "sensor")), None)
        stacked = (
            self._texts(kinds) if kinds and [plain_name(name) for name in names if name != kinds] == ["value"] else None
        )
        for rows in parts:
            if self._unreadable(names, rows):
                continue
            rows = _in_time_order(rows, clock) if stacked is None else rows
            stretches = list(self._stretches(rows))
            for offset, part, label in stretches:
                if stacked is None:
                    signal, channels = Signal(values[part]), tuple(names)
                else:
                    signal, channels = _unstacked(
                        values[part, -1], stacked[part], None if clock is None else clock[part]
                    )
                whole = len(stretches) == 1
                self._add(signal, channels, part[0], self._id(part[0]), label, None if whole else offset)

    def _channels(self, rows: Array, chosen: tuple[str, ...]) -> tuple[list[str], str | None]:
        """The numeric columns, and the one that orders the rows."""
        wanted = {plain_name(name) for name in chosen}
        times = [self.roles.time] if self.roles.time else []
        for index, (name, each) in enumerate(self.numbers.items()):
            dated = pa.types.is_temporal(self.table[name].type)
            asked = plain_name(name) in wanted and not name.isdecimal()
            if not asked and (dated or is_time(name, each.values[rows], index == 0)):
                times.append(name)
        rest = [name for name in self.numbers if name not in times]
        names = [name for name in rest if not self.numbers[name].is_text or plain_name(name) in wanted]
        if wanted and wanted <= set(map(plain_name, names)) and not all(name.isdecimal() for name in wanted):
            names = [name for name in names if plain_name(name) in wanted]
        if unused := [name for name in column_names(self.table) if name not in names]:
            roles = {**dict.fromkeys(self.roles.ids, " (id)"), self.roles.label or "": " (label)"}
            roles |= dict.fromkeys(times, " (time)")
            self.found.notes.append(f"Columns not learned from: {listed(n + roles.get(n, '') for n in unused)}.")
        if all(name.isdecimal() for name in names) and names:
            renamed = dict(zip(positions(len(names)), (self.numbers[name] for name in names), strict=True))
            self.numbers, names = {**self.numbers, **renamed}, list(renamed)
            times = [name for name in times if name not in renamed]
        return names, next(iter(times), None)

    def _values(self, names: list[str]) -> Array:
        if not names:
            raise BadExample(self.file, f"has no column of numbers (found: {listed(column_names(self.table))})")
        with np.errstate(over="ignore"):
            return np.stack([self.numbers[name].values.astype(np.float32) for name in names], 1)

    def _clock(self, name: str | None) -> Array | None:
        if name is None:
            return None
        column = self.table[name]
        numbers = self.numbers.get(name) or read_numbers({name: column}, "auto", ";", self.file)[name]
        if not numbers.is_text:
            return numbers.values
        for kind in (pa.timestamp("ns"), pa.timestamp("ns", "UTC"), pa.duration("ns")):
            with suppress(pa.ArrowException):
                return np.asarray(pc.cast(pc.cast(column, kind), pa.int64()).to_numpy())
        return None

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
                cell = str(self.table[name][int(wrong[0])])[:30] if name in self.table.column_names else "?"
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
        self.found.recordings.append(Recording(signal, names, self.file, id, label, self.groups[index], row, offset))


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
    if clock is None or len(rows) < 2 or (np.diff(clock[rows]) < 0).mean() < 0.25:
        return rows
    return rows[np.argsort(clock[rows], kind="stable")]


def _unstacked(values: Array, kinds: Array, clock: Array | None) -> tuple[Signal, tuple[str, ...]]:
    """From a row for each value, with its channel's name beside it, to [time, channels]."""
    names = tuple(name for name in dict.fromkeys(kinds) if name)
    moments = None if clock is None else np.unique(clock, return_inverse=True)[1]
    grid = np.full((len(values), len(names)), np.nan, np.float32)
    for column, name in enumerate(names):
        own = kinds == name
        grid[np.arange(own.sum()) if moments is None else moments[own], column] = values[own]
    return Signal(without_padding(grid.T).copy(), "ct"), names
