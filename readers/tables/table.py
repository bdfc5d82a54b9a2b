"""CSV, TSV, JSON Lines, JSON, Parquet and Excel tables, as people save them."""

import difflib
import json
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from samestep.readers.io.urls import RemoteFile
from samestep.readers.tables.delimited import DELIMITERS, SAMPLE_LINES, Layout, filled_width, find_layout, split_rows
from samestep.readers.tables.json_files import is_json_lines, json_lines, read_json
from samestep.readers.tables.limits import check_padding, check_width
from samestep.readers.tables.workbooks import OTHER_WORKBOOK_SUFFIXES, WORKBOOK_SUFFIXES, is_workbook, sheet_lines
from samestep.utils.errors import BadExample, EmptyFile, Truncated, UserError
from samestep.utils.text.compression import COMPRESSION_SUFFIXES, inner_suffix, is_compressed
from samestep.utils.text.decoding import read_lines

ROW = "__row__"
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", *JSON_SUFFIXES, *PARQUET_SUFFIXES)  # which can also be written
_PACKED = [text + packed for text in TABLE_SUFFIXES if text not in PARQUET_SUFFIXES for packed in COMPRESSION_SUFFIXES]
TABLE_ENDINGS = (*TABLE_SUFFIXES, *WORKBOOK_SUFFIXES, *_PACKED)
METADATA_NAMES = tuple(f"metadata{ending}" for ending in TABLE_ENDINGS)

Cells = dict[str, Any]
NumberedRows = Iterator[tuple[int, Cells | BadExample]]


@dataclass
class OpenTable:
    """A table being read. A row's number is its line in a text file, and else counts from 1."""

    columns: list[str]
    rows: NumberedRows
    delimiter: str = ""
    short_rows: list[int] = field(default_factory=list)  # those read so far that were padded with empty cells
    schema: pa.Schema | None = None  # where the file states its types
    warnings: list[str] = field(default_factory=list)  # of what else the file holds


def is_table(path: Path) -> bool:
    """By its name. Reading a workbook in another format says what to save it as."""
    return inner_suffix(path) in (*TABLE_SUFFIXES, *WORKBOOK_SUFFIXES, *OTHER_WORKBOOK_SUFFIXES)


def read_table(
    path: Path,
    expect: Iterable[str] = (),
    header: bool = True,
    bad: list[BadExample] | None = None,
    *,
    encoding: str = "utf-8",
) -> pa.Table:
    """The whole table, with each row's number in the column `ROW`. Delimited cells stay strings.

    `expect` holds likely column names, which tell the header from notes above it. Without a header the columns are
    named "1", "2" and so on. A malformed row is added to `bad`, or raised if there is no such list.
    """
    if path.suffix.lower() in PARQUET_SUFFIXES and path.is_file():
        whole = pa.Table.from_batches(list(parquet_batches(path, 1 << 16)), parquet_file(path).schema_arrow)
        whole = whole.rename_columns(distinct_names(whole.column_names))
        return whole.append_column(ROW, pa.array(range(1, len(whole) + 1), pa.int64()))
    return to_arrow(open_table(path, expect, header, encoding=encoding), bad)


def to_arrow(table: OpenTable, bad: list[BadExample] | None) -> pa.Table:
    rows = _good_rows(table.rows, bad)
    if table.delimiter:
        schema = pa.schema([*((name, pa.string()) for name in table.columns), (ROW, pa.int64())])
        batches = iter(lambda: list(islice(rows, 1 << 14)), [])
        whole = pa.Table.from_batches((pa.RecordBatch.from_pylist(batch, schema) for batch in batches), schema)
        return whole.replace_schema_metadata({"delimiter": table.delimiter})
    records = list(rows)
    names = [name for name in dict.fromkeys(chain(table.columns, *records)) if name != ROW]
    whole = pa.table({name: json_column([record.get(name) for record in records]) for name in [*names, ROW]})
    return whole.replace_schema_metadata({"delimiter": ""})


def column_names(table: pa.Table) -> list[str]:
    return [name for name in table.column_names if name != ROW]


