"""One 3D file to its triangles, [faces, 3 corners, 3], and back."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samestep.readers.mesh.gltf import glb_bytes, gltf_bytes
from samestep.readers.mesh.point_files import read_las, read_npy, read_pcd, read_xyz
from samestep.readers.mesh.polygon_files import Polygons, read_obj, read_off, read_ply, unread_properties
from samestep.readers.mesh.triangulation import triangulate
from samestep.utils.errors import BadExample, UserError, require
from samestep.utils.files import replacing_file

Triangles = NDArray[np.float64]
SUFFIXES = (".obj", ".ply", ".stl", ".off", ".glb", ".gltf")
_CLOUD_READERS = {".npy": read_npy, ".pcd": read_pcd, ".las": read_las, ".laz": read_las}
CLOUD_SUFFIXES = (".xyz", ".xyzn", ".xyzrgb", ".pts", ".asc", ".txt", ".csv", *_CLOUD_READERS)
SHAPE_FORMATS = "PLY, XYZ, NPY, PCD, LAS, LAZ, OBJ, STL, OFF, GLB or glTF"


class TooManyFaces(BadExample):
    """A valid mesh that the run was told to leave out."""


def read_mesh(path: Path, max_faces: int | None = None) -> Triangles:
    """A file's whole surface, with its scene's transforms applied and nothing cleaned up."""
    with _reading(str(path)):
        _check_file(path, SUFFIXES, "an OBJ, PLY, STL, OFF, GLB or glTF file")
        return _surface(str(path), *_read_polygons(path, False), max_faces)


def read_shape(path: Path) -> tuple[NDArray[np.float64], list[str]]:
    """A mesh's triangles, or the [points, 3] of a file without faces. Then the names of what else it holds."""
    with _reading(str(path)):
        _check_file(path, SUFFIXES + CLOUD_SUFFIXES, f"a {SHAPE_FORMATS} file")
        if path.suffix.lower() in CLOUD_SUFFIXES:
            return _CLOUD_READERS.get(path.suffix.lower(), read_xyz)(path)
        vertices, polygons = _read_polygons(path, True)
        return _surface(str(path), vertices, polygons, None) if polygons else vertices, unread_properties(path)


def _check_file(path: Path, suffixes: tuple[str, ...], kinds: str) -> None:
    if not path.is_file():
        raise ValueError("there is no such file")
    if path.suffix.lower() not in suffixes:
        raise BadExample(str(path), f"is not {kinds}; convert it to one of those")
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise ValueError("the file is empty")
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer; run git lfs pull")
    if start.startswith((b"PK\3\4", b"\x1f\x8b\x08")):
        raise ValueError("it is a zip or gzip archive; unpack it")


def _read_polygons(path: Path, points: bool) -> Polygons:
    suffix = path.suffix.lower()
    if suffix == ".ply":
        return read_ply(path, points)
    if suffix == ".glb":
        return _read_scene(glb_bytes(path), suffix)
    if suffix == ".gltf":
        data, buffers = gltf_bytes(path)
        return _read_scene(data, suffix, buffers)
    return {".obj": read_obj, ".off": read_off, ".stl": _read_stl}[suffix](path)


def read_archive(
    path: Path, allow_pickle: bool, max_faces: int | None = None
) -> Iterator[tuple[str, Triangles | BadExample]]:
    """The named meshes of an .npz file: MeshXL's pickled list, or one mesh as the arrays `vertices` and `faces`."""
    try:
        with _reading(str(path)), path.open("rb") as file:
            if file.read(2) != b"PK":  # numpy would unpickle such a file outright
                raise ValueError("it is not an .npz archive")
            file.seek(0)
            with np.load(file, allow_pickle=allow_pickle) as archive:
                try:
                    single = "arr_0" not in archive
                    entries = [dict(archive)] if single else archive["arr_0"].reshape(-1).tolist()
                except ValueError as error:
                    if "allow_pickle" not in str(error):
                        raise
                    raise UserError(
                        f"{path} holds pickled objects, and loading those can run any code. "
                        "If you trust the file, add --allow_pickle."
                    ) from None
    except BadExample as bad:
        yield str(path), bad
        return
    for index, entry in enumerate(entries):
        name = str(path) if single else f"{path}[{index}]"
        try:
            with _reading(name):
                if not isinstance(entry, dict) or not {"vertices", "faces"} <= entry.keys():
                    raise ValueError("it needs both 'vertices' and 'faces'")
                polygons = [list(map(int, face)) for face in entry["faces"]]
                mesh = _surface(name, np.asarray(entry["vertices"], np.float64), polygons, max_faces)
        except BadExample as bad:
            yield name, bad
        else:
            yield name, mesh


