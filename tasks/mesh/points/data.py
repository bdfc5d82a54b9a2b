"""Examples: a cloud sampled on a mesh, and the steps that write the mesh from it."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Dataset

from samestep.tasks.mesh.augment import augment
from samestep.tasks.mesh.data import IGNORED, pack_row
from samestep.tasks.mesh.distances import surface_points
from samestep.tasks.mesh.options import PointCloudOptions
from samestep.tasks.mesh.points.features import Steps, describe
from samestep.tasks.mesh.points.targets import snap
from samestep.tasks.mesh.points.walk import STOP, Scene, dictate
from samestep.tasks.mesh.primitives import random_shape
from samestep.tasks.mesh.store import Meshes
from samestep.tasks.mesh.tokenization.grid import Floats, Ints, bounds, normalise

_FEWEST_FACES = 24


class Example(NamedTuple):
    steps: Steps
    targets: Ints  # places in each step's shortlist; SHORTLIST stops
    faces: int


def make_example(triangles: Floats, points: Floats, budget: int) -> Example:
    centre, radius = bounds(points)
    scene = Scene((points - centre) / radius, budget)
    states, choices, faces = dictate(scene, snap((triangles - centre) / radius, scene.corners, budget))
    steps = describe(scene, states)
    offered = np.pad(steps.offered, ((0, 0), (0, 1)), constant_values=STOP)
    found = (offered == np.array(choices)[:, None]) & steps.allowed
    # A choice that the shortlist missed has no loss. To add it to the list would give it away.
    return Example(steps, np.where(found.any(1), found.argmax(1), IGNORED), len(faces))


class PointsDataset(Dataset[Example]):
    """In training, each epoch has new clouds, and new procedural shapes after the meshes."""

    loads_slowly = True

    def __init__(self, meshes: Meshes, args: PointCloudOptions, training: bool = False) -> None:
        self.meshes, self.args, self.training = meshes, args, training
        self.fingerprint = meshes.fingerprint
        shapes = round(args.procedural * len(meshes)) if training else 0
        self.lengths = np.concatenate([meshes.face_counts, np.full(shapes, args.max_faces // 2)])

    def __len__(self) -> int:
        return len(self.lengths)

    def cloud(self, index: int) -> Floats:
        """A held-out mesh's points, which are the same in every run."""
        return surface_points(self.meshes.triangles(index), self.args.points, np.random.default_rng(index))

    def __getitem__(self, index: int) -> Example:
        args = self.args
        if not self.training:
            return make_example(self.meshes.triangles(index), self.cloud(index), args.max_faces)
        generator = np.random.default_rng(random.getrandbits(64))  # the engine seeds `random` for each example
        if index < len(self.meshes):
            triangles = augment(self.meshes.triangles(index), args)
        else:
            triangles = random_shape(generator, args.max_faces)
        triangles = normalise(triangles)
        points = surface_points(triangles, round(args.points * random.uniform(0.5, 1)), generator)
        if random.random() < 0.3:
            points += generator.normal(0, random.uniform(0, args.point_noise), points.shape)
        fewest = min(_FEWEST_FACES, args.max_faces)
        budget = random.randint(fewest, args.max_faces) if random.random() < 0.3 else args.max_faces
        return make_example(triangles, points, budget)


def pack(examples: Sequence[Example]) -> dict[str, Any]:
    meshes = [example.steps._asdict() | {"targets": example.targets} for example in examples]
    for mesh in meshes:
        del mesh["offered"]  # the model sees a candidate's features, and never its number
    return pack_row(meshes, sum(example.faces for example in examples))
