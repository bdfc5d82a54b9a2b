"""Contact sheets: pictures in a grid, with text under each."""

from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

from samestep.utils.terminal import harmless

_GAP, _LINE = 6, 14


def font_folder() -> Path:
    """The DejaVu fonts that matplotlib ships, found without importing it."""
    spec = find_spec("matplotlib")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent / "mpl-data" / "fonts" / "ttf"


@cache
def label_font(size: int = 11) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(font_folder() / "DejaVuSans.ttf", size)


def literal(text: str) -> str:
    """For a label in matplotlib, which reads what lies between dollar signs as a formula."""
    return harmless(text).replace("$", r"\$")


def wrap(text: str, width: int, max_lines: int) -> list[str]:
    """Break `text` into lines of at most `width` pixels."""
    lines: list[str] = []
    for paragraph in text.splitlines():
        lines.append("")
        for word in paragraph.split()[: 20 * max_lines]:
            if lines[-1] and label_font().getlength(f"{lines[-1]} {word}") > width:
                lines.append("")
            lines[-1] = f"{lines[-1]} {word[: width // 7]}".strip()
    return lines if len(lines) <= max_lines else [*lines[: max_lines - 1], lines[max_lines - 1][:-1] + "…"]


def contact_sheet(
    cells: Sequence[tuple[Image.Image | None, str]], columns: int = 6, size: int = 160, max_lines: int = 4
) -> Image.Image:
    """Each cell is a picture with a label under it or, where the picture is None, text in the picture's place."""
    labels = [wrap(text, size, max_lines if picture else size // _LINE) for picture, text in cells]
    under = max((len(lines) for (picture, _), lines in zip(cells, labels, strict=True) if picture), default=0)
    width, height = size + _GAP, size + under * _LINE + _GAP
    columns = max(1, min(columns, len(cells)))
    sheet = Image.new("RGB", (columns * width + _GAP, -(-len(cells) // columns) * height + _GAP), "white")
    draw = ImageDraw.Draw(sheet)
    for index, ((picture, _), lines) in enumerate(zip(cells, labels, strict=True)):
        left, top = _GAP + index % columns * width, _GAP + index // columns * height
        if picture:
            scale = size / max(picture.size)
            fitted = picture.convert("RGB").resize([max(1, round(side * scale)) for side in picture.size])
            sheet.paste(ImageOps.pad(fitted, (size, size), color="white"), (left, top))
        for number, line in enumerate(lines):
            draw.text((left, top + (size if picture else 0) + number * _LINE), line, "black", label_font())
    return sheet
