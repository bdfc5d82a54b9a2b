"""Writing a table's own columns with new ones beside them, as CSV, TSV, JSON Lines, JSON or Parquet."""

import base64
import csv
import datetime
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from samestep.readers.tables.table import (
    JSON_SUFFIXES,
    PARQUET_SUFFIXES,
    TABLE_SUFFIXES,
    Cells,
    OpenTable,
    distinct_names,
    json_column,
)
from samestep.utils.errors import UserError
from samestep.utils.outputs import AnyPath, check_replaceable
from samestep.utils.text.csv_output import as_it_was, safe_cell

_ROWS_IN_A_GROUP = 1024  # a row may hold an image
_SIGNED_NUMBER = re.compile(r"[+-][\d.,]+(?:[eE][+-]?\d+)?%?")


def check_table(flag: str, path: Path, command: str, inputs: Iterable[AnyPath]) -> None:
    """Call it before the work. It refuses an unknown format, an input, and a file that `command` did not write."""
    if path.suffix.lower() not in TABLE_SUFFIXES or path.is_dir():
        raise UserError(f"{flag} {path} does not name a table. Name a file that ends in .csv, .jsonl or .parquet.")
    check_replaceable(flag, command, [path], inputs)


def write_table(path: Path, added: pa.Table, source: OpenTable | None = None) -> list[str]:
    """Write each row of `source` with the same row of `added`, in the format that the suffix names.

    A malformed row of `source` keeps its place, with empty cells. Its columns are never replaced: a new one of the
    same name is numbered, as in `answer (2)`. Returns the new columns' names.
    """
    source = source or OpenTable([], ((number, {}) for number in range(len(added))))
    own: Iterable[Cells] = (cells if isinstance(cells, dict) else {} for _, cells in source.rows)
    if source.schema is None:  # any row of JSON may bring a new column
        own = list(own)
    names = distinct_names([*source.columns, *added.column_names])[len(source.columns) :]
    added = added.rename_columns(names).replace_schema_metadata(added.schema.metadata)
    new = (cells for batch in added.to_batches(_ROWS_IN_A_GROUP) for cells in batch.to_pylist())
    pairs = zip(own, new, strict=True)
    suffix = path.suffix.lower()
    if suffix in PARQUET_SUFFIXES:
        _write_parquet(path, source, own, added)
    elif suffix in JSON_SUFFIXES:
        _write_json(path, (old | more for old, more in pairs), as_list=suffix == ".json")
    else:
        _write_delimited(path, source, names, pairs, "," if suffix == ".csv" else "\t")
    return names


def write_rows(path: Path, columns: list[str], rows: Callable[[], Iterable[Cells]], were_delimited: bool) -> None:
    """In bounded memory. `rows` is called twice for Parquet, whose types must be known first."""
    suffix = path.suffix.lower()
    if suffix in PARQUET_SUFFIXES:
        _stream_parquet(path, columns, rows)
    elif suffix in JSON_SUFFIXES:
        _write_json(path, iter(rows()), as_list=suffix == ".json")
    else:
        source = OpenTable(columns, iter(()), "," if were_delimited else "")
        _write_delimited(path, source, [], ((cells, {}) for cells in rows()), "," if suffix == ".csv" else "\t")


def _stream_parquet(path: Path, columns: list[str], rows: Callable[[], Iterable[Cells]]) -> None:
    import pyarrow.parquet as pq

    def groups() -> Iterator[list[list[Any]]]:
        remaining = iter(rows())
        while group := list(islice(remaining, _ROWS_IN_A_GROUP)):
            yield [[cells.get(name) for cells in group] for name in columns]

    def converted(values: list[Any], kind: pa.DataType) -> pa.Array:
        if not pa.types.is_string(kind):
            return pa.array(values, kind)
        texts = [each if isinstance(each, str | None) else json.dumps(json_value(each)) for each in values]
        return json_column(texts).cast(kind)

    kinds = [pa.null()] * len(columns)
    for group in groups():
        kinds = [_common_type(kind, _parquet_column(values).type) for kind, values in zip(kinds, group, strict=True)]
    schema = pa.schema(zip(columns, kinds, strict=True))
    with pq.ParquetWriter(path, schema) as writer:
        for group in groups():
            writer.write_table(pa.table(list(map(converted, group, kinds)), schema=schema))


def _common_type(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    """A column of mixed types becomes text."""
    try:
        return pa.unify_schemas([pa.schema({"": each}) for each in (one, other)], promote_options="permissive")[0].type
    except pa.ArrowException:
        return pa.string()


def _write_parquet(path: Path, source: OpenTable, rows: Iterable[Cells], added: pa.Table) -> None:
    import pyarrow.parquet as pq

    if source.schema is None:
        records = list(rows)
        columns = {name: _parquet_column([each.get(name) for each in records]) for name in source.columns}
        columns |= dict(zip(added.column_names, added.columns, strict=True))
        pq.write_table(pa.table(columns, metadata=added.schema.metadata), path)
        return
    # The metadata tells `datasets` which columns are images and classes.
    schema = pa.schema([*source.schema, *added.schema], (source.schema.metadata or {}) | (added.schema.metadata or {}))
    remaining, start = iter(rows), 0
    with pq.ParquetWriter(path, schema) as writer:
        while group := list(islice(remaining, _ROWS_IN_A_GROUP)):
            own = pa.Table.from_pylist(group, source.schema)
            writer.write_table(pa.table([*own.columns, *added.slice(start, len(group)).columns], schema=schema))
            start += len(group)


def _parquet_column(values: list[Any]) -> pa.Array:
    column = json_column(values)
    if "struct<>" in str(column.type):  # Parquet has no type for an object without keys
        return pa.array([None if value is None else json.dumps(value) for value in values], pa.string())
    return column


def _write_json(path: Path, rows: Iterator[Cells], as_list: bool) -> None:
    lines = (json.dumps(json_value(row), ensure_ascii=False) for row in rows)
    # Half of a surrogate pair comes out as the JSON escape that it was read from.
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        if as_list:
            file.write("[\n")
            file.writelines(f",\n{line}" if number else line for number, line in enumerate(lines))
            file.write("\n]\n")
        else:
            file.writelines(f"{line}\n" for line in lines)


def _write_delimited(
    path: Path, source: OpenTable, new_names: list[str], pairs: Iterable[tuple[Cells, Cells]], delimiter: str
) -> None:
    """Text is kept from running as a spreadsheet's formula. A delimited source's cells stay as that file has them."""

    def guarded(value: Any) -> Any:
        return value if isinstance(value, str) and _SIGNED_NUMBER.fullmatch(value) else safe_cell(value)

    kept = as_it_was if source.delimiter else guarded
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow([*map(guarded, source.columns), *map(guarded, new_names)])
        for own, new in pairs:
            cells = map(json_value, [*(kept(own.get(name)) for name in source.columns), *map(guarded, new.values())])
            writer.writerow(
                json.dumps(cell, ensure_ascii=False) if isinstance(cell, dict | list) else cell for cell in cells
            )


def json_value(value: Any) -> Any:
    """With only JSON's types. Bytes become a data URL, which the image readers take."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        return {key: json_value(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [json_value(each) for each in value]
    if isinstance(value, bytes):
        return "data:application/octet-stream;base64," + base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)
