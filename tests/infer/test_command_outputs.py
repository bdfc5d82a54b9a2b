"""A command replaces only what it wrote, and never what it reads."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from samestep.cli import main
from samestep.tasks.vlm.model import VisionLanguageModel
from tests.support.commands import enter_copy, refusal
from tests.support.runs import snapshot

PHOTO = "data/photos/simulated_alder_000.jpg"


def test_splice_keeps_the_true_masks(tmp_path, monkeypatch, capsys):
    enter_copy("exif", tmp_path, monkeypatch)
    shutil.copy(PHOTO, "a.jpg")
    Image.fromarray(np.tri(*Image.open("a.jpg").size[::-1], dtype=bool)).save("a.mask.png")
    Path("table.csv").write_text("file_name,mask\na.jpg,a.mask.png\n")
    before = snapshot(Path())
    assert "a.mask.png is an input" in refusal(capsys, "splice run table.csv --out .")
    assert "a.mask.png, which `samestep splice` did not write" in refusal(capsys, "splice run a.jpg --out .")
    assert snapshot(Path()) == before


@pytest.mark.parametrize("name", ["results.json", "scores.csv", "simulated_alder_000.npy"])
def test_splice_keeps_foreign_files_of_its_own_names(name, tmp_path, monkeypatch, capsys):
    enter_copy("exif", tmp_path, monkeypatch)
    Path(name).write_text("mine")
    assert name in refusal(capsys, f"splice run {PHOTO} --out .")
    assert Path(name).read_text() == "mine"


@pytest.mark.parametrize("flags", ["", "--labels data/recordings/slow/labels.csv"], ids=["found", "named"])
def test_predict_keeps_the_labels_that_it_reads(flags, tmp_path, monkeypatch, capsys):
    enter_copy("finetune", tmp_path, monkeypatch)
    labels = Path("data/recordings/slow/labels.csv")
    text = "file,label\n" + "".join(f"{each.name},slow\n" for each in labels.parent.iterdir())
    labels.write_text(text)
    assert "labels.csv" in refusal(capsys, f"predict run {labels.parent} --out {labels} {flags}")
    assert labels.read_text() == text


def test_search_keeps_the_photos(tmp_path, monkeypatch, capsys):
    enter_copy("contrastive", tmp_path, monkeypatch)
    Image.new("RGB", (338, 186), "teal").save("elsewhere.png")  # of a sheet's size
    before = snapshot(Path())
    assert "is an input" in refusal(capsys, "search run data/pictures red --sheet data/pictures/003.png")
    assert "did not write" in refusal(capsys, "search run data/pictures red --sheet elsewhere.png")
    assert snapshot(Path()) == before


@pytest.mark.parametrize(
    ("task", "command", "change", "result"),
    [
        ("exif", "splice run data/photos/simulated_alder_000.jpg --out data", "--strides 2", "data/scores.csv"),
        ("finetune", "predict run data/recordings --out data/recordings/p.csv", "--window 16", "data/recordings/p.csv"),
        ("contrastive", "search run data/pictures red --sheet data/pictures/s.jpg", "--top 99", "data/pictures/s.jpg"),
    ],
    ids=["splice", "predict", "search"],
)
def test_a_command_replaces_its_own_results_and_never_reads_them(
    task, command, change, result, tmp_path, monkeypatch, capsys
):
    enter_copy(task, tmp_path, monkeypatch)
    written, printed = [], []
    for flags in (change, "", change):
        main(f"{command} {flags}".split())
        written.append(Path(result).read_bytes())
        printed.append(capsys.readouterr())
    assert written[0] == written[2] != written[1]
    assert printed[0] == printed[2]


def test_caption_and_sample_take_names_that_are_free(tmp_path, monkeypatch):
    enter_copy("vlm", tmp_path, monkeypatch)
    monkeypatch.setattr(VisionLanguageModel, "answer", lambda *_: ["<loc0000><loc0000><loc0500><loc0900> spot"])
    before = snapshot(Path("data"))
    main(["caption", "run", "data/examples/000.png", "--out", "data/examples"])
    assert snapshot(Path("data")).keys() - before.keys() == {Path("data/examples/000-2.png")}
    assert before.items() <= snapshot(Path("data")).items()

    enter_copy("mesh", tmp_path, monkeypatch)
    for name in ("sheet.png", "sample-0000.obj"):
        Path(name).write_text("mine")
    before = snapshot(Path())
    main(["sample", "run", "--out", ".", "--count", "1", "--max_faces", "2"])
    assert snapshot(Path()).keys() - before.keys() == {Path("sample-0001.obj"), Path("sheet-0001.png")}
    assert before.items() <= snapshot(Path()).items()
