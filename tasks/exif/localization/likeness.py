"""Whether a photo is like those of a calibration. Resizing and re-saving erase the traces that the model compares.

The rule looks at the file and its pixels, and never at the model.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image
from scipy.fft import dctn

from samestep.readers.images.files import ImageRef, open_raw

_SIGNS = {
    "edited": "its EXIF names an image editor",
    "resized": "it was resized, since its EXIF gives another size",
    "no_camera": "it was saved again by a program, since it has no camera's EXIF",
    "library": "it looks saved again by a program, going by its JPEG header",
    "no_blocks": "it has no trace of JPEG blocks, so it was resized or never was a camera's JPEG",
}
_EDITORS = re.compile(r"(?i)photoshop|lightroom|gimp|affinity|paint|pixelmator|picasa|snapseed|magick|canva|irfan")
# Scores depend on a photo's size, because the grid of patches does.
_SIZE_FACTOR = 1.5
_COARSENESS_FACTOR = 1.5
_CAMERAS_COARSENESS = 30  # that of a JPEG of quality 75, which many a camera reaches
_USUAL_SHARE = 0.02  # one odd file among a hundred does not make its kind usual
_BLOCKS_ACROSS, _LEAST_BLOCK_EXCESS = 24, 1.07


class Appearance(NamedTuple):
    longer_side: int
    coarseness: float  # the mean step with which JPEG rounded its brightness, or 0
    signs: frozenset[str]  # that it is not a camera's own file

    @classmethod
    def of(cls, photo: Path | ImageRef, pixels: NDArray[np.uint8]) -> "Appearance":
        with open_raw(photo) as raw:
            tables, tags = getattr(raw, "quantization", None) or {}, _tags(raw)
            has_camera = bool(tags.get(ExifTags.Base.Make) or tags.get(ExifTags.Base.Model))
            is_own_format = has_camera and raw.format in ("HEIF", "TIFF")  # which cameras write too
            signs = {
                "edited": bool(_EDITORS.search(str(tags.get(ExifTags.Base.Software)))),
                "resized": _is_scaled(raw.size, tags),
                "no_camera": bool(tables or raw.format in ("WEBP", "AVIF")) and not has_camera,
                "library": "jfif" in raw.info and _is_libjpegs(tables.get(0, ())),
                "no_blocks": not (tables or is_own_format) and block_excess(pixels) < _LEAST_BLOCK_EXCESS,
            }
        found = frozenset(name for name, is_there in signs.items() if is_there)
        return cls(max(pixels.shape[:2]), fmean(tables.get(0) or [0]), found)


@dataclass(frozen=True)
class Likeness:
    """What a calibration's photos span. One that was saved with only their sizes takes all else as usual."""

    longer_sides: tuple[int, int]  # the least and the greatest
    coarsest: float = inf
    usual_signs: tuple[str, ...] = tuple(_SIGNS)

    @classmethod
    def of(cls, photos: Sequence[Appearance]) -> "Likeness":
        sides, counts = [each.longer_side for each in photos], Counter(name for each in photos for name in each.signs)
        usual = tuple(name for name in _SIGNS if counts[name] > _USUAL_SHARE * len(photos))
        return cls((min(sides), max(sides)), max(each.coarseness for each in photos), usual)

    def why_unlike(self, photo: Appearance) -> str:
        """Empty for a photo that is like these."""
        least, most = self.longer_sides
        reasons = []
        if not least / _SIZE_FACTOR <= photo.longer_side <= most * _SIZE_FACTOR:
            size = "smaller" if photo.longer_side < least else "larger"
            reasons.append(f"it is much {size} ({photo.longer_side:,} pixels, against {least:,} to {most:,})")
        if photo.coarseness > max(_COARSENESS_FACTOR * self.coarsest, _CAMERAS_COARSENESS):
            reasons.append("it is compressed much more")
        reasons += [text for name, text in _SIGNS.items() if name in photo.signs and name not in self.usual_signs][:1]
        return f"unlike the calibration's photos, {' and '.join(reasons)}" if reasons else ""


def block_excess(pixels: NDArray[np.uint8]) -> float:
    """How many more DCT coefficients are near zero on the best 8 x 8 grid than on a usual one. 1 is no trace."""
    grey = np.asarray(Image.fromarray(pixels).convert("L"))
    if min(grey.shape) < 32:
        return inf
    starts = [8 * np.unique(np.linspace(0, side // 8 - 2, _BLOCKS_ACROSS, dtype=int)) for side in grey.shape]
    windows = np.lib.stride_tricks.sliding_window_view(grey, (8, 8))
    zeros = [
        np.count_nonzero(np.abs(dctn(windows[np.ix_(starts[0] + y, starts[1] + x)], axes=(2, 3), norm="ortho")) < 0.5)
        for y in range(8)
        for x in range(8)
    ]
    return max(zeros) / max(1, float(np.median(zeros)))


def _tags(raw: Image.Image) -> dict[int, Any]:
    try:
        exif = raw.getexif()
        return {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}
    except Exception:  # Broken EXIF says nothing.
        return {}


def _is_scaled(size: tuple[int, int], tags: dict[int, Any]) -> bool:
    """A crop keeps the camera's traces, and it changes the shape."""
    recorded = [tags.get(ExifTags.Base.ExifImageWidth), tags.get(ExifTags.Base.ExifImageHeight)]
    if not all(isinstance(side, int) and side > 0 for side in recorded):
        return False
    across, down = np.divide(sorted(size), np.sort(np.array(recorded, float)))
    return bool(abs(across - 1) > 0.02 and abs(across / down - 1) < 0.01)


def _is_libjpegs(table: Sequence[int]) -> bool:
    """Nearly every program scales the JPEG standard's example table, whose first row this is, and few cameras do."""
    example = np.array([16, 11, 10, 16, 24, 40, 51, 61])
    scales = (5000 // quality if quality < 50 else 200 - 2 * quality for quality in range(1, 101))
    return any(((example * scale + 50) // 100).clip(1, 255).tolist() == list(table[:8]) for scale in scales)
