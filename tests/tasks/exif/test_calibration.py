import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from samestep.cli import main
from samestep.readers.exif.options import PhotoTrainOptions
from samestep.readers.exif.reader import PhotoReader
from samestep.readers.splits.policy import load
from samestep.tasks.exif.localization.calibration import Calibration
from samestep.tasks.exif.localization.finder import Settings
from samestep.tasks.exif.localization.likeness import Appearance, Likeness
from samestep.tasks.exif.simulated import simulate_photos
from samestep.utils.errors import UserError
from tests.support.commands import refusal
from tests.support.paths import ROOT

RELEASED = ROOT / "tests/released" / "format-1" / "exif"
SETTINGS = Settings("0", "paper", 16, 30, "no")


def calibration_of(scores, rate):
    return Calibration(SETTINGS, rate, tuple(scores), Likeness((100, 100)), "a test")


def said(capsys, command):
    main(command.split())
    return capsys.readouterr()


def record(path):
    return json.loads(Path(f"{path}.score.json").read_text())


@pytest.fixture
def old_model(tmp_path, monkeypatch):
    """A model without calibration in run/, 24 untouched photos in photos/, and one that is half noise."""
    shutil.copytree(RELEASED / "run" / "best", tmp_path / "run" / "best")
    shutil.copytree(RELEASED / "data" / "photos", tmp_path / "photos")
    monkeypatch.chdir(tmp_path)
    pixels = np.full((48, 96, 3), 128, np.uint8)
    pixels[:, 48:] = np.random.default_rng(0).integers(0, 256, (48, 48, 3))
    Image.fromarray(pixels).save("odd.png")


@pytest.mark.parametrize(
    ("count", "rate", "marked"), [(19, 0.05, 1), (38, 0.05, 1), (39, 0.05, 2), (99, 0.29, 29), (1, 0.5, 1)]
)
def test_of_exchangeable_photos_no_more_than_the_rate_are_marked(count, rate, marked):
    """Each of count + 1 photos in turn is the new one, so the share is the exact chance of a false alarm."""
    scores = np.random.default_rng(count).random(count + 1).tolist()
    others = [calibration_of(scores[:index] + scores[index + 1 :], rate) for index in range(count + 1)]
    found = [score > each.threshold for score, each in zip(scores, others, strict=True)]
    assert sum(found) == marked
    assert found == [each.p_value(score) <= rate for score, each in zip(scores, others, strict=True)]


def test_too_few_photos_for_a_rate_are_refused_with_a_rate_that_they_allow():
    with pytest.raises(UserError, match=r"at least 19 .* there are 18.* 0\.053"):
        calibration_of(range(18), 0.05)
    assert calibration_of(range(18), 0.053).threshold == 17


def test_a_model_without_calibration_gives_a_heat_map_and_no_verdict(old_model, capsys):
    photo = "photos/simulated_elm_000.jpg"
    out, err = said(capsys, f"splice run {photo} --strides 3 --out maps")
    found = record("maps/simulated_elm_000")
    assert "not calibrated" in err and out.splitlines()[0] == f"{found['score']:.4f}  {photo}"
    assert np.load("maps/simulated_elm_000.npy").any()
    assert not np.asarray(Image.open("maps/simulated_elm_000.mask.png")).any()
    said(capsys, f"splice run {photo} --strides 3 --always_judge --out guessed")
    assert np.asarray(Image.open("guessed/simulated_elm_000.mask.png")).any()
    assert (found["found"], found["calibration"], found["model"]) == (None, None, "run/best")
    assert found["sha256"] == hashlib.sha256(Path(photo).read_bytes()).hexdigest()
    assert (found["settings"]["localiser"], found["settings"]["strides"]) == ("paper", 3)
    assert "cannot be kept" in refusal(capsys, f"splice run {photo} --false_alarm_rate 0.1 --out maps")


def test_below_the_threshold_the_mask_is_empty_and_nothing_is_found(old_model, capsys):
    assert "on 24 untouched photos" in said(capsys, "splice run --calibrate photos --strides 3").out
    out = said(capsys, "splice run photos odd.png --strides 3 --out maps").out
    assert out.count("nothing found") == 24 and "odd.png  cannot judge: unlike" in out and "much larger (96" in out
    assert record("maps/odd")["found"] is None and not np.asarray(Image.open("maps/odd.mask.png")).any()
    out = said(capsys, "splice run photos odd.png --strides 3 --always_judge --out maps").out

    records = {path.stem: record(f"maps/{path.stem}") for path in [*Path("photos").iterdir(), Path("odd.png")]}
    marked = {stem for stem in records if np.asarray(Image.open(f"maps/{stem}.mask.png")).any()}
    assert marked == {stem for stem, each in records.items() if each["found"]} == {"odd"}
    assert out.count("nothing found") == 24 and "odd.png  region marked" in out
    odd = records.pop("odd")["calibration"]
    assert (odd["threshold"], odd["p_value"]) == (max(each["score"] for each in records.values()), 1 / 25)

    # At 0.2, a new photo is marked in the top 5 of 25 ranks: above the fifth highest of these.
    assert said(capsys, "splice run photos --strides 3 --false_alarm_rate 0.2 --out maps").out.count("region") == 4
    assert "at least 99" in refusal(capsys, "splice run photos --strides 3 --false_alarm_rate 0.01 --out maps")