def write_mesh(path: Path, vertices: NDArray[np.float64], faces: NDArray[np.int64]) -> None:
    """Write the format that the suffix names."""
    with replacing_file(path) as temporary:
        if path.suffix == ".obj":
            lines = [f"v {x!r} {y!r} {z!r}\n" for x, y, z in vertices.tolist()]
            temporary.write_text("".join(lines + [f"f {a} {b} {c}\n" for a, b, c in (faces + 1).tolist()]))
        else:
            mesh = need_trimesh(path.suffix).Trimesh(vertices, faces, process=False)
            temporary.write_bytes(mesh.export(file_type=path.suffix[1:]))


def need_trimesh(suffix: str) -> Any:
    trimesh = require("trimesh", "trimesh", f"The {suffix[1:].upper()} format")
    logging.getLogger("trimesh").setLevel(logging.CRITICAL)
    return trimesh


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):  # a vertex that is not finite gets a reason of its own
            yield
    except UserError:
        raise
    except Exception as error:  # parsers fail on damaged files in every way there is
        cause = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise BadExample(name, f"cannot be read: {cause[:200]}") from None


def _surface(name: str, vertices: NDArray[np.float64], polygons: list[list[int]], max_faces: int | None) -> Triangles:
    polygons = [polygon for polygon in polygons if len(polygon) >= 3]
    if not polygons:
        raise BadExample(name, "has no faces: it is a point cloud or lines" if len(vertices) else "holds no mesh")
    if vertices.ndim != 2 or vertices.shape[1] != 3:
        raise ValueError(f"its vertices have the shape {vertices.shape}, not (n, 3)")
    corners = np.array([index for polygon in polygons for index in polygon])
    if corners.min() < 0 or corners.max() >= len(vertices):
        raise ValueError(f"a face uses a vertex that is not among its {len(vertices):,}")
    if not np.isfinite(vertices[corners]).all():
        raise ValueError("a vertex is NaN or infinite")
    count = len(corners) - 2 * len(polygons)
    if max_faces is not None and count > max_faces:
        raise TooManyFaces(name, f"has {count:,} faces, over --max_faces {max_faces}")
    return vertices[triangulate(vertices, polygons)]


def _read_stl(path: Path) -> Polygons:
    data = path.read_bytes()
    size = 84 + 50 * int.from_bytes(data[80:84], "little")
    if size <= len(data):  # binary, whatever its first word; some writers pad the end
        return _read_scene(data[:size], ".stl")
    if b"endsolid" not in data.lower():
        raise ValueError("it is cut short, or is not STL")
    return _read_scene(b"\n".join(data.decode("ascii", "ignore").encode().splitlines()), ".stl")


def _read_scene(data: bytes, suffix: str, buffers: dict[str, bytes] | None = None) -> Polygons:
    scene = need_trimesh(suffix).load_scene(
        io.BytesIO(data), suffix[1:], resolver=buffers, process=False, skip_materials=True
    )
    vertices, polygons = np.zeros((0, 3)), []
    for node in scene.graph.nodes_geometry:
        transform, name = scene.graph[node]
        part = scene.geometry[name]
        faces = np.asarray(getattr(part, "faces", ()), np.int64).reshape(-1, 3)
        if faces.size and faces.max() >= len(part.vertices):
            raise ValueError(f"a face uses a vertex that is not among its {len(part.vertices):,}")
        # A mirroring transform would turn the surface inside out.
        polygons += (len(vertices) + (faces[:, ::-1] if np.linalg.det(transform[:3, :3]) < 0 else faces)).tolist()
        vertices = np.concatenate([vertices, part.vertices @ transform[:3, :3].T + transform[:3, 3]])
    return vertices, polygons
