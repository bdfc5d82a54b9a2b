"""Examples, and batches made by sequence packing."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils.data import Dataset

from samestep.tasks.mesh.augment import TURNS, stretch, turn
from samestep.tasks.mesh.options import MeshOptions
from samestep.tasks.mesh.store import Meshes
from samestep.tasks.mesh.tokenization.grid import Ints, to_grid
from samestep.tasks.mesh.tokenization.walks import PAD, Encoding, encode

IGNORED = -100
# Matrix kernels are chosen, and on a CPU built, for each new shape. A little filler makes the shapes repeat.
ROW_MULTIPLE = 64


class Example(NamedTuple):
    tokens: Ints  # from BOS to EOS
    context: Ints  # [tokens - 1, the walk's context]
    faces: int
    text: str


def fingerprint(meshes: Meshes) -> str:
    return xxhash.xxh3_128_hexdigest(meshes.column("content").tobytes())


class MeshDataset(Dataset[Example]):
    def __init__(self, meshes: Meshes, encoding: Encoding, augment: MeshOptions | None = None) -> None:
        self.meshes, self.encoding, self.augment = meshes, encoding, augment
        self.fingerprint = fingerprint(meshes)
        self.lengths = meshes.face_counts

    def __len__(self) -> int:
        return len(self.meshes)

    def __getitem__(self, index: int) -> Example:
        faces, text = self.meshes.faces(index), self.meshes.text(index)
        if args := self.augment:
            way, stretched = random.randrange(TURNS) if args.turn else 0, random.random() < args.stretch
            if way or stretched:
                triangles = turn(self.meshes.triangles(index), way)
                changed = to_grid(stretch(triangles) if stretched else triangles)
                faces = changed if len(changed) else faces  # a sliver may vanish
            text = "" if random.random() < args.text_dropout else text
        return Example(*encode(faces, self.encoding), len(faces), text)


@dataclass(frozen=True)
class Packer:
    """Packs a batch's meshes into one row, each after `prefix` positions for its text."""

    prefix: int = 0
    tokenizer: Any = None

    def __call__(self, examples: Sequence[Example]) -> dict[str, Any]:
        lengths = [self.prefix + len(example.context) for example in examples]
        starts = np.cumsum([0, *lengths])
        filler = int(-starts[-1] % ROW_MULTIPLE)  # attends only to itself, and has no targets
        size = starts[-1] + filler
        tokens, targets, positions = np.full(size, PAD), np.full(size, IGNORED), np.zeros(size, np.int64)
        context = np.zeros((size, examples[0].context.shape[1]), np.int64)
        for example, start, length in zip(examples, starts, lengths, strict=False):
            span = slice(start + self.prefix, start + length)
            tokens[span], targets[span], context[span] = example.tokens[:-1], example.tokens[1:], example.context
            positions[start : start + length] = np.arange(length)
        arrays = {"tokens": tokens, "targets": targets, "positions": positions, "context": context}
        batch: dict[str, Any] = {name: torch.from_numpy(array) for name, array in arrays.items()}
        batch["lengths"] = [*lengths, filler] if filler else lengths
        batch["token_count"] = sum(len(example.context) for example in examples)
        batch["face_count"] = sum(example.faces for example in examples)
        if self.prefix:
            batch["prefix_places"] = torch.from_numpy((starts[:-1, None] + np.arange(self.prefix)).ravel())
            batch["text"] = self.tokenizer([example.text for example in examples])
        return batch
