"""Drawing text in any script that an installed font has."""

import sys
import unicodedata
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from PIL import ImageDraw, ImageFont, features

from samestep.utils.text.terminal import say

Run = tuple[str, ImageFont.FreeTypeFont]
_FALLBACKS = ("lastresort", "notdef", "blank")  # these have a box or nothing for every character
_VARIANTS = ("bold", "italic", "oblique", "light", "thin", "black", "medium", "condensed", "mono", "serif")


def font_folder() -> Path:
    """The DejaVu fonts that matplotlib ships, found without importing it."""
    spec = find_spec("matplotlib")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent / "mpl-data" / "fonts" / "ttf"


def text_width(line: str, size: int) -> float:
    return sum(font.getlength(text) for text, font in _runs(line, size))


def is_right_to_left(text: str) -> bool:
    """Unicode's rule for a paragraph: its first letter decides."""
    kinds = (unicodedata.bidirectional(letter) for letter in text)
    return next((kind != "L" for kind in kinds if kind in ("L", "R", "AL")), False)


def draw_line(
    draw: ImageDraw.ImageDraw, corner: tuple[float, float], line: str, colour: str, size: int, is_rtl: bool = False
) -> None:
    """From its top left corner. Pillow joins and orders the letters within each font's part of the line."""
    can_shape = features.check_feature("raqm")
    if not can_shape and any(map(is_right_to_left, line)):
        _note_once("Arabic and Hebrew are drawn in the wrong order, because Pillow finds no FriBiDi. Install it.")
    left, baseline = corner[0], corner[1] + _font(_usual_file(), size).getmetrics()[0]
    direction = "rtl" if is_rtl and can_shape else "ltr" if can_shape else None
    for text, font in _runs(line, size)[:: -1 if is_rtl else 1]:
        draw.text((left, baseline), text, colour, font, "ls", direction=direction)
        left += font.getlength(text)


def _runs(line: str, size: int) -> list[Run]:
    """The line in parts that one font can draw. Letters join only within a part, so a font is kept while it serves."""
    if line.isascii():
        return [(line, _font(_usual_file(), size))]
    parts: list[tuple[str, str]] = []
    for letter in line:
        if unicodedata.category(letter) in ("Cf", "Cc") or "\ufe00" <= letter <= "\ufe0f":  # these draw nothing
            file = parts[-1][1] if parts else _usual_file()
        elif parts and _has(parts[-1][1], letter) and not (letter.isascii() and letter.isalnum()):
            file = parts[-1][1]
        else:
            file = _file_for(letter)
        if parts and parts[-1][1] == file:
            parts[-1] = (parts[-1][0] + letter, file)
        else:
            parts.append((letter, file))
    return [(text, _font(file, size)) for text, file in parts]


@cache
def _usual_file() -> str:
    return str(font_folder() / "DejaVuSans.ttf")


@cache
def _font(file: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, size)


@cache
def _file_for(letter: str) -> str:
    if _has(_usual_file(), letter):
        return _usual_file()
    if found := next((file for file in _installed() if _has(file, letter)), None):
        return found
    if letter.isalpha():
        _note_once("Some labels are drawn as boxes, because no installed font has their script. Install Noto's.")
    return _usual_file()


@cache
def _installed() -> list[str]:
    """The plainest first."""
    from matplotlib.font_manager import findSystemFonts

    names = {file: Path(file).name.lower() for file in findSystemFonts()}
    usable = [file for file, name in names.items() if not any(word in name for word in _FALLBACKS)]
    return sorted(usable, key=lambda file: (any(word in names[file] for word in _VARIANTS), names[file]))


def _has(file: str, letter: str) -> bool:
    return ord(letter) in _characters(file)


@cache
def _characters(file: str) -> frozenset[int]:
    """None of a damaged font, or of one that has only bitmaps, as colour emoji do."""
    from matplotlib.ft2font import FT2Font

    with suppress(OSError, RuntimeError):
        if (face := FT2Font(file)).scalable and ImageFont.truetype(file, 11):
            return frozenset(face.get_charmap())
    return frozenset()


@cache
def _note_once(message: str) -> None:
    say(f"note: {message}", file=sys.stderr)