def open_table(path: Path, expect: Iterable[str] = (), header: bool = True, *, encoding: str = "utf-8") -> OpenTable:
    """Like `read_table`, a row at a time, with a BadExample in the place of each malformed row."""
    if not path.is_file():
        raise UserError(f"{path} {'is not a file' if path.exists() else 'does not exist'}. Check the path.")
    suffix = inner_suffix(path)
    if suffix in PARQUET_SUFFIXES:
        if is_compressed(path):
            raise UserError(f"{path} is Parquet inside a {path.suffix} file. Unpack it.")
        rows = (row for batch in parquet_batches(path) for row in batch.to_pylist())
        schema = parquet_file(path).schema_arrow
        return OpenTable(schema.names, enumerate(rows, 1), schema=schema)
    if suffix in JSON_SUFFIXES:
        values = json_lines(path, encoding) if is_json_lines(path) else json_records(path, read_json(path, encoding))
        return json_table(path, values)
    expect, warnings = list(expect), list[str]()
    table = delimited_table(path, table_lines(path, encoding, expect, warnings), expect, header)
    table.warnings = warnings
    return table


def table_lines(path: Path, encoding: str, expect: Iterable[str], warnings: list[str]) -> Iterator[str]:
    """Those of a text file, or the rows of a workbook as CSV."""
    return sheet_lines(path, _is_among(expect), warnings) if is_workbook(path) else read_lines(path, encoding)


def _is_among(names: Iterable[str]) -> Callable[[str], bool]:
    wanted = set(map(plain_name, names))
    return lambda cell: len(cell) < 100 and plain_name(cell) in wanted


def delimited_table(path: Path, lines: Iterator[str], expect: Iterable[str], header: bool) -> OpenTable:
    sample = list(islice(lines, SAMPLE_LINES))
    layout = find_layout(sample, _is_among(expect), header, "," if is_workbook(path) else DELIMITERS)
    if layout is None:
        raise EmptyFile(f"{path} is empty. Check the path.")
    check_width(path, filled_width(layout.names))
    if header:
        columns = distinct_names(layout.names[: filled_width(layout.names)])
    else:
        width = max(filled_width(cells or []) for _, cells in split_rows(sample, layout.delimiter))
        columns, layout = [str(n + 1) for n in range(width)], layout._replace(line=layout.line - 1, names=[])
    short: list[int] = []
    rows = _delimited_rows(str(path), chain(sample, lines), layout, columns, short)
    return OpenTable(columns, rows, layout.delimiter, short)


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """`File Name`, `file_name` and `fileName` are one name."""
    return re.sub(r"[\W_]+", "", name).casefold() or name.strip()


