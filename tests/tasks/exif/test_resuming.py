"""A stored run goes on where today's reader gives it other photos, and says so once."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image
from transformers import AutoTokenizer

from samestep.cli import main
from samestep.readers.exif.reader import PhotoSplits
from samestep.tasks.exif.building import build_model
from samestep.train.exif import Options
from samestep.utils.options.parsing import parse_options
from tests.support.commands import enter_copy, mostly_slow, refusal
from tests.support.runs import logged
from tests.test_released_data import NOTICE, PHOTOS, began_with


def move(files, folder):
    Path(folder).mkdir(parents=True)
    for file in files:
        shutil.move(file, folder)


def no_train_folder():
    photos = sorted(PHOTOS.iterdir())
    move(photos[:12], PHOTOS / "test")
    move(photos[12:], PHOTOS / "val")


def validation_photos_without_exif():
    move(list(PHOTOS.iterdir()), PHOTOS / "train")
    (PHOTOS / "val").mkdir()
    Image.new("RGB", (32, 32)).save(PHOTOS / "val/a.jpg")


def divided_validation_photos():
    photos = sorted(PHOTOS.iterdir())
    move(photos[:2], "data/more/train")
    move(photos[2:5], "data/more/val")
    began_with(val_data=["data/more"])


def resume_twice(capsys):
    """Returns how often the run said that its examples have changed."""
    main(["train", "exif", "--checkpoint_dir", "run"])
    main(["train", "exif", "--checkpoint_dir", "run", "--max_steps", "5"])
    assert list(logged(Path("run"), "train/loss")) == [1, 2, 3, 4, 5]
    return capsys.readouterr().out.count(NOTICE)


@pytest.mark.parametrize("rearrange", mostly_slow([validation_photos_without_exif, divided_validation_photos]))
def test_a_run_goes_on_with_the_splits_of_today(rearrange, tmp_path, monkeypatch, capsys):
    enter_copy("exif", tmp_path, monkeypatch)
    rearrange()
    assert resume_twice(capsys) == 1


def test_only_a_run_that_goes_on_trains_on_a_folder_without_a_training_split(tmp_path, monkeypatch, capsys):
    enter_copy("exif", tmp_path, monkeypatch)
    no_train_folder()
    assert "no training data" in refusal(capsys, "train exif --config run/config.yaml --checkpoint_dir new")
    assert resume_twice(capsys) == 0


def test_a_run_keeps_its_tags_where_the_photos_would_give_others(tmp_path, monkeypatch):
    enter_copy("exif", tmp_path, monkeypatch)
    train = "train exif --train_data data/photos --patch_size 16 --checkpoint_dir own --max_steps"
    main(f"{train} 1".split())
    for photo in PHOTOS.glob("*.jpg"):
        photo.with_suffix(".json").write_text('{"exif": {"Lens Model": "Wide"}}')
    main(f"{train} 2".split())
    assert "Lens Model" not in json.loads(Path("own/model/samestep.json").read_text())["tags"]


def test_a_run_keeps_its_vocabulary_where_the_photos_would_give_another(tmp_path, monkeypatch):
    enter_copy("exif", tmp_path, monkeypatch)
    args = parse_options(Options, ["--train_data", "data/photos", "--checkpoint_dir", "run", "--patch_size", "16"])
    saved = AutoTokenizer.from_pretrained("run/best/text_tower").get_vocab()
    assert build_model(args, None, PhotoSplits(())).text_tower.tokenizing.tokenizer.get_vocab() == saved
