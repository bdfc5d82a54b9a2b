"""A user's data as training reads it, written again as tables with a row for each pair and the source's columns."""

import os
import pickle
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samestep.readers.image_text.arrow_cache import cache_parts, map_rows
from samestep.readers.image_text.class_names import name_as_written, refuse_class_numbers
from samestep.readers.image_text.examples import Examples, check_rows
from samestep.readers.image_text.options import SourceOptions
from samestep.readers.image_text.schema.columns import (
    CAPTION_COLUMNS,
    IMAGE_COLUMNS,
    LABEL_COLUMNS,
    Columns,
    class_caption,
)
from samestep.readers.image_text.schema.rows import Example, Notes, Part
from samestep.readers.image_text.sources import find_parts
from samestep.readers.images.files import ImageRef, content_id, is_image_name
from samestep.readers.images.seen import SeenImages
from samestep.readers.io.paths import printable
from samestep.readers.tables.table import PARQUET_SUFFIXES, Cells, distinct_names, plain_name
from samestep.readers.tables.writing import write_rows
from samestep.utils.errors import BadExample, UserError

_TEXT_SAMPLE, _ROWS_IN_A_BATCH = 100, 256


class SourceRow(NamedTuple):
    example: Example | BadExample
    place: int  # among the usable examples, or -1
    split: str | None
    cells: Cells  # empty where the source is no table
    columns: Columns | None


@dataclass
class _Watching(Notes):
    wants_cells: ClassVar[bool] = True
    last: tuple[Any, int | None, Any] = None, None, None

    def see(self, columns: Any, number: int, cells: Any) -> None:
        self.last = columns, number, cells


@dataclass
class ReadData:
    """All splits together, in the order of the source."""

    examples: Examples
    bad: list[BadExample]
    seen: SeenImages
    split_codes: NDArray[np.int8]  # for each example, its split's place in `SPLIT_CODES`
    notes: list[str]
    parts: list[Part]

    def rows(self) -> Iterator[SourceRow]:
        """Reads the source again, since the cache has only the columns that training uses."""
        examples, bad, number, place = self.examples, iter(self.bad), 0, 0
        usable, text_ids = examples.cached_rows, examples.text_ids
        for part in self.parts:
            notes = _Watching()
            for split, row in part.read(notes):
                columns, at, cells = notes.last
                source = (cells, columns) if at == row.row and isinstance(cells, dict) else ({}, None)
                if place == len(usable) or usable[place] != number:
                    yield SourceRow(next(bad, None) or _changed(part), -1, split or part.split, *source)
                elif isinstance(row, Example) and content_id(row.text.encode()) == text_ids[place]:
                    yield SourceRow(row, place, split or part.split, *source)
                    place += 1
                else:
                    _changed(part)
                number += 1
        if place < len(usable):
            _changed(self.parts[-1])


def _changed(part: Part) -> BadExample:
    raise UserError(f"{part.name} changed while it was being read. Run the command again.")


def read_data(sources: Sequence[str], options: SourceOptions) -> ReadData:
    parts = [part for source in sources for part in find_parts(source, options)]
    if refusal := next((part.refusal for part in parts if part.refusal), None):
        raise UserError(refusal)
    cached, seen = list(cache_parts(parts, options)), SeenImages()
    files = [each.path for each in cached]
    codes = map_rows(files)["split"].to_numpy()
    examples, bad = check_rows(files, np.arange(len(codes)), seen)
    named = ", ".join(sources)
    if not examples:
        raise UserError(f"{named} has no usable pair{f'. The first is {bad[0]}' if bad else '. Check the path.'}")
    if not any(each.notes.class_names for each in cached):
        places = np.linspace(0, len(examples) - 1, min(len(examples), _TEXT_SAMPLE), dtype=int)
        refuse_class_numbers(named, list(examples.select(places)), options)
    notes = [f"{each.name}: {each.notes.layout.partition('; ignored')[0]}" for each in cached[:3] if each.notes.layout]
    notes += dict.fromkeys(f"warning: {text}" for each in cached for text in (each.beside, each.notes.warning) if text)
    return ReadData(examples, bad, seen, codes[examples.cached_rows], notes, parts)


