"""Examples, and batches made by sequence packing."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from samestep.tasks.mesh.augment import augment
from samestep.tasks.mesh.options import AugmentationOptions, Tokenization
from samestep.tasks.mesh.store import Meshes
from samestep.tasks.mesh.tokenization.grid import Ints, to_grid
from samestep.tasks.mesh.tokenization.walks import PAD, encode

IGNORED = -100
# Matrix kernels are chosen, and on a CPU built, for each new shape. A little padding makes the shapes repeat.
_ROW_MULTIPLE = 64
_PADDING = {"tokens": PAD, "targets": IGNORED, "allowed": True}  # and 0 in the other arrays


class Example(NamedTuple):
    tokens: Ints  # from BOS to EOS
    context: Ints  # [tokens - 1, the walk's context]
    faces: int
    text: str


class MeshDataset(Dataset[Example]):
    def __init__(self, meshes: Meshes, tokenization: Tokenization, augment: AugmentationOptions | None = None) -> None:
        self.meshes, self.tokenization, self.augment = meshes, tokenization, augment
        self.fingerprint, self.lengths = meshes.fingerprint, meshes.face_counts

    def __len__(self) -> int:
        return len(self.meshes)

    def __getitem__(self, index: int) -> Example:
        faces, text = self.meshes.faces(index), self.meshes.text(index)
        if self.augment:
            triangles = self.meshes.triangles(index)
            changed = augment(triangles, self.augment)
            if changed is not triangles and len(on_grid := to_grid(changed)):  # a sliver may vanish
                faces = on_grid
            if random.random() < self.augment.text_dropout:
                text = ""
        return Example(*encode(faces, self.tokenization), len(faces), text)


@dataclass(frozen=True)
class Packer:
    """Packs a batch's meshes into one row, each after `prefix` positions for its text."""

    prefix: int = 0
    tokenizer: Any = None

    def __call__(self, examples: Sequence[Example]) -> dict[str, Any]:
        meshes = [
            {"tokens": each.tokens[:-1], "targets": each.tokens[1:], "context": each.context} for each in examples
        ]
        batch = pack_row(meshes, sum(example.faces for example in examples), self.prefix)
        if self.prefix:
            batch["text"] = self.tokenizer([example.text for example in examples])
        return batch


def pack_row(meshes: Sequence[dict[str, NDArray[Any]]], faces: int, prefix: int = 0) -> dict[str, Any]:
    """Join each mesh's arrays, which have a row for each of its `targets`, with `prefix` free positions before each."""
    lengths = [prefix + len(mesh["targets"]) for mesh in meshes]
    *starts, end = np.cumsum([0, *lengths]).tolist()
    padding = -end % _ROW_MULTIPLE  # attends only to itself, and has no targets
    row = {"positions": np.zeros(end + padding, np.int64)}
    for name, values in meshes[0].items():
        row[name] = np.full((end + padding, *values.shape[1:]), _PADDING.get(name, 0), values.dtype)
    for mesh, start, length in zip(meshes, starts, lengths, strict=True):
        row["positions"][start : start + length] = np.arange(length)
        for name, values in mesh.items():
            row[name][start + prefix : start + length] = values
    if prefix:
        row["prefix_places"] = np.add.outer(starts, np.arange(prefix)).ravel()
    return {
        **{name: torch.from_numpy(values) for name, values in row.items()},
        "lengths": [*lengths, padding] if padding else lengths,
        "token_count": int((row["targets"] != IGNORED).sum()),
        "face_count": faces,
    }
