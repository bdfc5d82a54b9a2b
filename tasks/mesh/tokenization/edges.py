"""The edges of a surface that is being written: which are open, and which faces would keep it from closing."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

Face = tuple[int, int, int]
Gate = tuple[int, int, int, int, int]  # a, b, o, left, right


class Front:
    """The open edges, newest first. Each is kept as the face behind it will have it, a -> b.

    o is the far corner of the face that opened it. left is the other end of the newest open edge into a, and right of
    that out of b.
    """

    def __init__(self) -> None:
        self._stack: list[tuple[int, int]] = []
        self._out: defaultdict[int, dict[int, int]] = defaultdict(dict)  # a -> b -> o
        self._into: defaultdict[int, dict[int, int]] = defaultdict(dict)  # b -> a -> o

    def add(self, a: int, b: int, c: int, at_gate: bool) -> None:
        if not at_gate:
            self._join(a, b, c)
        self._join(c, a, b)
        self._join(b, c, a)

    def next_gate(self) -> Gate | None:
        while self._stack:
            a, b = self._stack.pop()
            if b in self._out[a]:
                opposite = self._out[a].pop(b)
                del self._into[b][a]
                return a, b, opposite, next(reversed(self._into[a]), a), next(reversed(self._out[b]), b)
        return None

    def _join(self, a: int, b: int, opposite: int) -> None:
        """A new face's edge a -> b closes an edge that waited for it, or else waits for b -> a."""
        if b in self._out[a]:
            del self._out[a][b], self._into[b][a]
        else:
            self._out[b][a] = self._into[a][b] = opposite
            self._stack.append((b, a))


class Edges:
    """A surface can be closed as long as no two of its faces run along an edge in the same direction."""

    def __init__(self, faces: Iterable[Sequence[int]] = ()) -> None:
        self.after: defaultdict[int, dict[int, int]] = defaultdict(dict)  # a -> b -> the face's third corner
        self.before: defaultdict[int, set[int]] = defaultdict(set)  # b -> a
        self.open: set[tuple[int, int]] = set()  # a -> b, where a face has b -> a and none has a -> b
        for face in faces:
            self.add(*face)

    def add(self, a: int, b: int, c: int) -> None:
        for start, end, third in ((a, b, c), (b, c, a), (c, a, b)):
            self.after[start][end] = third
            self.before[end].add(start)
            self.open.discard((start, end))
            if start not in self.after[end]:
                self.open.add((end, start))

    def has(self, a: int, b: int) -> bool:
        return b in self.after[a]

    def forbidden(self, corners: Sequence[int]) -> set[int]:
        """What cannot follow the first corners of a face. Nor may a face be the back of another."""
        if len(corners) < 2:
            return {each for a in corners for each in (a, *self.after[a])}
        a, b = corners
        return {a, b, *self.after[b], *self.before[a], self.after[b].get(a, a)}

    def admits(self, a: int, b: int, c: int) -> bool:
        return b not in self.forbidden([a]) and c not in self.forbidden([a, b])
