"""A file is samestep's only while it holds what samestep wrote."""

import shutil
from pathlib import Path

import pytest

from samestep.cli import main
from samestep.readers.io.paths import walk
from samestep.utils.errors import UserError
from samestep.utils.outputs import check_replaceable, replacing_output, write_output
from samestep.utils.outputs.ledger import LEDGER, Ledger
from tests.engine import toy
from tests.support.commands import enter_copy, refusal
from tests.support.runs import assert_identical


def set_aside(run):
    return {path.name: path.read_text() for path in run.glob("set_aside/**/*") if path.is_file()}


@pytest.mark.parametrize(
    ("task", "command", "data", "out"),
    [
        ("contrastive", "mine run {} --out train.csv", "data/pictures", "train.csv"),
        ("contrastive", "embed run {} --out train.csv", "data/pictures", "train.csv"),
        ("contrastive", "search run {} red --sheet s.png", "data/pictures", "s.png"),
        ("contrastive", "inspect contrastive {} --sheet s.png", "data/pictures", "s.png"),
        ("finetune", "predict run {} --out train.csv", "data/recordings", "train.csv"),
        ("finetune", "compare {} --out c.svg", "run", "c.svg"),
    ],
    ids=lambda value: value.split()[0],
)
def test_a_failure_claims_nothing_and_an_edit_is_kept(task, command, data, out, tmp_path, monkeypatch, capsys):
    enter_copy(task, tmp_path, monkeypatch)
    refusal(capsys, command.format("typo.csv"))
    Path(out).write_text("mine")
    assert "did not write" in refusal(capsys, command.format(data))
    assert out in walk(Path())
    Path(out).unlink()
    main(command.format(data).split())
    assert out not in walk(Path())
    edited = Path(out).read_bytes()[:-1] + b"!"
    Path(out).write_bytes(edited)
    assert "has been edited" in refusal(capsys, command.format(data))
    assert Path(out).read_bytes() == edited


def test_a_kill_between_the_record_and_the_file_disowns_and_claims_nothing(tmp_path):
    path, staged = tmp_path / "a.csv", tmp_path / "staged"
    write_output("--out", "mine", path, "old")
    staged.write_text("new")
    Ledger(tmp_path).add("mine", {path: staged, tmp_path / "b.csv": staged})
    with (tmp_path / LEDGER).open("a") as ledger:
        ledger.write('\n["mine", "cut sh')
    write_output("--out", "mine", path, "newer")
    check_replaceable("--out", "mine", [path])
    (tmp_path / "b.csv").write_text("own")
    with pytest.raises(UserError, match=r"b\.csv"):
        check_replaceable("--out", "mine", [tmp_path / "b.csv"])


def test_a_file_that_is_saved_while_the_command_works_is_kept(tmp_path):
    with pytest.raises(UserError, match="did not write"), replacing_output("--out", "mine", tmp_path / "a") as staged:
        staged.write_text("ours")
        (tmp_path / "a").write_text("theirs")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "theirs")]


def test_an_extended_run_keeps_what_the_user_added_or_edited(tmp_path):
    run, untouched = tmp_path / "run", tmp_path / "untouched"
    toy.train(run, max_steps=2, keep_checkpoints=1)
    shutil.copytree(run, untouched)
    staying = [f"{model}/{name}" for model in ("model", "best") for name in ("LICENSE", "docs/use.md")]
    moving = ["model/README.md", "model/onnx/image.onnx", "model/onnx/vocab.txt", "skipped.csv"]
    for name in [*staying, *moving, "checkpoints/step-00000002/notes.txt"]:
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text("mine")
    config = (run / "config.yaml").read_text() + "# a comment\n"
    (run / "config.yaml").write_text(config)
    for folder in (run, untouched):
        toy.train(folder, max_steps=6)

    assert [(run / name).read_text() for name in staying] == ["mine"] * 4
    moved = [*(Path(name).name for name in moving), "notes.txt"]
    assert set_aside(run) == dict.fromkeys(moved, "mine") | {"config.yaml": config}
    assert (run / "model/README.md").read_text() == (untouched / "model/README.md").read_text()
    assert not (run / "model/onnx").exists()
    assert not (untouched / "set_aside").exists()
    assert_identical(run, untouched)


def test_a_run_that_never_began_claims_nothing(tmp_path):
    with pytest.raises(UserError, match="would take no step"):
        toy.train(tmp_path, max_epoch=0)
    (tmp_path / "metrics.jsonl").write_text("mine")
    with pytest.raises(UserError, match=r"holds metrics\.jsonl"):
        toy.train(tmp_path)
