"""What the model is told of each face that it could write next: its shape, and what the cloud holds on and around it.

No feature holds a coordinate, and distances to the cloud are in units of the points' spacing. So what is
learned on one shape holds on others. Vectors are [3, steps, candidates], which numpy is fastest on.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samestep.tasks.mesh.points.cloud import Singles
from samestep.tasks.mesh.points.targets import VERTICES_PER_FACE
from samestep.tasks.mesh.points.walk import AT_GATE, CLOSES_LEFT, CLOSES_RIGHT, FORBIDDEN, OPEN, Scene, State
from samestep.tasks.mesh.tokenization.grid import Ints

SHORTLIST = 32
FACE_FEATURES, STEP_FEATURES = 81, 8
# The weights of a, b and c at the places where the cloud is probed: for the shortlist, and then for the features.
_GLANCE = np.array([[6, 1, 3], [1, 6, 3], [2, 2, 6]], np.float32) / np.float32(10)
_INSIDE = [[9, 9, 2], [14, 3, 3], [3, 14, 3], [7, 7, 6], [8, 2, 10], [2, 8, 10], [2, 2, 16]]
_SIDES = [[0, 14, 6], [0, 6, 14], [14, 0, 6], [6, 0, 14]]  # two on b-c, and two on c-a
# The last five are then moved outwards.
_PROBES = np.array([*_INSIDE, *_SIDES, *_SIDES, [0, 0, 20]], np.float32) / np.float32(20)


class Steps(NamedTuple):
    """The model's input for some steps."""

    slots: Ints  # [steps]
    overall: Singles  # [steps, STEP_FEATURES]
    offered: Ints  # [steps, SHORTLIST]: numbers of candidates
    allowed: NDArray[np.bool_]  # [steps, SHORTLIST + 1]: those, and then stopping
    faces: Singles  # [steps, SHORTLIST, FACE_FEATURES]


def describe(scene: Scene, states: Sequence[State]) -> Steps:
    state = State(*map(np.array, zip(*states, strict=True)))  # type: ignore[arg-type]
    slots, faces = np.asarray(state.slot), np.asarray(state.faces)
    offered = _shortlist(scene, state)
    status = np.take_along_axis(state.status, offered, axis=1)
    usable = (status & FORBIDDEN == 0) & (np.arange(SHORTLIST) < len(scene.corners))
    may_stop = (slots == AT_GATE) | ((slots == 0) & (faces > 0)) | ~usable.any(1)
    near = _near(scene, state, offered)
    features = [
        *(status & flag > 0 for flag in (OPEN, CLOSES_LEFT, CLOSES_RIGHT)),
        *_candidate(scene, state, offered),
        *_shape(scene, *near),
        *_overlap(scene, near, offered, status),
        *_support(scene, state.gaps, *near[:3]),
    ]
    table = np.stack([np.broadcast_to(each, offered.shape) for each in features], dtype=np.float32)
    allowed = np.concatenate([usable, may_stop[:, None]], axis=1)
    return Steps(slots, _overall(scene, state), offered, allowed, np.ascontiguousarray(table.transpose(1, 2, 0)))


def _near(scene: Scene, state: State, offered: Ints) -> list[Singles]:
    """The places of a, b, c, o, left and right. A corner that is not yet known is c."""
    columns = scene.corners.places.T
    a, b, o, left, right = (columns[:, each, None] for each in np.asarray(state.near).T)
    c = columns[:, offered]
    first = np.asarray(state.slot)[:, None] == 0
    return [np.where(first, c, a), np.where(first, c, b), c, o, left, right]


