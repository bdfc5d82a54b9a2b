"""From a cloud to a mesh: several tries are sampled side by side, and the one nearest to the cloud is kept."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.special import logsumexp
from torch import Tensor

from samestep.tasks.mesh.distances import cloud_distances, surface_points
from samestep.tasks.mesh.generation.sampling import Sampling, choose, finite_scores
from samestep.tasks.mesh.generation.watertight import cap
from samestep.tasks.mesh.points.features import describe
from samestep.tasks.mesh.points.walk import AT_GATE, STOP, PointWalk, Scene
from samestep.tasks.mesh.tokenization.edges import Edges
from samestep.tasks.mesh.tokenization.grid import Floats, Ints, bounds, dequantise, quantise

# Taken from the logit of leaving a border, for each try in turn. A high one heals mistakes, but also fills true holes.
_RELUCTANCE = (2, 0, 4, 1)


class Pointer(Protocol):
    """What remeshing needs of a PointsModel."""

    max_faces: int

    def advance(self, steps: dict[str, Tensor], cache: Any) -> tuple[Tensor, Any]: ...


@dataclass(frozen=True)
class Remeshed:
    vertices: Floats  # in the cloud's units and place
    faces: Ints
    chamfer: float  # to the cloud, with that scaled to -1..1
    finished: bool  # False where the face limit stopped it

    @property
    def triangles(self) -> Floats:
        return self.vertices[self.faces]

    @property
    def label(self) -> str:
        edges = len(Edges(self.faces.tolist()).open)
        surface = f"{edges:,} open edges" if edges else "closed"
        return f"{len(self.faces):,} faces{'' if self.finished else ' (cut off by --faces)'}, {surface}"


def remesh(model: Pointer, points: Floats, sampling: Sampling, tries: int) -> Remeshed:
    """`points` are distinct, and of any size and place. The first try is greedy, and the others are sampled."""
    centre, radius = bounds(points)
    points = (points - centre) / radius
    scene = Scene(points, sampling.max_faces)
    results = []
    for walk, finished in _grow(model, scene, sampling, tries):
        vertices, faces = _indexed(walk, sampling.watertight)
        drawn = surface_points(vertices[faces], 2 * len(points), np.random.default_rng(sampling.seed))
        chamfer = cloud_distances(drawn, points)[0]
        results.append(Remeshed(vertices * radius + centre, _facing_out(vertices, faces), chamfer, finished))
    return min(results, key=lambda result: result.chamfer)


@torch.no_grad()
def _grow(model: Pointer, scene: Scene, sampling: Sampling, tries: int) -> list[tuple[PointWalk, bool]]:
    walks, finished = [PointWalk(scene) for _ in range(tries)], [True] * tries
    generators = [np.random.default_rng([sampling.seed, number]) for number in range(tries)]
    active, cache = list(range(tries)), None
    while active:
        steps = describe(scene, [walks[number].state() for number in active])
        logits, cache = model.advance({name: torch.from_numpy(each) for name, each in steps._asdict().items()}, cache)
        # Tokens are ranked before they are drawn, so a uniform number of 0 is the likeliest.
        uniform = np.array([generators[number].random() if number else 0 for number in active])
        scores = _weigh_stopping(finite_scores(logits))
        scores[:, -1] -= np.take(_RELUCTANCE, active, mode="wrap") * (steps.slots == AT_GATE)
        places = choose(scores, steps.allowed, uniform, sampling)
        going = []
        for row, (number, place) in enumerate(zip(active, places.tolist(), strict=True)):
            walk, choice = walks[number], [*steps.offered[row].tolist(), STOP][place]
            if choice != STOP and sampling.is_full(len(walk.faces), walk.edges):
                finished[number] = False
            elif choice != STOP or walk.gate:
                walk.push(choice)
                going.append(row)
        if 0 < len(going) < len(active):
            cache.batch_select_indices(torch.tensor(going, device=logits.device))
        active = [active[row] for row in going]
    return list(zip(walks, finished, strict=True))


def _weigh_stopping(scores: Floats) -> Floats:
    """Stopping must beat all the faces together. Many good faces share their probability, so it would beat each."""
    faces = scores[:, :-1]
    return np.column_stack([faces, scores[:, -1] - logsumexp(faces, axis=1) + faces.max(1)])


def _indexed(walk: PointWalk, watertight: bool) -> tuple[Floats, Ints]:
    """Vertices lie where the cloud puts them, and not on the grid. Only a cap may add one of the grid's."""
    places = walk.scene.corners.places.astype(np.float64)
    cells = quantise(places)
    faces = cells[np.array(walk.faces)]
    used, indices = np.unique(cap(faces) if watertight else faces, return_inverse=True)
    exact = dict(zip(cells.tolist(), places, strict=True))
    return np.array([exact.get(cell, dequantise(cell)) for cell in used]), indices.reshape(-1, 3)


def _facing_out(vertices: Floats, faces: Ints) -> Ints:
    """Points have no inside, so each piece is wound to enclose a positive volume.

    That is taken from a little below the piece, which changes nothing for a closed one and turns a sheet face up.
    """
    ends = np.sort(faces[:, [[0, 1], [1, 2], [2, 0]]], axis=2)
    edges = np.unique(ends[..., 0] << 32 | ends[..., 1], return_inverse=True)[1].ravel()
    has_edge = coo_array((np.ones(faces.size), (np.arange(len(faces)).repeat(3), edges)))
    count, pieces = connected_components(has_edge @ has_edge.T)  # two that touch at a vertex are wound apart
    triangles = vertices[faces]
    origins = np.array([triangles[pieces == piece].mean((0, 1)) for piece in range(count)]) - [0, 0.25, 0]
    volumes = np.bincount(pieces, np.linalg.det(triangles - origins[pieces, None]))
    return np.where(volumes[pieces, None] < 0, faces[:, ::-1], faces)
