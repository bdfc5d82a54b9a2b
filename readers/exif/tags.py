"""The EXIF tags that may become text, in the order in which they are written.

This is an allow-list. Location, serial numbers, names, comments and maker notes are absent, so nothing can ask for
them. Models learn these names and this order: add to the end, and change nothing.
"""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from PIL import ExifTags

from samestep.readers.exif import values as write
from samestep.readers.exif.values import Writer, apex, choice, quantity
from samestep.utils.errors import UserError


@dataclass(frozen=True)
class Tag:
    code: int
    name: str
    writer: Writer
    aliases: str = ""  # the names that other tools use, beside `name` and Pillow's
    # Any program that saves an image writes the "file" tags, so they alone say nothing about a camera.
    kind: Literal["camera", "file", "date"] = "camera"


_PROGRAMS = "Not defined,Manual,Normal program,Aperture priority,Shutter priority,Creative,Action,Portrait,Landscape"
_METERING = "Unknown,Average,Center weighted average,Spot,Multi-spot,Multi-segment,Partial"
_SENSORS = {1: "Not defined", 2: "One-chip color area", 3: "Two-chip color area", 4: "Three-chip color area"}
_SENSORS |= {5: "Color sequential area", 7: "Trilinear", 8: "Color sequential linear"}
_LIGHTS = {0: "Unknown", 1: "Daylight", 2: "Fluorescent", 3: "Tungsten", 4: "Flash", 9: "Fine weather", 10: "Cloudy"}
_LIGHTS |= {11: "Shade", 12: "Daylight fluorescent", 13: "Day white fluorescent", 14: "Cool white fluorescent"}
_LIGHTS |= {15: "White fluorescent", 16: "Warm white fluorescent", 17: "Standard light A", 18: "Standard light B"}
_LIGHTS |= {19: "Standard light C", 20: "D55", 21: "D65", 22: "D75", 23: "D50", 24: "Studio tungsten", 255: "Other"}
_TURNS = "Unknown,Normal,Mirrored,Rotate 180,Flipped,Transposed,Rotate 90 CW,Transversed,Rotate 270 CW"
_GAINS = "None,Low gain up,High gain up,Low gain down,High gain down"
_unit = choice({1: "None", 2: "Inch", 3: "Centimeter"})
_count = quantity(positive=True)
_hardness = choice(["Normal", "Soft", "Hard"])

