"""Sensor logs as recorders write them: with comments and events, without a header, or with spaces for delimiters."""

import re
import string
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from samestep.readers.series.signal.recording import MISSING, Array, positions
from samestep.readers.series.tables.columns import EXPECTED
from samestep.readers.series.tables.numbers import NUMBER, Numbers
from samestep.readers.tables.delimited import SAMPLE_LINES
from samestep.readers.tables.table import (
    ROW,
    OpenTable,
    column_names,
    delimited_table,
    plain_name,
    table_lines,
    to_arrow,
)
from samestep.utils.errors import BadExample
from samestep.utils.text.phrases import counted

_LARGE = 1 << 18  # bytes
_PLAIN = (string.ascii_letters + string.digits + "._+-: \r\n").encode()
_MARGIN = 4
_SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum|mean|average")
_COMMENT = re.compile(r"\s*(?!#N/A|#[A-Z/0]+[!?])(#+|%+|//)\s*")  # a spreadsheet's errors are no comments
_COMMENT_NOTE = "Comment lines, which start with #, % or //, are ignored."
_CLOCK = re.compile(r"\d+([-/:.]\d+){2}|\d+:\d\d")
_WORDS_IN_BRACKETS = re.compile(r"[(\[][a-z][^()\[\]]*[)\]]", re.IGNORECASE)
_SPACED_CELL = re.compile(r"[^,;|\t]+|[-+]?\d+,\d+(e[-+]?\d+)?", re.IGNORECASE)


def open_log(path: Path, encoding: str, expected: Sequence[str], notes: list[str]) -> tuple[OpenTable, bool]:
    """The table, and whether it has a header."""
    peek = delimited_table(path, _table_lines(path, encoding, notes), expected, header=True)
    header = _is_header(peek.columns, _next_cells(peek))
    if not header:
        bare = delimited_table(path, _table_lines(path, encoding, notes), expected, header=False)
        names = list(filter(None, _next_cells(bare)))
        if 0 < len(names) < len(bare.columns) and _is_header(names):
            widths = f"its header has {counted(len(names), 'cell')} and the rows {len(bare.columns)}"
            notes.append(f"warning: {path}: {widths}, so the header is ignored and the columns are numbered.")
    return delimited_table(path, _table_lines(path, encoding, notes), expected, header), header


def log_table(path: Path, log: OpenTable, ragged: list[BadExample]) -> pa.Table:
    """As `to_arrow`. Arrow's own parser is many times faster, and reads a log that needs none of the care above."""
    first = next(log.rows, None)
    if first and isinstance(first[1], dict) and len(log.columns) > 1 and path.stat().st_size > _LARGE:
        with suppress(pa.ArrowException):
            if (table := _plain_table(path, log, first[0])) and table[:1].to_pylist() == [first[1] | {ROW: first[0]}]:
                return table
    log.rows = chain([first] if first else [], log.rows)
    return to_arrow(log, ragged)


def _plain_table(path: Path, log: OpenTable, first_line: int) -> pa.Table | None:
    """None if a row has quotes, a comment or the header again, or is blank."""
    import pyarrow.csv

    with path.open("rb") as file:
        start, has_spaces = sum(map(len, islice(file, first_line - 1))), False
        file.seek(start)
        for block in iter(lambda: file.read(1 << 20), b""):
            has_spaces |= b" " in block
            if block.translate(None, _PLAIN + log.delimiter.encode()):
                return None
    with pa.OSFile(str(path)) as source:
        source.seek(start)
        table = pyarrow.csv.read_csv(
            source,
            pyarrow.csv.ReadOptions(column_names=log.columns),
            pyarrow.csv.ParseOptions(delimiter=log.delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(log.columns, pa.string()), check_utf8=False),
        )
    if has_spaces:
        table = pa.table([pc.ascii_trim_whitespace(column) for column in table.columns], log.columns)
    firsts, seconds = (pc.is_in(table[name], pa.array(["", name])) for name in log.columns[:2])
    if pc.any(pc.and_(firsts, seconds)).as_py():
        return None
    return table.append_column(ROW, pa.array(np.arange(len(table)) + first_line))


def without_margins(table: pa.Table, channels: list[str], notes: list[str]) -> pa.Table:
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
        notes.append("Rows of units, totals or remarks above or below the samples are ignored.")
    return table[top : len(table) - bottom]


