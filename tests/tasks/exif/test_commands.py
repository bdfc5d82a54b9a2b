import csv
import json
import math
import re
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from PIL.ExifTags import GPS, IFD, Base
from sklearn.metrics import average_precision_score
from torch.nn import functional

import samestep
from samestep.cli import main
from samestep.engine.memory import micro_batch_search
from samestep.readers.exif.options import PhotoOptions
from samestep.readers.exif.photos import Photos, list_photos, read_photos
from samestep.readers.exif.reader import held_out_photos
from samestep.readers.splits.hold_out import select
from samestep.tasks.common.dual_encoder.data import Collate
from samestep.tasks.common.towers.pixels import Preprocessing
from samestep.tasks.exif import data, simulated
from samestep.tasks.exif.cropping import Cropping
from samestep.tasks.exif.metrics import same_photo_auc
from samestep.tasks.exif.simulated import simulate_photos, write_splice_set
from samestep.train.exif import Options
from samestep.utils.options.parsing import parse_options


def run(*words):
    main(" ".join(map(str, words)).split())


def refused(capsys, *words):
    with pytest.raises(SystemExit) as stop:
        run(*words)
    assert stop.value.code == 2
    return capsys.readouterr().err


def read_json(path):
    return json.loads(path.read_text())


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return simulate_photos(tmp_path_factory.mktemp("photos"), per_camera=5, size=64)[0].parent


@pytest.fixture(scope="module")
def trained(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    flags = "--patch_size 24 --patches_per_photo 3 --batch_size 16 --max_steps 70 --eval_every_iteration 70"
    flags += " --agreement 0 --resave_share 0 --resize_share 0 --no_flip"
    run("train exif --config recipes/exif_small.yaml", flags, "--tags Model ISO --hold_out photos --val_fraction 0.2",
        "--train_data", photos, "--checkpoint_dir", folder)  # fmt: skip
    return folder


def test_training_learns_to_tell_cameras_apart_on_new_scenes(trained):
    results = read_json(trained / "results.json")
    assert results["val/same_photo_auc"] > 0.8 and results["val/image_to_text_r1"] > 0.5


def test_a_saved_model_brings_its_patch_size_and_tags(trained, photos, tmp_path, capsys):
    run(
        "train exif --test_only --test_ckpt",
        trained,
        "--train_data",
        photos,
        "--val_fraction 0.2 --checkpoint_dir",
        tmp_path,
    )
    assert "Tags: Model, ISO Speed Ratings." in capsys.readouterr().out
    again, first = read_json(tmp_path / "results.json"), read_json(trained / "results.json")
    assert again["val/loss"] == pytest.approx(first["val/loss"], abs=1e-5)


def test_only_the_test_photos_of_a_divided_folder_are_scored(trained, photos, tmp_path, capsys):
    for number, path in enumerate(sorted(photos.iterdir())):
        (folder := tmp_path / "data" / ("train" if number % 4 else "test")).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder)
    run("train exif --test_only --test_ckpt", trained, "--test_data", tmp_path / "data", "--checkpoint_dir", tmp_path)
    assert "10 test photos" in capsys.readouterr().out


