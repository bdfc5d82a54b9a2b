"""`samestep inspect mesh`: what training would see of some 3D models."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from samestep.readers.splits.policy import load
from samestep.tasks.common.inspection import Cell, InspectOptions, inspect, shown, spread
from samestep.tasks.mesh.options import MeshDataOptions, MeshOptions
from samestep.tasks.mesh.reader import MeshReader
from samestep.tasks.mesh.render import render
from samestep.tasks.mesh.store import Meshes
from samestep.tasks.mesh.tokenization.grid import dequantise
from samestep.tasks.mesh.tokenization.walks import encode


@dataclass
class Options(MeshDataOptions, InspectOptions):
    """Show which meshes can be used, how long their token sequences are, and why the others are left out."""

    max_faces: int | None = None  # type: ignore[assignment]
    """Leave out meshes with more triangles, as training does. Default: training's, but --jsonl prints all."""


def main(args: Options) -> None:
    training = args.for_training(MeshOptions)
    splits = load(MeshReader(training, args.limit))
    if args.jsonl and splits.filtered and args.max_faces is None:
        splits.as_read = load(MeshReader(replace(training, max_faces=2**31), args.limit)).as_read

    def lines(meshes: Meshes) -> Iterator[dict[str, Any]]:
        names, marks, areas = map(meshes.column, ("name", "split", "area"))
        for index, name in enumerate(names):
            yield {
                "mesh": name,
                "faces": len(meshes.triangles(index)),
                "tokens": len(encode(meshes.faces(index), args.tokenization)[0]),
                "encoded_faces": int(meshes.face_counts[index]),
                "area": float(f"{areas[index]:.6g}"),
                "text": meshes.text(index),
                "split": marks[index] or None,
            }

    def describe(meshes: Meshes) -> Iterator[str]:
        faces, tokens = np.array([(line["faces"], line["tokens"]) for line in lines(meshes)]).T
        encoded = meshes.face_counts.sum()
        yield f"{np.count_nonzero(meshes.column('text')):,} have a text"
        yield f"faces: {spread(faces)}; tokens: {spread(tokens)}, {tokens.sum():,} in all"
        yield f"{encoded:,} faces remain on the grid, at {tokens.sum() / encoded:.2f} {args.tokenization} tokens each"

    inspect(args, splits, lines, describe, lambda meshes: [_cell(meshes, index) for index in shown(len(meshes))])


def _cell(meshes: Meshes, index: int) -> Cell:
    label = f"{Path(meshes.column('name')[index]).name}\n{meshes.text(index)}"
    return render(dequantise(meshes.faces(index))), label.strip()
