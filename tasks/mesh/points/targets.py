"""What the decoder learns to write: a mesh with its vertices moved onto the candidates that its own cloud suggests.

So training sees the candidates' errors, as sampling will, and detail that the points do not show is not asked for.
"""

import numpy as np

from samestep.tasks.mesh.points.corners import Corners
from samestep.tasks.mesh.tokenization.grid import Floats, Ints, order, weld

# A closed surface has two faces a vertex. A little less leaves room for handles and mistakes.
VERTICES_PER_FACE = 0.45


def snap(triangles: Floats, corners: Corners, budget: int) -> Ints:
    """Faces as numbers of candidates. A mesh with more than `budget` of them gets only the first few candidates."""
    vertices, faces = weld(triangles)
    errors, squares = _costs(vertices, faces, corners)
    costs = errors + 0.01 * squares / corners.strength
    if len(snapped := order(costs.argmin(1)[faces])) <= budget:
        return snapped
    # The quadric error keeps flat parts flat, but it folds a dense curved surface, which plain distance does not.
    few = max(4, int(VERTICES_PER_FACE * budget))
    return min((order(each[:, :few].argmin(1)[faces]) for each in (costs, errors + 0.3 * squares, squares)), key=_folds)


def _folds(faces: Ints) -> int:
    """How often an edge is repeated in one direction."""
    return faces.size - len(np.unique(faces << 32 | faces[:, [1, 2, 0]]))


def _costs(vertices: Floats, faces: Ints, corners: Corners) -> tuple[Floats, Floats]:
    """[vertices, candidates]: Garland and Heckbert's quadric error, which lets a vertex slide along its faces,
    and the squared distance.
    """
    a, b, c = vertices[faces].transpose(1, 0, 2)
    normals = np.cross(b - a, c - a)
    sizes = np.linalg.norm(normals, axis=1, keepdims=True) + 1e-12
    planes = np.concatenate([normals, -(normals * a).sum(1, keepdims=True)], axis=1) / sizes
    quadrics, totals = np.zeros((len(vertices), 16)), np.zeros((len(vertices), 1))
    np.add.at(quadrics, faces, (np.sqrt(sizes) * (planes[:, :, None] * planes[:, None]).reshape(-1, 16))[:, None])
    np.add.at(totals, faces, np.sqrt(sizes)[:, None])
    places = np.concatenate([corners.places, np.ones((len(corners), 1))], axis=1)
    errors = quadrics / totals @ (places[:, :, None] * places[:, None]).reshape(-1, 16).T
    squares = np.square(vertices).sum(1)[:, None] - 2 * vertices @ corners.places.T + np.square(corners.places).sum(1)
    return errors, squares
