"""A table is written back with new columns, and other libraries read the same cells from it."""

import base64
import csv
import datetime
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from samestep.readers.tables.table import open_table
from samestep.readers.tables.writing import check_table, write_table
from samestep.utils.errors import UserError
from samestep.utils.outputs import replacing_output

READERS = {
    "csv": lambda path: list(csv.DictReader(path.read_text().splitlines(keepends=True))),
    "tsv": lambda path: list(csv.DictReader(path.read_text().splitlines(keepends=True), delimiter="\t")),
    "jsonl": lambda path: [json.loads(line) for line in path.read_text().splitlines()],
    "json": lambda path: json.loads(path.read_text()),
    "parquet": lambda path: pq.read_table(path).to_pylist(),
}


@pytest.mark.parametrize("suffix", READERS)
def test_every_row_keeps_its_place_and_its_cells(suffix, tmp_path):
    (tmp_path / "in.csv").write_text('id;answer\n007;"two\nlines, é"\n1;2;3\n-1.5;=A1\n')
    out = tmp_path / f"out.{suffix}"
    names = write_table(out, pa.table({"answer": ["a", "b", "-5"]}), open_table(tmp_path / "in.csv"))
    assert names == ["answer (2)"]
    assert [[row.get(name) or "" for name in ("id", "answer", "answer (2)")] for row in READERS[suffix](out)] == [
        ["007", "two\nlines, é", "a"],
        ["", "", "b"],
        ["-1.5", "=A1", "-5"],
    ]


def test_json_rows_come_back_as_they_were_with_keys_that_appear_late(tmp_path):
    rows = [{"id": number, "chat": ["text", {"type": "image"}]} for number in range(1100)] + [{"new": {}}]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for suffix in ("jsonl", "csv", "parquet"):
        write_table(tmp_path / f"out.{suffix}", pa.table({"new": range(1101)}), open_table(tmp_path / "in.jsonl"))
    assert READERS["jsonl"](tmp_path / "out.jsonl") == [row | {"new (2)": n} for n, row in enumerate(rows)]
    assert READERS["csv"](tmp_path / "out.csv")[-1] == {"id": "", "chat": "", "new": "{}", "new (2)": "1100"}
    assert json.loads(READERS["parquet"](tmp_path / "out.parquet")[0]["chat"]) == rows[0]["chat"]


def test_parquet_keeps_its_types_and_metadata(tmp_path):
    columns = {
        "image": [{"bytes": b"\xff\0", "path": None}] * 1500,
        "day": [datetime.date(2020, 1, 2)] * 1500,
        "score": pa.array([float("nan")] * 1500, pa.float32()),
    }
    pq.write_table(pa.table(columns, metadata={"huggingface": "{}"}), tmp_path / "in.parquet")
    added = pa.table({"vector": pa.array([[n, 0.5] for n in range(1500)], pa.list_(pa.float32()))})
    for suffix in ("parquet", "jsonl"):
        write_table(tmp_path / f"out.{suffix}", added, open_table(tmp_path / "in.parquet"))
    written, source = pq.read_table(tmp_path / "out.parquet"), pq.read_table(tmp_path / "in.parquet")
    assert written.drop("vector").schema.equals(source.schema, check_metadata=True)
    assert written["image"] == source["image"]
    assert written["vector"].to_pylist() == added["vector"].to_pylist()
    last = READERS["jsonl"](tmp_path / "out.jsonl")[-1]
    assert base64.b64decode(last.pop("image")["bytes"].partition(",")[2]) == b"\xff\0"
    assert last == {"day": "2020-01-02", "score": None, "vector": [1499, 0.5]}


def test_new_text_is_no_formula_in_a_spreadsheet(tmp_path):
    write_table(tmp_path / "out.csv", pa.table({"answer": ["=1+1", "-2.5"]}))
    assert (tmp_path / "out.csv").read_text() == "answer\n'=1+1\n-2.5\n"


def test_only_a_free_name_or_the_commands_own_table_is_claimed(tmp_path):
    for name in ("in.csv", "mine.csv"):
        (tmp_path / name).write_text("a\n1\n")
    for name, reason in {"in.csv": "is an input", "mine.csv": "did not write", "a.xlsx": "not name a table"}.items():
        with pytest.raises(UserError, match=reason):
            check_table("--out", tmp_path / name, "embed", [tmp_path / "in.csv"])
    for value in (1, 2):
        check_table("--out", tmp_path / "new" / "out.csv", "embed", [tmp_path / "in.csv"])
        with replacing_output("--out", "embed", tmp_path / "new" / "out.csv") as temporary:
            write_table(temporary, pa.table({"a": [value]}))
    assert (tmp_path / "new" / "out.csv").read_text() == "a\n2\n"


def test_a_carriage_return_does_not_end_a_row(tmp_path):
    write_table(tmp_path / "out.csv", pa.table({"answer": ["a\rb"]}))
    with (tmp_path / "out.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [["answer"], ["a\rb"]]
