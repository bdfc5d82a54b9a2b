"""A streamed table's images are not opened beforehand. Knowing which were there tells a bad row from an outage."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import xxhash

from samestep.readers.image_text.arrow_cache import CachedRows, further_images, map_rows
from samestep.readers.image_text.schema.rows import Example
from samestep.readers.io.versions import version_of
from samestep.utils.errors import BadExample


class LooseImages:
    """The version that each image file had at the start, by a hash of its path: 16 bytes a row."""

    def __init__(self, tables: Sequence[CachedRows] = ()) -> None:
        paths = chain.from_iterable(map(_paths, tables))
        pairs = ((xxhash.xxh3_64_intdigest(path) >> 1, version_of(path)) for path in paths)
        found = np.fromiter(pairs, np.dtype((np.int64, 2)))
        self._keys, first = np.unique(found[:, 0], return_index=True)
        self._versions = found[first, 1]
        self.present = int(np.count_nonzero(self._versions))
        self.missing = len(self._keys) - self.present

    def with_versions(self, row: Example | BadExample) -> Example | BadExample:
        if isinstance(row, BadExample) or not self.present:
            return row
        return row.with_images([replace(image, version=self._version(image.path)) for image in row.images])

    def _version(self, path: str) -> int:
        key = xxhash.xxh3_64_intdigest(os.fsencode(path)) >> 1
        at = min(int(self._keys.searchsorted(key)), len(self._keys) - 1)
        return int(self._versions[at]) if self._keys[at] == key else 0


def _paths(table: CachedRows) -> Iterator[bytes]:
    for batch in map_rows([table.path]).to_batches():
        yield from filter(None, batch["path"].unique().to_pylist())
        for cell in batch["more_images"].unique().to_pylist():
            yield from (os.fsencode(image.path) for image in further_images(cell))
