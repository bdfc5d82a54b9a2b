"""A migrated run goes on where today's readers give it other examples, and says so once.

Each case rearranges a released run's data in a way that made no difference to its release.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

import samestep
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


def saved_with(**settings):
    path = Path("run/best/samestep.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def before_its_first_export(rearrange=lambda: None):
    def both():
        rearrange()
        shutil.rmtree("run/best")

    return both


def one_example_fewer(pattern):
    """As when a reader has learned to leave it out."""
    return lambda: sorted(Path("data").rglob(pattern))[0].unlink()


def a_marker_column():
    for file in RECORDINGS.rglob("*.csv"):
        file.write_text(file.read_text().replace(",y", ",Marker", 1))
    saved_with(channels=["x", "Marker"])


def a_gap_in_time():
    for file in RECORDINGS.rglob("*.csv"):
        header, *rows = file.read_text().splitlines()
        later = [f"{number + 1000 * (number > 9)},{row.partition(',')[2]}" for number, row in enumerate(rows)]
        file.write_text("\n".join([header, *later]))


def an_unusable_test_split():
    shutil.move(shutil.move(RECORDINGS, "train"), RECORDINGS / "train")
    (RECORDINGS / "test").mkdir()
    (RECORDINGS / "test/a.csv").touch()


def labels_that_look_like_targets():
    classes, lines = {"fast": "0.5", "middle": "1.5", "slow": "2.5"}, ["@targetLabel true", "@data"]
    for file in sorted(RECORDINGS.rglob("*.csv")):
        _, *channels = zip(*(row.split(",") for row in file.read_text().splitlines()[1:]), strict=True)
        lines.append(":".join([*map(",".join, channels), classes[file.parent.name]]))
    (RECORDINGS / "all.ts").write_text("\n".join(lines))
    saved_with(channels=["0", "1"], classes=list(classes.values()))


def a_class_fewer():
    shutil.rmtree(RECORDINGS / "middle")


CASES = {
    "contrastive": (2, "contrastive", one_example_fewer("*.png")),
    "exif": (1, "exif", one_example_fewer("*.jpg")),
    "mesh": (1, "mesh", one_example_fewer("*.obj")),
    "pretrain": (2, "pretrain", one_example_fewer("s*.csv")),
    "gap": (1, "finetune", a_gap_in_time),
    "gap, no model": (1, "pretrain", before_its_first_export(a_gap_in_time)),
    "targets": (1, "finetune", labels_that_look_like_targets),
    "fixed heads": (2, "finetune", a_class_fewer),
    "fixed heads, no model": (2, "finetune", before_its_first_export(one_example_fewer("s*.csv"))),
}
# A new run would be refused, or would read these otherwise. The format is 1.
UNCHANGED = {
    "marker": ("finetune", a_marker_column),
    "marker, no model": ("finetune", before_its_first_export(a_marker_column)),
    "unusable test split": ("pretrain", an_unusable_test_split),
    "unused axes": ("pretrain", lambda: began_with(axes="tc")),
    "unused template": ("contrastive", lambda: began_with(class_template="a {}")),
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
    shutil.rmtree(CHECKPOINT)
    main(["train", task, "--checkpoint_dir", "run", "--max_steps", "5"])
    assert capsys.readouterr().out.count(NOTICE) == 1
    losses = logged(Path("run"), "train/loss")
    assert list(losses) == [1, 2, 3, 4, 5] and (losses[1], losses[2]) == (before[1], before[2])
    optimizer = torch.load("run/checkpoints/step-00000005/optimizer.bin")
    assert max(each["step"] for each in optimizer["state"].values()) == 5


@pytest.mark.parametrize("case", UNCHANGED)
def test_a_run_keeps_its_model_and_its_steps_where_a_new_run_would_differ(case, tmp_path, monkeypatch, capsys):
    task, rearrange = UNCHANGED[case]
    enter(1, task, tmp_path, monkeypatch)
    rearrange()
    main(["train", task, "--checkpoint_dir", "run"])
    recorded = json.loads(Path("recorded.json").read_text())
    for name in ("train/loss", "val/loss"):
        assert list(logged(Path("run"), name).values()) == pytest.approx(recorded[name], rel=1e-4)
    shutil.rmtree(CHECKPOINT)
    main(["train", task, "--checkpoint_dir", "run", "--max_steps", "5"])
    assert list(logged(Path("run"), "train/loss")) == [1, 2, 3, 4, 5]
    assert NOTICE not in capsys.readouterr().out


def test_a_checkpoint_with_a_filter_bank_is_scored_and_a_new_start_has_fixed_heads(tmp_path, monkeypatch):
    enter(1, "finetune", tmp_path, monkeypatch)
    a_marker_column()
    scored = samestep.fit("finetune", config="run/config.yaml", test_only=True, test_ckpt=CHECKPOINT)
    assert scored["val/loss"] == pytest.approx(json.loads(Path("recorded.json").read_text())["val/loss"][0], rel=1e-4)
    samestep.fit("finetune", config="run/config.yaml", start_epoch=0, max_steps=1, features=["spectrum"])
    config = samestep.load("run").card
    assert (config.channels, config.features) == (("x",), ("spectrum",))


def test_once_migrated_a_run_refuses_changed_data_like_any_other(tmp_path, monkeypatch, capsys):
    enter(2, "mesh", tmp_path, monkeypatch)
    main(["train", "mesh", "--checkpoint_dir", "run"])
    first, *_, last = sorted(Path("data").rglob("*.obj"))
    shutil.copyfile(last, first)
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
