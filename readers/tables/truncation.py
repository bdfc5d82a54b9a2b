"""A text table has no mark of its end. One that stops within a row has been cut short, and has lost the rows after."""

from pathlib import Path

from samestep.readers.io.paths import ends_a_line
from samestep.readers.tables.table import NumberedRows, OpenTable
from samestep.readers.tables.workbooks import is_workbook
from samestep.utils.errors import BadExample, Truncated
from samestep.utils.text.compression import is_compressed


def refusing_truncation(path: Path, table: OpenTable) -> OpenTable:
    """Reading past such a last row raises."""
    if table.schema is None and not (is_compressed(path) or is_workbook(path)):
        table.rows = _rows(path, table.rows, table.short_rows)
    return table


def _rows(path: Path, rows: NumberedRows, short_rows: list[int]) -> NumberedRows:
    number, cells = 0, None
    for number, cells in rows:
        yield number, cells
    # Where other rows are short too, that is how the table was written.
    if (isinstance(cells, BadExample) or short_rows == [number]) and not ends_a_line(path):
        raise Truncated(
            f"{path} is cut off: it ends within line {number}. Copy or download it again. If it is complete, fix that "
            "line, or put a line break after it."
        )
