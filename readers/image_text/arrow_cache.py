"""A part's rows as an Arrow file in the cache, which every process and worker maps instead of holding a copy."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
from tqdm import tqdm

from samestep.readers.image_text.options import SourceOptions
from samestep.readers.image_text.schema.rows import Example, Notes, Part, Row
from samestep.readers.images.checks import content_id
from samestep.readers.images.files import ImageRef
from samestep.readers.io.cache import cached_each
from samestep.readers.io.mapping import map_table
from samestep.readers.io.paths import printable
from samestep.readers.splits.names import SPLITS
from samestep.utils.errors import BadExample
from samestep.utils.files import read_json

SPLIT_CODES = (None, *SPLITS)
BAD = "bad"  # the kind of a row whose text is the reason why it is left out
_STRING = pa.large_string()
SCHEMA = pa.schema(
    {
        **dict.fromkeys(("text", "prompt", "kind", "file", "chat", "name"), _STRING),
        "path": pa.large_binary(),
        **dict.fromkeys(("offset", "size", "row"), pa.int64()),
        "more_images": _STRING,  # as JSON, or empty
        "group": _STRING,
        **dict.fromkeys(("text_id", "context_id"), pa.int64()),
        "split": pa.int8(),
    }
)
EXAMPLE_COLUMNS = 12  # the first, which `from_cells` takes
_BATCH = 8192


@dataclass(frozen=True)
class CachedRows:
    name: str
    path: Path
    notes: Notes
    beside: str  # the part's own warning, which the cache must not keep


def map_rows(paths: list[Path]) -> pa.Table:
    tables = [map_table(path) for path in paths]
    return pa.concat_tables(tables) if tables else SCHEMA.empty_table()


def row_at(columns: list[pa.ChunkedArray], index: int) -> Example | BadExample:
    """`columns` are those of a table from `map_rows`."""
    return from_cells(*(column[index].as_py() for column in columns[:EXAMPLE_COLUMNS]))


def from_cells(text: str, prompt: str, kind: str, file: str, chat: str, *cells: Any) -> Example | BadExample:
    name, path, offset, size, row, more, group = cells
    if kind == BAD:
        return BadExample(file, text, row)
    image = ImageRef(name, os.fsdecode(path), offset, size)
    return Example(image, text, prompt, kind, file, row, chat, further_images(more), group)


def further_images(cell: str) -> tuple[ImageRef, ...]:
    return tuple(ImageRef(*each) for each in json.loads(cell)) if cell else ()


def cache_part(part: Part, options: SourceOptions) -> CachedRows:
    """Reads the part, unless it is unchanged since it was last read with these options."""
    return next(cache_parts([part], options))


def cache_parts(parts: Sequence[Part], options: SourceOptions) -> Iterator[CachedRows]:
    """Each part's cached rows, when it is asked for. Processes that ask for the same parts share the reading."""
    root = options.image_root and Path(options.image_root).absolute()
    jobs = (((part.name, part.stamp, part.split, part.subset, options, root), partial(_write, part)) for part in parts)
    for part, folder in zip(parts, cached_each("rows", jobs), strict=True):
        notes = Notes(**read_json(folder / "notes.json"))
        if part.stamp and notes.witness and not Path(notes.witness).exists():
            yield cache_part(replace(part, stamp=None), options)
        else:
            yield CachedRows(part.name, folder / "rows.arrow", notes, part.warning)


def _write(part: Part, folder: Path) -> bool:
    notes = Notes()
    rows = tqdm(part.read(notes), f"Reading {part.name[-40:]}", unit=" rows", delay=2, leave=False, disable=None)
    with pa.ipc.new_file(str(folder / "rows.arrow"), SCHEMA) as writer, (folder / "images").open("wb") as pack:
        records = _records(iter(rows), part.split, pack)
        while batch := list(islice(records, _BATCH)):
            writer.write_batch(pa.record_batch(list(map(list, zip(*batch, strict=True))), schema=SCHEMA))
    (folder / "notes.json").write_text(json.dumps(asdict(notes)))
    return bool(part.stamp and notes.reusable)


def _records(rows: Iterator[Row], part_split: str | None, pack: BinaryIO) -> Iterator[tuple[Any, ...]]:
    """Images that came as bytes, from Parquet or a compressed shard, go to `pack` to be read from there."""
    last: tuple[bytes | None, int] = None, 0
    codes = {name: SPLIT_CODES.index(name or part_split) for name in SPLIT_CODES}

    def place(image: ImageRef) -> tuple[str, str, int, int]:
        nonlocal last
        if image.data is None:
            return image.name, image.path, image.offset, image.size
        if image.data != last[0]:
            last = image.data, pack.tell()
            pack.write(image.data)
        return image.name, pack.name, last[1], len(image.data)

    for split, row in rows:
        if isinstance(row, BadExample):
            reason, no_image = (printable(row.reason), "", BAD, printable(row.file), ""), ("", b"", 0, 0)
            yield *reason, *no_image, row.row, "", "", 0, 0, codes[split]
            continue
        name, path, *run = place(row.image)
        more = json.dumps([place(each) for each in row.more_images]) if row.more_images else ""
        ids = content_id(row.answers), content_id(row.context) if row.prompt or row.chat else 0
        texts = row.text, row.prompt, row.kind, row.file, row.chat
        yield *texts, name, os.fsencode(path), *run, row.row, more, row.group, *ids, codes[split]
