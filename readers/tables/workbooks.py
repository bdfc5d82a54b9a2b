"""Excel workbooks. A sheet becomes lines of CSV, so titles, blank rows and headers are found as in any other table."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from samestep.utils.errors import UserError, require
from samestep.utils.text.compression import check_growth

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
OTHER_WORKBOOK_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers")
_MOST_ROWS = 1 << 20  # Excel's own limit
_HEADER_ROWS = 50
_PADDED = re.compile(r"0[0 /-]*0")  # 00000 for a postcode, 000-0000 for an article number
_DECIMALS = re.compile(r"0(?:\.(0+))?(%?)")


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in (*WORKBOOK_SUFFIXES, *OTHER_WORKBOOK_SUFFIXES)


def sheet_lines(path: Path, is_expected: Callable[[str], bool], warnings: list[str]) -> Iterator[str]:
    """One for each row, of the first sheet that has two expected column names, or else of the first that is filled."""
    with _opened(path) as book:
        starts = {sheet: list(islice(_rows(sheet), _HEADER_ROWS)) for sheet in book.worksheets}
        filled = [sheet for sheet, rows in starts.items() if sheet.sheet_state == "visible" and any(map(any, rows))]
        if not filled:
            return
        headed = (sheet for sheet in filled if any(sum(map(is_expected, row)) > 1 for row in starts[sheet]))
        chosen = next(headed, filled[0])
        if others := [sheet.title for sheet in filled if sheet is not chosen]:
            warnings.append(
                f"{path}: the sheet '{chosen.title}' is read, and not {', '.join(map(repr, others[:10]))}. "
                "To read another, save it as a file of its own."
            )
        for row in _rows(chosen):
            yield ",".join(map(_quoted, row))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if path.suffix.lower() in OTHER_WORKBOOK_SUFFIXES:
        raise UserError(
            f"{path} is a workbook in the {path.suffix} format, which is not read. Save it as .xlsx or CSV."
        )
    openpyxl = require("openpyxl", "openpyxl", f"The workbook {path}")
    try:
        with zipfile.ZipFile(path) as archive:
            check_growth(path, sum(member.file_size for member in archive.infolist()))
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions
            book = openpyxl.load_workbook(path, read_only=True, data_only=True, keep_links=False)
        with closing(book):
            yield book
    except UserError:
        raise
    except Exception as error:  # Its errors share no base class.
        raise UserError(
            f"{path} is not an intact Excel workbook, or has a password ({str(error)[:200]}). Save it again."
        ) from None


def _rows(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # Some programs state them wrongly, and rows beyond them would be lost.
    for number, row in enumerate(sheet.iter_rows(), 1):
        if number > _MOST_ROWS:
            raise ValueError(f"it has over {_MOST_ROWS:,} rows")
        yield [_shown(cell) for cell in row]


def _shown(cell: Any) -> str:
    """As the sheet shows it, except that no digit is rounded away and a date is written year first."""
    value = cell.value
    if value is None or cell.data_type == "e":  # such as #N/A
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format.replace("\\", "").replace('"', ""))
    if (
        isinstance(value, datetime.datetime)
        and value.time() == datetime.time()
        and "h" not in cell.number_format.lower()
    ):
        return value.date().isoformat()
    return str(value)


def _number(value: float, pattern: str) -> str:
    if fixed := _DECIMALS.fullmatch(pattern):
        scaled = float(f"{value * 100:.15g}") if fixed[2] else value
        rounded = f"{scaled:.{len(fixed[1] or '')}f}"
        return (rounded if float(rounded) == scaled else str(scaled)) + fixed[2]
    if not float(value).is_integer():
        return f"{value:.15g}"
    if value >= 0 and _PADDED.fullmatch(pattern):
        digits = list(str(int(value)).zfill(pattern.count("0")))
        backwards = [digits.pop() if mark == "0" else mark for mark in reversed(pattern)]
        return "".join([*digits, *reversed(backwards)])
    return str(int(value))


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"' if re.search(r'[",;|\t\n]', cell) else cell
