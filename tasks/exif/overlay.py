"""A heat map and a mask's outline, drawn over their photo."""

import numpy as np
from matplotlib import colormaps
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

MAX_SIDE = 2048
_NO_HEAT = 1e-5


def overlay(pixels: NDArray[np.uint8], heat_map: NDArray[np.float32], mask: NDArray[np.bool_]) -> Image.Image:
    """The colours span this photo's own range, so an untouched photo has a hottest region too."""
    step = -(-max(mask.shape) // MAX_SIDE)
    heat, marked = heat_map[::step, ::step], mask[::step, ::step]
    colours = colormaps["inferno"]((heat - heat.min()) / max(float(np.ptp(heat)), _NO_HEAT), bytes=True)
    grey = Image.fromarray(pixels).convert("L").reduce(step).convert("RGB")
    picture = Image.blend(grey, Image.fromarray(colours[..., :3]), 0.55)
    outline = marked & ~ndimage.binary_erosion(marked, iterations=2, border_value=1)
    picture.paste("cyan", mask=Image.fromarray(outline))
    return picture
