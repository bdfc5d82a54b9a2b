"""Putting a part that is to be completed on the grid, and the result back where the part was."""

import math
from dataclasses import dataclass

import numpy as np

from samestep.tasks.mesh.tokenization.grid import Floats, Ints, bounds, dequantise, order, quantise
from samestep.utils.errors import UserError


@dataclass(frozen=True)
class Part:
    faces: Ints
    centre: Floats
    radius: float

    def restore(self, vertices: Floats) -> Floats:
        return vertices * self.radius + self.centre


def place_part(triangles: Floats, frame: str, fraction: float = 1.0) -> Part:
    inside = bool(np.abs(triangles).max() <= 1 + 1e-6)
    if frame == "auto":
        on_grid = inside and np.allclose(dequantise(quantise(triangles)), triangles, rtol=0, atol=1e-4)
        frame = "keep" if on_grid else "fit"
    if frame == "keep" and not inside:
        raise UserError("The part reaches outside -1..1. Scale it, or use --part_frame fit.")
    centre, radius = (np.zeros(3), 1.0) if frame == "keep" else bounds(triangles)
    faces = order(quantise((triangles - centre) / radius))
    if not len(faces):
        raise UserError("The part has no face left once its vertices are put on the grid. Give a larger part.")
    return Part(faces[: math.ceil(fraction * len(faces))], centre, radius)
