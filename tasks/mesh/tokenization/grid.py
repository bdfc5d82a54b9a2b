"""Meshes on the 128 x 128 x 128 grid.

A grid point is one integer, a *cell*, with y in its highest bits, then z, then x. So equal points are welded by being
equal numbers, and sorting cells sorts vertices from the bottom up. A mesh is an array of cells, [faces, 3].
"""

import numpy as np
from numpy.typing import NDArray

BINS = 128
SHIFTS = (0, 14, 7)  # where x, y and z lie in a cell

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]


def bounds(points: Floats) -> tuple[Floats, float]:
    """The centre of the bounding box and half of its longest side."""
    flat = points.reshape(-1, 3)
    low, high = flat.min(0), flat.max(0)
    return low / 2 + high / 2, float((high / 2 - low / 2).max()) or 1.0


def areas(triangles: Floats) -> Floats:
    normals = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
    return np.asarray(np.linalg.norm(normals, axis=1) / 2)


def normalise(points: Floats) -> Floats:
    centre, radius = bounds(points)
    return (points - centre) / radius


def quantise(points: Floats) -> Ints:
    """Points in -1..1, [..., 3], to cells, [...]."""
    bins = np.clip(np.rint((points + 1) * (BINS / 2) - 0.5), 0, BINS - 1).astype(np.int64)
    return np.asarray((bins << SHIFTS).sum(-1))


def coordinates(cells: Ints) -> Ints:
    """Cells, [...], to their x, y and z bins, [..., 3]."""
    return (cells[..., None] >> SHIFTS) & (BINS - 1)


def dequantise(cells: Ints) -> Floats:
    return (coordinates(cells) + 0.5) / (BINS / 2) - 1


def _lowest_first(faces: Ints) -> Ints:
    """Those with three different corners. Rotating a face, unlike sorting its corners, keeps its winding."""
    faces = faces[(faces != faces[:, [1, 2, 0]]).all(1)]
    return np.take_along_axis(faces, (faces.argmin(1)[:, None] + np.arange(3)) % 3, axis=1)


def order(faces: Ints) -> Ints:
    """PolyGen's order, without degenerate or repeated faces. A face and its reverse are different faces."""
    faces = _lowest_first(faces)
    keys = faces[:, 0] << 42 | faces[:, 1] << 21 | faces[:, 2]
    return faces[np.unique(keys, return_index=True)[1]]


def weld(triangles: Floats) -> tuple[Floats, Ints]:
    """The distinct vertices of triangles in -1..1, off the grid, and the distinct faces that have three of them."""
    steps = np.rint((triangles.reshape(-1, 3) + 2) * 2**18).astype(np.int64)
    _, first, faces = np.unique((steps << (0, 21, 42)).sum(1), return_index=True, return_inverse=True)
    faces = _lowest_first(faces.reshape(-1, 3))
    return triangles.reshape(-1, 3)[first], np.unique(faces, axis=0)


def to_grid(triangles: Floats) -> Ints:
    """Triangles of any size and place, [faces, 3 corners, 3], to an ordered mesh that fills the grid."""
    return order(quantise(normalise(triangles)))


def indexed(faces: Ints) -> tuple[Floats, Ints]:
    """Welded vertices in -1..1, and faces as indices into them."""
    cells, indices = np.unique(faces, return_inverse=True)
    return dequantise(cells), indices.reshape(-1, 3)
