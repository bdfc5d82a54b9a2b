"""Contact sheets: pictures in a grid, with text under each."""

from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageOps

from samestep.utils.text.fonts import draw_line, is_right_to_left, text_width
from samestep.utils.text.terminal import harmless

_GAP, _LINE, _SIZE = 6, 14, 11


def literal(text: str) -> str:
    """For a label in matplotlib, which reads what lies between dollar signs as a formula."""
    return harmless(text).replace("$", r"\$")


def wrap(text: str, width: int, max_lines: int) -> list[tuple[str, bool]]:
    """Lines of at most `width` pixels, each with whether its paragraph runs from right to left."""
    lines: list[tuple[str, bool]] = []
    for paragraph in text[: 200 * max_lines].splitlines():
        lines += [(line, is_right_to_left(paragraph)) for line in _lines_of(paragraph, width, max_lines + 1)]
    if len(lines) <= max_lines:
        return lines
    last, is_rtl = lines[max_lines - 1]
    return [*lines[: max_lines - 1], (last[:-1] + "…", is_rtl)]


def _lines_of(paragraph: str, width: int, most: int) -> list[str]:
    """A word that is too long for a line is broken anywhere, as Chinese and Japanese need."""
    lines = [""]
    for word in paragraph.split():
        if text_width(joined := f"{lines[-1]} {word}".strip(), _SIZE) <= width:
            lines[-1] = joined
        elif text_width(word, _SIZE) <= width:
            lines.append(word)
        else:
            lines[-1] = f"{lines[-1]} ".lstrip()
            for letter in word[: most * width // 3]:
                if lines[-1] and text_width(lines[-1] + letter, _SIZE) > width:
                    lines.append("")
                lines[-1] += letter
        if len(lines) > most:
            break
    return lines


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
        for number, (line, is_rtl) in enumerate(lines):
            indent = size - text_width(line, _SIZE) if is_rtl else 0
            corner = (left + indent, top + (size if picture else 0) + number * _LINE)
            draw_line(draw, corner, line, "black", _SIZE, is_rtl)
    return sheet
