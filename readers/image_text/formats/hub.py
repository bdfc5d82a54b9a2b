"""Data sets on the Hugging Face Hub, named as OWNER/NAME, which @REVISION and :CONFIG may follow."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import psutil
import pyarrow as pa

from samestep.readers.image_text.formats.arrow_files import arrow_part, schema_columns
from samestep.readers.image_text.options import SourceOptions
from samestep.readers.image_text.schema.rows import Notes, Part, Row
from samestep.readers.io.stalls import unless_stalled
from samestep.readers.io.urls import NotFound, read_whole
from samestep.readers.splits.names import split_in
from samestep.utils.errors import UserError
from samestep.utils.outages import Unavailable, patient_items

_RECORDS_AT_ONCE, _ROW_GROUP, _SIGN_OF_LIFE = 32, 100 << 20, 4 << 20  # the last two in bytes
# After hf://, a slash ends the revision and starts a path, as HfFileSystem reads it.
_REVISION = r"refs/(?:convert|pr)/\w+|(?(url)[\w.%-]+|[\w.%/-]+)"
HUB_NAME = re.compile(
    rf"(?P<url>hf://datasets/)?(?P<name>\w[\w.-]*/\w[\w.-]*)(?::(?P<before>[\w.-]+))?"
    rf"(?:@(?P<revision>{_REVISION})(?(before)|(?::(?P<after>[\w.-]+))?))?"
)


def hub_parts(source: str, options: SourceOptions, streaming: bool) -> list[Part]:
    import datasets

    match = HUB_NAME.fullmatch(source)
    assert match is not None
    name, config = match["name"], match["before"] or match["after"]
    revision = match["revision"] and unquote(match["revision"])
    try:
        splits = datasets.load_dataset(name, config, revision=revision, streaming=streaming)
    except Exception as error:  # Its errors share no base class.
        cause = " ".join(str(error).split())[:400]
        raise UserError(
            f"{source} is not a file or folder here, and the Hub did not give a data set of that name ({cause}). "
            f"Check the path{' and the revision' * bool(revision)}. "
            f"A gated data set needs `hf auth login`; one with several configs, {name}:CONFIG."
        ) from None
    parts = []
    for split in [split for split in splits if split_in(split)] or list(splits):
        dataset, file = splits[split], f"{source} ({split})"
        if not streaming:
            files = [Path(each["filename"]) for each in dataset.cache_files]
            parts += [replace(arrow_part(path, options), split=split_in(split)) for path in files]
            continue
        dataset = dataset.decode(False) if dataset.features else dataset
        count = dataset.num_shards
        pieces = tuple(partial(_shard_rows, dataset, index, name, file, options) for index in range(count))
        parts.append(Part(file, partial(_all_rows, pieces), split_in(split), None, pieces, f"{file} {count}"))
    return parts


def _all_rows(pieces: tuple[Any, ...], notes: Notes) -> Iterator[Row]:
    return chain.from_iterable(piece(notes) for piece in pieces)


def _shard_rows(dataset: Any, index: int, name: str, file: str, options: SourceOptions, notes: Notes) -> Iterator[Row]:
    records = patient_items(partial(_records, dataset.shard(dataset.num_shards, index), file))
    first = list(islice(records, 1))
    if not first:
        return
    schema = dataset.features.arrow_schema if dataset.features else pa.RecordBatch.from_pylist(first).schema
    columns = schema_columns(f"{file}, shard {index}", schema, options)
    folder = str(Path(options.image_root).expanduser().absolute()) if options.image_root else None

    def with_image(cells: dict[str, Any]) -> dict[str, Any]:
        cell = cells.get(columns.image or "")
        for each in cell if isinstance(cell, list) else [cell]:
            if isinstance(each, dict) and not each.get("bytes"):
                each["bytes"] = _own_file(str(each.get("path")), name)
        return cells

    yield from columns.read(enumerate(map(with_image, chain(first, records)), 1), folder, notes)


def _records(shard: Any, file: str) -> Iterator[dict[str, Any]]:
    """`datasets` would retry a stalled server for minutes. It shows no progress, so all traffic counts as that."""
    records = iter(shard)

    def received() -> int:
        return int(psutil.net_io_counters().bytes_recv // _SIGN_OF_LIFE)

    try:
        while some := unless_stalled(lambda: list(islice(records, _RECORDS_AT_ONCE)), _ROW_GROUP, received):
            yield from some
    except Exception as error:
        raise Unavailable(file, " ".join(str(error).split())[:400] or "the server does not answer") from None


def _own_file(path: str, name: str) -> bytes | None:
    """A repository of loose images streams their addresses. Only those inside that repository are followed."""
    if not path.startswith((f"hf://datasets/{name}@", f"hf://datasets/{name}/")) or ".." in path.split("/"):
        return None
    try:
        return read_whole(path)
    except NotFound:
        return None
