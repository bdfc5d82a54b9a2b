"""Logs without a header whose rows are messages, as OSC's are: a time, a sensor's name, and that sensor's values."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from samestep.readers.series.limits import MOST_CHANNELS, check_size
from samestep.readers.series.tables.numbers import NUMBER
from samestep.readers.tables.delimited import SAMPLE_LINES, filled_width
from samestep.readers.tables.table import NumberedRows, OpenTable, table_lines
from samestep.utils.text.phrases import listed

_IS_NUMBER = re.compile(NUMBER, re.IGNORECASE)
_DELIMITER = re.compile("[\t;,]")


def open_messages(path: Path, encoding: str, notes: list[str]) -> OpenTable | None:
    """With the columns time, sensor, 1, 2 and so on. None unless the sensor decides how many values a row has."""
    top = list(islice(_messages(path, encoding), SAMPLE_LINES))
    sample = {(cells[1], len(cells)) for _, cells in top if _has_values(cells)}
    sensors = {sensor for sensor, _ in sample}
    is_mixed = len({width for _, width in sample}) > 1 and len(sample) == len(sensors) <= len(top) / 2
    if not (is_mixed and all(_is_message(cells) for _, cells in top)):
        return None

    widths, others = dict[str, int](), set[str]()
    for _, cells in _messages(path, encoding):
        if _has_values(cells):
            widths[cells[1]] = max(widths.get(cells[1], 0), len(cells) - 2)
        else:
            others.add(cells[min(1, len(cells) - 1)][:40])
    check_size(path, sum(widths.values()), MOST_CHANNELS, "channels", "Log fewer kinds of message")
    columns = ["time", "sensor", *(str(place + 1) for place in range(max(widths.values())))]

    def rows() -> NumberedRows:
        for number, cells in _messages(path, encoding):
            if _has_values(cells):
                yield number, dict(zip(columns, cells + [""] * len(columns), strict=False))

    notes.append(f"The rows are messages of several widths, so each sensor gets its channels: {listed(widths)}.")
    notes += [f"Messages that hold no numbers are ignored: {listed(sorted(others))}."] * bool(others)
    return OpenTable(columns, rows(), ",")


def _messages(path: Path, encoding: str) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(table_lines(path, encoding, (), []), 1):
        delimiter = _DELIMITER.search(line)
        cells = [cell.strip().strip('"') for cell in line.split(delimiter[0] if delimiter else None)]
        if any(cells) and not cells[0].startswith(("#", "%", "//")):
            yield number, cells[: filled_width(cells)]


def _is_message(cells: list[str]) -> bool:
    return len(cells) > 1 and cells[0][:1].isdigit() and bool(re.match(r"[^\W\d]|/", cells[1]))


def _has_values(cells: list[str]) -> bool:
    return len(cells) > 2 and _is_message(cells) and all(_IS_NUMBER.match(cell.replace(",", ".")) for cell in cells[2:])
