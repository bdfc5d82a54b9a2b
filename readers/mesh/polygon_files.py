"""OBJ, OFF and PLY files as vertices and untriangulated polygons.

trimesh cuts polygons into fans as it reads them, which is wrong for concave ones and cannot be undone. It also refuses
binary PLY that mixes triangles with quads. Each parser here raises ValueError with a reason that a user can act on.
"""

import codecs
import io
import re
import struct
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Polygons = tuple[NDArray[np.float64], list[list[int]]]
_Element = tuple[str, int, dict[str, list[str]]]  # name, count, and each property's types
_PLY_READ = {"vertex": ("x", "y", "z"), "face": ("vertex_index", "vertex_indices")}
_PLY_TYPES = {
    **{"char": "b", "uchar": "B", "short": "h", "ushort": "H", "int": "i", "uint": "I", "float": "f", "double": "d"},
    **{"int8": "b", "uint8": "B", "int16": "h", "uint16": "H", "int32": "i", "uint32": "I"},
    **{"int64": "q", "uint64": "Q", "float32": "f", "float64": "d"},
}
_CUT_SHORT = "it ends before all of its vertices and faces are given"
_TOO_LONG = "it holds more data than its header declares; export it again"


def read_ascii(path: Path) -> str:
    """A text file of which only the ASCII matters, so that no stray byte in a comment or a name makes it unreadable."""
    with path.open("rb") as file:
        is_utf_16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return path.read_text("utf-16" if is_utf_16 else "utf-8-sig", errors="replace").rstrip("\x1a\0")


