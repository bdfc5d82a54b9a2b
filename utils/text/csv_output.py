"""CSV files that are safe to open in a spreadsheet, and that our readers read back unchanged."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

# Apostrophes before a formula's sign count too, so that a text which really has them is told from a guarded one.
_FORMULA = re.compile(r"'*+(?:[\t\r]|\s*+[=+\-@])")


class _WasGuarded(str):
    __slots__ = ()


def safe_cell(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula. Numbers pass as they are."""
    return "'" + value if isinstance(value, str) and _FORMULA.match(value) else value


def unguarded(cell: str) -> str:
    """The reverse of `safe_cell`."""
    return _WasGuarded(cell[1:]) if cell.startswith("'") and _FORMULA.match(cell) else cell


def as_it_was(value: object) -> object:
    """The reverse of `unguarded`."""
    return safe_cell(value) if isinstance(value, _WasGuarded) else value


def csv_text(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in (header, *rows):
        writer.writerow(map(safe_cell, row))
    return text.getvalue()
