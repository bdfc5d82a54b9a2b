"""Growing a surface over a cloud's candidate vertices, across its open edges as the compact tokenization does.

Each step names one candidate, or stops: at a gate that leaves a border, and with no gate left it ends the mesh.
Training and sampling drive the same walk, so what the model is told can only depend on the earlier steps.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from samestep.tasks.mesh.points.cloud import Cloud, Singles, length, unit
from samestep.tasks.mesh.points.corners import find_corners
from samestep.tasks.mesh.tokenization.edges import Edges, Face, Front, Gate
from samestep.tasks.mesh.tokenization.grid import Floats, Ints
from samestep.tasks.mesh.tokenization.walks import Faces

STOP = -1
AT_GATE = 3  # slots 0 to 2 are the corners of a piece's first face
FORBIDDEN, OPEN, CLOSES_LEFT, CLOSES_RIGHT = (1 << bit for bit in range(4))
_SPARE_CANDIDATES = 32


class Scene:
    """A cloud in -1..1 with its candidates, for a mesh of at most `budget` faces."""

    def __init__(self, points: Floats, budget: int) -> None:
        self.cloud, self.budget = Cloud(points), budget
        self.corners = find_corners(self.cloud, budget + _SPARE_CANDIDATES)
        self.homogeneous = np.concatenate([self.cloud.points.T, np.ones((1, len(points)), np.float32)])


class State(NamedTuple):
    """All that one step's choice may depend on."""

    slot: int
    near: Gate
    faces: int
    status: NDArray[np.uint8]  # each candidate's flags
    apart: Singles  # from each candidate to the nearest vertex in use
    gaps: Singles  # from each point to the nearest face


class PointWalk:
    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        self.faces: list[Face] = []
        self.edges, self._front = Edges(), Front()
        self.corners: list[int] = []  # of the face being written
        self.gate: Gate | None = None
        self._apart = np.ones(len(scene.corners), np.float32)
        self._gaps = np.ones(len(scene.cloud.points), np.float32)

    def state(self) -> State:
        status = np.zeros(len(self.scene.corners), np.uint8)
        status[[a for a, _ in self.edges.open]] = OPEN
        a, b = (self.corners[0], self.corners[-1]) if self.corners else (0, 0)
        if len(self.corners) == 2:
            status[list(self.edges.after[a])] |= CLOSES_LEFT
            status[list(self.edges.before[b])] |= CLOSES_RIGHT
        status[list(self.edges.forbidden(self.corners))] = FORBIDDEN
        slot = AT_GATE if self.gate else len(self.corners)
        return State(slot, self.gate or (a, b, a, a, b), len(self.faces), status, self._apart, self._gaps)

    def push(self, choice: int) -> None:
        if choice != STOP:
            self.corners = [*self.corners, choice]
            if len(self.corners) < 3:
                return
            self._add_face(*self.corners)
        # An edge that was left as a border, and that a later face closed, is no gate.
        while (gate := self._front.next_gate()) and self.edges.has(*gate[:2]):
            pass
        self.gate, self.corners = gate, list(gate[:2]) if gate else []

    def _add_face(self, a: int, b: int, c: int) -> None:
        self.faces.append((a, b, c))
        self.edges.add(a, b, c)
        self._front.add(a, b, c, self.gate is not None)
        places = self.scene.corners.places
        for corner in (a, b, c):
            if self._apart[corner]:
                self._apart = np.minimum(self._apart, length(places - places[corner]))
        self._gaps = np.minimum(self._gaps, (_walls(places[[a, b, c]]) @ self.scene.homogeneous).max(0))


def _walls(corners: Singles) -> Singles:
    """Eight planes that enclose a triangle. The height above the highest is about the distance to the triangle."""
    sides = unit(corners[[1, 2, 0]] - corners)
    (x, y, z), (u, v, w) = sides[:2].tolist()
    x, y, z = normal = unit(np.array([y * w - z * v, z * u - x * w, x * v - y * u], np.float32))
    if not normal.any():
        return np.array([[0, 0, 0, 1]], np.float32)  # three corners in a line cover nothing
    outward = sides @ np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    normals = np.concatenate([[normal, -normal], outward, unit(sides[[2, 0, 1]] - sides)])
    return np.concatenate([normals, -(normals @ corners.T).max(1, keepdims=True)], axis=1)


def dictate(scene: Scene, faces: Ints) -> tuple[list[State], list[int], list[Face]]:
    """The states and choices that write these faces, and those written: all but any that would share an edge."""
    walk, wanted = PointWalk(scene), Faces(faces)
    states: list[State] = []
    choices: list[int] = []
    while True:
        states.append(walk.state())
        if walk.gate:
            a, b = walk.corners
            choice = next((c for c in wanted.across[a, b] if not states[-1].status[c] & FORBIDDEN), STOP)
        else:
            while wanted and not walk.edges.admits(*wanted.lowest()):
                wanted.discard(*wanted.lowest())
            if not wanted:
                return states, [*choices, STOP], walk.faces
            choice = wanted.lowest()[len(walk.corners)]
        choices.append(choice)
        walk.push(choice)
