"""CSV and similar formats: which delimiter, which row is the header, and the cells of each row.

The standard `csv` module and Arrow's reader both let one stray quote swallow the rows after it without a word.
Here a quote opens a quoted cell only if it is closed at a cell's end, so a fault costs its own row at most.
"""

import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from samestep.utils.text.csv_output import unguarded
from samestep.utils.text.decoding import MAX_LINE

DELIMITERS = ("\t", ";", ",", "|")  # on a tie, the one that is rarer in text wins
SAMPLE_LINES = 200
_INSIDE_QUOTES = re.compile(r'(?:[^"]++|"")*+')
_ESCAPED = re.compile(r'((?:[^"\\]++|\\.)*+)"')  # Spark and MySQL put a backslash before a quote


class Layout(NamedTuple):
    delimiter: str
    line: int  # of the header
    names: list[str]


def split_rows(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str] | None]]:
    """The first line's number and the stripped cells of each row that is not blank; None for an unclosed quote."""
    source = enumerate(lines, 1)
    ahead: deque[tuple[int, str]] = deque()  # lines read in search of a closing quote that never came

    def next_line() -> tuple[int, str] | None:
        return ahead.popleft() if ahead else next(source, None)

    for number, line in iter(next_line, None):
        cells = _split_quoted(line, delimiter, next_line, ahead) if '"' in line else line.split(delimiter)
        if cells is None:
            yield number, None
        elif any(cells := [cell.strip() for cell in cells]):
            may_be_guarded = "'" in line or '"' in line  # a quoted cell may go on in other lines
            yield number, list(map(unguarded, cells)) if may_be_guarded else cells


def _split_quoted(
    line: str, delimiter: str, next_line: Callable[[], tuple[int, str] | None], ahead: deque[tuple[int, str]]
) -> list[str] | None:
    def cell_end(text: str, start: int) -> int:
        found = text.find(delimiter, start)
        return found if found >= 0 else len(text)

    def ends_cell(text: str, start: int) -> bool:
        return not text[start : cell_end(text, start)].strip()

    def quote_end(text: str, start: int) -> int:
        return _INSIDE_QUOTES.match(text, start).end()  # type: ignore[union-attr]

    cells, start = [], 0
    while start <= len(line):
        end = cell_end(line, start)
        cell = line[start:end]
        if cell.lstrip().startswith('"'):
            last, opened = line, line.index('"', start) + 1
            closed = quote_end(last, opened)
            pieces, taken, length = [last[opened:closed]], [], 0
            while closed == len(last) and length < MAX_LINE and (more := next_line()):
                taken.append(more)
                last, closed = more[1], quote_end(more[1], 0)
                pieces.append(last[:closed])
                length += len(last) + 1
            if closed < len(last) and ends_cell(last, closed + 1):
                cell, line, end = "\n".join(pieces).replace('""', '"'), last, cell_end(last, closed)
            elif (spark := _ESCAPED.match(line, opened)) and ends_cell(line, spark.end()):
                cell, end = re.sub(r'\\(["\\])', r"\1", spark[1]), cell_end(line, spark.end())
                ahead.extendleft(reversed(taken))
            else:
                ahead.extendleft(reversed(taken))
                # Tab-separated files are often written with no quoting, so there the quote is just text.
                if len(line) == quote_end(line, opened) and delimiter != "\t":
                    return None
        cells.append(cell)
        start = end + 1
    return cells


def filled_width(cells: list[str]) -> int:
    return next((len(cells) - back for back, cell in enumerate(reversed(cells)) if cell), 0)


def find_layout(
    lines: list[str], is_expected: Callable[[str], bool], header: bool = True, delimiters: Iterable[str] = DELIMITERS
) -> Layout | None:
    """Take the reading with most expected names in its header, then the one that most rows agree with."""
    best: tuple[tuple[float, ...], Layout] | None = None
    for delimiter in delimiters:
        rows = [(number, cells) for number, cells in split_rows(lines, delimiter) if cells]
        if not rows:
            continue
        # Titles and notes are narrower than the table, even where a spreadsheet has padded them with delimiters.
        widths = Counter(filled_width(cells) for _, cells in rows)
        usual = max(widths, key=lambda width: (widths[width] * min(width, 2), width))
        lengths = Counter(len(cells) for _, cells in rows)
        shaped = (number for number, cells in rows if _could_head(cells, usual, header))
        first = next(shaped, rows[0][0])
        for number, cells in islice(rows, 50):
            known = len({cell for cell in cells if is_expected(cell)}) if header else 0
            # One familiar word in a later row is more likely a value than a name.
            known = known if known > 1 or number <= first else 0
            # Recorders leave out the empty cells at a row's end, so a header may be wider than every row.
            fitting = widths[usual] if number == first else 0
            agreeing = max(lengths[len(cells)], widths[filled_width(cells)], fitting) / len(rows)
            score = (known if filled_width(cells) > 1 else 0, number == first, agreeing if usual > 1 else 0.5)
            if best is None or score > best[0]:
                # Without a header, the first line may be a title. Two cells below one may be a decimal comma.
                splits = len(cells) > 1 or (not header and usual > 2)
                best = score, Layout(delimiter if splits else _absent(lines), number, cells)
    return best[1] if best else None


def _could_head(cells: list[str], usual: int, header: bool) -> bool:
    if cells[0].startswith("#") and cells[0] != "#" and filled_width(cells) != usual:
        return False
    if cells[0].lower() == "sep=" or re.fullmatch(r"sep=.", cells[0].lower()):
        return False
    # pandas leaves the name of its index column empty.
    return not header or (filled_width(cells) >= usual and sum(map(bool, cells)) > usual // 2)


def _absent(lines: list[str]) -> str:
    """The delimiter of a one-column table is any that does not cut its cells."""
    return next((each for each in (",", *DELIMITERS) if not any(each in line for line in lines)), "\t")
