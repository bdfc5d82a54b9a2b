"""Arrays of pixels as Pillow images, in the layouts and ranges that NumPy's and torch's users have."""

import numpy as np
from PIL import Image

from samestep.readers.images.depth import Levels, brightened_colour
from samestep.readers.images.files import as_shown
from samestep.utils.errors import UserError

_CHANNELS = (1, 3, 4)


def image_of_array(array: np.ndarray, white: Levels) -> Image.Image:
    """8-bit RGB, as the same pixels in a file would give. Grey, RGB or RGBA channels come last or first."""
    pixels = _channels_last(array)
    if pixels.dtype == bool:
        pixels = 255 * pixels.astype(np.uint8)
    if pixels.dtype == np.uint8:
        return as_shown(Image.fromarray(pixels), white)
    is_float = pixels.dtype.kind == "f"
    if pixels.dtype.kind not in "fiu":
        raise UserError(f"An image's array holds numbers, not {pixels.dtype}.")
    if not is_float and pixels.dtype != np.uint16 and 0 <= pixels.min() <= pixels.max() <= 255:
        return as_shown(Image.fromarray(pixels.astype(np.uint8)), white)
    # Resizing leaves values a little outside 0 to 1. Normalising leaves them far outside.
    least, most = float(np.nanmin(pixels)), float(np.nanmax(pixels))
    if least < -0.2 * max(1, most) or (pixels.ndim == 3 and not most <= (300 if is_float else 65535)):
        raise UserError(
            f"An image's array has values from {least:g} to {most:g}. Give them from 0 to 255, or as floats from 0 "
            "to 1, and not normalised: the model does that itself."
        )
    if pixels.ndim == 2 and (not is_float or white.floats or most > 300):
        return as_shown(Image.fromarray(pixels.astype(np.float32 if is_float else np.int32)), white)
    if is_float:
        scaled = np.nan_to_num(pixels) * (255 if most < 1.5 else 1)
        return as_shown(Image.fromarray(np.rint(scaled.clip(0, 255)).astype(np.uint8)), white)
    return brightened_colour(as_shown(Image.fromarray((pixels.clip(0) >> 8).astype(np.uint8))), white)


def _channels_last(array: np.ndarray) -> np.ndarray:
    """[height, width], or [height, width, 3 or 4]"""
    if array.ndim == 3 and array.shape[2] not in _CHANNELS and array.shape[0] in _CHANNELS:
        array = array.transpose(1, 2, 0)
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _CHANNELS)):
        raise UserError(
            f"An array of shape {list(array.shape)} is no image. Give [height, width], [height, width, 3] or "
            "[3, height, width] and, for several images, a list of them."
        )
    return np.ascontiguousarray(array[..., 0] if array.shape[2:] == (1,) else array)