def test_patches_are_the_photos_own_pixels_from_one_decode(tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (17, 18, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    (tmp_path / "a.json").write_text('{"exif": {"Make": "Acme"}}')
    opened, open_image = [], data.open_image
    monkeypatch.setattr(data, "open_image", lambda image, white: opened.append(image) or open_image(image))
    found = read_photos(list_photos(str(tmp_path)), PhotoOptions(patch_size=16)).photos

    np.random.seed(0)
    pair = data.Patches(Photos(found, ["Make"]), Preprocessing(16, 16), 60, Cropping())[0]

    every = {pixels[y : y + 16, x : x + 16].tobytes() for y in range(2) for x in range(3)}
    assert {each.transpose(1, 2, 0).tobytes() for each in pair.images} == every
    assert len(opened) == 1 and pair.text == "Make: Acme"


def test_equal_texts_are_encoded_once_and_are_positives(trained, photos):
    model = samestep.load(trained)
    found = read_photos(list_photos(str(photos)), PhotoOptions(patch_size=24)).photos
    dataset = data.Patches(Photos(found, model.tags), model.image_tower.preprocessing, 2, Cropping())
    pairs = [dataset[index] for index in (0, 1, 2, 5)]
    encoded = []
    model.text_tower.register_forward_hook(lambda _, inputs, output: encoded.append(len(output)))

    loss = model(Collate(model.text_tower.tokenizing)(pairs))["loss"]

    assert encoded == [2]
    texts = [pair.text for pair in pairs for _ in range(2)]
    images = model.encode_patches(np.concatenate([pair.images for pair in pairs]).transpose(0, 2, 3, 1))
    logits = model.logits(images, model.encode_texts(texts))
    targets = functional.normalize(torch.tensor([[float(a == b) for a in texts] for b in texts]), p=1)
    expected = (functional.cross_entropy(logits, targets) + functional.cross_entropy(logits.T, targets)) / 2
    assert loss.item() == pytest.approx(expected.item(), abs=1e-5)


def test_same_photo_auc_is_the_share_of_comparisons_won():
    vectors = functional.normalize(torch.randn(5, 3, 4, generator=torch.manual_seed(0)), dim=-1).numpy()
    same = [photo[i] @ photo[j] for photo in vectors for i in range(3) for j in range(i)]
    other = [vectors[a, i] @ vectors[b, i] for a in range(5) for b in range(a) for i in range(3)]
    assert same_photo_auc(vectors) == pytest.approx(np.mean([s > o for s in same for o in other]))


def test_held_out_cameras_have_no_photo_in_training(photos):
    scanned = read_photos(list_photos(str(photos)), PhotoOptions(patch_size=16)).photos
    is_held = held_out_photos(scanned, 0.25, by_camera=True)
    kept, held = select(scanned, ~is_held), select(scanned, is_held)
    assert (len(kept), len(held)) == (30, 10)
    assert not {photo.camera for photo in kept} & {photo.camera for photo in held}


def test_a_folders_own_splits_are_used(photos, tmp_path, capsys):
    for number, path in enumerate(sorted(photos.iterdir())[::4]):
        folder = tmp_path / "data" / ("test" if number < 2 else "Validation" if number < 5 else "train")
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder)
    run(
        "train exif --patch_size 16 --max_steps 1 --train_data", tmp_path / "data", "--checkpoint_dir", tmp_path / "run"
    )
    said = capsys.readouterr().out
    assert all(count in said for count in ("5 training photos", "3 validation photos", "2 test photos"))
    assert "test/same_photo_auc" in read_json(tmp_path / "run" / "results.json")


def test_unsuited_photos_are_listed_and_nothing_private_is_written(photos, tmp_path, capsys):
    data, exif = shutil.copytree(photos, tmp_path / "data"), Image.Exif()
    exif.update({Base.Make: "Acme", Base.Artist: "Quorble", Base.DateTime: "1987:06:05 04:03:02"})
    exif[IFD.Exif], exif[IFD.GPSInfo] = {Base.BodySerialNumber: "Quorble7"}, {GPS.GPSMapDatum: "Quorble"}
    Image.new("RGB", (64, 64)).save(data / "private.jpg", exif=exif)
    Image.new("RGB", (64, 15)).save(data / "small.jpg", exif=exif)
    for number in range(9):  # more than --max_bad_fraction allows of broken ones
        Image.new("RGB", (64, 64)).save(data / f"bare{number}.png")
    flags = "--patch_size 16 --min_tag_share 0"

    run("inspect exif", data, flags, "--jsonl")
    listed = capsys.readouterr()
    run("inspect exif", data, flags)
    run("train exif --max_steps 1 --val_fraction 0 --train_data", data, flags, "--checkpoint_dir", tmp_path / "run")

    rows = [json.loads(line) for line in listed.out.splitlines()]
    assert len(rows) == 41 and rows[0] == {"image": "private.jpg", "text": "Make: Acme"}
    assert "small.jpg: is 64x15" in listed.err and listed.err.count("has no EXIF") == 9
    assert len(rows_of(tmp_path / "run" / "skipped.csv")) == 10
    written = [path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert not any(b"quorble" in each.lower() for each in [*written, *map(str.encode, capsys.readouterr())])


def test_a_folder_without_exif_gets_one_message(tmp_path, capsys):
    Image.new("RGB", (200, 200)).save(tmp_path / "a.png")
    for words in (
        ("inspect exif", tmp_path),
        ("train exif --train_data", tmp_path, "--checkpoint_dir", tmp_path / "r"),
    ):
        assert "Use the cameras' own files" in refused(capsys, *words)


def test_the_demo_says_that_its_cameras_are_simulated(photos, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(simulated, "demo_folders", lambda: (photos, tmp_path, tmp_path))
    run("train exif --max_steps 1 --checkpoint_dir", tmp_path)
    assert "cameras are simulated" in capsys.readouterr().out


def test_the_papers_recipe_has_its_towers_and_optimizer():
    args = parse_options(Options, ["--config", "recipes/exif_paper.yaml", "--train_data", "photos"])
    assert (args.image_model, args.text_model) == ("microsoft/resnet-50", "distilbert/distilbert-base-uncased")
    assert (args.optimizer, args.base_lr, args.tower_lr, args.warm_lr_epochs) == ("adam", 1e-4, 1e-4, 5)


@pytest.mark.slow
def test_the_papers_recipe_takes_a_step_of_1024_in_small_pieces(photos, tmp_path, monkeypatch):
    data = shutil.copytree(photos, tmp_path / "data")
    for number in range(1024 - 40):
        (data / f"{number}.jpg").symlink_to(data / "simulated_elm_000.jpg")
    sizes, collate = [], Collate.__call__
    monkeypatch.setattr(micro_batch_search, "host_memory", lambda: 10 << 20)
    monkeypatch.setattr(Collate, "__call__", lambda self, pairs: sizes.append(len(pairs)) or collate(self, pairs))
    small = "--image_model tiny --text_model tiny --patch_size 16 --min_tags 1 --val_fraction 0 --max_steps 1"
    run("train exif --config recipes/exif_paper.yaml", small, "--train_data", data, "--checkpoint_dir", tmp_path / "r")
    model = samestep.load(tmp_path / "r")
    pieces = math.ceil(1024 / int(re.findall(r"micro-batches of (\d+)", (tmp_path / "r/train.log").read_text())[0]))
    assert pieces > 1 and sum(sizes[-pieces:]) == 1024
    assert model.scale().item() == pytest.approx(100) and isinstance(model.text_head, torch.nn.Identity)


def test_splice_finds_a_pasted_region_and_reports_scikit_learns_scores(trained, tmp_path, capsys):
    shots = [np.asarray(Image.open(path)) for path in simulate_photos(tmp_path / "shots", 1, size=160, seed=1)]
    write_splice_set(tmp_path / "set", [(shots[0], shots[7]), (shots[5], shots[2])], np.random.default_rng(0))
    with (tmp_path / "set" / "metadata.csv").open("a") as table:
        table.write("../shots/simulated_alder_000.jpg,\n")
    out = tmp_path / "out"

    run("splice", trained, tmp_path / "set", "--strides 12 --out", out)

    precisions = []
    for number in ("000", "001"):
        heat, truth = (
            np.load(out / f"splice_{number}.npy"),
            np.asarray(Image.open(tmp_path / f"set/truth_{number}.png")),
        )
        precisions.append(average_precision_score(truth.ravel(), heat.ravel()))
        assert precisions[-1] > 3 * truth.mean()
    results, scores = read_json(out / "results.json"), [float(row["score"]) for row in rows_of(out / "scores.csv")]
    assert results["p_map"] == pytest.approx(np.mean(precisions))
    assert results["detection_ap"] == pytest.approx(average_precision_score([1, 1, 0], scores))
    assert "a lead, not proof" in capsys.readouterr().out


@pytest.mark.slow
def test_the_recipe_trains_a_model_that_marks_splices_and_passes_untouched_photos(tmp_path, capsys):
    photos = simulate_photos(tmp_path / "photos", per_camera=8, size=160)[0].parent
    flags = "--patch_size 32 --patches_per_photo 4 --batch_size 16 --max_steps 200 --val_fraction 0.3"
    run("train exif --config recipes/exif_small.yaml", flags, "--false_alarm_rate 0.1 --calibration_photos 0",
        "--train_data", photos, "--checkpoint_dir", tmp_path / "run")  # fmt: skip
    paths = simulate_photos(tmp_path / "set", 1, size=160, seed=1)
    shots = [np.asarray(Image.open(path)) for path in paths]
    write_splice_set(tmp_path / "set", zip(shots, shots[3:] + shots[:3], strict=True), np.random.default_rng(0))
    with (tmp_path / "set" / "metadata.csv").open("a") as table:
        table.writelines(f"{path.name},\n" for path in paths)

    run("splice", tmp_path / "run", tmp_path / "set", "--out", tmp_path / "out")

    results = read_json(tmp_path / "out" / "results.json")
    assert results["detection_auroc"] > 0.8 and results["pixel_auroc"] > 0.8
    assert results["authentic_marked"] <= 0.25 and results["spliced_marked"] >= 0.5
    assert read_json(tmp_path / "out" / "splice_000.score.json")["settings"]["localiser"] == "weighted"


def test_splice_writes_upright_results_and_passes_over_bad_photos(trained, photos, tmp_path, capsys):
    upright, exif = Image.open(photos / "simulated_elm_000.jpg").crop((0, 0, 40, 64)), Image.Exif()
    exif[Base.Orientation] = 6
    (tmp_path / "in" / "turned").mkdir(parents=True)
    upright.save(tmp_path / "in" / "a.png")
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "in" / "turned" / "a.png", exif=exif)
    upright.crop((0, 0, 9, 9)).save(tmp_path / "in" / "small.png")
    out = tmp_path / "out"

    run("splice", trained, tmp_path / "in", "--strides 8 --out", out)

    np.testing.assert_array_equal(np.load(out / "a.npy"), np.load(out / "turned_a.npy"))
    assert np.load(out / "a.npy").shape == (64, 40)
    assert {Image.open(out / f"turned_a.{kind}").size for kind in ("mask.png", "overlay.jpg")} == {(40, 64)}
    assert 0 < read_json(out / "a.score.json")["score"] < 1
    assert "smaller than a patch" in rows_of(out / "skipped.csv")[0]["reason"]
    assert "smaller than a patch" in refused(capsys, "splice", trained, tmp_path / "in" / "small.png", "--out", out)
    assert "--device abacus" in refused(capsys, "splice", trained, tmp_path / "in", "--device abacus --out", out)


def test_splice_holds_a_few_bytes_for_each_pixel(trained, photos, tmp_path):
    """At 40 bytes a pixel, 24 megapixels take 1 GB."""
    tile = np.asarray(Image.open(photos / "simulated_elm_000.jpg"))
    Image.fromarray(np.tile(tile, (32, 48, 1))).save(tmp_path / "a.jpg")
    tracemalloc.start()
    try:
        run("splice", trained, tmp_path / "a.jpg", "--out", tmp_path / "out")
        assert tracemalloc.get_traced_memory()[1] < 40 * 2048 * 3072
    finally:
        tracemalloc.stop()
