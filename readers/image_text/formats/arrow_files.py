"""Parquet and Arrow files, which may hold their images, and the folders that `save_to_disk` writes."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from samestep.readers.image_text.formats.captions import image_folder, table_part
from samestep.readers.image_text.options import SourceOptions
from samestep.readers.image_text.schema.choosing import choose_columns
from samestep.readers.image_text.schema.columns import IMAGE_COLUMNS, Columns
from samestep.readers.image_text.schema.modalities import SAMPLE_ROWS, refuse_one_modality
from samestep.readers.image_text.schema.ratings import PreferenceData
from samestep.readers.image_text.schema.rows import Notes, Part, Row, shard_content, stamp_of, steady
from samestep.readers.images.files import ImageRef
from samestep.readers.io.cache import file_stamp
from samestep.readers.io.paths import printable
from samestep.readers.io.urls import RemoteFile
from samestep.readers.splits.names import split_in
from samestep.readers.tables.json_files import read_json
from samestep.readers.tables.table import OpenTable, parquet_batches, parquet_file, plain_name
from samestep.utils.errors import Truncated, UserError

_BYTES_NAMES = {"bytes", "data", "content", "imagebytes", "imagedata", "imgbytes", "jpeg"}


def embedded_columns(schema: pa.Schema) -> list[str]:
    def holds_bytes(kind: pa.DataType) -> bool:
        if pa.types.is_list(kind) or pa.types.is_large_list(kind):
            return holds_bytes(kind.value_type)
        if pa.types.is_struct(kind):
            return bool(kind.get_field_index("bytes") >= 0)
        return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))

    found = [field.name for field in schema if holds_bytes(field.type)]
    usual = set(map(plain_name, IMAGE_COLUMNS))
    # Beside a column of paths, plain bytes under another name are a checksum or the like.
    if any(plain_name(name) in usual for name in schema.names if name not in found):
        return [
            name for name in found if plain_name(name) in usual | _BYTES_NAMES or schema.field(name).type.num_fields
        ]
    return found


def schema_columns(file: str, schema: pa.Schema, options: SourceOptions) -> Columns:
    """`datasets` keeps the names of numbered classes in the schema."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        classes = {name: list(map(str, each["names"])) for name, each in features.items() if "names" in each}
    except (TypeError, KeyError, ValueError, AttributeError, RecursionError):
        classes = {}
    columns = choose_columns(file, schema.names, options, embedded_columns(schema), classes)
    columns.from_arrow = True
    return columns


def _checked_columns(file: str, schema: pa.Schema, options: SourceOptions, rows: Iterable[pa.RecordBatch]) -> Columns:
    """The `rows` are read only where the table may be one of text pairs or of image pairs."""
    sample = (cells for batch in islice(rows, 1) for cells in batch.slice(0, SAMPLE_ROWS).to_pylist())
    try:
        columns = schema_columns(file, schema, options)
    except PreferenceData:
        raise
    except UserError:
        refuse_one_modality(file, sample, options, None)
        raise
    if len(embedded_columns(schema)) > 1:
        refuse_one_modality(file, sample, options, columns)
    return columns


def parquet_part(path: Path, options: SourceOptions) -> Part:
    return embedding_parquet_part(path, options, str(image_folder(path, options))) or table_part(path, options)


def embedding_parquet_part(path: Path | RemoteFile, options: SourceOptions, folder: str | None) -> Part | None:
    """None for a plain table, which only names its images."""
    with parquet_file(path) as file:
        schema = file.schema_arrow
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
    columns = _checked_columns(printable(str(path)), schema, options, parquet_batches(path, SAMPLE_ROWS))
    if columns.image not in embedded_columns(schema) and not columns.classes:
        return None
    read = partial(_parquet_rows, path, columns, folder)
    starts = enumerate([0, *accumulate(sizes)][:-1])
    pieces = tuple(steady(path, partial(read, [group], before)) for group, before in starts)
    return Part(str(path), partial(read, None, 0), split_in(path.name), stamp_of(path), pieces, shard_content(path))


def _parquet_rows(
    path: Path | RemoteFile, columns: Columns, folder: str | None, groups: list[int] | None, before: int, notes: Notes
) -> Iterator[Row]:
    batches = parquet_batches(path, 64, row_groups=groups, columns=None if notes.wants_cells else columns.used)
    rows = (cells for batch in batches for cells in batch.to_pylist())
    return columns.read(enumerate(rows, before + 1), folder, notes)


