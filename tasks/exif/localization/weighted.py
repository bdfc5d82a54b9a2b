"""Splice localisation in which each patch counts for as much as it can tell.

Clipping and perfect smoothness leave no trace of a camera. Such patches are alike whatever took them, and so are unlike
the rest of their own photo, which the paper's localiser takes for a splice.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from samestep.tasks.exif.cropping import JPEG_BLOCK
from samestep.tasks.exif.localization.paper import Embed, Floats, Grid, unit_rows
from samestep.tasks.exif.options import STRIDES

_BLACK, _WHITE = 6, 253
# With this share of its pixels unlike their neighbours, a patch is as good as any.
_ENOUGH_VARIATION = 0.5
# The weight of an imagined patch that agrees with the photo. It decides where the real ones say little.
_PRIOR = 0.15
_PASSES, _CONCENTRATION = 5, 4
# The mask's edge, as a share of the way from the median heat to the peak.
_MASK_LEVEL = 0.4
_NO_HEAT = 1e-6


class AlignedGrid(Grid):
    """One cell a patch. All patches lie alike on the JPEG blocks, as those of one photo did in training."""

    @property
    def stride(self) -> int:
        return max(1, round(super().stride / JPEG_BLOCK)) * JPEG_BLOCK

    @property
    def span(self) -> int:
        return 1

    def starts(self, side: int) -> NDArray[np.int64]:
        return super().starts(side) // JPEG_BLOCK * JPEG_BLOCK


@dataclass(frozen=True)
class WeightedFinding:
    grid: Grid
    heat: Floats  # [rows, columns]: the weighted local mean of the cosine distance from the photo's dominant embedding

    @property
    def score(self) -> float:
        """The peak. A mean would grow with a splice's area, and miss a small one."""
        return float(self.heat.max())

    def heat_map(self) -> NDArray[np.float32]:
        return self.grid.to_pixels(self.heat)

    def mask(self) -> NDArray[np.bool_]:
        usual = float(np.median(self.heat))
        return self.heat_map() > max(usual + _MASK_LEVEL * (self.score - usual), _NO_HEAT)


def patch_weights(patches: NDArray[np.uint8]) -> Floats:
    """From 0 to 1 for each of [patches, side, side, 3]: the share of unclipped pixels, less where few of them vary."""
    red, green, blue = np.moveaxis(patches, 3, 0)
    brightest = np.maximum(np.maximum(red, green), blue)
    unclipped = (brightest > _BLACK) & (brightest < _WHITE)
    varies = (green[:, 1:, :-1] != green[:, :-1, :-1]) | (green[:, :-1, 1:] != green[:, :-1, :-1])
    weights: Floats = unclipped.mean((1, 2)) * np.minimum(1, varies.mean((1, 2)) / _ENOUGH_VARIATION)
    return weights


def localise_weighted(
    pixels: NDArray[np.uint8], embed: Embed, patch_size: int, strides: int = STRIDES, batch_size: int = 64
) -> WeightedFinding:
    """`pixels` is [height, width, 3], and no smaller than a patch."""
    grid = AlignedGrid(pixels.shape[0], pixels.shape[1], patch_size, strides)
    parts = [(embed(patches), patch_weights(patches)) for patches in grid.patches(pixels, batch_size)]
    embeddings, weights = (np.concatenate(each, dtype=np.float64) for each in zip(*parts, strict=True))
    embeddings = unit_rows(embeddings)
    distances = np.maximum(0, 1 - embeddings @ _dominant(embeddings, weights))

    def local_mean(values: Floats) -> Floats:
        # Patches that overlap repeat each other's evidence, so the neighbourhood is at least half a patch wide.
        sigma = max(1, patch_size / 2 / grid.stride)
        means: Floats = ndimage.gaussian_filter(values.reshape(grid.cells), sigma, mode="constant")
        return means

    return WeightedFinding(grid, local_mean(weights * distances) / (local_mean(weights) + _PRIOR))


def _dominant(embeddings: Floats, weights: Floats) -> Floats:
    """Mean shift on the unit sphere, from the weighted mean."""
    mode = unit_rows(weights @ embeddings)
    for _ in range(_PASSES):
        nearness = np.exp(_CONCENTRATION * (embeddings @ mode - 1))
        mode = unit_rows((weights * nearness) @ embeddings)
    return mode