def event_rows(numbers: dict[str, Numbers], channels: list[str], time: str | None) -> Array:
    """Mark the rows that log an event, such as a blink or a lost connection, and are no gap in the signal."""
    filled = np.stack([np.isfinite(numbers[name].values) for name in channels])
    garbled = np.all([numbers[name].unreadable for name in channels], 0)
    signals = set(channels)
    entries = [each.unreadable | (np.isfinite(each.values) & (name not in signals)) for name, each in numbers.items()]
    has_rare_entry = np.any([np.zeros_like(garbled), *(each for each in entries if each.mean() < 0.5)], 0)
    worded_time = numbers[time].unreadable if time in numbers and not numbers[time].is_text else False
    return np.asarray((has_rare_entry & ~filled.any(0) & ~garbled) | (worded_time & ~filled.all(0)))


def _next_cells(table: OpenTable) -> list[str]:
    return next((list(cells.values()) for _, cells in table.rows if isinstance(cells, dict)), [])


def _table_lines(path: Path, encoding: str, notes: list[str]) -> Iterator[str]:
    """The lines as plain delimited text. Comments become blank lines, so that rows keep their numbers."""
    warnings: list[str] = []
    lines = table_lines(path, encoding, EXPECTED, warnings)
    top = list(islice(lines, SAMPLE_LINES))
    notes += [note for warning in warnings if (note := f"warning: {warning}") not in notes]
    # A comma in `cue (on,off)` is no delimiter.
    top = [_WORDS_IN_BRACKETS.sub(lambda words: words[0].replace(",", " "), line) for line in top]
    body = [line.strip() for line in top if line.strip() and not _COMMENT.match(line)]
    if len(top) > 2 and all(re.match(r"#\w+[,;\t]", line) for line in top[1:]):  # ids such as #12
        yield from chain(top, lines)
        return
    # WISDM ends each record with a semicolon, and now and then has two records on a line.
    terminated = sum(line.find(";") == len(line) - 1 and line.count(",") > 1 for line in body) > len(body) / 2
    spaced = sum(map(_is_spaced, body)) > len(body) / 2

    # NumPy and OpenBCI write the header as the last comment above the samples.
    above = list(takewhile(lambda line: _COMMENT.match(line) or not line.strip(), top))
    if body and (last := max((n for n, line in enumerate(above) if line.strip()), default=None)) is not None:
        uncommented = _COMMENT.sub("", above[last], count=1)
        names, cells = (re.split(r"\s+" if spaced else r"\s*[,;|\t]\s*", line) for line in (uncommented, body[0]))
        if len(names) == len(cells) and "=" not in uncommented and _is_header(names):
            top[last] = uncommented if _has_usual_name(names) or not _is_header(cells) else ""

    for line in chain(top, lines):
        if _COMMENT.match(line):
            notes += [] if _COMMENT_NOTE in notes else [_COMMENT_NOTE]
            yield ""
        elif terminated:
            yield from line.strip().removesuffix(";").split(";")
        else:
            yield "\t".join(line.split()) if spaced else line


def _is_spaced(line: str) -> bool:
    return " " in line and all(map(_SPACED_CELL.fullmatch, filter(None, line.split(" "))))


def _is_header(names: list[str], below: Sequence[str] = ()) -> bool:
    cells = [re.sub(r" \(\d+\)$|^column \d+$", "", name).lower() for name in names]
    values = " ".join(cells[1:] or cells).replace(",", ".").split()
    values = [value.strip("()-\N{MINUS SIGN}") for value in values]  # however a negative number is written
    numbers = sum(bool(re.match(NUMBER, value) or _CLOCK.match(value)) or value in MISSING for value in values)
    # A word that comes again in the row below is a class or a device, and no column's name.
    if numbers and any(name == cell and name[:1].isalpha() for name, cell in zip(names, below, strict=False)):
        return False
    numbered = len(cells) > 1 and [cell for cell in cells if cell] == list(positions(sum(map(bool, cells))))
    return numbered or _has_usual_name(names) or not numbers or numbers < len(values) - 1


def _has_usual_name(names: list[str]) -> bool:
    return any(plain_name(name) in map(plain_name, EXPECTED) for name in (names[0], names[-1]))
