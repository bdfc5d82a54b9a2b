import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samestep.readers.tables.json_files import read_json
from samestep.readers.tables.table import ROW, read_table
from samestep.utils.errors import UserError
from tests.readers.formats import write

NAMES = ["file_name", "text", "Notes"]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=80)
words = st.text("abcXYZ 019,;\t\"'\n#|\\é€ü", max_size=12) | st.sampled_from(["NA", "null", "007", "nan", "1e3", ""])


@st.composite
def tables(draw):
    names = draw(st.permutations(NAMES[: draw(st.integers(2, 3))]))
    cells = draw(st.lists(st.tuples(words.map(str.strip), words.map(str.strip)), min_size=1, max_size=8))
    rows = [dict(zip(NAMES, (f"{number}.jpg", *row), strict=True)) for number, row in enumerate(cells)]
    return [{name: row[name] for name in names} for row in rows]


encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
line_ends = st.sampled_from(["\n", "\r\n", "\r"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


def read(path, bad=None, encoding="utf-8"):
    return read_table(path, NAMES[:2], bad=bad, encoding=encoding).drop_columns(ROW).to_pylist()


@seeded
@given(
    rows=tables(),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from(
        [[], [["My captions"]], [["Export, 3 May; final"], []], [["Captions", "", ""], ["", "", ""]]]
    ),
    padding=st.sampled_from(["", " "]),
    blanks=st.sets(st.integers(0, 8)),
    encoding=encodings,
    line_end=line_ends,
    ends_with_one=st.booleans(),
)
def test_what_the_csv_module_writes_is_read_back_however_it_is_saved(
    folder, rows, delimiter, quoting, title, padding, blanks, encoding, line_end, ends_with_one
):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator="\n")
    writer.writerows([*title, [f"{padding}{name}{padding}" for name in rows[0]]])
    for number, row in enumerate(rows):
        writer.writerows([[""] * (number % 2 * len(row))] * (number in blanks) + [row.values()])
    saved = text.getvalue()[: None if ends_with_one else -1].replace("\n", line_end)
    assert read(write(folder / "t.csv", saved.encode(encoding)), encoding=encoding.removesuffix("-sig")) == rows


@seeded
@given(tables(), encodings, line_ends, st.booleans())
def test_json_lines_are_read_back_however_they_are_saved(folder, rows, encoding, line_end, as_ascii):
    text = (2 * line_end).join(json.dumps(row, ensure_ascii=as_ascii) for row in rows)
    assert read(write(folder / "t.jsonl", text.encode(encoding)), encoding=encoding.removesuffix("-sig")) == rows


@seeded
@given(
    st.lists(st.sampled_from([b"file_name", b"text", *(bytes([each]) for each in b',;\t"\n\r{}[]: a\0\xff\xc3')])),
    st.sampled_from(["csv", "jsonl", "json"]),
)
def test_any_bytes_give_a_table_or_a_message_that_names_the_file(folder, pieces, suffix):
    path = write(folder / f"junk.{suffix}", b"".join(pieces))
    try:
        numbers = read_table(path, NAMES, bad=[])[ROW].to_pylist()
    except UserError as error:
        assert path.name in str(error)
    else:
        assert numbers == sorted(set(numbers))


def test_a_malformed_row_costs_only_itself_and_rows_keep_their_line_numbers(tmp_path):
    text = 'Title\n\nfile_name,text\na,"two\nlines"\nb,one, too many\nc,"never closed\nd,fine\ne,"a ""b"""\nf,5" nail\n'
    bad = []
    table = read_table(write(tmp_path / "t.csv", text), NAMES, bad=bad)
    assert [tuple(row.values()) for row in table.to_pylist()] == [
        *(("a", "two\nlines", 4), ("d", "fine", 8), ("e", 'a "b"', 9), ("f", '5" nail', 10))
    ]
    assert [(each.row, each.reason[:11]) for each in bad] == [(6, "has 3 cells"), (7, "opens a quo")]


def test_quotes_may_be_escaped_with_a_backslash(tmp_path):
    text = 'text,file_name\n"say \\"hi\\", then go",a\n"ends in \\"x\\"",b\n"C:\\",c\n'
    assert [row["text"] for row in read(write(tmp_path / "t.csv", text))] == [
        'say "hi", then go',
        'ends in "x"',
        "C:\\",
    ]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("words", "encoding"),
    [("café", "cp1252"), ("żółta łódź", "cp1250"), ("ağaçta kuş", "cp1254"), ("собака", "cp1251"), ("犬", "shift_jis")],
)
def test_a_code_page_is_refused_with_its_line_until_it_is_named(tmp_path, words, encoding, line_end):
    text = "file_name,text\n" + "a,b\n" * 5000 + f"c,{words}\n"
    path = write(tmp_path / "t.csv", text.replace("\n", line_end).encode(encoding))
    with pytest.raises(UserError, match=r"t\.csv: line 5002 .*--encoding cp1252 or --encoding utf-16"):
        read(path)
    assert read(path, encoding=encoding)[-1]["text"] == words


@pytest.mark.parametrize(
    ("saved", "named", "advice"),
    [
        ("utf-16", "utf-8", "--encoding utf-16"),
        ("utf-16-le", "utf-8", "--encoding utf-16"),
        ("utf-16-be", "utf-8", "--encoding utf-16"),
        ("utf-16-le", "utf-16", "--encoding utf-16-le"),
        ("utf-16", "cp1252", "Check --encoding"),
        ("utf-8-sig", "cp1250", "Check --encoding"),
        ("utf-8", "utf-16", "Check --encoding"),
    ],
)
def test_a_wrong_encoding_that_would_decode_is_refused(tmp_path, saved, named, advice):
    with pytest.raises(UserError, match=f"line 1 .*{advice}"):
        read(write(tmp_path / "t.csv", "file_name,text\na,bc\n".encode(saved)), encoding=named)


def test_invalid_json_is_refused_with_its_line_and_column(tmp_path):
    with pytest.raises(UserError, match=r"t\.json \(row 2\).* column 10"):
        read_json(write(tmp_path / "t.json", '[{"a": "x"},\n {"a": 1,}]\n'), "utf-8")


@pytest.mark.parametrize(
    ("name", "start", "piece", "count", "message"),
    [
        ("t.csv", "file_name,text\na,", "x", 17_000_000, "line 2 is over the limit of 16,777,216 characters"),
        ("t.jsonl", '{"text": ', "[", 100_000, "nested deeper than the limit of 64"),
        ("t.json", "", "[", 100_000, "nested deeper than the limit of 64"),
    ],
)
def test_a_file_over_a_limit_is_refused(tmp_path, name, start, piece, count, message):
    with pytest.raises(UserError, match=message):
        read(write(tmp_path / name, start + piece * count))
