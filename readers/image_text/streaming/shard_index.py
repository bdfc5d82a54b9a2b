"""A plain shard's index is its rows in the cache, each with its image's place in the shard.

Every process makes the whole stream's order, but from row numbers alone. Only the one that trains on a row reads it.
"""

import json
import os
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
from samestep.readers.images.files import ImageRef, starts_as_image
from samestep.readers.io.cache import cached, cached_each
from samestep.readers.io.urls import REQUESTS, RemoteFile
from samestep.utils.cores import map_ahead
from samestep.utils.errors import BadExample

_CHUNK = 128  # images in a cache entry of content ids


@dataclass(frozen=True)
class IndexedShard:
    part: Part
    splits: set[str | None]  # those of its rows that the stream has
    version: int = 0  # of a local file, when it was listed


class IndexedRow(NamedTuple):
    file: str  # of the index
    at: int
    source: int | RemoteFile = 0  # a local shard's version, or a remote one as it was listed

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


def indexed_rows(index: Path, shard: IndexedShard, held_out: Mapping[int, Set[int]]) -> Iterator[IndexedRow]:
    """The shard's rows, without those of held-out images. `held_out` has their content ids by their size."""
    source = shard.part.file if isinstance(shard.part.file, RemoteFile) else shard.version
    table, row = map_rows([index]), partial(IndexedRow, str(index), source=source)
    rows = np.flatnonzero(np.isin(table["split"].to_numpy(), [SPLIT_CODES.index(each) for each in shard.splits]))
    # Only an image of the very size of a held-out one needs reading.
    suspects = rows[np.isin(table["size"].to_numpy()[rows], list(held_out))].tolist()
    if suspects:
        folder = cached("images", (index, suspects), lambda folder: _write_ids(list(map(row, suspects)), folder))
        found = zip(suspects, _read_ids(folder), strict=True)
        rows = rows[~np.isin(rows, [at for at, image in found if image and image[0] in held_out[image[1]]])]
    return map(row, rows.tolist())


def row_of(record: Record) -> Example | BadExample:
    if not isinstance(record, IndexedRow):
        return record
    row = row_at(_columns(record.file), record.at)
    if isinstance(row, BadExample) or not isinstance(record.source, int):
        return row
    # Where a file named .tar is compressed after all, its images are in the cache.
    images = [replace(each, version=record.source) if not _is_copy(each, record) else each for each in row.images]
    return row.with_images(images)


def _is_copy(image: ImageRef, record: IndexedRow) -> bool:
    return image.path.startswith(record.file.rpartition(os.sep)[0])


def is_remote(record: Record) -> bool:
    return isinstance(record, IndexedRow) and isinstance(record.source, RemoteFile)


def with_bytes(record: Record) -> Example | BadExample:
    if isinstance(row := row_of(record), BadExample):
        return row
    try:
        with row.traced():
            return row.with_images([replace(image, data=_bytes_of(image, record)) for image in row.images])
    except BadExample as bad:
        return bad


def _bytes_of(image: ImageRef, record: Record) -> bytes:
    data = image.read_bytes()
    if isinstance(record, IndexedRow) and isinstance(record.source, RemoteFile) and not starts_as_image(data):
        # It is a bad example only if the server still has the shard that was indexed, and sends the same again.
        record.source.wait_until_unchanged()
        return image.read_bytes()
    return data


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
