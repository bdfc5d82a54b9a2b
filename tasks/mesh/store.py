"""Meshes are read, normalised, quantised, welded and ordered once, into a memory-mapped Arrow file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray
from tqdm import tqdm

from samestep.readers.io.cache import cached, file_stamp
from samestep.readers.io.mapping import map_table
from samestep.readers.io.paths import printable
from samestep.readers.io.versions import read_version, version_of
from samestep.readers.mesh.files import TooManyFaces
from samestep.readers.mesh.gltf import buffer_files
from samestep.readers.mesh.polygon_files import unread_properties
from samestep.readers.mesh.sources import MeshFile
from samestep.tasks.mesh.options import MeshDataOptions
from samestep.tasks.mesh.tokenization.grid import Floats, Ints, areas, bounds, normalise, to_grid, weld
from samestep.utils.errors import BadExample, require

_SCHEMA = pa.schema(
    {
        "name": pa.string(),
        "text": pa.string(),
        "split": pa.string(),
        "problem": pa.string(),
        "too_large": pa.bool_(),
        "id": pa.uint64(),  # of the mesh on the grid
        "content": pa.uint64(),  # of all that training sees of it
        "face_count": pa.int64(),
        "simplified": pa.bool_(),
        "unread": pa.string(),  # the names of a PLY file's other properties
        "area": pa.float64(),  # in the file's own units
        "faces": pa.list_(pa.int32()),
        "triangles": pa.list_(pa.float32()),  # normalised but not quantised, for augmentation
    }
)


@dataclass(frozen=True, eq=False)
class Meshes:
    """Some rows of a cache file. Small enough to send to a loader's workers."""

    path: Path
    rows: Ints

    def __len__(self) -> int:
        return len(self.rows)

    def faces(self, index: int) -> Ints:
        return np.array(self._cell("faces", index).values, np.int64).reshape(-1, 3)

    def triangles(self, index: int) -> Floats:
        return np.array(self._cell("triangles", index).values, np.float64).reshape(-1, 3, 3)

    def text(self, index: int) -> str:
        return str(self._cell("text", index).as_py())

    def column(self, name: str) -> NDArray[Any]:
        return np.asarray(_table(self.path)[name].take(self.rows).to_numpy())

    def select(self, mask: NDArray[np.bool_]) -> "Meshes":
        return Meshes(self.path, self.rows[mask])

    @cached_property
    def face_counts(self) -> Ints:
        return self.column("face_count")

    @property
    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.column("content").tobytes())

    def _cell(self, name: str, index: int) -> Any:
        return _table(self.path)[name][int(self.rows[index])]


def prepare(files: Sequence[MeshFile], args: MeshDataOptions) -> tuple[Meshes, list[BadExample]]:
    """The usable meshes of these files, and why each of the others is not."""

    def write(folder: Path) -> None:
        rows = _rows(files, versions, args)
        with pa.ipc.new_file(str(folder / "meshes.arrow"), _SCHEMA) as writer:
            while batch := list(islice(rows, 1024)):
                writer.write_batch(pa.RecordBatch.from_pylist(batch, _SCHEMA))

    versions = [version_of(file.path) for file in files]
    stamps = [(file, *map(file_stamp, [file.path, *buffer_files(file.path)])) for file in files]
    key = stamps, args.max_faces, args.allow_pickle, args.simplify
    path = cached("meshes", key, write) / "meshes.arrow"
    table = _table(path)
    usable = table["problem"].is_null().to_numpy()
    problems = table.select(["name", "problem", "too_large"]).filter(~usable).to_pylist()
    bad = [(TooManyFaces if row["too_large"] else BadExample)(row["name"], row["problem"]) for row in problems]
    return Meshes(path, np.flatnonzero(usable)), bad


@lru_cache(maxsize=8)
def _table(path: Path) -> pa.Table:
    return map_table(path)


def _rows(files: Sequence[MeshFile], versions: Sequence[int], args: MeshDataOptions) -> Iterator[dict[str, Any]]:
    def meshes_in(file: MeshFile) -> list[tuple[str, Floats | BadExample]]:
        return list(file.read(None if args.simplify else args.max_faces, args.allow_pickle))

    shown = tqdm(files, "Reading meshes", unit="file", delay=2, leave=False, disable=None)
    for file, version in zip(shown, versions, strict=True):
        # The cache keeps faults too, so none may come from a moment when the file was away.
        for name, read in read_version(file.path, version, partial(meshes_in, file)):
            mesh = _simplified(name, read, args.max_faces)  # without --simplify, none is over the limit
            row = {"name": printable(name), "text": printable(file.text), "split": file.split or ""}
            if isinstance(mesh, BadExample):
                yield {**row, "problem": printable(mesh.reason), "too_large": isinstance(mesh, TooManyFaces)}
            elif not len(faces := to_grid(mesh)):
                yield {**row, "problem": "has no face left once its vertices are put on the grid"}
            else:
                triangles = normalise(mesh).astype(np.float32)
                yield {
                    **row,
                    "id": xxhash.xxh3_64_intdigest(faces.tobytes()),
                    "content": xxhash.xxh3_64_intdigest(triangles.tobytes() + row["text"].encode()),
                    "face_count": len(faces),
                    "simplified": mesh is not read,
                    "unread": printable(", ".join(unread_properties(file.path))),
                    "area": _area(mesh),
                    "faces": faces.astype(np.int32).ravel(),
                    "triangles": triangles.ravel(),
                }


def _area(mesh: Floats) -> float:
    """Measured in -1..1, so that nothing overflows but the result, which is then infinite."""
    _, radius = bounds(mesh)
    return float(areas(normalise(mesh)).sum()) * radius * radius


def _simplified(name: str, mesh: Floats | BadExample, max_faces: int) -> Floats | BadExample:
    if isinstance(mesh, BadExample) or len(mesh) <= max_faces:
        return mesh
    if 0 < len(fewer := simplify(mesh, max_faces)) <= max_faces:
        return fewer
    return TooManyFaces(name, f"has {len(mesh):,} faces, and --simplify cannot bring it to --max_faces {max_faces}")


def simplify(triangles: Floats, max_faces: int) -> Floats:
    """Quadric decimation, in the same units and place. More faces remain where no edge collapses without a fold."""
    centre, radius = bounds(triangles)
    # The library's thresholds are absolute, and it takes an edge that is not welded for a border.
    vertices, faces = weld((triangles - centre) / radius)
    library = require("fast_simplification", "fast-simplification", "--simplify")
    for aggression in (3, 7, 10):  # a low one keeps the shape best, but may stop short
        if len(faces) > max_faces:
            vertices, faces = library.simplify(vertices, faces, target_count=max_faces, agg=aggression)
    return vertices[faces] * radius + centre
