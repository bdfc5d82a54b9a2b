"""Meshes as tokens, and back.

Each tokenization is a *walk*: a state machine that is fed tokens and collects faces. Tokenizing and sampling drive
the same machine, so they cannot disagree, and what it tells the model (`context`) can only depend on the tokens that it
has been fed.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from samestep.tasks.mesh.options import Tokenization
from samestep.tasks.mesh.tokenization.edges import Face, Front
from samestep.tasks.mesh.tokenization.grid import BINS, SHIFTS, Ints, order

# Tokens below BINS are coordinates. MeshXL's vocabulary ends with PAD.
BOS, EOS, PAD, BORDER, LEFT, RIGHT, PARALLELOGRAM, BACK, SAME = range(BINS, BINS + 9)
_REFERENCES = 7
_TOP = BINS - 1


class Faces:
    """The faces that are still to be written, lowest first and by directed edge."""

    def __init__(self, faces: Ints) -> None:
        self._sorted: list[Face] = [(a, b, c) for a, b, c in faces[::-1].tolist()]
        self._count = len(faces)
        self.across: defaultdict[tuple[int, int], list[int]] = defaultdict(list)  # edge -> third corners
        for a, b, c in reversed(self._sorted):
            self.across[a, b].append(c)
            self.across[b, c].append(a)
            self.across[c, a].append(b)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Face]:
        return (face for face in self._sorted if face[2] in self.across[face[:2]])

    def lowest(self) -> Face:
        while self._sorted[-1][2] not in self.across[self._sorted[-1][:2]]:
            self._sorted.pop()
        return self._sorted[-1]

    def discard(self, a: int, b: int, c: int) -> None:
        if self._count and c in self.across[a, b]:
            self.across[a, b].remove(c)
            self.across[b, c].remove(a)
            self.across[c, a].remove(b)
            self._count -= 1


class Walk:
    """MeshXL's tokenization: x, y and z of each corner of each face, in order."""

    vocabulary: ClassVar[int] = PAD + 1
    most_tokens_per_face: ClassVar[int] = 9

    def __init__(self, wanted: Ints | None = None) -> None:
        """`wanted` is an ordered mesh whose faces `spell` will dictate: all of a mesh, or a part to complete."""
        self.wanted = Faces(np.zeros((0, 3), np.int64) if wanted is None else wanted)
        self.faces: list[Face] = []
        self.corners: list[int] = []  # of the face being written
        self._cell = self._axis = 0  # the corner being written

    @property
    def may_end(self) -> bool:
        return bool(self.faces) and not (self.corners or self._axis or self.wanted)

    def context(self) -> tuple[int, ...]:
        """What the model is told beside the last token."""
        return ()

    def spell(self) -> list[int]:
        """The next tokens that the wanted faces dictate, if they dictate any."""
        if not self.wanted:
            return []
        return [cell >> shift & _TOP for cell in self.wanted.lowest() for shift in SHIFTS]

    def stop_token(self) -> int:
        """The token that adds no face."""
        return EOS

    def allowed(self, forbidden: Collection[int] = ()) -> NDArray[np.bool_]:
        """Which tokens may come next: those that lead to complete faces with three different corners.

        Nor may the corner that is being written be a `forbidden` cell.
        """
        mask = np.zeros(self.vocabulary, bool)
        mask[:BINS] = True
        mask[EOS] = self.may_end
        if self._axis == 2:
            for corner in (*self.corners, *forbidden):
                if corner & ~(_TOP << SHIFTS[2]) == self._cell:
                    mask[corner >> SHIFTS[2] & _TOP] = False
        return mask

    def push(self, token: int) -> None:
        self._cell |= token << SHIFTS[self._axis]
        self._axis += 1
        if self._axis == 3:
            cell, self._cell, self._axis = self._cell, 0, 0
            self._add_corner(cell)

    def mesh(self) -> Ints:
        """The faces so far, with those that are still wanted."""
        return order(np.array([*self.faces, *self.wanted], np.int64).reshape(-1, 3))

    def _add_corner(self, cell: int) -> None:
        self.corners.append(cell)
        if len(self.corners) == 3:
            a, b, c = self.corners
            self.faces.append((a, b, c))
            self.wanted.discard(a, b, c)
            self.corners = []


