"""Procedural shapes: the demo's boxes, cones and the like, written as a user's folder would be, and random ones."""

from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from samestep.readers.io.cache import cached
from samestep.readers.mesh.files import write_mesh
from samestep.readers.mesh.triangulation import triangulate
from samestep.tasks.mesh.tokenization.grid import Floats, Ints
from samestep.utils.files import write_if_changed
from samestep.utils.text.csv_output import csv_text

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
    return _loft(np.array(rings) * [1, height, 1])


def _loft(rings: Floats, capped: bool = True) -> tuple[Floats, Ints]:
    """The surface through [rings, sides, 3], from the bottom up."""
    vertices = rings.reshape(-1, 3).round(6)
    index = np.arange(len(vertices)).reshape(len(rings), -1)
    beside = np.roll(index, -1, axis=1)
    walls = np.stack([index[:-1], beside[:-1], beside[1:], index[1:]], -1).reshape(-1, 4)
    caps = [index[0, ::-1].tolist(), index[-1].tolist()] if capped else []
    faces = triangulate(vertices, [*walls.tolist(), *caps])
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


def random_shape(random: np.random.Generator, max_faces: int) -> Floats:
    """The triangles of a shape that no one has seen: a few low-poly parts, or a dense smooth body, as a scan is."""
    if random.random() < 0.35:
        return _smooth_body(random)
    parts: list[Floats] = []
    for _ in range(random.integers(1, 5)):
        part = _stack(random) * np.exp(random.uniform(-1.6, 0, 3))
        turned = (
            Rotation.random(rng=random).as_matrix() if random.random() < 0.2 else np.roll(np.eye(3), _axis(random), 0)
        )
        if not parts or sum(map(len, [*parts, part])) <= max_faces:
            parts.append(part @ turned + random.uniform(-0.6, 0.6, 3))
    return np.concatenate(parts)


def _axis(random: np.random.Generator) -> int:
    return int(random.choice([0, 0, 1, 2]))


def _stack(random: np.random.Generator) -> Floats:
    """One outline at several sizes and heights: prisms, steps, roofs and cups. The outline may be concave."""
    sides = int(random.choice([3, 4, 4, 4, 5, 6, 8, 10, 12]))
    angles = 2 * np.pi * (np.arange(sides) + 0.5) / sides
    radii = random.uniform(0.4, 1, sides) if sides > 4 and random.random() < 0.4 else np.ones(sides)
    levels = [(random.uniform(0.5, 1), -1.0)]
    for _ in range(random.integers(1, 5)):
        radius, y = levels[-1]
        if random.random() < 0.3 and len(levels) > 1:
            levels.append((radius := radius * random.uniform(0.4, 0.85), y))
        levels.append((radius if random.random() < 0.5 else random.uniform(0.3, 1), y + random.uniform(0.2, 1)))
    if random.random() < 0.2:
        levels[-1] = (0, levels[-1][1])
    outline = np.stack([radii * np.sin(angles), np.zeros(sides), radii * np.cos(angles)], 1)
    vertices, faces = _loft(np.array([outline * radius + [0, y, 0] for radius, y in levels]))
    return vertices[faces]


def _smooth_body(random: np.random.Generator) -> Floats:
    """A superellipsoid or a ring, bent by a few waves."""
    around, up = np.meshgrid(np.linspace(0, 2 * np.pi, 40, endpoint=False), np.linspace(-1, 1, 25))
    is_ring, power = random.random() < 0.2, random.uniform(0.4, 1.2)
    up = up * (np.pi if is_ring else np.pi / 2)
    radius, y = (np.sign(wave) * np.abs(wave) ** power for wave in (np.cos(up).round(12), np.sin(up).round(12)))
    radius = radius + (random.uniform(1.5, 4) if is_ring else 0)
    rings = np.stack([radius * np.sin(around), y, radius * np.cos(around)], -1)
    rings = rings / np.abs(rings).max()
    if not is_ring:
        bumps = np.sin(rings @ random.normal(0, 2.5, (3, 6)) + random.uniform(0, 7, 6)).mean(-1, keepdims=True)
        rings = rings * np.exp(random.uniform(0, 1.2) * bumps)
    rings = rings + 0.15 * np.sin(rings @ random.normal(0, 1.2, (3, 3)) + random.uniform(0, 7, 3))
    vertices, faces = _loft(rings * np.exp(random.uniform(-0.9, 0, 3)), capped=False)
    return np.asarray(vertices[faces] @ Rotation.random(rng=random).as_matrix())
