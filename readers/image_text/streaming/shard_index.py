"""A plain shard's index is its rows in the cache, each with its image's place in the shard.

Every process makes the whole stream's order, but from row numbers alone. Only the one that trains on a row reads it.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from samestep.readers.image_text.arrow_cache import SPLIT_CODES, map_rows, row_at
from samestep.readers.image_text.schema.rows import Example, Part
from samestep.readers.images.checks import content_id
from samestep.readers.images.files import ImageRef
from samestep.readers.io.cache import cached, cached_each
from samestep.readers.io.urls import REQUESTS, is_url
from samestep.utils.cores import map_ahead
from samestep.utils.errors import BadExample

_CHUNK = 128  # images in a cache entry of content ids


@dataclass(frozen=True)
class IndexedShard:
    part: Part
    splits: set[str | None]  # those of its rows that the stream has


class IndexedRow(NamedTuple):
    file: str  # of the index
    at: int

    @property
    def text(self) -> str:
        return self._example().text

    @property
    def image(self) -> ImageRef:
        return self._example().image

    def _example(self) -> Example:
        if isinstance(row := row_of(self), BadExample):
            raise row
        return row


Record = Example | BadExample | IndexedRow


def indexed_rows(index: Path, splits: Set[str | None], held_out: Mapping[int, Set[int]]) -> Iterator[IndexedRow]:
    """The rows in `splits`, without those of held-out images. `held_out` has their content ids by their size."""
    table, row = map_rows([index]), partial(IndexedRow, str(index))
    rows = np.flatnonzero(np.isin(table["split"].to_numpy(), [SPLIT_CODES.index(each) for each in splits]))
    # Only an image of the very size of a held-out one needs reading.
    suspects = rows[np.isin(table["size"].to_numpy()[rows], list(held_out))].tolist()
    if suspects:
        folder = cached("images", (index, suspects), lambda folder: _write_ids(list(map(row, suspects)), folder))
        found = zip(suspects, _read_ids(folder), strict=True)
        rows = rows[~np.isin(rows, [at for at, image in found if image and image[0] in held_out[image[1]]])]
    return map(row, rows.tolist())


def row_of(record: Record) -> Example | BadExample:
    return row_at(_columns(record.file), record.at) if isinstance(record, IndexedRow) else record


def is_remote(record: Record) -> bool:
    return isinstance(record, IndexedRow) and _is_remote(record.file)


def with_bytes(record: Record) -> Example | BadExample:
    if isinstance(row := row_of(record), BadExample):
        return row
    try:
        with row.traced():
            return row.with_images([replace(image, data=image.read_bytes()) for image in row.images])
    except BadExample as bad:
        return bad


def all_with_bytes(records: Sequence[Record]) -> Iterator[Example | BadExample]:
    return map_ahead(with_bytes, records, REQUESTS if any(map(is_remote, records)) else 0, 4 * REQUESTS)


def on_this_machine(records: Iterable[Record]) -> Iterator[Example | BadExample]:
    """Rows that can be read again without the network."""
    for chunk in _in_chunks(records):
        yield from all_with_bytes(chunk) if any(map(is_remote, chunk)) else map(row_of, chunk)


def identify(records: Iterable[Record]) -> Iterator[tuple[int, int] | None]:
    """Each image's content id and size, if it can be read. Those in indexed shards are read once, by one process."""
    indexed: list[list[Record]] = []
    for chunk in chain(_in_chunks(records), [[]]):
        if chunk and all(isinstance(record, IndexedRow) for record in chunk):
            indexed.append(chunk)
            continue
        for folder in cached_each("images", ((some, partial(_write_ids, some)) for some in indexed)):
            yield from _read_ids(folder)
        indexed = []
        yield from _ids(chunk)


def _write_ids(records: list[Record], folder: Path) -> bool:
    ids = _ids(records)
    (folder / "ids.json").write_text(json.dumps(ids))
    # An image that could not be read may be readable next time.
    return all(each or isinstance(row_of(record), BadExample) for each, record in zip(ids, records, strict=True))


def _read_ids(folder: Path) -> list[tuple[int, int] | None]:
    return [each and (each[0], each[1]) for each in json.loads((folder / "ids.json").read_text())]


def _ids(records: list[Record]) -> list[tuple[int, int] | None]:
    images = (row.subject.data if isinstance(row, Example) else None for row in all_with_bytes(records))
    return [None if data is None else (content_id(data), len(data)) for data in images]


def _in_chunks(records: Iterable[Record]) -> Iterator[list[Record]]:
    remaining = iter(records)
    return iter(lambda: list(islice(remaining, _CHUNK)), [])


@lru_cache(maxsize=256)
def _columns(index: str) -> list[pa.ChunkedArray]:
    return list(map_rows([Path(index)]).columns)


@lru_cache(maxsize=256)
def _is_remote(index: str) -> bool:
    paths = map_rows([Path(index)])["path"].unique().to_pylist()
    return any(is_url(path.decode(errors="replace")) for path in paths)
