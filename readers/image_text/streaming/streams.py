"""Training data that is read as it is needed, in an order that depends on the seed and the epoch alone."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import filterfalse, islice
from pathlib import Path
from typing import Any

import xxhash

from samestep.readers.image_text.arrow_cache import SPLIT_CODES, CachedRows, cache_parts, map_rows, row_at
from samestep.readers.image_text.options import SourceOptions
from samestep.readers.image_text.schema.rows import Example, Notes, Row, RowReader
from samestep.readers.image_text.streaming.loose_images import LooseImages
from samestep.readers.image_text.streaming.shard_index import (
    IndexedRow,
    IndexedShard,
    Record,
    all_with_bytes,
    identify,
    indexed_rows,
    is_remote,
    row_of,
    with_bytes,
)
from samestep.readers.images.checks import content_id
from samestep.utils.errors import BadExample

_LANES = 8  # pieces read side by side
_CACHED_PIECE = 256  # rows


@dataclass
class Stream:
    """Pieces (shards, row groups) are read in a shuffled order, several at once, and shuffled again a block at a time.

    Unlike a sliding shuffle buffer, a block can be reproduced from where it began, so a resume loses nothing.
    """

    pieces: list[RowReader | IndexedShard]
    block_size: int
    content: str
    countable: bool  # True if a pass over the records reads no image
    held_out: dict[int, set[int]] = field(default_factory=dict)  # images to skip: their ids by their size
    held_groups: set[str] = field(default_factory=set)  # rows to skip, by --hold_out_column
    options: SourceOptions = field(default_factory=SourceOptions)  # that the indices are made with
    loose: LooseImages = field(default_factory=LooseImages)  # those that its tables name
    _fetched: dict[Record, Example | BadExample] = field(default_factory=dict)

    def __getitem__(self, record: Record) -> Example:
        """The example with its image's bytes, which only the process that trains on it needs to read."""
        fetched = self._fetched.pop(record, None) if isinstance(record, IndexedRow) else None
        example = fetched or with_bytes(record)
        if isinstance(example, BadExample):
            raise example
        return example

    def fetch_ahead(self, records: Sequence[Record]) -> None:
        """A request for each image in turn would leave a worker idle for most of its time."""
        remote = [record for record in records if is_remote(record)]
        self._fetched = dict(zip(remote, all_with_bytes(remote), strict=True))

    @cached_property
    def count(self) -> int | None:
        """The records of an epoch, bad ones included."""
        return sum(1 for piece in self._open(range(len(self.pieces))) for _ in piece) if self.countable else None

    @property
    def fingerprint(self) -> str:
        described = f"{self.content} {self.block_size} {sorted(each for ids in self.held_out.values() for each in ids)}"
        return xxhash.xxh3_128_hexdigest(described.encode(errors="backslashreplace"))

    def sample(self, size: int) -> list[Example]:
        """The same examples whatever the run's seed."""
        rows = (row_of(record) for _, record in self.records(0, 0))
        return list(islice((row for row in rows if isinstance(row, Example)), size))

    def first_images(self, size: int) -> dict[int, tuple[int, int]]:
        """By position among the first `size` records: the content id and the size of each image that can be read."""
        found = identify(record for _, record in islice(self.records(0, 0), size))
        return {position: each for position, each in enumerate(found) if each}

    def records(self, seed: int, epoch: int, cursor: Any = None) -> Iterator[tuple[Any, Record]]:
        """Each record with a JSON-able cursor, from which another call goes on just after that record."""
        order = list(range(len(self.pieces)))
        random.Random(f"{seed} {epoch}").shuffle(order)
        cursor = cursor or {"block": 0, "opened": 0, "lanes": [], "done": 0}
        number, opened, done = cursor["block"], cursor["opened"], cursor["done"]
        unopened = self._open([*(piece for piece, _ in cursor["lanes"]), *order[opened:]])
        lanes: list[tuple[int, int, Iterator[Record]]] = [
            (piece, taken, islice(next(unopened), taken, None)) for piece, taken in cursor["lanes"]
        ]
        while lanes or opened < len(order):
            start = {"block": number, "opened": opened, "lanes": [[piece, taken] for piece, taken, _ in lanes]}
            block: list[Record] = []
            while len(block) < self.block_size and (lanes or opened < len(order)):
                if len(lanes) < _LANES and opened < len(order):
                    lanes.insert(0, (order[opened], 0, next(unopened)))
                    opened += 1
                piece, taken, rest = lanes.pop(0)
                if (record := next(rest, None)) is not None:
                    block.append(record)
                    lanes.append((piece, taken + 1, rest))
            random.Random(f"{seed} {epoch} {number}").shuffle(block)
            for position in range(done, len(block)):
                yield {**start, "done": position + 1}, block[position]
            number, done = number + 1, 0

    def _open(self, numbers: Iterable[int]) -> Iterator[Iterator[Record]]:
        """The records of each of these pieces. A plain shard is indexed when a process first comes to it."""
        pieces = [self.pieces[number] for number in numbers]
        indices = cache_parts([piece.part for piece in pieces if isinstance(piece, IndexedShard)], self.options)
        records: Iterator[Record]
        for piece in pieces:
            if isinstance(piece, IndexedShard):
                records = indexed_rows(next(indices).path, piece, self.held_out)
            else:
                rows = (self.loose.with_versions(row) for _, row in piece(Notes()))
                records = (row for row in rows if not (self.held_out and self._is_held_out(row)))
            yield filterfalse(self._is_in_held_group, records) if self.held_groups else records

    def _is_in_held_group(self, record: Record) -> bool:
        return isinstance(row := row_of(record), Example) and row.group in self.held_groups

    def _is_held_out(self, record: Record) -> bool:
        """Only an image of the very size of a held-out one needs reading."""
        try:
            ids = self.held_out.get(record.subject.byte_count()) if isinstance(record, Example) else None
            return bool(ids and isinstance(record, Example) and content_id(record.subject.read_bytes()) in ids)
        except BadExample:
            return False


def cached_pieces(rows: CachedRows) -> list[RowReader]:
    """Each piece takes rows from all over the table, which may be sorted by class."""
    count = -(-len(map_rows([rows.path])) // _CACHED_PIECE)
    return [partial(_strided_rows, rows.path, first, count) for first in range(count)]


def _strided_rows(path: Path, first: int, stride: int, notes: Notes) -> Iterator[Row]:
    table = map_rows([path])
    columns, splits = table.columns, table["split"]
    return ((SPLIT_CODES[splits[at].as_py()], row_at(columns, at)) for at in range(first, len(table), stride))


def only_splits(read: RowReader, own: str | None, wanted: set[str | None], notes: Notes) -> Iterator[Row]:
    """`own` is the split of the rows that name none."""
    return ((split, row) for split, row in read(notes) if (split or own) in wanted)