def _shortlist(scene: Scene, state: State) -> Ints:
    """The candidates whose faces lie on uncovered points, are small, and have a clear corner or close an edge."""
    cloud, corners = scene.cloud, scene.corners
    everyone = np.broadcast_to(np.arange(len(corners)), state.status.shape)
    a, b, c = _near(scene, state, everyone)[:3]
    places = _mix(_GLANCE, a, b, c)
    nearest = cloud.nearest(places)
    offsets = (places - cloud.points.T.take(nearest, axis=1)) / cloud.spacing
    misses = np.abs(_dot(offsets, cloud.normals.T.take(nearest, axis=1))) + np.maximum(_length(offsets) - 1, 0)
    uncovered = np.minimum(_per_step(state.gaps, nearest) / cloud.spacing, 1)
    # The weights are those of a logistic regression on the true choices. Saved models depend on them.
    costs = (
        1.2 * np.log(misses.mean(0) + 0.03 + 2 * cloud.noise / cloud.spacing)
        - 4 * uncovered.mean(0)
        + 2.2 * np.log(_length(c - a) + _length(c - b) + cloud.spacing)
        - 2.7 * corners.strength
        + 1.6 * np.log1p(everyone / (VERTICES_PER_FACE * scene.budget))
        - 0.8 * (state.status & OPEN > 0)
    )
    costs = np.where(state.status & (CLOSES_LEFT | CLOSES_RIGHT), -np.inf, costs)
    costs = np.where(state.status & FORBIDDEN, np.inf, costs)
    return np.asarray(np.argsort(costs, axis=1, kind="stable").take(np.arange(SHORTLIST), axis=1, mode="clip"))


def _overall(scene: Scene, state: State) -> Singles:
    cloud, faces = scene.cloud, np.asarray(state.faces)
    gaps = state.gaps[:, ::4] / cloud.spacing
    uncovered = [np.sqrt((gaps > limit).mean(1)) for limit in (0.5, 2)]
    fixed = [np.log(cloud.spacing) + 3, np.log1p(30 * cloud.noise / cloud.spacing), np.log(scene.budget / 100)]
    columns = [faces / scene.budget, np.log1p(faces) / 4, (state.status & OPEN > 0).mean(1) * 5, *uncovered, *fixed]
    return np.stack(np.broadcast_arrays(*columns), axis=1, dtype=np.float32)


def _candidate(scene: Scene, state: State, offered: Ints) -> list[Any]:
    corners, spacing = scene.corners, scene.cloud.spacing
    apart = np.take_along_axis(state.apart, offered, axis=1)
    gaps = _soft(_per_step(state.gaps, corners.around.T[:, offered]) / spacing)
    rank = offered / (int(VERTICES_PER_FACE * scene.budget) or 1)
    traits = corners.traits.T[:, offered]
    return [*traits, np.log(rank + 0.05) / 2, rank < 1, apart == 0, _soft(apart / spacing), gaps.mean(0), gaps.max(0)]


def _shape(scene: Scene, a: Singles, b: Singles, c: Singles, o: Singles, left: Singles, right: Singles) -> list[Any]:
    spacing = scene.cloud.spacing
    ab, bc, ca = _unit(b - a), _unit(c - b), _unit(a - c)
    normal, behind = _unit(_cross(ab, bc)), _unit(_cross(ab, a - o))
    cosines = [_dot(ab, bc), _dot(bc, ca), _dot(ca, ab)]
    folded = _dot(normal, behind)
    centre = scene.cloud.points.mean(0)[:, None, None]
    return [
        *(np.log1p(_length(side) / spacing) / 2 - 1 for side in (b - a, c - b, a - c)),
        *cosines,
        *map(_soft, (10 * np.abs(cosine) for cosine in cosines)),  # right angles
        _soft(_length(_cross(ab, c - a)) / spacing),  # the height
        folded,
        _soft(30 * (1 - folded)),
        _dot(_cross(behind, normal), ab),  # convex or concave
        *(_soft(30 * (1 - np.abs(each).max(0))) for each in (normal, ab, bc, ca)),  # along an axis
        normal[1],
        np.abs(bc[1]),
        np.abs(ca[1]),
        _soft(_length(a + b - o - c) / spacing),  # a parallelogram
        _dot(normal, _unit(c - centre)),  # facing outwards
        _dot(ca, _unit(a - left)),
        _dot(bc, _unit(right - b)),
    ]


