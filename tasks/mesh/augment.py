"""Changes to a mesh before it is put on the grid."""

import random

from samestep.tasks.mesh.options import AugmentationOptions
from samestep.tasks.mesh.tokenization.grid import Floats

TURNS = 8


def turn(triangles: Floats, way: int) -> Floats:
    """One of the four quarter turns about y, or their mirror images. Way 0 changes nothing."""
    if way & 1:
        triangles = triangles[..., ::-1]
    triangles = triangles * (-1 if way & 2 else 1, 1, -1 if way & 4 else 1)
    # An odd number of reflections would leave the faces pointing inwards.
    return triangles[:, ::-1] if way.bit_count() % 2 else triangles


def augment(triangles: Floats, args: AugmentationOptions) -> Floats:
    """A random turn, and MeshXL's stretch. Where neither is drawn, the result is the same array."""
    if args.turn and (way := random.randrange(TURNS)):
        triangles = turn(triangles, way)
    if random.random() < args.stretch:
        triangles = triangles * [random.uniform(0.75, 1.25) for _ in range(3)]
    return triangles