def _lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The words of each line that has any, without comments, and with continued lines joined."""
    words: list[str] = []
    for number, line in enumerate(read_ascii(path).split("\n"), 1):
        text = line.partition("#")[0].rstrip()
        words += text.removesuffix("\\").split()
        # The name of a material or a folder may end with a backslash too.
        if words and not (text.endswith("\\") and words[0] in ("v", "f")):
            yield number, words
            words = []


def _point(words: list[str]) -> tuple[float, float, float]:
    # Exporters that follow the system's locale write decimal commas.
    x, y, z = (float(word.replace(",", ".")) for word in words[:3])
    return x, y, z


def read_obj(path: Path) -> Polygons:
    vertices, polygons = [], []
    for number, (kind, *words) in _lines(path):
        try:
            if kind == "v":
                vertices.append(_point(words))
            elif kind == "f":
                indices = [int(word.partition("/")[0]) for word in words]
                if len(indices) < 3 or 0 in indices:
                    raise ValueError
                # A negative index counts back from the vertices given so far, not from the file's last.
                polygons.append([index - 1 if index > 0 else len(vertices) + index for index in indices])
        except ValueError:
            needs = "a vertex needs three numbers" if kind == "v" else "a face needs three or more indices, from 1"
            raise ValueError(f"line {number} is {' '.join([kind, *words])[:60]!r}, but {needs}") from None
    return np.array(vertices).reshape(-1, 3), polygons


def read_off(path: Path) -> Polygons:
    lines = _lines(path)
    number, words = next(lines, (1, []))
    # ModelNet's files run the counts into the keyword: OFF490 518 0.
    header = re.fullmatch(r"(?:ST)?C?N?OFF\s*([\d ]*)", " ".join(words))
    if not header:
        raise ValueError("it does not start with OFF and its counts, as text")
    vertices, polygons = [], []
    try:
        number, words = (number, header[1].split()) if header[1] else next(lines)
        vertex_count, face_count = map(int, words[:2])
        for _ in range(vertex_count):
            number, words = next(lines)
            vertices.append(_point(words))
        for _ in range(face_count):
            number, words = next(lines)
            polygons.append([int(words[1 + corner]) for corner in range(int(words[0]))])
    except StopIteration:
        raise ValueError(_CUT_SHORT) from None
    except (ValueError, IndexError):
        raise ValueError(f"line {number} is {' '.join(words)[:60]!r}, which does not fit the header") from None
    # Only edges, of two indices, may follow the faces.
    if any(len(words) > 3 and words[0].isdecimal() for _, words in lines):
        raise ValueError(_TOO_LONG)
    return np.array(vertices).reshape(-1, 3), polygons


def _split_ply(data: bytes) -> tuple[str, list[_Element], bytes]:
    """The format, the elements that the header declares, and the body."""
    parts = re.split(rb"[\r\n]end_header[ \t]*(?:\r\n?|\n)", data.removeprefix(b"\xef\xbb\xbf"), maxsplit=1)
    header = [words for line in parts[0].splitlines() if (words := line.decode("latin-1").split())]
    formats = [words[1] for words in header if words[0] == "format" and len(words) > 1]
    if len(parts) < 2 or not formats or header[0][0].lower() != "ply":
        raise ValueError("it has no complete PLY header")
    elements: list[_Element] = []
    for kind, *words in header:
        line = repr(" ".join([kind, *words])[:60])
        if kind == "element":
            if len(words) < 2 or not re.fullmatch(r"\+?[0-9]{1,18}", words[1]):
                raise ValueError(f"its header has {line}, but an element needs a name and a count")
            elements.append((words[0], int(words[1]), {}))
        elif kind == "property":
            types = [_PLY_TYPES.get(name, "") for name in words[:-1] if name != "list"]
            if not (elements and len(types) in (1, 2) and all(types)):
                raise ValueError(f"its header has {line}, but a property needs an element, a known type and a name")
            elements[-1][2][words[-1]] = types
    return formats[0], elements, parts[1]


def unread_properties(path: Path) -> list[str]:
    """What else a readable PLY file says of its vertices and faces, such as their colours."""
    if path.suffix.lower() != ".ply":
        return []
    elements = [element for element in _split_ply(path.read_bytes())[1] if element[1] and element[0] in _PLY_READ]
    return list(dict.fromkeys(key for name, _, keys in elements for key in keys if key not in _PLY_READ[name]))


def read_ply(path: Path, points: bool = False) -> Polygons:
    """The vertices of a file without faces are read only if `points` are wanted."""
    form, elements, data = _split_ply(path.read_bytes())
    if any(name == "tristrips" and count for name, count, _ in elements):
        raise ValueError("it holds triangle strips; export it with plain faces")
    if not points and not any(name == "face" and count for name, count, _ in elements):
        # Scans are large, and there is no need to read one to refuse it.
        return np.zeros((int(any(name == "vertex" and count for name, count, _ in elements)), 3)), []

    body = _PlyBody(data, form, sum(count for _, count, properties in elements if properties))
    vertices, polygons = np.zeros((0, 3)), []
    for name, count, properties in elements:
        columns = body.columns(properties, count) if count and properties else None
        if columns and name == "vertex":
            if any(len(properties.get(axis, ())) != 1 for axis in "xyz"):
                raise ValueError("its vertices lack one of the properties x, y and z")
            vertices = np.concatenate([vertices, np.hstack([columns[axis] for axis in "xyz"])])
        elif columns and name == "face":
            rows = next((columns[key] for key in _PLY_READ[name] if key in columns), None)
            if rows is None:
                raise ValueError("its faces lack the property vertex_indices")
            polygons += [list(map(_whole, row)) for row in (rows.tolist() if isinstance(rows, np.ndarray) else rows)]
    if body.has_more():
        raise ValueError(_TOO_LONG)
    return vertices, polygons


def _whole(number: float) -> int:
    if not (0 <= number < 2**31 and number == int(number)):
        raise ValueError(f"it has {number:g} as a vertex's index or a list's length")
    return int(number)


def _number(word: bytes) -> float:
    try:
        return float(word.replace(b",", b"."))
    except ValueError:
        raise ValueError(f"it has {word[:20].decode('latin-1')!r} where its header declares a number") from None


class _PlyBody:
    """Text with one line for each row is read by line, since MeshLab writes more values than its header declares."""

    def __init__(self, body: bytes, form: str, rows: int) -> None:
        self.is_text, self.endian = form == "ascii", ">" if "big" in form else "<"
        self.binary = io.BytesIO(b"" if self.is_text else body)
        lines = [line for line in body.rstrip(b"\x1a\0").splitlines() if line.strip()] if self.is_text else []
        self.by_line, self.lines = len(lines) == rows, iter(lines)
        self.words: Iterator[bytes] = (word for line in self.lines for word in line.split())

    def columns(self, properties: dict[str, list[str]], count: int) -> dict[str, Any]:
        """Each property's values in each row. Binary rows that all have the first one's layout are read at once."""
        start = self.binary.tell()
        first = self.row(properties)
        if not self.is_text:
            fields: list[tuple[str, str, int]] = []
            for key, (*counter, kind) in properties.items():
                fields += [(f"{key} count", self.endian + each, 1) for each in counter]
                fields.append((key, self.endian + kind, len(first[key])))
            layout, data = np.dtype([(key, kind, (size,)) for key, kind, size in fields]), self.binary.getbuffer()
            if len(data) - start >= count * layout.itemsize:
                table = np.frombuffer(data, layout, count, start)
                if all((table[key] == table[key][0]).all() for key, _, _ in fields if key not in properties):
                    self.binary.seek(start + table.nbytes)
                    return {key: table[key] for key in properties}
        rows = [first, *(self.row(properties) for _ in range(count - 1))]
        return {key: [row[key] for row in rows] for key in properties}

    def row(self, properties: dict[str, list[str]]) -> dict[str, list[Any]]:
        if self.by_line:
            self.words = iter(next(self.lines).split())
        return {
            key: self._take(types[-1], _whole(self._take(types[0], 1)[0]) if len(types) == 2 else 1)
            for key, types in properties.items()
        }

    def has_more(self) -> bool:
        more_numbers = not self.by_line and re.match(rb"-?\d", next(self.words, b""))
        return bool(more_numbers or self.binary.read().strip(b"\0\x1a\r\n "))

    def _take(self, kind: str, count: int) -> list[Any]:
        if self.is_text:
            values = list(map(_number, islice(self.words, count)))
        else:
            layout = struct.Struct(f"{self.endian}{count}{kind}")
            data = self.binary.read(layout.size)
            values = list(layout.unpack(data)) if len(data) == layout.size else []
        if len(values) < count:
            raise ValueError("a line has fewer values than its header declares" if self.by_line else _CUT_SHORT)
        return values
