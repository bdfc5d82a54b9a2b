"""An index's items as the server describes them."""

import os
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np

from samestep.readers.image_text.schema.columns import CAPTION_COLUMNS, LABEL_COLUMNS
from samestep.readers.images.files import ImageRef
from samestep.readers.tables.table import find_column
from samestep.readers.tables.writing import json_value
from samestep.tasks.common.towers.unknown_text import unreadable
from samestep.tasks.contrastive.index import Index, layout
from samestep.tasks.contrastive.index.images import IndexImages, own_columns
from samestep.utils.errors import UserError

_MOST_OTHER_ROWS = 20
_EXAMPLES, _LONGEST_EXAMPLE = 3, 48


class Catalogue:
    def __init__(self, index: Index, images: IndexImages, text_column: str | None = None) -> None:
        self.index, self.images, self.text_column = index, images, None
        names, usual = index.rows.column_names, (layout.TEXT, *CAPTION_COLUMNS, *LABEL_COLUMNS)
        with nullcontext() if text_column else suppress(UserError):
            self.text_column = find_column(names, usual, text_column, file="The data", what="text", flag="text_column")
        # Another index may be served at this address tomorrow, and a browser must not show today's images for it.
        self.version = os.urandom(4).hex()

    def describe(self, item: int) -> dict[str, Any]:
        numbers = self.index.numbers_of(item)
        row, *others = (self._row(number) for number in numbers[: 1 + _MOST_OTHER_ROWS])
        image = f"image/{item}?v={self.version}" if self.images.are_named else None
        return {"id": item, "image": image, "row": row, "other_rows": others, "row_count": len(numbers)}

    def image_of(self, item: int) -> ImageRef | None:
        return self.images.of(self.index.numbers_of(item)[0])

    def spread(self, count: int) -> list[int]:
        """Items from all over the index. A larger count begins with the same ones."""
        size = len(self.index)
        step = next(step for step in range(max(1, round(0.618 * size)), 2 * size + 1) if np.gcd(step, size) == 1)
        return [number * step % size for number in range(min(count, size))]

    def examples(self, tokenizer: Any) -> list[str]:
        """Short texts of its own, which show what can be asked."""
        if not self.text_column:
            return []
        cells = (self.index.rows[self.text_column][self.index.numbers_of(item)[0]].as_py() for item in self.spread(200))
        texts = (cell.strip(" .") for cell in cells if isinstance(cell, str))
        short = dict.fromkeys(text for text in texts if 2 < len(text) <= _LONGEST_EXAMPLE)
        return [text for text in short if not unreadable(tokenizer, [text])][:_EXAMPLES]

    def _row(self, number: int) -> Any:
        """An image that a cell holds is left out, as in a Parquet file."""
        row = own_columns(self.index.row(number))
        if str(row.get(self.images.column or "")).startswith("data:"):
            del row[self.images.column or ""]
        return json_value(row)
