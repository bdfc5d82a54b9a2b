"""Users' text stays text, on the terminal and in tables, and no URL's secret is stored."""

import csv
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pytest
import yaml

from samestep.cli import main
from samestep.readers.tables.table import open_table
from samestep.readers.tables.writing import write_table
from samestep.utils.redaction import redacted, redacted_options
from samestep.utils.text.csv_output import csv_text
from tests.cases.contrastive import write_towers
from tests.readers import formats
from tests.readers.test_urls import PAIRS, web  # noqa: F401
from tests.support.commands import enter_copy, refusal

TEXTS = ["- red ellipse", "=1+1", "@home", "+ one", "'tis", "'- quoted'", "''=x", "'", "-2.5", 'a "b"', "-\nc"]
ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b"


def texts_of(path):
    return [cells["text"] for _, cells in open_table(path).rows]


def test_what_is_written_for_a_spreadsheet_is_no_formula_and_reads_back_unchanged(tmp_path):
    paths = [tmp_path / name for name in ("logged.csv", "added.csv", "copied.tsv", "from_json.csv")]
    numbers = pa.table({"number": range(len(TEXTS))})
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    paths[0].write_text(csv_text(["number", "text"], enumerate(TEXTS)))
    write_table(paths[1], numbers.append_column("text", pa.array(TEXTS)))
    write_table(paths[2], numbers, open_table(paths[1]))
    write_table(paths[3], numbers, open_table(tmp_path / "a.jsonl"))
    for path in paths:
        assert texts_of(path) == TEXTS
        with path.open(newline="") as file:
            raw = [row["text"] for row in csv.DictReader(file, delimiter="," if path.suffix == ".csv" else "\t")]
        assert {text for text in raw if text[0] in "=+-@"} <= {"-2.5"}


def test_control_characters_reach_no_terminal_and_stay_in_json(tmp_path, monkeypatch, capsys):
    enter_copy("contrastive", tmp_path, monkeypatch)
    shutil.copy("data/pictures/003.png", f"a{ESCAPES}.png")
    rows = [[f"a{ESCAPES}.png", f"red{ESCAPES}", ""], [f"gone{ESCAPES}.png", "blue", ""]]
    Path("a.csv").write_text(csv_text(["file_name", "text", f"note{ESCAPES}"], rows))
    for command in ("embed run a.csv --out i.parquet", "search run i.parquet red", "classify run . --labels a b"):
        main(command.split())
    printed = refusal(capsys, "train contrastive --train_data a.csv --checkpoint_dir my/run")
    assert r"gone\x1b]0;title\x07" in printed
    assert not set(printed) & set("\x1b\x07\x9b")
    main(["search", "run", "i.parquet", "red", "--jsonl"])
    assert json.loads(capsys.readouterr().out)["row"]["text"] == f"red{ESCAPES}"
    Path("a.csv").rename("my table.csv")
    with pytest.raises(SystemExit):
        main(["search", "run", "my table.csv", "red"])
    assert "samestep embed run 'my table.csv'" in capsys.readouterr().err


def test_compare_takes_dollars_as_text_and_prints_no_stored_secret(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        Path(name).mkdir()
        Path(name, "config.yaml").write_text(f"train_data: ['https://me:SECRET@host/{name}.csv?sig=SECRET']")
        Path(name, "metrics.jsonl").write_text(json.dumps({"step": 1, "val/recall/$5_$10 bill": 0.5}))
    main(["compare", "a", "b"])
    printed = capsys.readouterr().out
    assert "host/a.csv" in printed
    assert "SECRET" not in printed


def test_only_the_secret_parts_of_a_url_are_redacted():
    secret = "val=https://TOKEN@host/a.csv?x=1&sig=2, ftp://me:p@ss@host/a and 's3://b/k?X-Amz-Signature=3'."
    bare = "val=https://REDACTED@host/a.csv?REDACTED, ftp://REDACTED@host/a and 's3://b/k?REDACTED'."
    assert redacted(secret) == redacted(bare) == bare
    kept = ["hf://datasets/me/set@main/a", "abfs://box@account/a", "s3://b/a-??.tar", "See https://a.org/?q=1"]
    assert redacted_options(kept) == kept


def test_a_run_stores_no_secret_and_goes_on_with_a_renewed_signature(web, tmp_path, monkeypatch, capsys):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    formats.metadata_csv(web.root, PAIRS)
    with (web.root / "metadata.csv").open("a") as table:
        table.write("https://me:SECRET@127.0.0.1/a.jpg?sig=SECRET,a photo\n")
    write_towers(tmp_path)
    url = web.url.replace("//", "//me:SECRET@") + "/metadata.csv?sig=SECRET"
    train = "train contrastive --checkpoint_dir run --num_workers 0"
    data = "--train_data {0} --test_data {0} --image_root " + web.url.replace("//", "//me:SECRET{1}@")
    main(f"{train} --image_model vit --text_model bert --max_steps 1 --batch_size 4 {data.format(url, 1)}".split())
    assert "SECRET" not in capsys.readouterr().out
    for flags in ("", "--config run/config.yaml"):
        assert "again on the command line" in refusal(capsys, f"{train} --max_steps 2 {flags}")
    main(f"{train} --max_steps 2 {data.format(url + '2', 2)}".split())
    assert "Resuming" in capsys.readouterr().out
    assert yaml.safe_load(Path("run/config.yaml").read_text())["train_data"] == [redacted(url)]
    assert [path for path in Path("run").rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()] == []
