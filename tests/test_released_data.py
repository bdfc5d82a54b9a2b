"""A run that began in 0.1 keeps its examples where the readers or the split policy have been corrected since.

Each case rearranges a released run's data in a way that made no difference to 0.1, and makes one to a new run.
"""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from PIL import Image

from samestep.cli import main
from samestep.readers.exif.photos import scan_photos
from samestep.readers.exif.reader import split_photos
from samestep.readers.splits.policy import load
from samestep.tasks.exif.options import ExifOptions
from samestep.tasks.mesh.options import MeshOptions
from samestep.tasks.mesh.reader import MeshReader
from samestep.utils.files import checksum
from tests.support.paths import ROOT
from tests.support.runs import logged

RELEASED = ROOT / "tests/released/format-1"
PHOTOS, MESHES = Path("data/photos"), Path("data/primitives")
CHECKPOINT = Path("run/checkpoints/step-00000002")


def move(files, folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for file in files:
        shutil.move(file, folder)


def began_with(**options):
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    Path("run/config.yaml").write_text(yaml.safe_dump(config | options))
    state, manifest = (json.loads((CHECKPOINT / name).read_text()) for name in ("state.json", "manifest.json"))
    state["identity"]["fixed"] |= {name: options[name] for name in options.keys() & state["identity"]["fixed"]}
    size = (CHECKPOINT / "state.json").write_text(json.dumps(state))
    manifest["files"]["state.json"] = {"bytes": size, "xxh3_128": checksum(CHECKPOINT / "state.json")}
    (CHECKPOINT / "manifest.json").write_text(json.dumps(manifest))


def no_train_folder():
    photos = sorted(PHOTOS.iterdir())
    move(photos[:12], PHOTOS / "test")
    move(photos[12:], PHOTOS / "val")


def validation_photos_without_exif():
    move(list(PHOTOS.iterdir()), PHOTOS / "train")
    (PHOTOS / "val").mkdir()
    Image.new("RGB", (32, 32)).save(PHOTOS / "val/a.jpg")


def divided_validation_photos():
    photos = scan_photos([str(PHOTOS)], ExifOptions(patch_size=16)).photos
    held = [each.image.path for each in split_photos(photos, 0.2, by_camera=False)[1]]
    move(held[:2], "data/more/train")
    move(held[2:], "data/more/val")
    began_with(val_data=["data/more"])


def held_out_meshes():
    names = load(MeshReader(MeshOptions(train_data=(str(MESHES),), val_fraction=0.2))).val.column("name")
    return [MESHES / name for name in names]


def name_validation_meshes(held):
    rows = (MESHES / "metadata.csv").read_text().splitlines()
    own = [row for row in rows if any(each.name in row for each in held)]
    (MESHES / "metadata.csv").write_text("\n".join(row for row in rows if row not in own))
    Path("data/more/test/metadata.csv").write_text("\n".join([rows[0], *own]))
    began_with(val_data=["data/more"])


def divided_validation_meshes():
    move(held := held_out_meshes(), "data/more/test")
    shutil.copy(next(MESHES.glob("*.obj")), "data/more/unmarked.obj")
    name_validation_meshes(held)


def bad_training_meshes():
    """Two of 22 are within the limit of 0.1, and two of the training split's 18 are not."""
    move(held := held_out_meshes(), "data/more/test")
    name_validation_meshes(held)
    (MESHES / "empty.obj").touch()
    (MESHES / "void.obj").touch()


def a_marker_column():
    for file in Path("data/recordings").rglob("*.csv"):
        file.write_text(file.read_text().replace(",y", ",Marker", 1))


def a_gap_in_time():
    for file in Path("data/recordings").rglob("*.csv"):
        header, *rows = file.read_text().splitlines()
        later = [f"{number + 1000 * (number > 9)},{row.partition(',')[2]}" for number, row in enumerate(rows)]
        file.write_text("\n".join([header, *later]))


def a_bad_test_split():
    move(list(Path("data/recordings").iterdir()), "data/recordings/train")
    Path("data/recordings/test").mkdir()
    Path("data/recordings/test/a.csv").touch()


CASES = {
    "no train folder": ("exif", no_train_folder, "all splits in data/photos are training data"),
    "no exif in val": ("exif", validation_photos_without_exif, "training photos are held out"),
    "divided photos": ("exif", divided_validation_photos, "all splits in data/more are validation data"),
    "divided meshes": ("mesh", divided_validation_meshes, "meshes of another split in data/more"),
    "bad meshes": ("mesh", bad_training_meshes, "2 of 18 meshes"),
    "marker": ("finetune", a_marker_column, "markers or counters (Marker)"),
    "gap": ("finetune", a_gap_in_time, "cross gaps in time"),
    "bad test split": ("pretrain", a_bad_test_split, "None of the test recordings"),
    "ignored axes": ("pretrain", lambda: began_with(axes="tc"), "--axes applies only to"),
    "ignored template": ("contrastive", lambda: began_with(class_template="a {}"), "--class_template does not apply"),
}


def train(task, *flags):
    main(["train", task, "--config", "run/config.yaml", *flags])


@pytest.mark.parametrize("case", CASES)
def test_a_run_of_0_1_goes_on_as_it_began_and_says_what_was_wrong(case, tmp_path, monkeypatch, capsys):
    task, rearrange, warning = CASES[case]
    monkeypatch.chdir(shutil.copytree(RELEASED / task, tmp_path / "copy"))
    rearrange()
    train(task)
    assert any("began in samestep 0.1" in line and warning in line for line in capsys.readouterr().out.splitlines())
    recorded = json.loads(Path("recorded.json").read_text())
    for name in ("train/loss", "val/loss"):
        assert list(logged(Path("run"), name).values()) == pytest.approx(recorded[name], rel=1e-4)


def test_it_does_so_after_its_old_checkpoints_are_gone_and_until_it_starts_again(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(RELEASED / "finetune", tmp_path / "copy"))
    a_marker_column()
    train("finetune")
    shutil.rmtree(CHECKPOINT)
    capsys.readouterr()
    train("finetune", "--max_steps", "5")
    assert "2 channels (x, Marker)" in capsys.readouterr().out
    for flags in (["--start_epoch", "0"], ["--max_steps", "6"]):
        train("finetune", *flags)
        assert "1 channel (x)" in capsys.readouterr().out


def test_data_that_is_read_differently_is_refused_with_advice_that_works(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(RELEASED / "pretrain", tmp_path / "copy"))
    next(Path("data/recordings").rglob("*.csv")).unlink()
    with pytest.raises(SystemExit, match="2"):
        train("pretrain")
    message = capsys.readouterr().err
    assert "now read differently" in message and "--pretrained_weights run." in message
    train("pretrain", "--pretrained_weights", "run", "--checkpoint_dir", "next")
    assert len(logged(Path("next"), "train/loss")) == 4
