"""Excel workbooks and compressed tables, for images and for series."""

import bz2
import datetime
import gzip
import io
import json
import lzma
import zipfile

import openpyxl
import pyarrow as pa
import pytest

from samestep.cli import main
from samestep.readers.tables.table import ROW, read_table
from samestep.utils.errors import BadExample, UserError
from samestep.utils.text import compression
from tests.readers.formats import contents, expected, load, pairs, write, write_csv, write_images, write_jsonl

PAIRS = pairs()
ROWS = [("file_name", "text"), *(each[:2] for each in PAIRS)]


def zipped(data, *names):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names or ["export/t.csv", "__MACOSX/export/._t.csv"]:
            archive.writestr(name, data)
    return file.getvalue()


PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "zip": zipped,
}


def workbook(path, **sheets):
    """A cell is a value, or a value and its number format."""
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row, cells in enumerate(rows, 1):
            for column, each in enumerate(cells, 1):
                cell = sheet.cell(row, column, each[0] if isinstance(each, tuple) else each)
                if isinstance(each, tuple):
                    cell.number_format = each[1]
                elif cell.data_type == "f":
                    cell.data_type = "s"
    book.save(path)
    return path


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_compressed_table_gives_the_plain_one_s_examples_and_a_truncated_one_stops_the_run(tmp_path, suffix):
    write_images(tmp_path / "data", PAIRS)
    packed = PACKERS[suffix](write_csv(tmp_path / "t.csv", ROWS).read_bytes())
    table = write(tmp_path / "data" / f"captions.csv.{suffix}", packed)
    assert contents(load(table).train) == contents(load(table.parent).train) == expected(PAIRS)
    write(table, packed[:-30])
    with pytest.raises(UserError, match="is cut off or damaged") as raised:
        load(table.parent)
    assert not isinstance(raised.value, BadExample)


def test_an_archive_is_known_by_its_one_file_and_is_not_read_beside_its_unpacked_copy(tmp_path):
    write_images(tmp_path, PAIRS)
    lines = write_jsonl(tmp_path / "metadata.jsonl", ({"image": each.name, "text": each.text} for each in PAIRS))
    write(tmp_path / "metadata.jsonl.gz", gzip.compress(lines.read_bytes()))
    assert contents(load(tmp_path).train) == expected(PAIRS)
    assert contents(load(write(tmp_path / "a.zip", zipped(lines.read_bytes(), "a.jsonl"))).train) == expected(PAIRS)
    with pytest.raises(UserError, match=r"is an archive of 2 files\. Unpack it"):
        load(write(tmp_path / "b.zip", zipped(b"", "a.csv", "a.jpg")))


@pytest.mark.parametrize("name", ["t.csv.gz", "t.csv.zip", "t.xlsx"])
def test_a_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(compression, "_ALWAYS_ALLOWED", 1 << 16)
    pack = gzip.compress if name.endswith(".gz") else zipped
    with pytest.raises(UserError, match="over the limit of 200 times its size"):
        read_table(write(tmp_path / name, pack(b" " * (1 << 21))))


def test_a_workbook_s_table_is_found_under_a_title_and_after_a_sheet_of_instructions(tmp_path):
    write_images(tmp_path, PAIRS)
    workbook(tmp_path / "shop.xlsx", Help=[["Fill in the next sheet"]], Products=[["Spring range"], [], *ROWS])
    splits = load(tmp_path)
    assert contents(splits.train) == expected(PAIRS)
    assert "the sheet 'Products' is read, and not 'Help'" in splits.warnings[0]


def test_a_workbook_s_cells_are_read_as_they_are_shown_and_keep_their_row_numbers(tmp_path):
    cells = {
        "two\nlines; a|b": "two\nlines; a|b",
        (210, "000000"): "000210",
        (51234, r"000\-0000"): "005-1234",
        4006381333931: "4006381333931",
        (12.5, "0.00"): "12.50",
        (1.2345, "0.00"): "1.2345",
        (0.07, "0%"): "7%",
        0.1 + 0.2: "0.3",
        (datetime.datetime(2024, 2, 1), "d/m/yyyy"): "2024-02-01",
        datetime.datetime(2024, 2, 1, 9, 30): "2024-02-01 09:30:00",
        True: "TRUE",
        "#N/A": "",
    }
    table = read_table(workbook(tmp_path / "t.xlsx", A=[["id", "value"], *(["x", cell] for cell in cells)]))
    assert table["value"].to_pylist() == list(cells.values())
    assert table[ROW].to_pylist() == list(range(2, len(cells) + 2))


def test_the_series_reader_takes_workbooks_and_compressed_tables(tmp_path, capsys):
    rows = [("time", "x", "y"), *((step / 10, step % 7 + 0.125, step % 3 - 1.5) for step in range(40))]
    plain = write_csv(tmp_path / "a.csv", rows)
    packed = write(tmp_path / "packed" / "a.csv.gz", gzip.compress(plain.read_bytes()))
    found = []
    for source in (plain, packed.parent, workbook(tmp_path / "a.xlsx", Log=[["Bench 2"], *rows])):
        main(["inspect", "pretrain", str(source), "--jsonl"])
        line = json.loads(capsys.readouterr().out)
        found.append({key: value for key, value in line.items() if not str(value).count("a.")})
    assert found[0]["channels"] == 2
    assert found[0] == found[1] == found[2]