def test_a_resized_or_resaved_photo_is_unlike_a_cameras_own(tmp_path):
    def appearance(path):
        return Appearance.of(path, np.asarray(Image.open(path).convert("RGB")))

    own, *others = [path for path in simulate_photos(tmp_path, 3, size=128) if "cedar" in path.name]
    likeness, photo = Likeness.of(list(map(appearance, others))), Image.open(own)
    photo.save(tmp_path / "lossless.png")
    photo.save(tmp_path / "resaved.jpg", quality=92)
    photo.save(tmp_path / "coarse.jpg", quality=60, exif=photo.getexif())
    photo.resize((110, 110)).save(tmp_path / "resized.png")
    photo.crop((0, 0, 64, 64)).save(tmp_path / "small.png")
    assert not likeness.why_unlike(appearance(own)) and not likeness.why_unlike(appearance(tmp_path / "lossless.png"))
    reasons = {
        "resaved.jpg": "saved again",
        "coarse.jpg": "compressed",
        "resized.png": "resized",
        "small.png": "smaller",
    }
    for name, reason in reasons.items():
        assert reason in likeness.why_unlike(appearance(tmp_path / name))


def test_a_calibration_holds_only_for_its_own_settings_and_weights(old_model, capsys):
    from safetensors.torch import load_file, save_file

    said(capsys, "splice run --calibrate photos --strides 2")
    assert "calibrated only for --strides 2" in said(capsys, "splice run odd.png --strides 3 --out maps").err
    assert record("maps/odd")["found"] is None
    said(capsys, "splice run odd.png --calibrate photos --strides 2 --localiser weighted --out maps")
    assert record("maps/odd")["calibration"]["photos"] == 24
    assert "Calibrated on 24" in said(capsys, "splice run odd.png --strides 2 --out maps").err

    heads = Path("run/best/heads.safetensors")
    save_file({name: each + 0.01 for name, each in load_file(heads).items()}, heads)
    assert "is not calibrated" in said(capsys, "splice run odd.png --strides 2 --out maps").err
    Path("run/best/calibration.json").write_text('{"calibrations": [{}]}')
    assert "calibration.json is damaged" in refusal(capsys, "splice run odd.png --out maps")


def test_copies_damaged_files_and_known_splices_do_not_calibrate(old_model, capsys):
    photos = sorted(Path("photos").iterdir())
    for photo in photos[18:]:
        shutil.copy(photos[0], photo)
    photos[-1].write_bytes(b"")
    message = refusal(capsys, "splice run --calibrate photos --strides 2")
    assert "there are 18" in message and "is an empty file" in message
    assert not Path("run/best/calibration.json").exists()

    Path("set.csv").write_text("file_name,mask\nodd.png,odd.png\n" + "".join(f"{each},\n" for each in photos[:3]))
    out, err = said(capsys, "splice run --calibrate set.csv --strides 2 --false_alarm_rate 0.25")
    assert "on 3 untouched" in out and "1 photos in set.csv are listed as spliced" in err


def test_cameras_held_out_for_calibration_leave_training(tmp_path):
    folder = simulate_photos(tmp_path / "photos", per_camera=4, size=24)[0].parent

    def read(count):
        args = PhotoTrainOptions(train_data=(str(folder),), patch_size=16, calibration_photos=count)
        return load(PhotoReader(args))

    plain, splits, greedy = read(0), read(9), read(20)
    extra = [photo for photo in splits.reader.calibration if photo not in splits.val]
    assert splits.val == plain.val == plain.reader.calibration and len(splits.reader.calibration) >= 9
    assert sorted(splits.train + extra, key=plain.train.index) == plain.train
    assert not {photo.camera for photo in extra} & {photo.camera for photo in splits.train}
    assert greedy.train == plain.train and "over a third" in greedy.warnings[0]


def test_training_calibrates_its_model_and_keeps_a_users_own_calibration(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    simulate_photos(Path("photos"), per_camera=2, size=24)
    train = "train exif --train_data photos --patch_size 16 --max_steps 1 --val_fraction 0.25 --checkpoint_dir run"
    assert "Not calibrated: --false_alarm_rate 0.05 needs at least 19" in said(capsys, train).out
    assert "Calibrated on 4 untouched photos" in said(capsys, f"{train} --false_alarm_rate 0.2").out
    for model in ("run", "run/model"):
        assert "at most 0.2 " in said(capsys, f"splice {model} photos/simulated_elm_000.jpg --out maps").err
    assert "in place of the one on 4" in said(capsys, "splice run --calibrate photos --false_alarm_rate 0.1").out
    assert "Calibrated on 16 untouched" in said(capsys, f"{train} --false_alarm_rate 0.2").out


def test_photos_that_all_have_one_text_stop_a_new_run(tmp_path):
    for path in simulate_photos(tmp_path / "photos", per_camera=2, size=24):
        if "elm" not in path.name:
            path.unlink()
    args = PhotoTrainOptions(
        train_data=(str(tmp_path / "photos"),), patch_size=16, checkpoint_dir=str(tmp_path / "run")
    )
    with pytest.raises(UserError, match="nothing is learned"):
        load(PhotoReader(args)).check(0.1)
