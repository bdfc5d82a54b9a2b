"""The demo's data: boxes, prisms, cones and the like in many proportions, written as a user's folder would be."""

from pathlib import Path

import numpy as np

from samestep.readers.cache import cached
from samestep.readers.mesh.files import write_mesh
from samestep.readers.mesh.triangulation import triangulate
from samestep.tasks.mesh.grid import Floats, Ints
from samestep.utils.csv_output import csv_text
from samestep.utils.files import write_if_changed

# Each shape is a stack of regular polygons: their number of sides, and the radius and height of each.
SHAPES: dict[str, tuple[int, list[tuple[float, float]]]] = {
    "box": (4, [(1, 0), (1, 1)]),
    "pyramid": (4, [(1, 0), (0, 1)]),
    "house": (4, [(1, 0), (1, 0.6), (0, 1)]),
    "diamond": (4, [(0, 0), (1, 0.5), (0, 1)]),
    "cylinder": (8, [(1, 0), (1, 1)]),
    "cone": (8, [(1, 0), (0, 1)]),
}


def primitive(shape: str, height: float = 1.0) -> tuple[Floats, Ints]:
    """Vertices and outward triangles."""
    sides, levels = SHAPES[shape]
    angles = 2 * np.pi * (np.arange(sides) + 0.5) / sides
    rings = [np.stack([radius * np.sin(angles), np.full(sides, y), radius * np.cos(angles)], 1) for radius, y in levels]
    vertices = (np.concatenate(rings) * [1, height, 1]).round(6)
    index = np.arange(len(vertices)).reshape(-1, sides)
    beside = np.roll(index, -1, axis=1)
    walls = np.stack([index[:-1], beside[:-1], beside[1:], index[1:]], -1).reshape(-1, 4)
    faces = triangulate(vertices, [*walls.tolist(), index[0, ::-1].tolist(), index[-1].tolist()])
    corners = vertices[faces]
    return vertices, faces[(corners != np.roll(corners, 1, axis=1)).any(-1).all(-1)]  # a tip has no ring


def write_primitives(folder: Path, count: int) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    rows = []
    for number in range(count):
        shape = list(SHAPES)[number % len(SHAPES)]
        height = float(np.exp(random.uniform(-0.7, 1.5)))
        text = f"{'flat ' if height < 1 else 'tall ' if height > 2.4 else ''}{shape}"
        vertices, faces = primitive(shape, height)
        rows.append((f"{shape}-{number:03}.obj", text))
        write_mesh(folder / rows[-1][0], vertices * [1, 1, random.uniform(0.6, 1)], faces)
    write_if_changed(folder / "metadata.csv", csv_text(["file_name", "text"], rows))
    return folder


def demo_folder() -> Path:
    return cached("demo", "primitives", lambda folder: bool(write_primitives(folder, 360)))