class CompactWalk(Walk):
    """Grows the surface across its open edges, depth first, in the manner of Edgebreaker.

    The open edge at hand, a -> b, is the *gate*. The face behind it is (a, b, c), so only c is written:

    - BORDER: there is no such face;
    - LEFT, RIGHT: c is the other end of the newest open edge into a, or out of b;
    - PARALLELOGRAM: c = a + b - o, where o is the far corner of the face that opened the gate;
    - BACK: c = o, the reverse of that face;
    - or three coordinates. One that a nearby corner has, or has mirrored, is written as SAME + that corner's number.

    With no gate left comes EOS, or the lowest unwritten face in full. So open, non-manifold and inconsistently wound
    meshes take more tokens but lose nothing.
    """

    vocabulary = SAME + _REFERENCES
    most_tokens_per_face = 12  # a lone triangle and its three borders
    slots: ClassVar[int] = 12  # three axes, for each corner of a first face and for the corner behind a gate

    def __init__(self, wanted: Ints | None = None) -> None:
        super().__init__(wanted)
        self._front = Front()
        self._start = 0  # the first corner of the newest piece
        self._near = (0, 0, 0, 0, 0)  # a, b, o, left, right
        self._shortcuts: dict[int, int] = {}  # token -> c
        self._at_gate = False

    def context(self) -> tuple[int, ...]:
        return (3 * (3 if self._at_gate else len(self.corners)) + self._axis, *self._near)

    def spell(self) -> list[int]:
        if not self.wanted or self._axis:
            return []
        if not self._at_gate:
            return self._spell_cell(self.wanted.lowest()[len(self.corners)])
        thirds = self.wanted.across[self._near[:2]]
        # The reverse face comes last, so that one side of a two-sided sheet is finished before the other.
        thirds = [c for c in thirds if c != self._near[2]] or thirds
        for token, cell in self._shortcuts.items():
            if cell in thirds:
                return [token]
        return self._spell_cell(thirds[0]) if thirds else []

    def stop_token(self) -> int:
        return BORDER if self._at_gate else EOS

    def allowed(self, forbidden: Collection[int] = ()) -> NDArray[np.bool_]:
        mask = super().allowed(forbidden)
        mask[SAME:] = mask[self._references(self._axis)]
        if self._at_gate and not self._axis:
            mask[[BORDER, *(token for token, cell in self._shortcuts.items() if cell not in forbidden)]] = True
        return mask

    def push(self, token: int) -> None:
        if token < BINS:
            super().push(token)
        elif token >= SAME:
            super().push(self._references(self._axis)[token - SAME])
        elif token == BORDER:
            self._next_gate()
        else:
            self._add_corner(self._shortcuts[token])

    def _references(self, axis: int) -> list[int]:
        shift = SHIFTS[axis]
        values = [cell >> shift & _TOP for cell in self._near]
        return [*values, _TOP - values[0], _TOP - values[1]]

    def _spell_cell(self, cell: int) -> list[int]:
        tokens = []
        for axis, shift in enumerate(SHIFTS):
            value, references = cell >> shift & _TOP, self._references(axis)
            tokens.append(SAME + references.index(value) if value in references else value)
        return tokens

    def _add_corner(self, cell: int) -> None:
        super()._add_corner(cell)
        if self.corners:
            a, b = self.corners[0], self.corners[-1]
            self._near = (a, b, self._start, a, b)
            return
        a, b, c = self.faces[-1]
        if not self._at_gate:
            self._start = a
        self._front.add(a, b, c, self._at_gate)
        self._next_gate()

    def _next_gate(self) -> None:
        if not (gate := self._front.next_gate()):
            self._at_gate, self.corners, self._near = False, [], (self._start,) * 5
            return
        a, b, opposite, left, right = gate
        shortcuts = {LEFT: left, RIGHT: right, PARALLELOGRAM: _fourth_corner(a, b, opposite), BACK: opposite}
        self._shortcuts = {token: c for token, c in shortcuts.items() if c != a and c != b}
        self._at_gate, self.corners, self._near = True, [a, b], gate


def _fourth_corner(a: int, b: int, opposite: int) -> int:
    """a + b - opposite, or a where that is off the grid."""
    for shift in SHIFTS:
        if not 0 <= (a >> shift & _TOP) + (b >> shift & _TOP) - (opposite >> shift & _TOP) <= _TOP:
            return a
    return a + b - opposite


WALKS: dict[str, type[Walk]] = {"compact": CompactWalk, "meshxl": Walk}


def encode(faces: Ints, tokenization: Tokenization) -> tuple[Ints, Ints]:
    """An ordered mesh's tokens from BOS to EOS, and the context in which each token after BOS is predicted."""
    if tokenization == "meshxl":  # what `Walk` would spell, at numpy's speed
        body = (faces[..., None] >> SHIFTS & _TOP).ravel()
        return np.concatenate([[BOS], body, [EOS]]), np.zeros((len(body) + 1, 0), np.int64)
    walk = WALKS[tokenization](faces)
    tokens, contexts = [BOS], [walk.context()]
    while (word := walk.spell() or [walk.stop_token()]) != [EOS]:
        for token in word:
            walk.push(token)
            contexts.append(walk.context())
        tokens += word
    return np.array([*tokens, EOS]), np.array(contexts)
