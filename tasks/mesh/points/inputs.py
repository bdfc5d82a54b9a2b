"""A user's scan or mesh, as a cloud like those of training: distinct points, evenly spread, and none astray."""

from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from samestep.readers.mesh.files import read_shape
from samestep.tasks.mesh.distances import surface_points
from samestep.tasks.mesh.options import FEWEST_POINTS
from samestep.tasks.mesh.tokenization.grid import Floats, areas, bounds, normalise, quantise
from samestep.utils.errors import BadExample

_POOL = 8  # times the points that are wanted
_NEIGHBOURS, _FEWEST_CELLS = 8, 32
_ASTRAY = 5  # times the usual distance from a point to its neighbours


def read_cloud(path: Path, count: int, seed: int) -> tuple[Floats, list[str]]:
    """At most `count` points in the file's units, and notes on what was left out."""
    shape, unread = read_shape(path)
    random = np.random.default_rng(seed)
    notes = [f"ignored {', '.join(unread)}"] if unread else []
    if shape.ndim == 3:
        (centre, radius), scaled = bounds(shape), normalise(shape)
        if not areas(scaled).any():
            raise BadExample(str(path), "has no area: the corners of each face lie in a line")
        return surface_points(scaled, count, random) * radius + centre, notes

    finite = np.isfinite(shape).all(1)
    if not finite.all():
        notes.append(f"left out {np.count_nonzero(~finite):,} points that are NaN or infinite")
    points = np.unique(shape[finite], axis=0)
    if len(points) < FEWEST_POINTS:
        raise BadExample(str(path), f"has {len(points):,} distinct points, and a surface needs {FEWEST_POINTS} or more")
    pool = random.permutation(points)[: _POOL * count]
    scaled = normalise(pool)
    reach = KDTree(scaled).query(scaled, [_NEIGHBOURS + 1])[0][:, 0] + 1e-12
    near = reach <= _ASTRAY * np.quantile(reach, 0.75)
    if not near.all():
        notes.append(f"left out {1 - near.mean():.2%} of the points, which lie far from all others")
    pool, weights = pool[near], np.square(reach[near])
    scaled = normalise(pool)
    breadth = np.sqrt(np.abs(np.linalg.eigvalsh(np.cov(scaled.T))[1]))
    if breadth < 1e-3 or len(np.unique(quantise(scaled))) < _FEWEST_CELLS:
        raise BadExample(str(path), "holds no surface: its points lie in a line, or in a few specks")
    if len(pool) < count // 4:
        notes.append(f"has only {len(pool):,} points, so detail will be lost; the model works best with {count:,}")
    # A scanner takes more points where it is nearer, so each counts for the area that it has to itself.
    return random.choice(pool, min(count, len(pool)), replace=False, p=weights / weights.sum()), notes