def find_column(
    names: Sequence[str],
    usual: Iterable[str],
    chosen: str | None = None,
    *,
    file: object,
    what: str,
    flag: str,
    required: bool = True,
    likely: str | None = None,
) -> str | None:
    """The column that the user chose with `flag`, or else the first of the `usual` ones, however it is spelled.

    If there is none, the message suggests `likely`.
    """
    names = [name for name in names if name != ROW]
    if chosen in names:
        return chosen
    flag = "--" + flag.lstrip("-")
    for wanted in map(plain_name, [chosen] if chosen else usual):
        matches = [name for name in names if plain_name(re.sub(r" \(\d+\)$", "", name)) == wanted]
        if len(matches) > 1:
            options = " or ".join(f"{flag} '{name}'" for name in matches)
            raise UserError(f"{file} has {len(matches)} columns named {matches[0]}. Choose with {options}.")
        if matches:
            return matches[0]
    found = ", ".join(name[:40] for name in names[:20]) + (", ..." if len(names) > 20 else "")
    if chosen:
        close = difflib.get_close_matches(chosen, names, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"Check {flag}."
        raise UserError(f"{file} has no column '{chosen}' (found: {found}). {hint}")
    if required:
        example = shlex.quote(likely[:40]) if likely else "NAME"
        raise UserError(f"{file} has no {what} column (found: {found}). Name it with {flag} {example}.")
    return None


def parquet_file(path: Path | RemoteFile) -> Any:
    import pyarrow.parquet as pq

    try:
        source = path if isinstance(path, Path) else path.open("rb", buffering=0)
        file = pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
        check_width(path, file.metadata.num_columns)
        return file
    except (pa.ArrowException, OSError) as error:
        raise Truncated(f"{path} is not an intact Parquet file ({error}). Copy or write it again.") from None


def parquet_batches(path: Path | RemoteFile, size: int = 256, **selection: Any) -> Iterator[pa.RecordBatch]:
    try:
        with parquet_file(path) as file:
            yield from file.iter_batches(size, use_threads=False, **selection)
    except (pa.ArrowException, OSError) as error:
        raise Truncated(f"{path} is damaged ({' '.join(str(error).split())}). Copy or write it again.") from None


def json_records(path: Path, document: Any) -> Iterator[tuple[int, Any]]:
    """A list of objects, bare or as the only such list of an object; or one object, as a table of one row."""
    if isinstance(document, dict):
        lists = [value for value in document.values() if isinstance(value, list) and value]
        lists = [value for value in lists if isinstance(value[0], dict) and not {"role", "from"} & set(value[0])]
        document = lists[0] if len(lists) == 1 else [document]
    if not isinstance(document, list):
        raise UserError(f"{path} must hold a list of objects, one for each row.")
    return enumerate(document, 1)


def json_table(path: Path, values: Iterator[tuple[int, Any]]) -> OpenTable:
    """The columns are the keys of the first 1,000 rows, each as it was first spelled. Later rows add theirs."""
    spelling: dict[str, str] = {}
    settled: set[str] = set()
    columns: list[str] = []
    objects = cells_so_far = 0

    def row(number: int, value: Any) -> tuple[int, Cells | BadExample]:
        nonlocal objects, cells_so_far
        if not isinstance(value, dict | BadExample):
            return number, BadExample(str(path), "is not a JSON object", number)
        if isinstance(value, dict) and not settled.issuperset(value):
            names = [spelling.setdefault(plain_name(key), key.strip()) for key in value]
            value = dict(zip(names if len(set(names)) == len(names) else value, value.values(), strict=True))
            columns.extend(name for name in value if name not in settled)
            settled.update(value)
            check_width(path, len(columns))
        if isinstance(value, dict):
            objects, cells_so_far = objects + 1, cells_so_far + len(value)
            check_padding(path, len(columns), objects, cells_so_far)
        return number, value

    rows = (row(number, value) for number, value in values)
    sample = list(islice(rows, 1000))
    if not settled:
        faults = [cells for _, cells in sample if isinstance(cells, BadExample)]
        raise faults[0] if faults else EmptyFile(f"{path} is empty. Check the path.")
    return OpenTable(columns, chain(sample, rows))


def _delimited_rows(
    file: str, lines: Iterator[str], layout: Layout, columns: list[str], short: list[int]
) -> NumberedRows:
    width, cells_so_far = len(columns), 0
    # The lines above the header are dropped unread, so that a quote in a title opens nothing.
    above = layout.line - 1 if layout.names else layout.line
    for rows, (number, cells) in enumerate(split_rows(islice(lines, above, None), layout.delimiter), 1):
        number += above
        cells_so_far += len(cells or ())
        if cells is None:
            yield number, BadExample(file, 'opens a quote (") that is never closed', number)
        elif cells == layout.names:  # the header, which comes again where files were joined
            continue
        elif len(cells) == width:
            yield number, dict(zip(columns, cells, strict=True))
        elif cells[0].startswith("# "):
            continue
        elif (filled := filled_width(cells)) > width:
            reason = f"has {filled} cells under {width} column names; put quotes around a cell that holds"
            yield number, BadExample(file, f"{reason} {layout.delimiter!r}", number)
        else:
            check_padding(file, width, rows, cells_so_far)
            short += [number] if len(cells) < width else []
            yield number, dict(zip(columns, cells + [""] * width, strict=False))


def distinct_names(names: Iterable[str]) -> list[str]:
    """Number the repeats: a, a (2). A blank name becomes its position."""
    distinct: dict[str, None] = {}
    repeats: defaultdict[str, Iterator[int]] = defaultdict(lambda: count(2))
    for position, name in enumerate(names, 1):
        name = name.strip() or f"column {position}"
        spellings = chain([name], (f"{name} ({repeat})" for repeat in repeats[name]))
        distinct[next(each for each in spellings if each not in distinct)] = None
    return list(distinct)


def _good_rows(rows: NumberedRows, bad: list[BadExample] | None) -> Iterator[Cells]:
    for number, cells in rows:
        if not isinstance(cells, BadExample):
            cells[ROW] = number
            yield cells
        elif bad is None:
            raise cells
        else:
            bad.append(cells)


def json_column(values: list[Any]) -> pa.Array:
    """A column of mixed types becomes text, as it would be in a CSV file."""
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError, UnicodeError):
        texts = (value if value is None or isinstance(value, str) else json.dumps(value) for value in values)
        return pa.array([text and text.encode(errors="replace").decode() for text in texts], pa.string())
