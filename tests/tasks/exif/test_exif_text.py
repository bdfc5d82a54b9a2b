import json
import random

import pytest
from PIL import Image
from PIL.ExifTags import GPS, IFD, Base
from PIL.TiffImagePlugin import IFDRational

from samestep.readers.exif.metadata import read_tags, to_text
from samestep.readers.exif.options import PhotoOptions
from samestep.readers.exif.photos import Photos, choose_tags, list_photos, read_photos
from samestep.readers.exif.tags import TAGS, named_tags
from samestep.readers.images.files import ImageRef
from samestep.utils.errors import BadExample, UserError

SETTINGS = {
    Base.FocalLength: IFDRational(18),
    Base.ExposureProgram: 3,
    Base.ExposureTime: IFDRational(10, 600),
    Base.ApertureValue: IFDRational(4),
    Base.ShutterSpeedValue: IFDRational(6),
}
TEXT = (
    "Make: Acme, Model: One, Exposure Time: 1/60 sec, Focal Length: 18.0 mm, Exposure Program: Aperture priority, "
    "Shutter Speed Value: 1/64 sec, Aperture Value: f/4.0"
)


def photo(path, main=None, settings=SETTINGS, gps=None, size=(32, 32)):
    exif = Image.Exif()
    exif.update({Base.Model: "One", Base.Make: "Acme", **(main or {})})
    exif[IFD.Exif] = dict(settings)
    if gps:
        exif[IFD.GPSInfo] = gps
    Image.effect_noise(size, 40).convert("RGB").save(path, exif=exif.tobytes())
    return path


def text_of(path, encoding="utf-8"):
    values = read_tags(ImageRef.of(path), encoding)
    return to_text(values, values)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "heic"])
def test_every_format_gives_the_same_readable_text(tmp_path, suffix):
    if suffix == "heic":
        pytest.importorskip("pillow_heif").register_heif_opener()
    assert text_of(photo(tmp_path / f"a.{suffix}")) == TEXT


def test_exif_is_found_in_a_jpeg_with_a_very_long_header(tmp_path):
    with Image.open(photo(tmp_path / "a.jpg")) as image:
        image.save(tmp_path / "b.jpg", exif=image.getexif(), icc_profile=bytes(400_000))
    assert text_of(tmp_path / "b.jpg") == TEXT


READABLE = dict(pair.split(": ") for pair in TEXT.split(", "))
EXIFREAD = {"Image Make": "Acme", "Image Model": "One", "EXIF ExposureTime": "1/60", "EXIF FocalLength": "18"}
EXIFREAD |= {"EXIF ExposureProgram": "3", "EXIF ShutterSpeedValue": "12/2", "EXIF ApertureValue": "4"}
EXIFTOOL = {"Make": "Acme", "Model": "One", "ExposureTime": "1/60", "FocalLength": "18.0 mm", "ApertureValue": 4.0}
EXIFTOOL |= {"ExposureProgram": "Aperture priority", "ShutterSpeedValue": "1/64"}
SIDECARS = {
    "readable": {"exif": dict(reversed(READABLE.items())), "model": "not a camera"},
    "flat": READABLE,
    "text": {"exif": TEXT + ", Artist: A. Nonymous"},
    "img2dataset": {"url": "a.png", "exif": json.dumps(EXIFREAD | {"GPS GPSLatitude": "[1, 2, 3]"})},
    "exiftool": [{"SourceFile": "a.png", **EXIFTOOL}],
    "exiftool -G": [{"SourceFile": "a.png", **{f"EXIF:{name}": value for name, value in EXIFTOOL.items()}}],
    "exiftool -g": [{"SourceFile": "a.png", "EXIF": EXIFTOOL}],
    "codes": {"exif": {"271": "Acme", "0x0110": "One", **{int(k): float(v) for k, v in SETTINGS.items()}}},
}


