"""--simplify: quadric decimation, by the package fast-simplification."""

from typing import Any

from samestep.tasks.mesh.tokenization.grid import Floats, bounds, weld
from samestep.utils.errors import require


def need_simplifier() -> Any:
    return require("fast_simplification", "fast-simplification", "--simplify")


def simplify(triangles: Floats, max_faces: int) -> Floats:
    """In the same units and place. More than `max_faces` remain where no edge can be collapsed without a fold."""
    centre, radius = bounds(triangles)
    # The library's thresholds are absolute, and it takes an edge that is not welded for a border.
    vertices, faces = weld((triangles - centre) / radius)
    for aggression in (3, 7, 10):  # a low one keeps the shape best, but may stop short
        if len(faces) > max_faces:
            vertices, faces = need_simplifier().simplify(vertices, faces, target_count=max_faces, agg=aggression)
    return vertices[faces] * radius + centre
