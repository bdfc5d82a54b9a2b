"""A point cloud with a plane through each point, and a table of the nearest point to any place. No normals are read."""

from itertools import product

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import distance_transform_edt
from scipy.spatial import KDTree

from samestep.tasks.mesh.tokenization.grid import Floats, Ints

Singles = NDArray[np.float32]
NEIGHBOURS = 20
_INLIER = 3.5  # how far from a plane its points may lie, in deviations of the noise
# Each pair of neighbours spans one trial plane through a point.
_PAIRS = np.array([(0, 1), (0, 2), (1, 2), (0, 3), (1, 4), (2, 5), (3, 6), (4, 7), (3, 8), (5, 9), (6, 11), (7, 13)]).T
_MOST_CELLS, _FINER = 24_000, 3
_AROUND = np.array(sorted(product((-1, 0, 1), repeat=3), key=lambda step: -np.abs(step).sum()))  # the farthest first


def dot(left: Singles, right: Singles) -> Singles:
    return np.asarray(np.einsum("...i,...i->...", left, right))


def length(vectors: Singles) -> Singles:
    return np.sqrt(dot(vectors, vectors))


def unit(vectors: Singles) -> Singles:
    """Zero stays zero."""
    return vectors / (length(vectors)[..., None] + np.float32(1e-12))


class Cloud:
    """Distinct points in about -1..1."""

    def __init__(self, points: Floats) -> None:
        self.points = points.astype(np.float32)
        self.tree = KDTree(self.points, balanced_tree=False)
        distances, nearest = self.tree.query(self.points, NEIGHBOURS + 1)
        self.neighbours = nearest[:, 1:]
        self.reach = max(float(np.median(distances[:, -1])), 1e-3)  # the radius of a neighbourhood
        self.spacing = self.reach * (np.pi / NEIGHBOURS) ** 0.5  # the side of the square that a point has to itself
        self._fit_planes()
        for _ in range(2 if self.noise > 0.005 * self.spacing else 0):  # exact points need none
            self._smooth_planes()
        self._tabulate()

    def nearest(self, places: Singles) -> Ints:
        """For [3, ...], the number of a point that is nearest, or nearly. Far faster than the tree."""
        flat = np.zeros(places.shape[1:], np.int32)
        for values, low, size in zip(places, self._low, self._table.shape, strict=True):
            flat = flat * size + ((values - low) / self._cell).astype(np.int32).clip(0, size - 1)
        return np.asarray(self._table.take(flat), np.int64)

    def _fit_planes(self) -> None:
        """By RANSAC, so that a point beside a crease gets the plane of its own side and not a blend of both."""
        offsets = self.points.take(self.neighbours, axis=0) - self.points[:, None]  # [points, neighbours, 3]
        trials = unit(np.cross(offsets[:, _PAIRS[0]], offsets[:, _PAIRS[1]]))
        heights = np.abs(trials @ offsets.mT)  # [points, trials, neighbours]
        heights[~trials.any(-1)] = self.reach  # three points in a line span no plane
        self.noise = float(np.median(np.median(heights[::16], axis=2).min(1)))
        tolerance = _INLIER * self.noise + 0.02 * self.spacing
        inliers = np.maximum(1 - np.square(heights / tolerance), 0)
        weights = inliers[np.arange(len(inliers)), np.einsum("ptn->pt", inliers).argmax(1)]
        self.flatness = weights.mean(1)  # near 1 inside a face, and near a half on a crease

        centres = (weights[:, None] @ offsets)[:, 0] / (weights.sum(1, keepdims=True) + 1)
        spread = (offsets * weights[..., None]).mT @ offsets
        spread -= (weights.sum(1) + 1)[:, None, None] * centres[:, :, None] * centres[:, None]
        self.normals = np.ascontiguousarray(np.linalg.eigh(spread)[1][..., 0])
        self.feet = self.points + self.normals * dot(self.normals, centres)[:, None]  # each point, put on its plane

    def _smooth_planes(self) -> None:
        """Average each plane with those of its neighbours that agree with it, which keeps creases sharp."""
        around = np.column_stack([np.arange(len(self.points)), self.neighbours])
        normals, offsets = self.normals.take(around, axis=0), self.feet.take(around, axis=0) - self.points[:, None]
        cosines = dot(normals, self.normals[:, None])
        heights = dot(offsets, normals)  # of each neighbour's plane above the point
        weights = np.maximum(1 - np.square(heights / (2 * _INLIER * self.noise)), 0) * self.flatness.take(around) ** 2
        weights *= np.maximum(1 - (1 - np.square(cosines)) / min(10 * self.noise / self.spacing, 0.6) ** 2, 0)
        weights[:, 0] += 1e-3
        self.normals = unit(((weights * np.sign(cosines))[:, None] @ normals)[:, 0])
        lifts = (weights * dot(offsets, self.normals[:, None])).sum(1) / weights.sum(1)
        self.feet = self.points + self.normals * lifts[:, None]

    def _tabulate(self) -> None:
        """A coarse distance transform serves far from the points, and a finer grid beside them."""
        low, high = self.points.min(0) - 2 * self.spacing, self.points.max(0) + 2 * self.spacing
        coarse = max(1.6 * self.spacing, float(np.prod(high - low) / _MOST_CELLS) ** (1 / 3))
        self._low, self._cell = low - np.float32(coarse), coarse / _FINER
        cells = ((self.points - self._low) / self._cell).astype(np.int64)
        numbers = np.arange(len(cells), dtype=np.int32)
        table = np.full(((high - self._low) / coarse).astype(np.int64) + 2, -1, np.int32)
        table[tuple(cells.T // _FINER)] = numbers
        table = table[tuple(distance_transform_edt(table < 0, return_distances=False, return_indices=True))]
        self._table = table.repeat(_FINER, 2).repeat(_FINER, 1).repeat(_FINER, 0)
        strides = np.array(self._table.strides) // self._table.itemsize
        flat = cells @ strides
        for step in _AROUND @ strides:
            self._table.put(flat + step, numbers)