@pytest.mark.parametrize("form", SIDECARS)
def test_json_beside_a_photo_gives_the_same_text_as_its_own_exif(tmp_path, form):
    Image.new("RGB", (32, 32)).save(tmp_path / "a.png")
    (tmp_path / "a.json").write_text(json.dumps(SIDECARS[form]), encoding="utf-16")
    assert text_of(tmp_path / "a.png", "utf-16") == TEXT
    with pytest.raises(BadExample, match="--encoding"):
        text_of(tmp_path / "a.png")


def test_json_wins_over_the_photos_own_tags_and_broken_json_is_named(tmp_path):
    sidecar = tmp_path / "a.jpg.json"
    sidecar.write_text('{"exif": {"Camera Model": "Two"}}')
    assert text_of(photo(tmp_path / "a.jpg")) == TEXT.replace("One", "Two")
    sidecar.write_text('{"exif": {"Make": ')
    with pytest.raises(BadExample, match=r"a\.jpg\.json .*not valid JSON"):
        text_of(tmp_path / "a.jpg")


def test_places_serial_numbers_and_names_never_become_text(tmp_path):
    main = {Base.Artist: "Secret Name", Base.Software: "Editor 2 secret name", Base.Copyright: "Secret"}
    main |= {Base.ImageDescription: "Secret", Base.HostComputer: "Secret"}
    settings = {Base.BodySerialNumber: "98765", Base.LensModel: "50mm 98765", Base.CameraOwnerName: "Secret"}
    settings |= {Base.UserComment: b"Secret", Base.MakerNote: b"Secret", Base.OffsetTime: "+09:00"}
    path = photo(tmp_path / "a.jpg", main, settings, {GPS.GPSLatitudeRef: "N", GPS.GPSLatitude: (48.0, 51.0, 0.0)})
    (tmp_path / "a.json").write_text(json.dumps({"exif": {"GPS Latitude": 48.85, "Taken By": "Secret", "City": "X"}}))
    assert text_of(path) == "Make: Acme, Model: One, Software: Editor 2, Lens Model: 50mm"


@pytest.mark.parametrize("name", ["GPSLatitude", "Artist", "BodySerialNumber", "Camera Owner Name"])
def test_private_tags_cannot_be_asked_for(name):
    with pytest.raises(UserError, match="never used"):
        named_tags(["Make", name])


def test_tags_may_be_named_in_any_spelling_and_order_and_a_typo_gets_a_suggestion():
    assert named_tags(["iso,exposure_time", "Camera Make"]) == ("Make", "Exposure Time", "ISO Speed Ratings")
    with pytest.raises(UserError, match="Did you mean 'Focal Length'"):
        named_tags(["FocalLenght"])


def test_odd_values_are_mended_or_dropped(tmp_path):
    main = {Base.Make: "Acme  \0\0old", Base.Model: "Came\u0301ra".encode(), Base.Software: b"v\xff1\x07\n2"}
    settings = {Base.FNumber: IFDRational(28, 0), Base.DigitalZoomRatio: IFDRational(0, 0), Base.ExposureTime: 0}
    settings |= {Base.ApertureValue: IFDRational(2**31), Base.ISOSpeedRatings: (200, 0), Base.Saturation: 65535}
    expected = "Make: Acme, Model: Caméra, Software: vÿ1 2, ISO Speed Ratings: 200, Saturation: Unknown (65535)"
    assert text_of(photo(tmp_path / "a.jpg", main, settings)) == expected


def test_no_value_of_any_type_stops_a_writer():
    odd = [
        None,
        True,
        -1,
        10**400,
        5e-324,
        float("nan"),
        float("inf"),
        "",
        "0/0",
        "1e999",
        "٣",
        "\ud800x",
        b"",
        b"\xff",
    ]
    odd += [(), [[1]], [None], {"a": 1}, IFDRational(1, 0), "x" * 10_000, bytes(range(256))]
    for tag in TAGS:
        for value in odd:
            words = tag.writer(value)
            assert words is None or (words.isprintable() and len(words) < 400 and "nan" not in words), (tag, value)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_damaged_exif_bytes_never_stop_the_reader(tmp_path):
    whole = photo(tmp_path / "a.jpg").read_bytes()
    start, rng, texts = whole.index(b"Exif\0\0") + 6, random.Random(0), set()
    for _ in range(200):
        damaged = bytearray(whole)
        damaged[start + rng.randrange(130)] = rng.randrange(256)
        (tmp_path / "b.jpg").write_bytes(damaged)
        texts.add(text_of(tmp_path / "b.jpg"))
    assert len(texts) > 10 and all(text.isprintable() for text in texts)


