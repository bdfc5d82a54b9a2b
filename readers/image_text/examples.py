"""Checked examples, in memory-mapped files."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from samestep.readers.image_text.arrow_cache import BAD, EXAMPLE_COLUMNS, from_cells, further_images, map_rows, row_at
from samestep.readers.image_text.schema.rows import Example
from samestep.readers.images.checks import ImageFacts, check_images, content_id
from samestep.readers.images.files import ImageRef
from samestep.readers.images.seen import SeenImages
from samestep.readers.io.cache import cached
from samestep.readers.splits.hold_out import linked_ids
from samestep.utils.errors import BadExample

# The lines of an index, which is [6, examples]. Each is contiguous, so no user of one needs a copy of it.
_ROW, _TEXT, _CONTEXT, _IMAGE, _WIDTH, _HEIGHT = range(6)
_CHUNK = 8192
_Faults = dict[int, tuple[str, str]]  # by row: an image's name, and what is wrong with it


class Examples:
    """Holds no image and no text. Pickled for a loader worker, it is a few file names."""

    def __init__(self, files: list[Path], index: NDArray[np.int64], more: NDArray[np.int64]) -> None:
        """`more` is [2, images]: in the order of the rows, the row and the id of each image after a row's first."""
        self._files, self._index, self._more = files, index, more

    def __len__(self) -> int:
        return int(self._index.shape[1])

    def __getitem__(self, position: int) -> Example:
        example = row_at(self._columns, int(self._index[_ROW, position]))
        assert isinstance(example, Example)
        ids = self.ids_of(position) if example.more_images else [int(self._index[_IMAGE, position])]
        checked = [replace(image, checked_id=each) for image, each in zip(example.images, ids, strict=False)]
        return example.with_images(checked)

    def __iter__(self) -> Iterator[Example]:
        return map(from_cells, *map(self._values, range(EXAMPLE_COLUMNS)))  # type: ignore[arg-type]

    def texts(self) -> Iterator[str]:
        return self._values(0)

    def prompts(self) -> Iterator[str]:
        return self._values(1)

    @property
    def kinds(self) -> set[str]:
        return set(self._values(2))

    @property
    def image_ids(self) -> NDArray[np.int64]:
        """Equal where the image files' bytes are equal. Of an example's first image, or without one of its prompt."""
        return self._line(_IMAGE)

    def ids_of(self, position: int) -> list[int]:
        """Of each of an example's images."""
        row, image, width = self._index[[_ROW, _IMAGE, _WIDTH], position].tolist()
        start, end = self._more[0].searchsorted([row, row + 1])
        return [image, *self._more[1, start:end].tolist()] if width else []

    def all_images(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each image of each example in turn: the example's position, and the image's id."""
        start, end = (self._more[0].searchsorted(self._line(_ROW), side) for side in ("left", "right"))
        positions = np.repeat(np.arange(len(self)), (self.widths > 0) + end - start)
        ids, numbers = self.image_ids[positions], np.arange(len(positions)) - positions.searchsorted(positions)
        later = numbers > 0
        ids[later] = self._more[1, (start[positions] + numbers - 1)[later]]
        return positions, ids

    def image_files(self) -> Callable[[int], ImageRef]:
        """From a place in `all_images` to that image."""
        positions, _ = self.all_images()
        return lambda at: self[positions[at]].images[at - int(positions.searchsorted(positions[at]))]

    @property
    def cached_rows(self) -> NDArray[np.int64]:
        """Each example's place among the rows that were read, the unusable ones included."""
        return self._line(_ROW)

    @property
    def text_ids(self) -> NDArray[np.int64]:
        return self._line(_TEXT)

    @cached_property
    def named_group_ids(self) -> NDArray[np.int64]:
        """Equal where the column of groups is. Where that is empty, the image's id."""
        named = zip(self._values(11), self.image_ids.tolist(), strict=True)
        return np.fromiter((content_id(group.encode()) if group else image for group, image in named), np.int64)

    @cached_property
    def group_ids(self) -> NDArray[np.int64]:
        """The same, but an image that is in two groups joins them."""
        return linked_ids(self.named_group_ids, np.arange(len(self)), self.image_ids)

    @property
    def draws(self) -> NDArray[np.int64]:
        """For an interval: equal for the examples of one group or, without groups, of one image."""
        return self.group_ids if self.has_groups else self.image_ids

    @property
    def has_groups(self) -> bool:
        return any(self._values(11))

    def places(self) -> Iterator[tuple[str, int | None]]:
        """Each example's file and row."""
        return zip(self._values(3), self._values(9), strict=True)

    def cache_files(self) -> tuple[list[Path], NDArray[np.intp]]:
        """The files of rows, and for each example which of them has it."""
        ends = np.cumsum([len(map_rows([file])) for file in self._files])
        return self._files, ends.searchsorted(self._line(_ROW), side="right")

    def is_of_kind(self, kind: str) -> NDArray[np.bool_]:
        return np.asarray(pc.equal(self._columns[2], kind).to_numpy()[self._line(_ROW)], bool)

    @property
    def widths(self) -> NDArray[np.int64]:
        """Of the first image, and 0 without one."""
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
        if self._more.size and len(ids := self.all_images()[1]) > np.count_nonzero(self.widths):
            digest.update(ids.data)
        return digest.hexdigest()

    def select(self, positions: Sequence[int] | NDArray[Any]) -> "Examples":
        """By positions or by a boolean mask."""
        chosen = np.asarray(positions)
        chosen = np.flatnonzero(chosen) if chosen.dtype == bool else chosen.astype(np.int64)
        return Examples(self._files, self._index.take(chosen, axis=1), self._more)

    def joined(self, others: "Examples") -> "Examples":
        """`others` were selected from the same examples as these."""
        return Examples(self._files, np.concatenate([self._index, others._index], axis=1), self._more)

    def answers(self, positions: Sequence[int], places: Sequence[int]) -> "Examples":
        """The chats at these positions, each up to the answer at its place among the messages."""
        return _Answers(self._files, self._index.take(positions, axis=1), self._more, np.asarray(places))

    def __reduce__(self) -> tuple[Any, ...]:
        key = xxhash.xxh3_128_hexdigest(self._index.ravel().data)
        folder = cached("rows", key, lambda folder: np.save(folder / "index.npy", self._index))
        return _mapped, (self._files, folder / "index.npy", self._more)

    @cached_property
    def _columns(self) -> list[pa.ChunkedArray]:
        return list(map_rows(self._files).columns)

    def _line(self, line: int) -> NDArray[np.int64]:
        return np.asarray(self._index[line])

    def _values(self, column: int) -> Iterator[Any]:
        return values_at(self._columns[column], self._line(_ROW))


class _Answers(Examples):
    def __init__(
        self, files: list[Path], index: NDArray[np.int64], more: NDArray[np.int64], places: NDArray[np.int64]
    ) -> None:
        super().__init__(files, index, more)
        self._places = places

    def __getitem__(self, position: int) -> Example:
        return super().__getitem__(position).up_to(int(self._places[position]))

    def __iter__(self) -> Iterator[Example]:
        return map(Example.up_to, super().__iter__(), self._places.tolist())

    def __reduce__(self) -> tuple[Any, ...]:
        return _Answers, (self._files, self._index, self._more, self._places)


def _mapped(files: list[Path], index: Path, more: NDArray[np.int64]) -> Examples:
    return Examples(files, np.load(index, mmap_mode="c"), more)


def values_at(column: pa.ChunkedArray, rows: NDArray[np.int64]) -> Iterator[Any]:
    for start in range(0, len(rows), _CHUNK):
        some = np.array(rows[start : start + _CHUNK])
        low, high = int(some.min()), int(some.max())
        # `take` first joins a column's chunks, which would copy all of a long one.
        if high - low < 16 * _CHUNK:
            yield from column.slice(low, high - low + 1).take(some - low).to_pylist()
        else:
            yield from (column[row].as_py() for row in some.tolist())


def check_rows(files: list[Path], rows: NDArray[np.int64], seen: SeenImages) -> tuple[Examples, list[BadExample]]:
    """Divide these rows of the cached `files` into the usable and the rest. Each distinct image is checked once."""
    table = map_rows(files)
    readable = pc.not_equal(table["kind"], BAD).to_numpy()[rows].astype(bool)
    listed = rows[readable]
    has_image = pc.binary_length(table["path"]).to_numpy()[listed] > 0
    facts = np.zeros((len(listed), 3), np.int64)
    facts[has_image], faults = _check_first_images(table, listed[has_image], seen)
    facts[~has_image, 0] = table["context_id"].to_numpy()[listed[~has_image]]
    more, later_faults = _check_further_images(table, listed, seen)
    faults = later_faults | faults

    intact = ~np.isin(listed, list(faults))
    index = np.empty((6, int(intact.sum())), np.int64)
    index[_ROW] = listed[intact]
    for position, line in enumerate((_IMAGE, _WIDTH, _HEIGHT)):
        index[line] = facts[intact, position]
    for line, name in ((_TEXT, "text_id"), (_CONTEXT, "context_id")):
        index[line] = table[name].to_numpy()[index[_ROW]]

    left_out = np.sort(np.concatenate([rows[~readable], listed[~intact]]))
    cells = zip(left_out.tolist(), *(values_at(table[name], left_out) for name in ("file", "row", "text")), strict=True)
    bad = [
        BadExample(file, text if at not in faults else " ".join(faults[at]) if row else faults[at][1], row)
        for at, file, row, text in cells
    ]
    return Examples(files, index, more), bad


def _check_first_images(
    table: pa.Table, rows: NDArray[np.int64], seen: SeenImages
) -> tuple[NDArray[np.int64], _Faults]:
    """[rows, 3]: each image's id, width and height."""

    def images(at: NDArray[np.int64]) -> Iterator[ImageRef]:
        paths, offsets, sizes = (values_at(table[name], at) for name in ("path", "offset", "size"))
        return (ImageRef("", os.fsdecode(path), *run) for path, *run in zip(paths, offsets, sizes, strict=True))

    # Hashes, and not a dict of paths, which would take ten times the memory.
    places = map(xxhash.xxh3_64_intdigest, values_at(table["path"], rows), values_at(table["offset"], rows))
    _, first, image_of = np.unique(np.fromiter(places, np.uint64, len(rows)), return_index=True, return_inverse=True)
    facts = np.zeros((len(first), 3), np.int64)
    reasons: dict[int, str] = {}
    order = np.argsort(first)
    for image, result in zip(order, check_images(images(rows[first[order]]), len(first)), strict=True):
        if isinstance(result, ImageFacts):
            facts[image] = result[:3]
            seen.add(result)
        else:
            reasons[int(image)] = result.reason
    broken = facts[image_of, 1] == 0
    found = zip(rows[broken].tolist(), values_at(table["name"], rows[broken]), image_of[broken].tolist(), strict=True)
    return facts[image_of], {row: (name, reasons[image]) for row, name, image in found}


def _check_further_images(
    table: pa.Table, rows: NDArray[np.int64], seen: SeenImages
) -> tuple[NDArray[np.int64], _Faults]:
    rows = np.unique(rows[pc.binary_length(table["more_images"]).to_numpy()[rows] > 0])
    cells = zip(rows.tolist(), values_at(table["more_images"], rows), strict=True)
    images = [(row, image) for row, cell in cells for image in further_images(cell)]
    distinct = list(dict.fromkeys(image for _, image in images))
    results = dict(zip(distinct, check_images(distinct, len(distinct)), strict=True))
    ids: list[tuple[int, int]] = []
    faults: _Faults = {}
    for row, image in images:
        if isinstance(result := results[image], ImageFacts):
            ids.append((row, result.id))
            seen.add(result)
        else:
            faults.setdefault(row, (image.name, result.reason))
    return np.array(ids, np.int64).reshape(-1, 2).T.copy(), faults
