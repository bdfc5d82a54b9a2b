"""Splice localisation over any patch embedding: which regions of a photo are unlike the rest of it?"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from sklearn.cluster import spectral_clustering

from samestep.tasks.exif.options import STRIDES

Floats = NDArray[np.float64]
Embed = Callable[[NDArray[np.uint8]], NDArray[np.float32]]  # [patches, size, size, 3] -> [patches, width]
# On a photo little larger than a patch, the paper's stride is 0 or makes tens of thousands of cells.
_CELLS_PER_PATCH = 16
_PASSES, _RADIUS_PERCENTILE = 5, 10
# Cells whose embeddings differ by less than this differ by rounding.
_ALIKE = 1e-6


@dataclass(frozen=True)
class Grid:
    """Overlapping patches, centred on a photo. Each covers `span` x `span` cells, which are one stride wide."""

    height: int
    width: int
    patch_size: int
    strides: int = STRIDES

    @property
    def stride(self) -> int:
        along_longer_side = (max(self.height, self.width) - self.patch_size) // self.strides
        return max(along_longer_side, self.patch_size // _CELLS_PER_PATCH, 1)

    @property
    def span(self) -> int:
        return max(1, self.patch_size // self.stride)

    @property
    def cells(self) -> tuple[int, int]:
        return len(self.starts(self.height)) + self.span - 1, len(self.starts(self.width)) + self.span - 1

    def starts(self, side: int) -> NDArray[np.int64]:
        room = side - self.patch_size
        return np.arange(room % self.stride // 2, room + 1, self.stride)

    def patches(self, pixels: NDArray[np.uint8], batch_size: int) -> Iterator[NDArray[np.uint8]]:
        """Row by row, in batches of [patches, size, size, 3]."""
        windows = np.lib.stride_tricks.sliding_window_view(pixels, (self.patch_size, self.patch_size, 3))
        tops, lefts = (axis.ravel() for axis in np.meshgrid(*map(self.starts, pixels.shape[:2]), indexing="ij"))
        for start in range(0, len(tops), batch_size):
            yield windows[tops[start : start + batch_size], lefts[start : start + batch_size], 0]

    def cell_means(self, embeddings: Floats) -> Floats:
        """From one row a patch to one row a cell: the mean over the patches that cover it."""
        down, across = self._coverage(self.height), self._coverage(self.width)
        patches = embeddings.reshape(down.shape[1], across.shape[1], -1)
        means: Floats = np.einsum("yi,xj,ijw->yxw", down, across, patches, optimize=True)
        return means.reshape(-1, embeddings.shape[1])

    def to_pixels(self, values: Floats) -> NDArray[np.float32]:
        """Interpolate one value a cell to the photo's size, with each value at its own cell's centre."""
        return self._blend(self.height) @ (values.reshape(self.cells).astype(np.float32) @ self._blend(self.width).T)

    def _coverage(self, side: int) -> Floats:
        patches = len(self.starts(side))
        offset = np.arange(patches + self.span - 1)[:, None] - np.arange(patches)
        covered = ((offset >= 0) & (offset < self.span)).astype(np.float64)
        shares: Floats = covered / covered.sum(1, keepdims=True)
        return shares

    def _blend(self, side: int) -> NDArray[np.float32]:
        starts = self.starts(side)
        cells = len(starts) + self.span - 1
        first_centre = starts[0] + (self.patch_size - (self.span - 1) * self.stride) / 2
        position = np.clip((np.arange(side) + 0.5 - first_centre) / self.stride, 0, cells - 1)
        weights: Floats = np.maximum(0, 1 - np.abs(position[:, None] - np.arange(cells)))
        return weights.astype(np.float32)


@dataclass(frozen=True)
class Finding:
    """A photo's cells. The distance D between two is 1 minus the product of their rows.

    That equals the mean cosine distance over all pairs of patches that cover them, without a patch-by-patch matrix.
    """

    grid: Grid
    cells: Floats  # [cells, width]
    dissimilarity: Floats  # [cells], the densest mode among the rows of D

    @property
    def score(self) -> float:
        """The mean of D: 0 where all patches are alike, and at most 1."""
        return max(0.0, float(1 - np.square(self.cells.mean(0)).sum()))

    def heat_map(self) -> NDArray[np.float32]:
        return self.grid.to_pixels(self.dissimilarity)

    def mask(self) -> NDArray[np.bool_]:
        """Cut the cells in two, and mark the hotter part."""
        marked = np.zeros(len(self.cells), dtype=bool)
        if np.ptp(self.cells, axis=0).max() > _ALIKE:
            # Spectral clustering needs a connected graph, and cosines may be negative.
            affinity = np.maximum(self.cells @ self.cells.T, 1e-4)
            if len(marked) > 2:
                marked = spectral_clustering(affinity, n_clusters=2, random_state=0) == 1
            heat = self.dissimilarity
            if marked.all() or (marked.any() and heat[marked].mean() < heat[~marked].mean()):
                marked = ~marked
        return self.grid.to_pixels(marked.astype(np.float64)) > 0.5


def localise(
    pixels: NDArray[np.uint8], embed: Embed, patch_size: int, strides: int = STRIDES, batch_size: int = 64
) -> Finding:
    """`pixels` is [height, width, 3], and no smaller than a patch. Only `batch_size` patches are held at once."""
    grid = Grid(pixels.shape[0], pixels.shape[1], patch_size, strides)
    embeddings = np.concatenate([embed(patches) for patches in grid.patches(pixels, batch_size)], dtype=np.float64)
    cells = grid.cell_means(unit_rows(embeddings))
    return Finding(grid, cells, np.maximum(0, 1 - cells @ (_densest_mode(cells) @ cells)))


def unit_rows(vectors: Floats) -> Floats:
    units: Floats = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    return units


def _densest_mode(cells: Floats) -> Floats:
    """Mean shift over the rows of D. Returns the weights of the rows whose mean is the densest mode."""
    # These points are as far apart as the rows of D = 1 - cells cells', and only as wide as an embedding.
    values, vectors = np.linalg.eigh(cells.T @ cells)
    points = (cells - cells.mean(0)) @ (vectors * np.sqrt(np.maximum(values, 0)))
    distances = _squared_distances(points, points)
    radius = np.percentile(distances, _RADIUS_PERCENTILE)
    for _ in range(_PASSES):
        near = distances <= np.maximum(radius, distances.min(1, keepdims=True))
        weights = near / near.sum(1, keepdims=True)
        distances = _squared_distances(weights @ points, points)
    density = (distances <= radius).sum(1)
    mode: Floats = weights[density == density.max()].mean(0)
    return mode


def _squared_distances(a: Floats, b: Floats) -> Floats:
    distances: Floats = -2 * a @ b.T
    distances += np.square(a).sum(1)[:, None]
    distances += np.square(b).sum(1)
    # Without the floor, rounding would decide which of several equal cells are neighbours.
    return np.maximum(distances, _ALIKE**2, out=distances)
