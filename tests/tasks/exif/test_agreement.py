"""What keeps a scene from standing out: the weighted localiser, the loss between patches, and their cropping."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

from samestep.cli import main
from samestep.tasks.exif.cropping import Cropping
from samestep.tasks.exif.localization.overlay import overlay
from samestep.tasks.exif.localization.paper import localise
from samestep.tasks.exif.localization.weighted import AlignedGrid, localise_weighted, patch_weights
from samestep.tasks.exif.model import ExifModel
from tests.support.paths import ROOT
from tests.support.runs import logged


def mean_colour(patches):
    return patches.mean((1, 2), dtype=np.float32)


def reddish(height, width):
    return np.random.default_rng(0).integers(0, 20, (height, width, 3), dtype=np.uint8) + np.uint8([200, 0, 0])


def coordinates(height, width):
    """Each pixel holds its own row and column."""
    return Image.fromarray(np.dstack([*np.indices((height, width)), np.zeros((height, width))]).astype(np.uint8))


def test_a_patch_weighs_what_is_neither_clipped_nor_flat():
    patches = np.stack([reddish(16, 16)] * 5)
    patches[1, :4, :, 0], patches[2], patches[3], patches[4] = 255, 255, 90, patches[4] % 5
    assert patch_weights(patches).tolist() == [1, 0.75, 0, 0, 0]


@pytest.mark.parametrize("fill", [(0, 90, 255), (20, 90, 200)], ids=["clipped", "flat"])
def test_a_blank_region_hides_no_splice_and_is_not_taken_for_one(fill):
    pixels = reddish(256, 256)
    pixels[:160] = fill
    assert localise(pixels, mean_colour, 16).heat_map().max() > 0.7
    blank = localise_weighted(pixels, mean_colour, 16)
    pixels[192:240, 96:160] = pixels[192:240, 96:160, ::-1]
    spliced = localise_weighted(pixels, mean_colour, 16)

    assert blank.score < 0.25 and spliced.score > 0.7
    truth, mask = np.zeros((256, 256), bool), spliced.mask()
    truth[192:240, 96:160] = True
    assert (mask & truth).sum() / (mask | truth).sum() > 0.7


@pytest.mark.parametrize("shape", [(16, 16), (17, 23), (16, 900), (333, 1001)])
def test_the_weighted_localisers_patches_start_on_jpeg_blocks(shape):
    grid = AlignedGrid(*shape, 16)
    assert not any((grid.starts(side) % 8).any() or grid.starts(side)[-1] + 16 > side for side in shape)
    finding = localise_weighted(np.full((*shape, 3), 255, np.uint8), mean_colour, 16)
    assert finding.score == 0 and finding.mask().shape == shape and not finding.mask().any()


@pytest.mark.parametrize("speedups", [True, False])
def test_agreement_adds_a_cross_entropy_between_the_patches_of_each_photo(speedups):
    model = ExifModel(*(nn.Identity() for _ in range(4)))
    model.speedups = speedups
    patches, texts = functional.normalize(torch.randn(2, 6, 4, generator=torch.manual_seed(0)).double(), dim=-1)
    photos = torch.tensor([7, 7, 8, 8, 9, 9])
    rows = {"images": patches.requires_grad_(), "texts": texts, "image_ids": photos, "text_ids": photos // 8}
    rows["scale"] = torch.tensor([3.0]).double()
    shares = (10 * patches @ patches.T).log_softmax(1)
    expected = model.losses(rows)["loss"] - 2 * shares[photos[:, None] == photos].mean()

    model.set_agreement(2)
    loss = model.losses(rows)["loss"]

    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(torch.autograd.grad(loss, patches), torch.autograd.grad(expected, patches))


def test_an_old_run_goes_on_without_what_its_recipe_has_gained_since(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/released/format-1/exif", tmp_path / "copy"))
    gained = "--agreement 1 --resave_share 1 --resize_share 1 --flip --calibration_photos 8 --false_alarm_rate 0.5"
    main(f"train exif --config run/config.yaml {gained}".split())
    recorded = json.loads(Path("recorded.json").read_text())["train/loss"]
    assert list(logged(Path("run"), "train/loss").values()) == pytest.approx(recorded, rel=1e-4)
    main(f"train exif --config run/config.yaml {gained} --max_steps 5".split())
    assert capsys.readouterr().out.count("--agreement 0.0") == 2


def test_aligned_patches_share_their_place_on_the_blocks_and_reach_every_place():
    np.random.seed(0)
    places = [np.unique(Cropping(True)(coordinates(40, 19), 16, 6)[:, 0, 0, :2] % 8, axis=0) for _ in range(600)]
    assert {len(each) for each in places} == {1}
    assert {tuple(each[0]) for each in places} == {(y, x) for y in range(8) for x in range(4)}


def test_a_photos_patches_are_flipped_together_in_all_eight_ways():
    np.random.seed(0)
    drawn = [Cropping(flip=True)(coordinates(16, 16), 16, 2) for _ in range(60)]
    assert all((first == second).all() for first, second in drawn)
    assert len({each.tobytes() for each in drawn}) == 8


def test_a_resized_patch_spans_the_photo_at_one_scale_and_never_outgrows_it():
    np.random.seed(0)
    spans = np.array([np.ptp(Cropping(resize_share=1)(coordinates(99, 99), 21, 3)[..., 0], (1, 2)) for _ in range(50)])
    assert np.ptp(spans, 1).max() <= 1 and 15 <= spans.min() < 18 and 35 < spans.max() <= 41
    assert all(Cropping(True, 1, 1)(coordinates(21, 49), 21, 2).shape == (2, 21, 21, 3) for _ in range(50))


def test_a_resaved_patch_is_a_patch_of_the_resaved_photo(monkeypatch):
    """But for its border, whose blocks reach outside it."""
    monkeypatch.setattr(np.random, "random", lambda: 0.9)
    monkeypatch.setattr(np.random, "choice", lambda _: 0)
    monkeypatch.setattr(np.random, "randint", lambda *_, size=None: np.array([[13, 6]]) if size else 80)
    picture = Image.fromarray(reddish(64, 64))
    picture.save(file := io.BytesIO(), "JPEG", quality=80, subsampling=0)
    patch = Cropping(resave_share=1)(picture, 32, 1)[0]
    np.testing.assert_array_equal(patch[2:26, 3:27], np.asarray(Image.open(file))[8:32, 16:40])


def test_a_heat_has_one_colour_in_every_overlay_and_on_its_bar():
    pixels, mask = np.full((100, 200, 3), 128, np.uint8), np.zeros((100, 200), bool)
    cool, hot = np.full((2, 100, 200), 0.2, np.float32)
    hot[:10] = 1
    first, second = (np.asarray(overlay(pixels, heat, mask)) for heat in (cool, hot))
    np.testing.assert_array_equal(first[10:], second[10:])
    bar = first[95, 10:130]
    assert (bar[-1] == second[0, 0]).all() and np.abs(bar[24] - first[0, 0].astype(int)).max() <= 1
