"""A migrated run goes on where today's readers give it other examples, and says so once.

Each case rearranges a released run's data in a way that made no difference to its release.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from samestep.cli import main
from samestep.utils.files import checksum
from tests.support.commands import refusal
from tests.support.paths import RELEASED
from tests.support.runs import logged

PHOTOS, MESHES, RECORDINGS = Path("data/photos"), Path("data/primitives"), Path("data/recordings")
CHECKPOINT = Path("run/checkpoints/step-00000002")
NOTICE = "now gives other examples"


def began_with(**options):
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    Path("run/config.yaml").write_text(yaml.safe_dump(config | options))
    state, manifest = (json.loads((CHECKPOINT / name).read_text()) for name in ("state.json", "manifest.json"))
    state["identity"]["fixed"] |= {name: options[name] for name in options.keys() & state["identity"]["fixed"]}
    size = (CHECKPOINT / "state.json").write_text(json.dumps(state))
    manifest["files"]["state.json"] = {"bytes": size, "xxh3_128": checksum(CHECKPOINT / "state.json")}
    (CHECKPOINT / "manifest.json").write_text(json.dumps(manifest))


def one_example_fewer(pattern):
    """As when a reader has learned to leave it out."""
    return lambda: sorted(Path("data").rglob(pattern))[0].unlink()


def a_marker_column():
    for file in RECORDINGS.rglob("*.csv"):
        file.write_text(file.read_text().replace(",y", ",Marker", 1))


def a_gap_in_time():
    for file in RECORDINGS.rglob("*.csv"):
        header, *rows = file.read_text().splitlines()
        later = [f"{number + 1000 * (number > 9)},{row.partition(',')[2]}" for number, row in enumerate(rows)]
        file.write_text("\n".join([header, *later]))


CASES = {
    "contrastive": (2, "contrastive", one_example_fewer("*.png")),
    "exif": (1, "exif", one_example_fewer("*.jpg")),
    "mesh": (1, "mesh", one_example_fewer("*.obj")),
    "pretrain": (2, "pretrain", one_example_fewer("s*.csv")),
}


def enter(format, task, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED / f"format-{format}" / task, tmp_path / "copy"))


@pytest.mark.parametrize("case", CASES)
def test_a_run_goes_on_with_the_examples_of_today_and_says_so_once(case, tmp_path, monkeypatch, capsys):
    format, task, rearrange = CASES[case]
    enter(format, task, tmp_path, monkeypatch)
    before = logged(Path("run"), "train/loss")
    rearrange()
    main(["train", task, "--checkpoint_dir", "run"])
    main(["train", task, "--checkpoint_dir", "run", "--max_steps", "5"])
    assert capsys.readouterr().out.count(NOTICE) == 1
    losses = logged(Path("run"), "train/loss")
    assert list(losses) == [1, 2, 3, 4, 5] and before.items() <= losses.items()
    optimizer = torch.load("run/checkpoints/step-00000005/optimizer.bin")
    assert max(each["step"] for each in optimizer["state"].values()) == 5


def test_once_migrated_a_run_refuses_changed_data_like_any_other(tmp_path, monkeypatch, capsys):
    enter(2, "mesh", tmp_path, monkeypatch)
    main(["train", "mesh", "--checkpoint_dir", "run"])
    one_example_fewer("*.obj")()
    assert "holds a different run" in refusal(capsys, "train mesh --checkpoint_dir run --max_steps 5")


def test_a_migrated_run_refuses_another_data_set(tmp_path, monkeypatch, capsys):
    enter(2, "mesh", tmp_path, monkeypatch)
    next(Path(shutil.copytree(MESHES, "other")).glob("*.obj")).unlink()
    assert "holds a different run" in refusal(capsys, "train mesh --checkpoint_dir run --train_data other")


@pytest.mark.parametrize(("format", "expected"), [(1, True), (2, False)])
def test_an_option_that_a_run_did_not_have_gets_the_value_that_leaves_it_as_it_was(
    format, expected, tmp_path, monkeypatch
):
    enter(format, "mesh", tmp_path, monkeypatch)
    main(["train", "mesh", "--config", "run/config.yaml"])
    options = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (options["native_dropout"], options["tokenization"], options["encoding"]) == (expected, "compact", "utf-8")
