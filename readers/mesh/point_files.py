"""Point clouds as text, NumPy arrays, PCD and LAS. Each gives its points and what else it holds."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from samestep.readers.mesh.polygon_files import read_ascii
from samestep.readers.tables.delimited import DELIMITERS, split_rows
from samestep.utils.errors import require

Points = tuple[NDArray[np.float64], list[str]]
_MOST_TITLE_LINES = 20


def read_npy(path: Path) -> Points:
    with path.open("rb") as file:
        if file.read(6) != b"\x93NUMPY":  # numpy would take it for a pickle
            raise ValueError("it is not an .npy array")
    try:
        array = np.load(path, allow_pickle=False)
    except ValueError as error:
        cause = "holds pickled objects" if "allow_pickle" in str(error) else "is cut short or damaged"
        raise ValueError(f"it {cause}; save a plain array of shape (points, 3)") from None
    names = list(array.dtype.names or ())
    if {"x", "y", "z"} <= set(names):
        points = np.stack([array[axis].ravel() for axis in "xyz"], axis=1, dtype=np.float64)
        return points, [name for name in names if name not in ("x", "y", "z")]
    array = np.squeeze(array)
    if array.ndim != 2 or min(array.shape) < 3 or array.dtype.kind not in "fiu":
        raise ValueError(f"it holds {array.dtype} of shape {array.shape}; save numbers of shape (points, 3)")
    array = array.T if len(array) < array.shape[1] else array  # PointNet keeps the axes first
    return array[:, :3].astype(np.float64), _further_columns(array.shape[1])


def read_pcd(path: Path) -> Points:
    cloud = require("pypcd4", "pypcd4", "The PCD format").PointCloud.from_path(path)
    names = [name for name in cloud.fields if name.isidentifier()]  # the others are padding
    if not {"x", "y", "z"} <= set(names):
        raise ValueError(f"it has the fields {', '.join(names)}, and not x, y and z")
    points = np.stack([cloud.pc_data[axis].ravel() for axis in "xyz"], axis=1, dtype=np.float64)
    return _complete(points, cloud.metadata.points), [name for name in names if name not in ("x", "y", "z")]


def read_las(path: Path) -> Points:
    if path.suffix.lower() == ".laz":
        require("lazrs", "lazrs", "The LAZ format")
    with require("laspy", "laspy", "The LAS format").open(path) as file:
        stated = file.header.point_count
        # In pieces, so that a damaged header cannot ask for all of the memory.
        pieces = [np.stack([each.x, each.y, each.z], axis=1) for each in file.chunk_iterator(1 << 20)]
    return _complete(np.concatenate([np.empty((0, 3)), *pieces]), stated), ["all but the coordinates"]


def _complete(points: NDArray[np.float64], stated: int) -> NDArray[np.float64]:
    if len(points) < stated:
        raise ValueError(f"it is cut short, with {len(points):,} of its {stated:,} points")
    return points


def read_xyz(path: Path) -> Points:
    """The first three columns, or those that a header calls x, y and z. A title or a count may come first."""
    points: list[list[float]] = []
    columns, others = [0, 1, 2], None
    for number, cells in _rows(read_ascii(path).split("\n")):
        try:
            points.append([float(cells[column].replace(",", ".").replace("\N{MINUS SIGN}", "-")) for column in columns])
            others = _further_columns(len(cells)) if others is None else others
        except (ValueError, IndexError):
            names = [re.sub(r"^[#/%\s]+|\s*[(\[].*", "", cell).lower() for cell in cells if cell not in ("#", "//")]
            if {"x", "y", "z"} <= set(names):
                columns = [names.index(axis) for axis in "xyz"]
                others = [name for name in names if name and name not in ("x", "y", "z")]
            elif cells[0].startswith(("#", "//", "%")):
                continue
            # A line with two numbers is a damaged point, and no title.
            elif points or number > _MOST_TITLE_LINES or sum(map(_is_number, cells)) > 1:
                raise ValueError(
                    f"line {number} is {' '.join(cells)[:60]!r}, but a point needs three numbers"
                ) from None
    if not points:
        raise ValueError("no line holds a point's three numbers")
    return np.array(points), others or []


def _rows(lines: list[str]) -> Iterator[tuple[int, list[str]]]:
    """The delimiter is the first that cuts a line in the middle of the file into three numbers or more."""
    filled = [line for line in lines if re.search(r"\d", line)] or [""]
    for delimiter in DELIMITERS:
        _, cells = next(split_rows([filled[len(filled) // 2]], delimiter), (0, None))
        if cells and len(cells) >= 3 and not any(len(cell.split()) > 1 for cell in cells[:3]):
            return ((number, cells or ['"']) for number, cells in split_rows(lines, delimiter))
    return ((number, line.split()) for number, line in enumerate(lines, 1) if line.strip())


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[\d.,]+(e[-+]?\d+)?", cell.lower()))


def _further_columns(count: int) -> list[str]:
    return [] if count == 3 else ["column 4" if count == 4 else f"columns 4 to {count}"]
