"""Checked examples, in memory-mapped files."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from samestep.readers.cache import cached
from samestep.readers.image_text.row_cache import BAD, from_cells, map_rows, row_at
from samestep.readers.image_text.rows import Example
from samestep.readers.images.checks import ImageFacts, check_images
from samestep.readers.images.files import ImageRef
from samestep.utils.errors import BadExample

# The lines of an index, which is [6, examples]. Each is contiguous, so no user of one needs a copy of it.
_ROW, _TEXT, _CONTEXT, _IMAGE, _WIDTH, _HEIGHT = range(6)
_CHUNK = 8192


class Examples:
    """Holds no image and no text. Pickled for a loader worker, it is a few file names."""

    def __init__(self, files: list[Path], index: NDArray[np.int64]) -> None:
        self._files, self._index = files, index

    def __len__(self) -> int:
        return int(self._index.shape[1])

    def __getitem__(self, position: int) -> Example:
        example = row_at(self._columns, int(self._index[_ROW, position]))
        assert isinstance(example, Example)
        return example

    def __iter__(self) -> Iterator[Example]:
        return map(from_cells, *map(self._values, range(10)))  # type: ignore[arg-type]

    def texts(self) -> Iterator[str]:
        return self._values(0)

    def prompts(self) -> Iterator[str]:
        return self._values(1)

    @property
    def kinds(self) -> set[str]:
        return set(self._values(2))

    @property
    def image_ids(self) -> NDArray[np.int64]:
        """Equal where the image files' bytes are equal."""
        return self._line(_IMAGE)

    @property
    def text_ids(self) -> NDArray[np.int64]:
        return self._line(_TEXT)

    @property
    def widths(self) -> NDArray[np.int64]:
        return self._line(_WIDTH)

    @property
    def heights(self) -> NDArray[np.int64]:
        return self._line(_HEIGHT)

    @cached_property
    def fingerprint(self) -> str:
        """Covers the images, texts, prompts and chats and their order, and no path or file format."""
        digest = xxhash.xxh3_128()
        for line in (_IMAGE, _TEXT, _CONTEXT):
            digest.update(self._line(line).data)
        return digest.hexdigest()

    def select(self, positions: Sequence[int] | NDArray[Any]) -> "Examples":
        """By positions or by a boolean mask."""
        chosen = np.asarray(positions)
        chosen = np.flatnonzero(chosen) if chosen.dtype == bool else chosen.astype(np.int64)
        return Examples(self._files, self._index.take(chosen, axis=1))

    def __reduce__(self) -> tuple[Any, ...]:
        key = xxhash.xxh3_128_hexdigest(self._index.ravel().data)
        folder = cached("rows", key, lambda folder: np.save(folder / "index.npy", self._index))
        return _mapped, (self._files, folder / "index.npy")

    @cached_property
    def _columns(self) -> list[pa.ChunkedArray]:
        return list(map_rows(self._files).columns)

    def _line(self, line: int) -> NDArray[np.int64]:
        return np.asarray(self._index[line])

    def _values(self, column: int) -> Iterator[Any]:
        return values_at(self._columns[column], self._line(_ROW))


def _mapped(files: list[Path], index: Path) -> Examples:
    return Examples(files, np.load(index, mmap_mode="c"))


def values_at(column: pa.ChunkedArray, rows: NDArray[np.int64]) -> Iterator[Any]:
    for start in range(0, len(rows), _CHUNK):
        some = np.array(rows[start : start + _CHUNK])
        low, high = int(some.min()), int(some.max())
        # `take` first joins a column's chunks, which would copy all of a long one.
        if high - low < 16 * _CHUNK:
            yield from column.slice(low, high - low + 1).take(some - low).to_pylist()
        else:
            yield from (column[row].as_py() for row in some.tolist())


def check_rows(files: list[Path], rows: NDArray[np.int64]) -> tuple[Examples, list[BadExample]]:
    """Divide these rows of the spooled `files` into the usable and the rest. Each distinct image is checked once."""
    table = map_rows(files)
    readable = pc.not_equal(table["kind"], BAD).to_numpy()[rows].astype(bool)
    listed = rows[readable]

    def images(at: NDArray[np.int64]) -> Iterator[ImageRef]:
        paths, offsets, sizes = (values_at(table[name], at) for name in ("path", "offset", "size"))
        return (ImageRef("", os.fsdecode(path), *run) for path, *run in zip(paths, offsets, sizes, strict=True))

    # Hashes, and not a dict of paths, which would take ten times the memory.
    places = map(xxhash.xxh3_64_intdigest, values_at(table["path"], listed), values_at(table["offset"], listed))
    _, first, image_of = np.unique(np.fromiter(places, np.uint64, len(listed)), return_index=True, return_inverse=True)
    facts = np.zeros((len(first), 3), np.int64)
    faults: dict[int, str] = {}
    order = np.argsort(first)
    for image, result in zip(order, check_images(images(listed[first[order]]), len(first)), strict=True):
        if isinstance(result, ImageFacts):
            facts[image] = result
        else:
            faults[int(image)] = result.reason

    intact = facts[image_of, 1] > 0
    index = np.empty((6, int(intact.sum())), np.int64)
    index[_ROW] = listed[intact]
    for position, line in enumerate((_IMAGE, _WIDTH, _HEIGHT)):
        index[line] = facts[image_of[intact], position]
    for line, name in ((_TEXT, "text_id"), (_CONTEXT, "context_id")):
        index[line] = table[name].to_numpy()[index[_ROW]]

    reasons = dict(zip(listed[~intact].tolist(), map(faults.get, image_of[~intact].tolist()), strict=True))
    left_out = np.sort(np.concatenate([rows[~readable], listed[~intact]]))
    cells = zip(left_out.tolist(), *(values_at(table[name], left_out) for name in ("file", "row", "name", "text")))  # noqa: B905
    bad = [
        BadExample(file, text if at not in reasons else f"{name} {reasons[at]}" if row else str(reasons[at]), row)
        for at, file, row, name, text in cells
    ]
    return Examples(files, index), bad
