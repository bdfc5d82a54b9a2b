"""The formats of the UCR and UEA archives: `.ts`, and `.tsv` with the class first on each line."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from samestep.readers.series.limits import MOST_CHANNELS, MOST_RECORDINGS, check_size
from samestep.readers.series.signal.recording import MISSING, Array, Found, Recording, Signal, label_text, positions
from samestep.readers.series.tables.columns import counts
from samestep.readers.tables.table import table_lines
from samestep.utils.errors import BadExample, UserError

_STAMPED = re.compile(r"\([^()]*,([^(),]*)\)")  # (time,value), where the time may hold colons


def read_ts(path: Path, encoding: str) -> Found:
    found, header = Found(), {}
    with path.open("rb") as file:  # The archives' comments are in several encodings.
        if encoding == "utf-8" and all(line.isascii() or line.startswith((b"#", b"%")) for line in file):
            encoding = "latin-1"
    for number, line in _lines(path, encoding):
        if line.startswith("@"):
            key, *words = line.split()
            header[key.lower()] = words
            continue
        try:
            fields = _STAMPED.sub(r"\1", line).split(":") if line.startswith("(") else line.split(":")
            regression = "".join(header.get("@targetlabel", [])).lower() == "true"
            declared = header["@targetlabel"] if regression else header.get("@classlabel", [])
            labelled = declared[0].lower() == "true" if declared else len(fields) > 1 and "," not in fields[-1]
            if labelled and len(fields) < 2:
                raise ValueError("has no class after its values; the line may be cut short")
            label = label_text(fields.pop()) if labelled else None
            if label and declared[1:] and label.lower() not in {label_text(word.lower()) for word in declared[1:]}:
                raise ValueError(f"ends in '{label[:20]}', which is not a class that @classLabel lists")
            values = _stack([_floats(field.split(",")) for field in fields])
            found.recordings.append(_recording(path, found, values, label, number))
            found.recordings[-1].regression = regression
        except ValueError as error:
            found.skipped.append(BadExample(str(path), str(error), number))
    return found


def read_ucr(path: Path, encoding: str) -> Found:
    found = Found()
    for number, line in _lines(path, encoding):
        label, *cells = _cells(line)
        try:
            values = _stack([_floats([cell.replace(",", ".") for cell in cells])])
            found.recordings.append(_recording(path, found, values, label_text(label), number))
        except ValueError as error:
            found.skipped.append(BadExample(str(path), str(error), number))
    return found


def starts_with_classes(path: Path, encoding: str) -> bool:
    """Whether the first cell of each line looks like a class: a word or an integer, of few kinds."""
    rows = [_cells(line) for _, line in islice(_lines(path, encoding), 500)]
    # A log has words or a clock after its first column, or counts its samples in it.
    worded = sum(any(map(_is_word_or_clock, row[1:])) for row in rows)
    if worded > len(rows) / 2 or counts(np.array([float(row[0]) for row in rows if row[0].isdecimal()]), 0.9):
        return False
    firsts = {label_text(row[0]) or "" for row in rows}
    fractional = any(re.fullmatch(r"[-+]?\d*[.,]\d+(e[-+]?\d+)?", first.lower()) for first in firsts)
    return not fractional and len(firsts) <= min(100, max(2, 0.6 * len(rows))) and max(map(len, rows), default=0) > 3


def without_padding(values: Array) -> Array:
    """Archives and arrays fill short recordings with NaN at the end. `values` is [channels, time]."""
    filled = np.flatnonzero(~np.isnan(values).all(0))
    return values[:, : filled[-1] + 1 if len(filled) else 0]


def _lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    numbered = ((number, line.strip()) for number, line in enumerate(table_lines(path, encoding, (), []), 1))
    return ((number, line) for number, line in numbered if line.strip("\t;,") and not line.startswith(("#", "%")))


def _cells(line: str) -> list[str]:
    delimiter = next((each for each in "\t;|," if each in line), None)
    return [cell.strip().strip('"') for cell in line.split(delimiter)]


def _is_word_or_clock(cell: str) -> bool:
    return ":" in cell or (cell[:1].isalpha() and cell.lower() not in (*MISSING, "inf"))


@np.errstate(over="ignore")  # a value beyond float32 is infinite, and so counts as missing
def _floats(cells: Sequence[str]) -> Array:
    try:
        return np.array(cells, np.float32)
    except ValueError:
        values = np.full(len(cells), np.nan, np.float32)
    for index, cell in enumerate(cells):
        try:
            if cell.strip().lower() not in MISSING:
                values[index] = float(cell.replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            raise ValueError(f"value {index + 1} is '{cell[:20]}', not a number; write ? for a missing one") from None
    return values


def _stack(channels: list[Array]) -> Array:
    values = np.full((len(channels), max(map(len, channels))), np.nan, np.float32)
    for row, channel in zip(values, channels, strict=True):
        row[: len(channel)] = channel
    return without_padding(values)


def _recording(path: Path, found: Found, values: Array, label: str | None, line: int) -> Recording:
    index = len(found.recordings) + len(found.skipped)
    if index == MOST_RECORDINGS:
        raise UserError(f"{path} has over the limit of {MOST_RECORDINGS:,} recordings. Divide it into several files.")
    check_size(path, len(values), MOST_CHANNELS, f"channels on line {line}", "Check the file")
    return Recording(Signal(values, "ct"), positions(len(values)), str(path), str(index), label, row=line)
