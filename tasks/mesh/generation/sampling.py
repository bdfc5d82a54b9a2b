"""Sampling meshes in batches, with the key-value cache. Constrained decoding keeps every face complete."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from samestep.tasks.mesh.generation.watertight import cap, has_room
from samestep.tasks.mesh.options import Tokenization
from samestep.tasks.mesh.tokenization.edges import Edges
from samestep.tasks.mesh.tokenization.grid import Floats, Ints
from samestep.tasks.mesh.tokenization.walks import BOS, EOS, WALKS, Walk
from samestep.utils.errors import UserError


class Decoder(Protocol):
    """What sampling needs of a MeshModel."""

    tokenization: Tokenization
    max_faces: int

    def advance(self, tokens: Tensor, context: Tensor, cache: Any, texts: Sequence[str]) -> tuple[Tensor, Any]: ...


@dataclass(frozen=True)
class Sampling:
    max_faces: int
    top_k: int = 50
    top_p: float = 0.95
    temperature: float = 1.0
    seed: int = 0
    watertight: bool = False

    def is_full(self, faces: int, edges: Edges) -> bool:
        """Whether a mesh of this many faces may have no more."""
        return not has_room(edges, faces, self.max_faces) if self.watertight else faces >= self.max_faces


@dataclass(frozen=True)
class Sample:
    faces: Ints
    finished: bool  # False where max_faces stopped it

    @property
    def label(self) -> str:
        return f"{len(self.faces)} faces{'' if self.finished else ', cut off'}"


class _Draft:
    """One mesh being written. Where it has a part to complete, the part's faces are dictated and the rest drawn."""

    def __init__(self, walk: Walk, index: int, sampling: Sampling) -> None:
        self.walk, self.sampling = walk, sampling
        # A random generator for each sample, so that it does not depend on the others in its batch.
        self.random = np.random.default_rng([sampling.seed, index])
        self.unread = [(BOS, *walk.context())]  # tokens that the decoder has yet to see, each with its context
        self.edges = Edges(walk.wanted if sampling.watertight else ())  # followed only where the mesh must close
        self.result: Sample | None = None
        self._dictate()

    def allowed(self) -> NDArray[np.bool_]:
        walk, edges = self.walk, self.edges
        if not self.sampling.watertight:
            return walk.allowed()
        if len(walk.corners) == 2 and edges.has(*walk.corners):  # a border that a later face has closed
            return np.asarray(np.arange(walk.vocabulary) == walk.stop_token())
        return walk.allowed(edges.forbidden(walk.corners))

    def write(self, token: int) -> None:
        faces = len(self.walk.faces) + len(self.walk.wanted)
        if token == EOS or (token != self.walk.stop_token() and self.sampling.is_full(faces, self.edges)):
            mesh = self.walk.mesh()
            self.result = Sample(cap(mesh) if self.sampling.watertight else mesh, finished=token == EOS)
        else:
            self._push(token)
            self._dictate()

    def _dictate(self) -> None:
        while word := self.walk.spell():
            for token in word:
                self._push(token)

    def _push(self, token: int) -> None:
        self.walk.push(token)
        if self.sampling.watertight and self.walk.faces:
            self.edges.add(*self.walk.faces[-1])
        self.unread.append((token, *self.walk.context()))


def finite_scores(logits: Tensor) -> Floats:
    scores = logits.cpu().double().numpy()
    if not np.isfinite(scores).all():
        raise UserError("The model predicts NaN, so its weights are damaged. Use an earlier checkpoint.")
    return scores


def choose(logits: Floats, allowed: NDArray[np.bool_], uniform: Floats, sampling: Sampling) -> Ints:
    """One token for each row of `logits`, by that row's number in 0..1."""
    logits = np.where(allowed, logits, -np.inf)
    ranked = np.argsort(-logits, axis=1, kind="stable")[:, : sampling.top_k or None]
    if sampling.temperature == 0:
        return ranked[:, 0]
    logits = np.take_along_axis(logits, ranked, axis=1)
    weights = np.exp((logits - logits[:, :1]) / sampling.temperature)
    weights[weights.cumsum(1) - weights >= sampling.top_p * weights.sum(1, keepdims=True)] = 0
    total = weights.cumsum(1)
    return np.asarray(ranked[np.arange(len(ranked)), (total > uniform[:, None] * total[:, -1:]).argmax(1)])


@torch.no_grad()
def sample_batch(
    model: Decoder,
    indices: Sequence[int],
    sampling: Sampling,
    texts: str | Sequence[str] | None = None,
    part: Ints | None = None,
) -> list[Sample]:
    """The samples with these numbers. Each holds every face of `part`, an ordered mesh, if one is given."""
    drafts = [_Draft(WALKS[model.tokenization](part), index, sampling) for index in indices]
    texts = texts or ""
    texts = [texts] * len(drafts) if isinstance(texts, str) else texts
    active, cache = drafts, None
    while active:
        # Rows stay equally long, so that nothing is padded: all advance by as much as the shortest has ready.
        ready = min(len(draft.unread) for draft in active)
        rows = torch.tensor([draft.unread[:ready] for draft in active])
        logits, cache = model.advance(rows[..., 0], rows[..., 1:], cache, texts)
        scores = finite_scores(logits)
        for draft in active:
            del draft.unread[:ready]
        if waiting := [row for row, draft in enumerate(active) if not draft.unread]:
            allowed = np.stack([active[row].allowed() for row in waiting])
            uniform = np.array([active[row].random.random() for row in waiting])
            for row, token in zip(waiting, choose(scores[waiting], allowed, uniform, sampling).tolist(), strict=True):
                active[row].write(token)
        going = [row for row, draft in enumerate(active) if draft.result is None]
        if 0 < len(going) < len(active):
            cache.batch_select_indices(torch.tensor(going, device=logits.device))
        active = [active[row] for row in going]
    return [draft.result for draft in drafts if draft.result]
