"""A heat map and a mask's outline, drawn over their photo."""

import numpy as np
from matplotlib import colormaps
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

MAX_SIDE = 2048
_OPACITY = 0.55


def overlay(
    pixels: NDArray[np.uint8], heat_map: NDArray[np.float32], mask: NDArray[np.bool_], threshold: float | None = None
) -> Image.Image:
    """The colours run from a heat of 0 to 1 in every photo. `threshold` is a heat to mark on their bar."""
    step = -(-max(mask.shape) // MAX_SIDE)
    heat, marked = heat_map[::step, ::step], mask[::step, ::step]
    image = _tinted(Image.fromarray(pixels).convert("L").reduce(step), heat)
    outline = marked & ~ndimage.binary_erosion(marked, iterations=2, border_value=1)
    image.paste("cyan", mask=Image.fromarray(outline))
    _draw_bar(image, threshold)
    return image


def _tinted(grey: Image.Image, heat: NDArray[np.floating]) -> Image.Image:
    colours = colormaps["inferno"](heat, bytes=True)
    return Image.blend(grey.convert("RGB"), Image.fromarray(colours[..., :3]), _OPACITY)


def _draw_bar(image: Image.Image, threshold: float | None) -> None:
    """In the lower left corner, so that the overlay keeps its photo's shape."""
    line = max(10, max(image.size) // 50)
    left, top, length = line, image.height - line, max(2, min(12 * line, image.width - 2 * line))
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(line - 1)
    draw.rectangle((0, top, length + 2 * line, image.height), "black")
    ramp = np.tile(np.linspace(0, 1, length), (line - 4, 1))
    image.paste(_tinted(Image.new("L", (length, line - 4), 128), ramp), (left, top + 2))
    for label, x in (("0", left / 2), ("1", left * 1.5 + length)):
        draw.text((x, top + line / 2), label, "white", font, anchor="mm")
    if threshold is not None:
        x = left + min(threshold, 1) * (length - 1)
        draw.line((x, top, x, image.height), "cyan", 2)
