"""Images of meshes, from a small z-buffer in numpy: no display or GPU is needed."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from samestep.tasks.mesh.tokenization.grid import Floats, Ints, bounds, dequantise
from samestep.utils.sheets import contact_sheet

_FRONT, _BACK = np.array([120, 170, 235]), np.array([235, 175, 120])
_LIGHT = np.array([-0.35, 0.7, 0.62])
_EYE = np.array([0.55, 0.48, 0.85])


def _project(places: Floats, side: int, frame: Floats | None) -> tuple[Floats, Floats]:
    """[..., 3] as the eye sees them, and in pixels. The image holds them, and the places in `frame` too."""
    right = np.cross([0, 1, 0], _EYE)
    camera = np.stack([right, np.cross(_EYE, right), _EYE])
    camera = (camera / np.linalg.norm(camera, axis=1, keepdims=True)).T
    seen = places @ camera
    held = (
        seen.reshape(-1, 3) if frame is None else np.concatenate([seen.reshape(-1, 3), frame.reshape(-1, 3) @ camera])
    )
    low, high = held.min(0), held.max(0)
    return seen, (seen - (low + high) / 2) * [1, -1, 1] * (0.92 * side / ((high - low)[:2].max() or 1)) + side / 2


def render(triangles: Floats, size: int = 160, frame: Floats | None = None) -> Image.Image:
    """A view from above one corner, with y up. The backs of faces are orange, so that holes and wrong winding show."""
    side = 2 * size  # drawn large and shrunk, for smooth edges
    seen, screen = _project(triangles, side, frame)
    normals = np.cross(seen[:, 1] - seen[:, 0], seen[:, 2] - seen[:, 0])

    colours, depths = np.full((side, side, 3), 255.0), np.full((side, side), -np.inf)
    for corners, normal in zip(screen, normals, strict=True):
        if abs(normal[2]) < 1e-12:
            continue
        (left, top), (last_x, last_y) = corners[:, :2].min(0).astype(int), corners[:, :2].max(0).astype(int)
        box = np.s_[top : last_y + 1, left : last_x + 1]
        y, x = np.ogrid[box]
        start, end = corners[[1, 2, 0], :, None, None], corners[[2, 0, 1], :, None, None]
        edge = end - start
        areas = (edge[:, 1] * (x + 0.5 - start[:, 0]) - edge[:, 0] * (y + 0.5 - start[:, 1])) * np.sign(normal[2])
        inset = (areas / np.hypot(edge[:, 0], edge[:, 1])).min(0)  # pixels from the nearest edge
        # Of two faces back to back, the one that faces the eye wins.
        depth = (areas * corners[:, 2, None, None]).sum(0) / areas.sum(0) + 0.01 * (normal[2] > 0)
        shown = (inset >= 0) & (depth > depths[box])
        light = 0.6 + 0.4 * np.sign(normal[2]) * (normal @ _LIGHT) / np.linalg.norm(normal)
        ink = np.where(inset[shown, None] < 0.7, 0.45, 1)
        colours[box][shown] = (_FRONT if normal[2] > 0 else _BACK) * light * ink
        depths[box][shown] = depth[shown]
    return Image.fromarray(colours.clip(0, 255).astype(np.uint8)).reduce(2)


def render_points(points: Floats, size: int = 160, frame: Floats | None = None) -> Image.Image:
    """The same view of a cloud. Nearer points are darker."""
    screen = _project(points, 2 * size, frame)[1]
    x, y, depth = screen[screen[:, 2].argsort()].T
    nearness = (depth - depth[0]) / (depth[-1] - depth[0] or 1)
    image = Image.new("RGB", (2 * size, 2 * size), "white")
    draw, half = ImageDraw.Draw(image), size / 160
    for left, top, colour in zip(x, y, 235 - nearness[:, None] * (260 - 0.7 * _FRONT), strict=True):
        draw.rectangle((left - half, top - half, left + half, top + half), tuple(map(int, colour)))
    return image.reduce(2)


def comparison_sheet(pairs: Sequence[tuple[Floats, Floats, str]], size: int = 160) -> Image.Image:
    """Each cloud with its name, beside the triangles that were made of it and at the same scale."""
    cells = []
    for points, triangles, name in pairs:
        centre, radius = bounds(points)
        cloud, mesh = (points - centre) / radius, (triangles - centre) / radius
        cells += [(render_points(cloud, size, mesh), name), (render(mesh, size, cloud), f"{len(mesh):,} faces")]
    return contact_sheet(cells, 6 if len(cells) <= 36 else 10, size)


def mesh_sheet(meshes: Sequence[Ints], labels: Sequence[str]) -> Image.Image:
    cells = [(render(dequantise(mesh)), label) for mesh, label in zip(meshes, labels, strict=True)]
    return contact_sheet(cells, columns=6 if len(cells) <= 36 else 10)
