import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from samestep.readers.images import files as images
from samestep.readers.images.checks import check_image
from samestep.readers.images.files import ImageRef, open_image
from samestep.utils.errors import BadExample
from tests.readers.formats import picture

# Four flat quarters, which survive lossy formats.
UPRIGHT = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [0, 0, 0]]], np.uint8).repeat(16, 0).repeat(32, 1)
# How a camera stores it, from the EXIF standard's table of where row 0 and column 0 lie.
STORED = {
    **{0: UPRIGHT, 1: UPRIGHT, 2: UPRIGHT[:, ::-1], 3: UPRIGHT[::-1, ::-1], 4: UPRIGHT[::-1]},
    **{
        5: UPRIGHT.swapaxes(0, 1),
        6: np.rot90(UPRIGHT),
        7: UPRIGHT[::-1, ::-1].swapaxes(0, 1),
        8: np.rot90(UPRIGHT, -1),
    },
}


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return ImageRef("a.jpg", "", data=file.getvalue())


def shown(image):
    return np.asarray(open_image(image)).astype(int)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_a_photo_is_upright_whichever_way_it_was_stored(format):
    if format == "HEIF":
        pytest.importorskip("pillow_heif").register_heif_opener()
    for orientation, stored in STORED.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        image = saved(Image.fromarray(stored), format, exif=exif.tobytes())
        assert check_image(image)[1:3] == (64, 32)
        assert np.abs(shown(image) - UPRIGHT)[8::16, 16::32].max() < 20, orientation


def test_transparency_is_shown_on_white():
    rgba = Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 255], [0, 0, 0, 102]]], np.uint8))
    for image in (saved(rgba, "PNG"), saved(rgba.convert("LA"), "PNG"), saved(rgba, "WEBP", lossless=True)):
        assert shown(image)[0].tolist() == [[255] * 3, [0] * 3, [153] * 3]
    palette = Image.frombytes("P", (2, 1), b"\0\1")
    palette.putpalette([9, 9, 9, 200, 0, 0])
    for format in ("PNG", "GIF"):
        assert shown(saved(palette, format, transparency=0))[0].tolist() == [[255] * 3, [200, 0, 0]]


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_sixteen_bits_are_scaled_and_not_clipped(format):
    image = Image.fromarray(np.array([[0, 257, 100 * 257, 65535]], np.uint16))
    assert shown(saved(image, format))[0, :, 0].tolist() == [0, 1, 100, 255]


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_cyan_ink_is_cyan(format):
    assert np.abs(shown(saved(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), format)) - [0, 255, 255]).max() < 4


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG", "TIFF", "MPO"])
def test_an_animation_gives_its_first_frame(format):
    red, blue = (Image.new("RGB", (16, 16), colour) for colour in ("red", "blue"))
    assert np.abs(shown(saved(red, format, save_all=True, append_images=[blue])) - [255, 0, 0]).max() < 8


def test_a_large_jpeg_is_decoded_no_larger_than_needed():
    image = saved(Image.new("RGB", (1600, 1200)), "JPEG")
    assert [open_image(image, side).size for side in (None, 150, 151, 601)] == [
        *((1600, 1200), (200, 150), (400, 300), (1600, 1200))
    ]
    assert check_image(image)[1:3] == (1600, 1200)


def test_heic_without_its_package_says_what_to_install(monkeypatch):
    monkeypatch.setattr(images, "_load_heic", lambda: False)
    with pytest.raises(BadExample, match="pip install pillow-heif"):
        open_image(ImageRef("a.heic", "", data=b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"))


def png_that_claims(width, height):
    data = picture(0, "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (picture(90)[:-200], "is cut off"),
        (picture(90, "PNG")[:-200], "is cut off"),
        (picture(90, "WEBP")[:-200], "cut off"),
        (b"", "is an empty file"),
        (b"<!DOCTYPE html>404", "is a web page"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is not an image in a known format"),
        (png_that_claims(20_000, 20_000), "is over the limit of 210,000,000 pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_check_and_the_decoder_refuse_a_bad_file_for_one_reason(data, reason):
    image = ImageRef("a.jpg", "", data=data)
    with pytest.raises(BadExample, match=f"a.jpg: .*{reason}"):
        open_image(image)
    assert reason in check_image(image).reason


@pytest.mark.parametrize(("peak", "kind"), [(1023, np.uint16), (4095, np.uint16), (255, np.int32), (2, np.float32)])
def test_few_bits_in_a_deep_file_are_not_black(peak, kind):
    ramp = Image.fromarray(np.array([[0, peak / 2, peak]]).astype(kind))
    assert np.abs(shown(saved(ramp, "TIFF"))[0, :, 0] - [0, 127, 255]).max() <= 1


def test_twelve_bit_colour_is_not_black():
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    pixels = zlib.compress(b"\0" + struct.pack(">3H", 4095, 2048, 0))
    png = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">2I5B", 1, 1, 16, 2, 0, 0, 0)) + chunk(b"IDAT", pixels)
    assert np.abs(shown(ImageRef("a.png", "", data=png + chunk(b"IEND", b"")))[0, 0] - [255, 127, 0]).max() <= 16


def test_a_png_with_megabytes_of_text_is_intact():
    text = PngImagePlugin.PngInfo()
    text.add_itxt("workflow", "node " * 600_000, zip=True)
    image = saved(Image.fromarray(UPRIGHT), "PNG", pnginfo=text)
    assert (shown(image) == UPRIGHT).all()
