"""--watertight: sampling refuses the faces that would keep a surface from closing, and then caps what is still open."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from samestep.tasks.mesh.tokenization.edges import Edges, Face
from samestep.tasks.mesh.tokenization.grid import BINS, Ints, areas, coordinates, dequantise, order, quantise
from samestep.utils.errors import UserError

FEWEST_FACES = 4


def has_room(edges: Edges, faces: int, max_faces: int) -> bool:
    """Whether the surface could still be capped after any next face. A cap takes at most a face for each open edge."""
    return faces + len(edges.open) + FEWEST_FACES <= max_faces


def check_closable(part: Ints | None, max_faces: int) -> None:
    """Refuse a limit, or a part to complete, that no closed mesh could meet."""
    edges, faces = Edges(), [] if part is None else part.tolist()
    for face in faces:
        if not edges.admits(*face):
            raise UserError(
                "No closed mesh holds the part: some faces are wound against their neighbours, lie back to back, "
                "or share an edge with two others. Repair it, or leave out --watertight."
            )
        edges.add(*face)
    if not has_room(edges, len(faces), max_faces):
        raise UserError(
            f"--watertight needs room to close. Use --max_faces {len(faces) + len(edges.open) + FEWEST_FACES}."
        )


def cap(faces: Ints) -> Ints:
    """An ordered mesh that holds these faces, and in which each edge has two. `Edges` must admit every one of them."""
    edges, added = Edges(faces.tolist()), []
    for loop in _loops(sorted(edges.open)):
        for face in _least_area(loop, edges) or _fan(loop, edges):
            edges.add(*face)
            added.append(face)
    return order(np.concatenate([faces, np.array(added, np.int64).reshape(-1, 3)]))


def _loops(open_edges: list[tuple[int, int]]) -> Iterator[list[int]]:
    """Holes that touch at a vertex are told apart, so that no loop repeats one."""
    onward: dict[int, list[int]] = {}
    for a, b in open_edges:
        onward.setdefault(a, []).append(b)
    for start in onward:
        path = [start]
        while onward[path[-1]]:
            vertex = onward[path[-1]].pop()
            if vertex in path:
                yield path[path.index(vertex) :]
                del path[path.index(vertex) :]
            path.append(vertex)


def _least_area(loop: list[int], edges: Edges) -> list[Face]:
    """Barequet and Sharir's dynamic programme, without the diagonals that the mesh has already. Empty if none fits."""
    count, places = len(loop), coordinates(np.array(loop)).astype(np.float64)
    if count == 3:
        return [(loop[0], loop[1], loop[2])] if edges.admits(*loop) else []
    taken = np.array([[edges.has(a, b) or edges.has(b, a) for b in loop] for a in loop])
    taken[0, -1] = False
    costs, middles = np.zeros((count, count)), np.zeros((count, count), np.int64)
    for span in range(2, count):
        first = np.arange(count - span)[:, None]
        middle, last = first + np.arange(1, span), first + span
        sizes = areas(places[np.stack(np.broadcast_arrays(first, middle, last), -1).reshape(-1, 3)])
        sizes[sizes == 0] = BINS**2  # three corners in a line, only where nothing else will do
        totals = costs[first, middle] + costs[middle, last] + sizes.reshape(middle.shape)
        diagonal = 0.01 * np.linalg.norm(places[first] - places[last], axis=-1)  # a flat hole's caps all have one area
        costs[first, last] = np.where(taken[first, last], np.inf, totals.min(1, keepdims=True) + diagonal)
        middles[first, last] = first + 1 + totals.argmin(1, keepdims=True)
    faces, spans = [], [(0, count - 1)] if np.isfinite(costs[0, -1]) else []
    while spans:
        start, end = spans.pop()
        if end - start > 1:
            apex = middles[start, end]
            faces.append((loop[start], loop[apex], loop[end]))
            spans += [(start, apex), (apex, end)]
    return faces


def _fan(loop: list[int], edges: Edges) -> list[Face]:
    """Around a new vertex, in the free cell that is nearest to the loop's middle."""
    middle = dequantise(np.array(loop)).mean(0)
    for reach in range(BINS):
        steps = np.array(list(product(range(-reach, reach + 1), repeat=3)))
        if free := [cell for cell in quantise(middle + steps * 2 / BINS).tolist() if not edges.after[cell]]:
            break
    return [(a, b, free[0]) for a, b in zip(loop, [*loop[1:], loop[0]], strict=True)]
