"""The Python methods of a loaded model prepare their input as training does."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional
from torch.testing import assert_close

import samestep
from samestep.readers.images.files import open_image
from samestep.tasks.mesh.building import build_model
from samestep.tasks.mesh.generation.sampling import Sampling, sample_batch
from samestep.tasks.vlm.generation import decoding
from samestep.train.mesh import Options
from samestep.utils.errors import UserError
from tests.support.commands import RELEASED

PIXELS = np.random.default_rng(0).integers(256, size=(32, 48, 3), dtype=np.uint8)


def load(task):
    return samestep.load(RELEASED / task / "run")


@pytest.fixture(params=["turned", "transparent", "16 bits"])
def awkward(request, tmp_path):
    """A file that `convert("RGB")` reads wrongly, and the picture that a viewer shows."""
    path, shown = tmp_path / "picture.png", PIXELS.copy()
    if request.param == "turned":
        exif = Image.Exif()
        exif[0x0112] = 6
        Image.fromarray(np.rot90(PIXELS)).save(path, exif=exif)
    elif request.param == "transparent":
        opaque = np.tri(32, 48, dtype=np.uint8)
        Image.fromarray(np.dstack([PIXELS, 255 * opaque])).save(path)
        shown[opaque == 0] = 255
    else:
        Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257).save(path)
        shown = PIXELS[..., :1].repeat(3, 2)
    return path, Image.fromarray(shown)


def forms(path):
    decoded = Image.open(path)
    decoded.load()
    data = path.read_bytes()
    return [[Image.open(path)], [decoded], Image.open(path), [path], str(path), data, [data], io.BytesIO(data)]


@pytest.mark.parametrize("task", ["contrastive", "exif"])
def test_encode_images_sees_what_a_viewer_shows(task, awkward):
    model, (path, shown) = load(task), awkward
    for given in forms(path):
        assert torch.equal(model.encode_images(given), model.encode_images([shown]))


def test_answer_sees_what_a_viewer_shows(awkward, monkeypatch):
    model, (path, shown) = load("vlm"), awkward
    monkeypatch.setattr(decoding, "_answer", lambda _, prompts, limit: [each.images[0]["pixels"] for each in prompts])
    for given in forms(path):
        assert_close(model.answer(given), model.answer([shown]))


def test_an_array_is_the_image_with_those_pixels():
    model, grey, planes = load("contrastive"), PIXELS[..., 0], torch.tensor(PIXELS).permute(2, 0, 1)
    colours = [PIXELS, PIXELS / 255, PIXELS.astype(np.float32), PIXELS.astype(int), PIXELS.astype(np.uint16) * 257]
    colours += [PIXELS[None], planes, planes[None] / 255, np.dstack([PIXELS, np.full_like(grey, 255)])]
    for shown, arrays in ((PIXELS, colours), (grey, [grey, grey[None], grey / 255, grey.astype(np.uint16) * 257])):
        expected = model.encode_images(Image.fromarray(shown))
        assert [torch.equal(model.encode_images(each), expected) for each in arrays] == [True] * len(arrays)
    assert len(model.encode_images(np.stack([PIXELS] * 3))) == 3


@pytest.mark.parametrize(
    ("wrong", "message"),
    [(PIXELS / 127.5 - 1, "not normalised"), (np.zeros((5, 8, 8)), "is no image"), (b"text", "Image 1"), ([7], "int")],
)
def test_what_is_no_image_is_refused(wrong, message):
    with pytest.raises(UserError, match=message):
        load("contrastive").encode_images(wrong)


def test_a_large_jpeg_is_reduced_as_in_training_and_left_as_it_was(tmp_path):
    model, path = load("contrastive"), tmp_path / "large.jpg"
    Image.fromarray(PIXELS).resize((480, 320), Image.Resampling.NEAREST).save(path)
    reduced, picture = open_image(path, model.image_tower.preprocessing.needed_side()), Image.open(path)
    assert reduced.size == (60, 40)
    assert torch.equal(model.encode_images([picture]), model.encode_images([reduced]))
    assert np.array_equal(picture, Image.open(path))


def test_an_edited_picture_is_not_read_from_its_file_again(tmp_path):
    model, path = load("contrastive"), tmp_path / "picture.png"
    Image.fromarray(PIXELS).save(path)
    picture = Image.open(path)
    picture.paste("red", (0, 0, 48, 32))
    assert torch.equal(model.encode_images([picture]), model.encode_images([Image.new("RGB", (48, 32), "red")]))


def test_one_text_is_one_text_and_not_its_letters():
    model = load("contrastive")
    assert torch.equal(model.encode_texts("a red ellipse"), model.encode_texts(["a red ellipse"]))
    torch.manual_seed(0)
    mesh = build_model(Options(width=16, layers=1, heads=2, text_model="bytes", text_queries=2)).eval()
    one, listed = (sample_batch(mesh, range(2), Sampling(max_faces=3), texts) for texts in ("box", ["box", "box"]))
    assert [each.faces.tolist() for each in one] == [each.faces.tolist() for each in listed]


def test_a_prompt_is_stripped_before_it_enters_the_template(monkeypatch):
    model, picture = load("vlm"), Image.fromarray(PIXELS)
    model.prompting.prompt_template = "a {} picture"
    tokenizer = model.format.tokenizer
    monkeypatch.setattr(decoding, "_answer", lambda _, prompts, limit: [each.ids for each in prompts])
    asked = tokenizer.batch_decode(model.answer([picture] * 2, [" odd\r\n", " "]), skip_special_tokens=True)
    assert [each.strip() for each in asked] == ["a odd picture", "caption en"]


def test_an_exif_model_tiles_a_photo_and_never_resizes_it():
    model = load("exif")
    patches = np.stack([PIXELS[y : y + 16, x : x + 16] for y in (0, 16) for x in (0, 16, 32)])
    expected = functional.normalize(model.encode_patches(patches).mean(0, keepdim=True))
    assert_close(model.encode_images([Image.fromarray(PIXELS)], batch_size=4), expected)
    with pytest.raises(UserError, match="smaller than a 16-pixel patch"):
        model.encode_images([Image.new("RGB", (15, 99))])
    for wrong in (patches / 255, patches.transpose(0, 3, 1, 2)):
        with pytest.raises(UserError, match="uint8"):
            model.encode_patches(wrong)


@pytest.mark.parametrize("task", ["pretrain", "finetune"])
def test_a_series_model_takes_arrays_and_an_infinite_value_as_missing(task):
    model = load(task)
    missing = np.random.default_rng(0).normal(size=(2, len(model.card.channels), 32))
    missing[:, 0, 5:7] = np.nan
    assert_close(model(np.nan_to_num(missing, nan=np.inf)), model(torch.tensor(missing, dtype=torch.float32)))
