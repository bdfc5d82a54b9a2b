"""Polygons to triangles that cover the same surface with the same winding, also where a polygon is concave."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def triangulate(vertices: NDArray[np.float64], polygons: Sequence[Sequence[int]]) -> NDArray[np.int64]:
    """n - 2 triangles for each polygon of n corners, as indices into `vertices`."""
    triangles = [np.array([each for each in polygons if len(each) == 3], np.int64).reshape(-1, 3)]
    quads = np.array([each for each in polygons if len(each) == 4], np.int64).reshape(-1, 4)
    a, b, c, d = vertices[quads].transpose(1, 0, 2)
    # The diagonal a-c lies outside a quad whose two halves then face opposite ways.
    outside = (np.cross(b - a, c - a) * np.cross(c - a, d - a)).sum(-1) < 0
    quads[outside] = np.roll(quads[outside], 1, axis=1)
    triangles += [quads[:, [0, 1, 2]], quads[:, [0, 2, 3]]]
    triangles += [np.array(each)[_clip_ears(vertices[list(each)])] for each in polygons if len(each) > 4]
    return np.concatenate(triangles)


def _flatten(points: NDArray[np.float64]) -> NDArray[np.complex128]:
    """The polygon as seen along its normal's main axis, counter-clockwise and of size 1."""
    points = points - points.mean(0)
    points = points / (np.abs(points).max() or 1)
    normal = np.cross(points, np.roll(points, -1, axis=0)).sum(0)
    axis = int(np.abs(normal).argmax())
    return np.asarray(points[:, (axis + 1) % 3] + 1j * np.copysign(1, normal[axis]) * points[:, (axis + 2) % 3])


def _clip_ears(points: NDArray[np.float64]) -> NDArray[np.int64]:
    """Cut off, one at a time, a convex corner whose triangle holds no other corner."""
    flat, tiny = _flatten(points), 1e-12
    ring = np.arange(len(flat))
    triangles = []
    while len(ring) > 3:
        here = flat[ring]
        before, after = np.roll(here, 1), np.roll(here, -1)
        turn = ((here - before).conj() * (after - here)).imag
        # A polygon that crosses itself may have no ear. Its flattest corner then does the least harm.
        ear = int(np.abs(turn).argmin())
        spike = turn[ear] == 0 and ((here - before).conj() * (after - here)).real[ear] <= 0
        for corner in () if spike else np.roll(np.arange(len(ring)), -1):
            a, b, c = before[corner], here[corner], after[corner]
            if turn[corner] > tiny:
                # A hole is joined to its outline by an edge that is walked twice, so corners may repeat.
                rest = here[(here != a) & (here != b) & (here != c)]
                sides = [((end - start).conjugate() * (rest - start)).imag for start, end in ((a, b), (b, c), (c, a))]
                if not (np.min(sides, axis=0) >= -tiny).any():
                    ear = int(corner)
                    break
        triangles.append(ring[[ear - 1, ear, (ear + 1) % len(ring)]])
        ring = np.delete(ring, ear)
    return np.array([*triangles, ring])
