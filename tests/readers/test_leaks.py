"""People, products and copies of an image stay on one side of the hold-out, and what the splits share is counted."""

import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from samestep.readers.image_text.options import ImagePairOptions, ImagePromptOptions
from samestep.readers.image_text.reader import load_splits
from samestep.readers.splits.group_columns import group_column, person_column
from samestep.readers.splits.policy import load
from samestep.tasks.mesh.options import MeshOptions
from samestep.tasks.mesh.reader import MeshReader
from samestep.utils.errors import UserError
from samestep.utils.overlaps import Overlap
from samestep.utils.text.csv_output import csv_text
from samestep.utils.text.fonts import font_folder


def scene(seed):
    colours = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(colours).resize((128, 96), Image.Resampling.BICUBIC)


def write(folder, images, **columns):
    folder.mkdir(parents=True)
    for name, image in images.items():
        image.save(folder / name)
    rows = zip(images, (f"picture {name}" for name in images), *columns.values(), strict=True)
    (folder / "metadata.csv").write_text(csv_text(["file_name", "text", *columns], rows))
    return str(folder)


def read(source, kind=ImagePairOptions, **options):
    return load_splits(kind(train_data=(source,), checkpoint_dir="-", **{"val_fraction": 0.3} | options))


def on_both_sides(splits):
    """The files are named GROUP_NUMBER."""
    train = splits.train.sample(1000) if hasattr(splits.train, "records") else splits.train
    sides = [{each.image.name.partition("_")[0] for each in side} for side in (train, splits.val)]
    assert all(sides)
    return sides[0] & sides[1]


def test_names_of_people_and_products_are_recognised():
    assert all(map(person_column, [["subject"], ["Participant ID"], ["patientId"], ["subj_no"], ["user_id"]]))
    assert group_column(["Variant SKU", "Handle"]) == "Handle"
    assert group_column(["sku", "patient_id"]) == "patient_id"
    assert group_column(["id", "image_id", "label", "subtitle", "product_type", "patient_age", "user"]) is None


@pytest.mark.parametrize(
    ("kind", "streaming"), [(ImagePairOptions, False), (ImagePromptOptions, False), (ImagePairOptions, True)]
)
def test_a_patient_stays_on_one_side(kind, streaming, tmp_path):
    images = {f"{number % 8}_{number}.jpg": scene(number) for number in range(32)}
    source = write(tmp_path / "data", images, patient_id=[name[0] for name in images])
    splits = read(source, kind, streaming=streaming)
    assert not on_both_sides(splits)
    assert "hold-out groups from 'patient_id'" in " ".join(splits.notes)
    assert on_both_sides(read(source, kind, streaming=streaming, hold_out_column="ignore"))


def test_resized_and_resaved_copies_stay_on_one_side(tmp_path):
    images = {f"{number}_0.png": scene(number) for number in range(12)}
    images |= {f"{number}_1.jpg": scene(number).resize((80, 60)) for number in range(12)}
    images |= {f"{number}_2.webp": scene(number) for number in range(12)}
    source = write(tmp_path / "data", images)
    assert not on_both_sides(splits := read(source))
    assert "24 images are resized or re-saved copies" in " ".join(splits.notes)
    assert on_both_sides(read(source, near_copies="ignore"))


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_glyphs_and_colours_of_a_product_are_no_copies(suffix, tmp_path):
    images, font = {}, ImageFont.truetype(font_folder() / "DejaVuSans.ttf", 32)
    for number, letter in enumerate("eéèêëēėęOQ0"):
        images[f"{number}.{suffix}"] = image = Image.new("L", (48, 48), 255)
        ImageDraw.Draw(image).text((24, 36), letter, 0, font, anchor="ms")
    for colour in ("black", "#000030", "#300000", "#ff0000", "#008200", "#4c4c4c"):  # the last three are equally bright
        images[f"{colour[1:]}.{suffix}"] = image = Image.new("RGB", (200, 200), "white")
        ImageDraw.Draw(image).ellipse((85, 90, 115, 110), colour)
    assert "copies" not in " ".join(read(write(tmp_path / "data", images)).notes)


def test_copies_across_the_users_own_splits_are_counted(tmp_path):
    train = write(tmp_path / "a", {f"{number}.png": scene(number) for number in range(6)})
    test = write(tmp_path / "b", {f"{number}.jpg": scene(number).resize((96, 72)) for number in range(4, 9)})
    assert read(train, test_data=(test,), val_fraction=0).reader.overlaps == [Overlap("test", "images", 2, 5)]


def test_validation_never_falls_back_on_the_test_split(tmp_path):
    train = write(tmp_path / "data/train", {f"{number}.png": scene(number) for number in range(3)})
    shutil.copytree(train, tmp_path / "data/test")
    with pytest.raises(UserError, match="test data must not pick the best model"):
        read(train, val_data=(str(tmp_path / "data"),)).check(0.1)


def test_each_class_has_its_share_of_the_hold_out(tmp_path):
    sizes = {"ant": 20, "bee": 10, "cat": 5, "dog": 5, "eel": 5, "fox": 5}
    for seed, name in enumerate(Counter(sizes).elements()):
        (tmp_path / name).mkdir(exist_ok=True)
        scene(seed).save(tmp_path / name / f"{seed}.jpg")
    held = Counter(read(str(tmp_path), val_fraction=0.2).val.texts())
    assert held == {name: size // 5 for name, size in sizes.items()}


def test_the_meshes_of_a_product_stay_on_one_side(tmp_path):
    rows = [(f"{number % 4}_{number}.obj", number % 4) for number in range(16)]
    for number, (name, _) in enumerate(rows):
        (tmp_path / name).write_text(f"v 0 0 0\nv 1 0 0\nv {number / 16} 1 0.5\nf 1 2 3\n")
    (tmp_path / "metadata.csv").write_text(csv_text(["file_name", "SKU"], rows))

    def shared(**options):
        splits = load(MeshReader(MeshOptions(train_data=(str(tmp_path),), val_fraction=0.25, **options)))
        train, val = ({name[0] for name in side.column("name")} for side in (splits.train, splits.val))
        return train & val

    assert not shared() and shared(hold_out_column="ignore")
