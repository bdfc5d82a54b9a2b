"""Finding the image of an index's row again, to show it."""

import os
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from samestep.readers.image_text.schema.cells import image_in
from samestep.readers.images.files import ImageRef
from samestep.readers.io.urls import is_url
from samestep.readers.tables.table import parquet_batches, parquet_file
from samestep.tasks.contrastive.index import layout
from samestep.tasks.contrastive.index.searching import image_column


def own_columns(row: dict[str, Any]) -> dict[str, Any]:
    """Without those that only say where the image was."""
    return {name: value for name, value in row.items() if not name.startswith((layout.IMAGE_FILE, layout.IMAGE_PART))}


class IndexImages:
    """An image is where it was embedded or, after a move, where its row says, from `root` or the index's folder."""

    def __init__(self, path: Path, rows: pa.Table, root: str | None = None) -> None:
        with parquet_file(path) as file:
            self.column = image_column(file.schema_arrow)
        self._path, self._rows = path, rows
        self._root = str(Path(root or path.parent).expanduser().absolute())
        self._lock = threading.Lock()
        self._copy: IO[bytes] | None = None  # of the images that the index itself holds, one after another
        self._ends = [0]

    @property
    def are_named(self) -> bool:
        return bool(self.column or {layout.IMAGE_FILE, layout.IMAGE_PART} & set(self._rows.column_names))

    def of(self, number: int) -> ImageRef | None:
        """It is never a URL."""
        file, part = self._cell(layout.IMAGE_FILE, number), self._cell(layout.IMAGE_PART, number)
        places = [ImageRef(file, file)] if file else []
        places += [ImageRef(part["file"], part["file"], part["offset"], part["size"])] if part else []
        for image in places:
            if not is_url(image.path) and os.path.isfile(image.path):  # noqa: PTH113 - a Path raises on a long name
                return image
        is_stored = self.column is not None and self.column not in self._rows.column_names
        return self._in_cell(self._stored(number) if is_stored else self._cell(self.column, number))

    def _cell(self, column: str | None, number: int) -> Any:
        return self._rows[column][number].as_py() if column in self._rows.column_names else None

    def _in_cell(self, cell: Any) -> ImageRef | None:
        with suppress(ValueError):
            image = image_in(cell or None, self._root, "The image")
            return None if is_url(image.path) else image
        return None

    def _stored(self, number: int) -> bytes:
        """Parquet reads a thousand images to get one, so they are copied out once."""
        with self._lock:
            if self._copy is None:
                self._copy = self._copy_out()
            self._copy.seek(self._ends[number])
            return self._copy.read(self._ends[number + 1] - self._ends[number])

    def _copy_out(self) -> IO[bytes]:
        copy, ends = tempfile.TemporaryFile(), [0]  # noqa: SIM115 - it lives as long as this object
        for batch in parquet_batches(self._path, columns=[self.column]):
            for image in map(self._in_cell, batch[0].to_pylist()):
                ends.append(ends[-1] + copy.write((image and image.data) or b""))
        self._ends = ends
        return copy
