"""Random patches of a photo, as it is or as if it had been resized or saved again. NumPy's global generator draws."""

import io
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

JPEG_BLOCK = 8
_LOWEST_QUALITY, _SCALES = 70, (0.5, 1.3)


@dataclass(frozen=True)
class Cropping:
    """By default the patches are the photo's own pixels, from anywhere in it."""

    aligned: bool = False  # all of a photo's patches lie alike on the grid of JPEG blocks
    resave_share: float = 0.0
    resize_share: float = 0.0
    flip: bool = False

    def __call__(self, image: Image.Image, side: int, count: int) -> NDArray[np.uint8]:
        """[count, side, side, 3]. They share one treatment, as the regions of a photo that is passed on do."""
        scale = 1.0
        if _happens(self.resize_share):
            scale = max(float(np.exp(np.random.uniform(*np.log(_SCALES)))), side / min(image.size))
        room = np.maximum(0, (np.array(image.size) * scale).astype(int) - side)
        corners = _aligned_corners(room, count) if self.aligned else np.random.randint(room + 1, size=(count, 2))
        patches = np.stack([_cut(image, x, y, side, scale) for x, y in corners.tolist()])
        if _happens(self.resave_share):
            patches = _resaved(patches, corners)
        return _flipped(patches) if self.flip else patches


def _happens(chance: float) -> bool:
    """A chance of 0 draws nothing, so that an unused option leaves a run's patches as they were."""
    return chance > 0 and np.random.random() < chance


def _aligned_corners(room: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    """Half of the time on the blocks' corners, as in a camera's own file, and otherwise as in a pasted region."""
    phase = np.random.randint(np.minimum(room + 1, JPEG_BLOCK)) if _happens(0.5) else np.zeros(2, int)
    return phase + JPEG_BLOCK * np.random.randint((room - phase) // JPEG_BLOCK + 1, size=(count, 2))


def _cut(image: Image.Image, x: int, y: int, side: int, scale: float) -> NDArray[np.uint8]:
    """The patch at (x, y) of the resized photo, without resizing the rest."""
    if scale == 1:
        return np.asarray(image.crop((x, y, x + side, y + side)))
    box = (x / scale, y / scale, min((x + side) / scale, image.width), min((y + side) / scale, image.height))
    return np.asarray(image.resize((side, side), Image.Resampling.BICUBIC, box))


def _resaved(patches: NDArray[np.uint8], corners: NDArray[np.int64]) -> NDArray[np.uint8]:
    """Through JPEG, each on the blocks that it would have in the whole photo."""
    # A photo that was cropped in between is saved on other blocks than its camera's.
    shift = np.random.randint(JPEG_BLOCK, size=2) if _happens(1 / 3) else 0
    quality, subsampling = np.random.randint(_LOWEST_QUALITY, 101), int(np.random.choice([0, 2]))
    saved = []
    for patch, (left, top) in zip(patches, ((corners + shift) % JPEG_BLOCK).tolist(), strict=True):
        padded, file = np.pad(patch, ((top, 0), (left, 0), (0, 0)), "reflect"), io.BytesIO()
        Image.fromarray(padded).save(file, "JPEG", quality=quality, subsampling=subsampling)
        saved.append(np.asarray(Image.open(file))[top:, left:])
    return np.stack(saved)


def _flipped(patches: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """In one of a square's eight orientations."""
    turned = np.rot90(patches, np.random.randint(4), (1, 2))
    return np.ascontiguousarray(turned[:, ::-1] if _happens(0.5) else turned)
