"""The limits within which reading a table takes time and memory that are linear in its size."""

from samestep.utils.errors import UserError

MOST_COLUMNS = 250_000  # a series may be written as one row
# A row is as wide as the table, however few cells it fills.
_FREE_CELLS, _MOST_PADDING = 10_000_000, 200


def check_width(file: object, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise UserError(
            f"{file} has {columns:,} columns, and the limit is {MOST_COLUMNS:,}. Save only those that are needed, "
            "or write each long series down a column."
        )


def check_padding(file: object, columns: int, rows: int, cells: int) -> None:
    """`cells` counts those that the `rows` so far have in the file."""
    if columns * rows > _FREE_CELLS + _MOST_PADDING * cells:
        raise UserError(
            f"{file} has {columns:,} columns, of which its rows hold fewer than one in {_MOST_PADDING}, which is the "
            "limit. Save only the columns that are needed."
        )