def arrow_part(path: Path, options: SourceOptions, folder: Path | None = None) -> Part:
    read = partial(_arrow_rows, path, options, str(image_folder((folder or path.parent) / path.name, options)))
    return Part(str(path), read, split_in(path.name), file_stamp(path))


def _arrow_rows(path: Path, options: SourceOptions, folder: str, notes: Notes) -> Iterator[Row]:
    with _open_arrow(path) as (schema, batches, mapped):
        first = list(islice(batches := iter(batches), 1))
        columns, batches = _checked_columns(printable(path), schema, options, first), chain(first, batches)
        names, file = schema.names if notes.wants_cells else columns.used, str(path.absolute())
        rows = (cells for batch in batches for cells in _arrow_cells(batch, names, columns.image, mapped, file))
        yield from columns.read(enumerate(rows, 1), folder, notes)


def arrow_table(paths: Sequence[Path]) -> OpenTable:
    """Every cell of files that have the same columns."""

    def rows() -> Iterator[dict[str, Any]]:
        for path in paths:
            with _open_arrow(path) as (_, batches, _):
                for batch in batches:
                    batch.validate(full=True)
                    yield from batch.to_pylist()

    with _open_arrow(paths[0]) as (schema, _, _):
        return OpenTable(schema.names, enumerate(rows(), 1), schema=schema)


@contextmanager
def _open_arrow(path: Path) -> Iterator[tuple[pa.Schema, Iterable[pa.RecordBatch], pa.Buffer]]:
    try:
        with pa.memory_map(str(path)) as file:
            mapped = file.read_buffer()
        batches: Iterable[pa.RecordBatch]
        if mapped[:6].to_pybytes() == b"ARROW1":
            reader = pa.ipc.open_file(mapped)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pa.ipc.open_stream(mapped)
        yield reader.schema, batches, mapped
    except (pa.ArrowException, OSError) as error:
        raise Truncated(f"{path} is not an intact Arrow file ({error}). Copy or write it again.") from None


def _arrow_cells(
    batch: pa.RecordBatch, names: list[str], image: str | None, mapped: pa.Buffer, path: str
) -> Iterator[dict[str, Any]]:
    batch.validate(full=True)
    for index, cells in enumerate(batch.select([name for name in names if name != image]).to_pylist()):
        yield cells | ({image: _in_place(batch[image][index], mapped, path)} if image else {})


def _in_place(cell: pa.Scalar, mapped: pa.Buffer, path: str) -> Any:
    """An uncompressed Arrow file holds each image's bytes in one run, so they are read from there and not copied."""
    if cell.is_valid and isinstance(cell, pa.StructScalar) and "bytes" in cell:
        return {"bytes": _in_place(cell["bytes"], mapped, path), "path": cell["path"].as_py() if "path" in cell else ""}
    if cell.is_valid and isinstance(cell, pa.BinaryScalar) and not isinstance(cell, pa.StringScalar):
        data = cell.as_buffer()
        if data.size and 0 <= (offset := data.address - mapped.address) <= mapped.size - data.size:
            return ImageRef("", path, offset, data.size)
    return cell.as_py()


def is_saved_dataset(folder: Path) -> bool:
    is_one_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return is_one_split or (folder / "dataset_dict.json").is_file()


def saved_parts(folder: Path, options: SourceOptions, beside: Path | None = None) -> list[Part]:
    """A Dataset or DatasetDict from `save_to_disk`. Its files are read directly, which spares importing `datasets`."""
    index = folder / ("dataset_dict.json" if (folder / "dataset_dict.json").exists() else "state.json")
    try:
        listed = read_json(index, encoding=None)
        names = listed["splits"] if "splits" in listed else [each["filename"] for each in listed["_data_files"]]
        paths = [folder / Path(name).name for name in names]
    except (KeyError, TypeError):
        raise UserError(f"{index} is not as save_to_disk writes it. Save the data set again.") from None
    if index.name == "state.json":
        return [arrow_part(path, options, beside) for path in paths]
    # A split with a name of its own is read only if there is no usual one.
    paths = [path for path in paths if split_in(path.name)] or paths
    paths = [path for path in paths if path.parent == folder and path.name != ".."]
    return [replace(part, split=split_in(path.name)) for path in paths for part in saved_parts(path, options, folder)]
