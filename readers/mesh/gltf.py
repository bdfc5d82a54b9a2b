"""glTF and GLB files, checked for what trimesh would misread, with the buffers that lie beside them."""

import json
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from samestep.readers.io.paths import resolve_path
from samestep.readers.mesh.polygon_files import read_ascii

_COMPRESSIONS = {"KHR_draco_mesh_compression", "EXT_meshopt_compression", "KHR_meshopt_compression"}
_TRIANGLE_FAN = 6
_OLD = "it is glTF 1; export it as glTF 2"


def glb_bytes(path: Path) -> bytes:
    data = path.read_bytes()
    if data[:5] == b"glTF\1":
        raise ValueError(_OLD)
    if data[:4] != b"glTF" or len(data) < max(20, int.from_bytes(data[8:12], "little")):
        raise ValueError("it is cut short, or is not GLB")
    _check(json.loads(data[20 : 20 + int.from_bytes(data[12:16], "little")]))
    return data


def gltf_bytes(path: Path) -> tuple[bytes, dict[str, bytes]]:
    """The file in UTF-8, and its external buffers by their URIs. Nothing is downloaded, and no texture is needed."""
    header = _header(path)
    _check(header)
    buffers = {}
    for uri, (file, size) in _external_buffers(path, header).items():
        if urlsplit(uri).netloc:
            raise ValueError(f"its buffer {uri} is not a local file; export it with its buffers")
        if not file.is_file():
            raise ValueError(f"its buffer {file.name} is missing; put that at {file}")
        buffers[uri] = file.read_bytes()
        if len(buffers[uri]) < size:
            raise ValueError(f"its buffer {file.name} is cut short, or is a Git LFS pointer")
    return json.dumps(header).encode(), buffers


def buffer_files(path: Path) -> list[Path]:
    """The other files that a mesh depends on. A damaged file has none: reading it gives the reason."""
    if path.suffix.lower() != ".gltf":
        return []
    try:
        return [file for file, _ in _external_buffers(path, _header(path)).values()]
    except Exception:
        return []


def _header(path: Path) -> dict[str, Any]:
    try:
        header = json.loads(read_ascii(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"it is cut short, or is not glTF (line {error.lineno}: {error.msg})") from None
    if not isinstance(header, dict):
        raise ValueError("it is JSON, but not glTF")
    return header


def _external_buffers(path: Path, header: dict[str, Any]) -> dict[str, tuple[Path, int]]:
    """Exporters differ in whether they write a space in a name as %20."""
    found = {}
    for buffer in header.get("buffers", ()):
        if not (uri := buffer["uri"]).startswith("data:"):
            files = [resolve_path(path.parent, name) for name in (unquote(uri), uri)]
            found[uri] = next(filter(Path.is_file, files), files[0]), buffer.get("byteLength", 0)
    return found


def _check(header: dict[str, Any]) -> None:
    if str(header.get("asset", {}).get("version", "2")).startswith("1") or isinstance(header.get("meshes"), dict):
        raise ValueError(_OLD)
    # trimesh would give such a file's faces with every vertex at zero.
    if packed := _COMPRESSIONS.intersection(header.get("extensionsRequired", ())):
        raise ValueError(f"it is compressed with {packed.pop()}; export it without compression")
    # trimesh would drop such a part silently.
    parts = [part for mesh in header.get("meshes", ()) for part in mesh["primitives"]]
    if any(part.get("mode") == _TRIANGLE_FAN for part in parts):
        raise ValueError("it holds triangle fans; export it with plain triangles")
    # trimesh would leave out the values that a sparse accessor replaces.
    positions = [part["attributes"]["POSITION"] for part in parts if "POSITION" in part["attributes"]]
    if any("sparse" in header["accessors"][index] for index in positions):
        raise ValueError("its vertices are in a sparse accessor; export it without those")