def _overlap(scene: Scene, near: list[Singles], offered: Ints, status: NDArray[np.uint8]) -> list[Any]:
    """Whether the face would cover another candidate, or cut across the open edges beside the gate."""
    a, b, c, _, left, right = near
    spacing = scene.cloud.spacing
    normal = _unit(_cross(b - a, c - a))
    walls = [(normal, a), *((_cross(normal, _unit(end - start)), start) for start, end in ((a, b), (b, c), (c, a)))]
    others = np.concatenate([c, left, right], axis=2).transpose(1, 0, 2)  # [steps, 3, others]
    above, *within = (
        (wall.transpose(1, 2, 0) @ others - _dot(wall, start)[..., None]) / spacing for wall, start in walls
    )
    in_plane = 1 / (1 + np.square(above / (0.2 + 3 * scene.cloud.noise / spacing)))  # [steps, candidates, others]
    inside = in_plane * (2 * np.minimum(np.minimum(within[0], within[1]), within[2]) + 0.5).clip(0, 1)
    inside = inside[..., :-2] * (1 - np.eye(SHORTLIST, dtype=np.float32)) * (status & FORBIDDEN == 0)[:, None]
    weights = np.stack([scene.corners.strength[offered], status & OPEN > 0], axis=2, dtype=np.float32)
    return [
        *np.log1p(inside @ weights).transpose(2, 0, 1),
        *(in_plane[..., side] for side in (-2, -1)),
        *(np.tanh(within[0][..., side]) for side in (-2, -1)),
        np.tanh(within[2][..., -2]),
        np.tanh(within[1][..., -1]),
    ]


def _support(scene: Scene, gaps: Singles, a: Singles, b: Singles, c: Singles) -> list[Any]:
    """What the nearest points say: inside the face, along each new edge, and just beyond each and beyond c."""
    cloud = scene.cloud
    normal = _unit(_cross(b - a, c - a))
    places = _mix(_PROBES, a, b, c)  # [3, probes, steps, candidates]
    places[:, -5:-3] += 1.2 * cloud.spacing * _cross(_unit(c - b), normal)[:, None]
    places[:, -3:-1] += 1.2 * cloud.spacing * _cross(_unit(a - c), normal)[:, None]
    places[:, -1] += 1.5 * cloud.spacing * _unit(_unit(c - a) + _unit(c - b))
    nearest = cloud.nearest(places)
    offsets = (cloud.feet.T.take(nearest, axis=1) - places) / cloud.spacing
    normals = cloud.normals.T.take(nearest, axis=1)
    readings = np.stack(
        [
            np.log1p(_length(offsets)),
            _soft(np.abs(_dot(offsets, normals))),  # from the point's plane
            np.square(_dot(normals, normal[:, None])),
            _soft(_per_step(gaps, nearest) / cloud.spacing),
            cloud.flatness.take(nearest),
        ]
    )
    inside = readings[:, : len(_INSIDE)]
    around = (readings[:, -9:-1:2] + readings[:, -8::2]) / 2
    heights = _dot(offsets[:, -5:], normal[:, None])
    return [
        *inside.mean(1),
        *inside[:2].max(1),
        *inside[1:4].min(1),
        *inside[1:4, 0],
        *around[[1, 2, 3, 4], :2].reshape(-1, *c.shape[1:]),
        *around[:4, 2:].reshape(-1, *c.shape[1:]),
        *readings[:3, -1],
        *(np.tanh(heights[side] + heights[side + 1]) for side in (0, 2)),
    ]


def _per_step(values: Singles, indices: Ints) -> Singles:
    """[steps, points] at [..., steps, candidates]."""
    return np.asarray(values.take(indices + values.shape[1] * np.arange(len(values))[:, None]))


def _mix(weights: Singles, a: Singles, b: Singles, c: Singles) -> Singles:
    first, second, third = weights.T[..., None, None]
    return np.asarray(first * a[:, None] + second * b[:, None] + third * c[:, None])


def _soft(values: Singles) -> Singles:
    """From 0 to about 2, with a tenth well apart from 0."""
    return np.asarray(np.log1p(np.float32(20) * values.clip(0, 20)) / 3)


def _dot(left: Singles, right: Singles) -> Singles:
    return np.asarray(left[0] * right[0] + left[1] * right[1] + left[2] * right[2])


def _length(vectors: Singles) -> Singles:
    return np.sqrt(_dot(vectors, vectors))


def _unit(vectors: Singles) -> Singles:
    return vectors / (_length(vectors) + np.float32(1e-6))


def _cross(left: Singles, right: Singles) -> Singles:
    return np.stack([left[i] * right[j] - left[j] * right[i] for i, j in ((1, 2), (2, 0), (0, 1))])
