"""A stored run goes on where today's reader gives it other meshes, or would refuse a new run."""

import shutil
from pathlib import Path

import pytest

from samestep.cli import main
from tests.support.commands import enter_copy
from tests.support.runs import logged
from tests.test_released_data import MESHES, NOTICE, began_with


def validation_folder():
    """Four of the twenty meshes, in the test split of --val_data."""
    held = sorted(MESHES.glob("*.obj"))[:4]
    Path("data/more/test").mkdir(parents=True)
    for mesh in held:
        shutil.move(mesh, "data/more/test")
    header, *rows = (MESHES / "metadata.csv").read_text().splitlines()
    own = [row for row in rows if any(mesh.name in row for mesh in held)]
    (MESHES / "metadata.csv").write_text("\n".join([header, *(row for row in rows if row not in own)]))
    Path("data/more/test/metadata.csv").write_text("\n".join([header, *own]))
    began_with(val_data=["data/more"])


def divided_validation_meshes():
    validation_folder()
    shutil.copy(next(MESHES.glob("*.obj")), "data/more/unmarked.obj")


def bad_training_meshes():
    """Two of 22 are within the limit of 0.1, and two of the training split's 18 are not."""
    validation_folder()
    (MESHES / "empty.obj").touch()
    (MESHES / "void.obj").touch()


@pytest.mark.parametrize("rearrange", [divided_validation_meshes, bad_training_meshes])
def test_a_run_goes_on_with_the_meshes_of_today_and_says_so_once(rearrange, tmp_path, monkeypatch, capsys):
    enter_copy("mesh", tmp_path, monkeypatch)
    rearrange()
    main(["train", "mesh", "--checkpoint_dir", "run", "--sheet_samples", "0"])
    main(["train", "mesh", "--checkpoint_dir", "run", "--max_steps", "5"])
    assert list(logged(Path("run"), "train/loss")) == [1, 2, 3, 4, 5]
    assert capsys.readouterr().out.count(NOTICE) == 1
