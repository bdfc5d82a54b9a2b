"""Points on surfaces, and the distances between such clouds."""

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from samestep.engine.toolkit import full_float32
from samestep.tasks.mesh.tokenization.grid import Floats, areas


def surface_points(triangles: Floats, count: int, random: np.random.Generator) -> Floats:
    """Points spread evenly over the area."""
    weights = areas(triangles)
    chosen = random.choice(len(weights), count, p=weights / weights.sum() if weights.any() else None)
    return np.asarray((random.dirichlet(np.ones(3), count)[..., None] * triangles[chosen]).sum(1))


def chamfer_distances(clouds: Tensor) -> Floats:
    """[clouds, points, 3] to [clouds, clouds]: the mean squared distance to the nearest point, summed both ways."""
    squares, ones = clouds.square().sum(-1, keepdim=True), torch.ones_like(clouds[..., :1])
    # One product gives |p|^2 - 2 p.q + |q|^2.
    left, right = torch.cat([squares, -2 * clouds, ones], -1), torch.cat([ones, clouds, squares], -1).mT
    distances = clouds.new_zeros(len(clouds), len(clouds))
    # A CPU is fastest on what fits its cache, and a GPU on large pieces.
    piece = max(1, (1 << (19 if clouds.is_cpu else 26)) // clouds.shape[1] ** 2)
    # Used for every piece: fresh memory of this size would be mapped and zeroed by the system each time.
    buffer = clouds.new_empty(min(piece, len(clouds)), clouds.shape[1], clouds.shape[1])
    with full_float32(clouds.device):
        for row in range(len(clouds)):
            for start in range(row + 1, len(clouds), piece):
                others = right[start : start + piece]
                squared = torch.bmm(left[row].expand(len(others), -1, -1), others, out=buffer[: len(others)])
                distances[row, start : start + piece] = squared.amin(1).mean(1) + squared.amin(2).mean(1)
    return (distances + distances.T).clamp(min=0).cpu().double().numpy()


def cloud_distances(first: Floats, second: Floats) -> tuple[float, float]:
    """The same Chamfer distance for one pair of large clouds, and their Hausdorff distance."""
    ways = [KDTree(to, balanced_tree=False).query(start)[0] for start, to in ((first, second), (second, first))]
    return sum(float(np.square(way).mean()) for way in ways), max(float(way.max()) for way in ways)
