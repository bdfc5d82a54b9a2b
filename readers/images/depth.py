"""Images of more than 8 bits: which stored value is white."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

_INTEGER_RANGES, _FLOAT_RANGES = (65535.0,), (1.0, 255.0, 65535.0)


class Levels(NamedTuple):
    """A value for images of integers and one for images of floats, which have ranges of their own. 0 is none."""

    integers: float = 0.0
    floats: float = 0.0

    @classmethod
    def highest(cls, levels: Iterable[Sequence[float]]) -> "Levels":
        return cls(*map(max, zip(cls(), *levels, strict=True)))

    def __str__(self) -> str:
        return " and ".join(f"{level:g} in images of {kind}" for kind, level in self._asdict().items() if level)


EACH_ITS_OWN = Levels()  # as white levels: each image is scaled by its own brightest pixel


def white_levels(peaks: Levels) -> Levels:
    """For a data set with these brightest pixels: the fewest bits that hold them, or the usual range of floats."""
    bits = _power_of_two(peaks.integers) if peaks.integers else 0.0
    return Levels(65535.0 if bits == 65536 else bits, peaks.floats and _own_white(peaks.floats, _FLOAT_RANGES))


def white_for_run(choice: int | str, saved: Levels, peaks: Levels) -> Levels:
    """What --white_level means. A model that is trained further keeps its own, unless that would clip the new data."""
    if isinstance(choice, int):
        return Levels(float(choice), float(choice))
    return Levels.highest([saved, white_levels(peaks)]) if choice == "auto" else EACH_ITS_OWN


def peaks_of(image: Image.Image, is_deep_colour: bool) -> Levels:
    if is_deep_colour:
        return Levels(256 * (float(np.asarray(image.convert("RGB")).max()) + 0.5))
    if not image.mode.startswith(("I", "F")):
        return Levels()
    peak = max(0.0, float(_values(image).max()))
    return Levels(floats=peak) if image.mode == "F" else Levels(peak)


def grey_to_8_bits(image: Image.Image, white: Levels) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit image white."""
    values = _values(image)
    level, ranges = (white.floats, _FLOAT_RANGES) if image.mode == "F" else (white.integers, _INTEGER_RANGES)
    level = level or _own_white(float(values.max()), ranges)
    grey = np.rint(values.clip(0, level) * (255 / level)).astype(np.uint8)
    if isinstance(clear := image.info.get("transparency"), int):
        grey[values == clear] = 255
    return Image.fromarray(grey)


def brightened_colour(image: Image.Image, white: Levels) -> Image.Image:
    """`image` has the high bytes of 16-bit colours, which is all that Pillow keeps."""
    level = min(255, white.integers / 256) or _own_white(np.asarray(image).max() + 0.5, (255.0, 256.0))
    return image.point(lambda value: min(255, round(value * 255 / min(255, level))))


def _values(image: Image.Image) -> np.ndarray:
    return np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)


def _own_white(peak: float, ranges: Sequence[float]) -> float:
    """Scientific cameras store 10 or 12 bits in 16, which is black at full scale. Take the depth that is in use."""
    full_scale = next((each for each in ranges if peak <= each), peak)
    return _power_of_two(peak) if 0 < peak < full_scale / 8 else full_scale


def _power_of_two(peak: float) -> float:
    return float(2 ** np.ceil(np.log2(peak)))