@dataclass
class PairTable:
    """Training reads it from where it is written, without a flag for its columns.

    Its rows wait in the file `spool`, because any row may bring a new column.
    """

    path: Path
    spool: IO[bytes]
    holds_images: bool = True  # those that are no files of their own. Otherwise it only names them
    added: Sequence[str] = ()  # the names of the columns after the source's
    count: int = 0
    _batch: list[tuple[Any, ...]] = field(default_factory=list)
    _names: dict[str, None] = field(default_factory=dict)
    _first: Columns | None = None
    _kinds: set[str] = field(default_factory=set)
    _splits: set[str | None] = field(default_factory=set)
    _has_data: bool = False
    _is_delimited: bool = True

    def __post_init__(self) -> None:
        self._folder = os.path.join(self.path.parent.absolute(), "")  # noqa: PTH118

    def add(self, row: SourceRow, added: Sequence[Any] = ()) -> None:
        example, columns, cells = row.example, row.columns, dict(row.cells)
        self._first = self._first or columns
        self._is_delimited &= bool(columns and columns.delimited)
        for name in columns.shop.photos[1:] if columns and columns.shop else ():
            cells.pop(name, None)  # each of those photos has a row of its own
        self._names |= dict.fromkeys(cells)
        image, text = (cells.get(name or "") for name in _roles(columns))
        data = None
        if columns and columns.image and (not isinstance(image, str | int) or str(image).startswith("data:")):
            cells[columns.image] = image = None
        if isinstance(example, Example):
            image, data = self._image(example.image)
            is_as_written = isinstance(text, str) and example.text in (text.strip(), class_caption(text, "{}"))
            text = text if is_as_written else name_as_written(example) if example.kind == "label" else example.text
            self._kinds.add(example.kind)
            self._splits.add(row.split)
        elif columns is None and is_image_name(example.file):
            image = self._image(ImageRef.of(example.file))[0]
        self._batch.append((cells, image, data, text, row.split, tuple(added)))
        self.count += 1
        if len(self._batch) == _ROWS_IN_A_BATCH:
            self._flush()

    def write(self, temporary: Path) -> None:
        """`temporary` will become `path`."""
        self._flush()
        own_image, own_text = _roles(self._first)
        own_split = self._first.split if self._first else None
        is_binary = self._has_data and temporary.suffix.lower() in PARQUET_SUFFIXES
        names = {name: name for name in self._names}  # the source's, and what each is called here
        image = own_image or "image" if is_binary else _claim(names, own_image, IMAGE_COLUMNS, "file_name")
        if self._kinds == {"label"}:
            is_named = plain_name(own_text or "") in map(plain_name, LABEL_COLUMNS)
            text = _claim(names, own_text if is_named else None, (*CAPTION_COLUMNS, *LABEL_COLUMNS), "label")
        else:
            text = _claim(names, own_text, CAPTION_COLUMNS, "text")
        split = _claim(names, own_split, ["split"], "split")
        has_splits = len(self._splits) > 1 or own_split is not None
        columns = list(dict.fromkeys([*names.values(), image, text, *([split] if has_splits else [])]))
        added = distinct_names([*columns, *self.added])[len(columns) :]

        def rows() -> Iterator[Cells]:
            for cells, path, data, caption, label, more in self._records():
                row = {names[name]: cell for name, cell in cells.items()}
                if own_image and is_image_name(str(row.get(names[own_image]))):
                    row[names[own_image]] = path  # for whoever names that column with a flag
                row[image], row[text] = {"bytes": data, "path": path} if is_binary else data or path, caption
                if has_splits and not row.get(split):
                    row[split] = label or "train"
                yield row | dict(zip(added, more, strict=True))

        write_rows(temporary, [*columns, *added], rows, self._is_delimited)

    def _image(self, image: ImageRef) -> tuple[str, bytes | None]:
        """A file under the table's folder is named from there, so that the folder can move. Others get a full path."""
        if image.data is None and image.size < 0 and printable(image.path) == image.path:
            return image.path.removeprefix(self._folder), None
        self._has_data |= self.holds_images
        return image.name, image.read_bytes() if self.holds_images else None

    def _flush(self) -> None:
        pickle.dump(self._batch, self.spool)
        self._batch = []

    def _records(self) -> Iterator[tuple[Any, ...]]:
        end = self.spool.seek(0, os.SEEK_END)
        self.spool.seek(0)
        while self.spool.tell() < end:
            yield from pickle.load(self.spool)


def _roles(columns: Columns | None) -> tuple[str | None, str | None]:
    """The names of the image's column and the text's."""
    return (columns.image, columns.texts[0]) if columns else (None, None)


def _claim(names: dict[str, str], own: str | None, usual: Sequence[str], standard: str) -> str:
    """The column that training will choose for a role: the source's `own` if its name is usual, or else a new one.

    Columns that would be chosen before it get another name in `names`.
    """
    ranks = {plain_name(name): rank for rank, name in reversed(list(enumerate(usual)))}
    chosen = own if own and plain_name(own) in ranks else standard
    for name in names:
        rank = ranks.get(plain_name(re.sub(r" \(\d+\)$", "", name)), len(usual))
        if rank <= ranks[plain_name(chosen)] and not name == own == chosen:
            names[name] = f"source_{name}"
    return chosen