def test_tags_are_chosen_by_frequency_and_dates_only_on_request(tmp_path):
    for number in range(4):
        settings = {Base.DateTimeOriginal: "2020:01:02 03:04:05"}
        settings |= {Base.Flash: 25} if number < 2 else {Base.FNumber: 2.8} if number == 2 else {}
        photo(tmp_path / f"{number}.jpg", settings=settings)

    def first_text(**options):
        args = PhotoOptions(patch_size=16, **options)
        photos = read_photos(list_photos(str(tmp_path)), args).photos
        return Photos(photos, choose_tags(photos, args))[0][1]

    assert first_text() == "Make: Acme, Model: One, Flash: Flash fired; auto"
    assert first_text(min_tag_share=0.6) == "Make: Acme, Model: One"
    assert first_text(tags=("Model",), dates=True) == "Model: One, Date/Time Original: 2020-01-02 03:04:05"
    assert first_text(tags=("DateTimeOriginal",)) == "Date/Time Original: 2020-01-02 03:04:05"


def test_photos_without_exif_small_ones_and_cut_off_ones_are_listed(tmp_path):
    good = photo(tmp_path / "good.jpg", size=(64, 64))
    photo(tmp_path / "small.jpg", size=(64, 31))
    Image.new("RGB", (64, 64)).save(tmp_path / "plain.tif", dpi=(72, 72))
    (tmp_path / "cut.jpg").write_bytes(good.read_bytes()[:-300])
    scan = read_photos(list_photos(str(tmp_path)), PhotoOptions(patch_size=32))
    assert [each.image.name for each in scan.photos] == ["good.jpg"]
    assert "plain.tif: has no EXIF" in str(scan.unsuited[0])
    assert "small.jpg: is 64x31, smaller than a patch" in str(scan.unsuited[1])
    assert "cut.jpg: is cut off" in str(*scan.broken)


@pytest.mark.parametrize("tags", [{"MakerNotes:ExposureTime": 64}, {"Flash": "Off, Did not fire", "Contrast": 3}])
def test_exiftools_json_does_not_change_a_photo_that_has_its_own_exif(tmp_path, tags):
    (tmp_path / "a.json").write_text(json.dumps([{"SourceFile": "a.jpg", **EXIFTOOL, **tags}]))
    assert text_of(photo(tmp_path / "a.jpg")) == TEXT


@pytest.mark.parametrize("group", ["MakerNotes:", "Canon:", "Composite:", "EXIF:IFD1:", "Exif.Thumbnail."])
def test_maker_notes_and_thumbnails_do_not_pass_for_the_photos_tags(tmp_path, group):
    Image.new("RGB", (32, 32)).save(tmp_path / "a.png")
    tags = SIDECARS["exiftool -G"][0] | {f"{group}ExposureTime": 64, f"{group}XResolution": 72}
    (tmp_path / "a.json").write_text(json.dumps(tags))
    assert text_of(tmp_path / "a.png") == TEXT


@pytest.mark.parametrize("value", [None, float("nan"), float("inf"), "", "undef", []])
def test_a_missing_number_in_exiftools_json_gets_no_unit_and_is_dropped(tmp_path, value):
    Image.new("RGB", (32, 32)).save(tmp_path / "a.png")
    tags = {"SourceFile": "a.png", "Make": "Acme", "ApertureValue": value, "ShutterSpeedValue": value}
    (tmp_path / "a.json").write_text(json.dumps([tags]))
    assert text_of(tmp_path / "a.png") == "Make: Acme"


def test_an_empty_json_file_is_called_empty(tmp_path):
    (tmp_path / "a.json").write_text("\n")
    with pytest.raises(BadExample, match="is empty"):
        text_of(photo(tmp_path / "a.jpg"))