TAGS = (
    Tag(0x010F, "Make", write.text, "CameraMake"),
    Tag(0x0110, "Model", write.text, "CameraModel CameraModelName"),
    Tag(0x0131, "Software", write.text),
    Tag(0xA433, "Lens Make", write.text),
    Tag(0xA434, "Lens Model", write.text),
    Tag(0x829A, "Exposure Time", write.seconds),
    Tag(0x829D, "F-Number", write.f_number),
    Tag(0x8827, "ISO Speed Ratings", _count, "ISO PhotographicSensitivity"),
    Tag(0x920A, "Focal Length", write.millimetres),
    Tag(0xA405, "Focal Length In 35mm Film", write.millimetres, "FocalLengthIn35mmFormat FocalLength35"),
    Tag(0x8822, "Exposure Program", choice(_PROGRAMS.split(","))),
    Tag(0xA402, "Exposure Mode", choice(["Auto", "Manual", "Auto bracket"])),
    Tag(0x9204, "Exposure Bias Value", quantity(lambda ev: f"{write.short(ev)} EV"), "ExposureCompensation"),
    Tag(0x9201, "Shutter Speed Value", apex(write.seconds, -1)),
    Tag(0x9202, "Aperture Value", apex(write.f_number, 0.5)),
    Tag(0x9205, "Max Aperture Value", apex(write.f_number, 0.5)),
    Tag(0x9203, "Brightness Value", quantity()),
    Tag(0x9207, "Metering Mode", choice(dict(enumerate(_METERING.split(","))) | {255: "Other"})),
    Tag(0x9209, "Flash", write.flash),
    Tag(0x9208, "Light Source", choice(_LIGHTS)),
    Tag(0xA403, "White Balance Mode", choice(["Auto", "Manual"])),
    Tag(0xA406, "Scene Capture Type", choice(["Standard", "Landscape", "Portrait", "Night scene"])),
    Tag(0xA404, "Digital Zoom Ratio", quantity()),
    Tag(0xA401, "Custom Rendered", choice(["Normal process", "Custom process"])),
    Tag(0xA407, "Gain Control", choice(_GAINS.split(","))),
    Tag(0xA408, "Contrast", _hardness),
    Tag(0xA409, "Saturation", choice(["Normal", "Low", "High"])),
    Tag(0xA40A, "Sharpness", _hardness),
    Tag(0x9206, "Subject Distance", quantity(lambda metres: f"{write.short(metres)} m", positive=True)),
    Tag(0xA40C, "Subject Distance Range", choice(["Unknown", "Macro", "Close", "Distant"])),
    Tag(0xA215, "Exposure Index", _count),
    Tag(0xA217, "Sensing Method", choice(_SENSORS)),
    Tag(0xA302, "CFA Pattern", write.colour_pattern),
    Tag(0xA20E, "Focal Plane X Resolution", _count),
    Tag(0xA20F, "Focal Plane Y Resolution", _count),
    Tag(0xA210, "Focal Plane Resolution Unit", _unit),
    Tag(0xA300, "File Source", choice({1: "Film scanner", 2: "Print scanner", 3: "Digital camera"})),
    Tag(0xA301, "Scene Type", choice({1: "Directly photographed"})),
    Tag(0x9102, "Compressed Bits Per Pixel", _count),
    Tag(0xA500, "Gamma", _count, kind="file"),
    Tag(0xA001, "Color Space", choice({1: "sRGB", 2: "Adobe RGB", 65535: "Uncalibrated"}), kind="file"),
    Tag(0x9101, "Components Configuration", write.components, kind="file"),
    Tag(0x0213, "YCbCr Positioning", choice({1: "Centered", 2: "Co-sited"}), kind="file"),
    Tag(0xA002, "Exif Image Width", _count, "PixelXDimension", "file"),
    Tag(0xA003, "Exif Image Height", _count, "PixelYDimension ExifImageLength", "file"),
    Tag(0x0112, "Orientation", choice(_TURNS.split(",")), kind="file"),
    Tag(0x011A, "X Resolution", _count, kind="file"),
    Tag(0x011B, "Y Resolution", _count, kind="file"),
    Tag(0x0128, "Resolution Unit", _unit, kind="file"),
    Tag(0x9000, "Exif Version", write.version, kind="file"),
    Tag(0xA000, "FlashPix Version", write.version, kind="file"),
    Tag(0x9003, "Date/Time Original", write.date, kind="date"),
    Tag(0x9004, "Date/Time Digitized", write.date, "CreateDate", "date"),
    Tag(0x0132, "Date/Time", write.date, "ModifyDate", "date"),
)
# Tags whose values are also struck from the others, as where an editor writes its licensee into Software.
IDENTITY = re.compile(r"serial|owner|artist|author|byline|photographer|creator$|uniqueid")
_PRIVATE = re.compile(
    rf"{IDENTITY.pattern}|gps|itude|location|city|country|offsettime|timezone|copyright|comment|description|makernote"
)


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """A tag's name without case, punctuation, or a group such as `EXIF:` and `Image `."""
    name = re.sub(r"^(EXIF|Image) (?=\S+$)", "", name.rpartition(":")[2].rpartition(".")[2])
    return re.sub(r"[^a-z0-9]", "", name.lower())


_BY_NAME = {plain(name): tag for tag in TAGS for name in (tag.name, ExifTags.TAGS[tag.code], *tag.aliases.split())}


def find_tag(name: str) -> Tag | None:
    return _BY_NAME.get(plain(name))


def named_tags(names: Iterable[str]) -> tuple[str, ...]:
    """Our names, in our order, for what a user gave to `--tags`."""
    wanted = set()
    for name in filter(None, (part.strip() for each in names for part in each.split(","))):
        if tag := find_tag(name):
            wanted.add(tag.name)
        elif _PRIVATE.search(plain(name)):
            raise UserError(f"--tags: {name} can identify a person, a place or a device, so it is never used.")
        elif close := difflib.get_close_matches(plain(name), _BY_NAME, n=1, cutoff=0.75):
            raise UserError(f"--tags: there is no tag '{name}'. Did you mean '{_BY_NAME[close[0]].name}'?")
        else:
            raise UserError(f"--tags: there is no tag '{name}'. The tags are: {', '.join(t.name for t in TAGS)}.")
    return tuple(tag.name for tag in TAGS if tag.name in wanted)
