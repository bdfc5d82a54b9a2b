"""Validation meshes, reconstructed from their points, beside the nearest training mesh and quadric decimation.

Decimation starts from the true mesh, which the model never sees, and stops at the reconstruction's face count.
trimesh judges which meshes are closed.
"""

import multiprocessing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from samestep.tasks.mesh.options import TEMPERATURE, MeshOptions
from samestep.utils.script import run_script

# Each row's changes to the default sampling, and the noise on its points.
SETTINGS: dict[str, tuple[dict[str, Any], float]] = {
    "remesh": ({}, 0),
    "remesh --watertight": ({"watertight": True}, 0),
    "remesh --faces 50": ({"max_faces": 50}, 0),
    "remesh, noise of 0.005": ({}, 0.005),
}


@dataclass
class Options:
    """Score a model trained with --condition points."""

    model: Positional[Path]
    data: Positional[str]
    """The run's --train_data."""
    tries: int = MeshOptions.tries
    limit: int | None = None
    """Score only this many meshes."""
    processes: int = 1
    picture: Path | None = None
    """Draw twelve procedural shapes, which need no licence, as points and reconstructed."""


def _score(model: Any, dataset: Any, tries: int, index: int) -> dict[str, list[float]]:
    import numpy as np

    from samestep.tasks.mesh.generation.sampling import Sampling
    from samestep.tasks.mesh.points.remeshing import remesh
    from samestep.tasks.mesh.store import simplify

    truth, points = dataset.meshes.triangles(index), dataset.cloud(index)
    meshes = {"the true mesh": truth}
    for name, (changes, noise) in SETTINGS.items():
        sampling = replace(Sampling(model.max_faces, temperature=TEMPERATURE, seed=dataset.args.seed), **changes)
        noisy = points + np.random.default_rng([index, 1]).normal(0, noise, points.shape)
        meshes[name] = remesh(model, noisy, sampling, tries).triangles
        if not (noise or sampling.watertight):
            decimated = simplify(truth, len(meshes[name]))  # where it leaves nothing, it counts as perfect
            meshes[f"decimation to the faces of {name}"] = decimated if len(decimated) else truth
    return {name: _measure(mesh, truth) for name, mesh in meshes.items()}


def _measure(mesh: Any, truth: Any) -> list[float]:
    import trimesh

    from samestep.tasks.mesh.points.evaluation import mesh_distances

    closed = trimesh.Trimesh(**trimesh.triangles.to_kwargs(mesh)).is_watertight
    return [*mesh_distances(mesh, truth), len(mesh), closed]


def _draw(model: Any, tries: int, path: Path) -> None:
    import numpy as np

    from samestep.tasks.mesh.distances import surface_points
    from samestep.tasks.mesh.generation.sampling import Sampling
    from samestep.tasks.mesh.points.remeshing import remesh
    from samestep.tasks.mesh.primitives import random_shape
    from samestep.tasks.mesh.render import comparison_sheet

    pairs, sampling = [], Sampling(model.max_faces, temperature=TEMPERATURE)
    for random in map(np.random.default_rng, range(12)):
        shape = random_shape(random, model.max_faces)
        points = surface_points(shape, model.points, random)
        pairs.append((points, remesh(model, points, sampling, tries).triangles, f"points on {len(shape):,} faces"))
    comparison_sheet(pairs).save(path, optimize=True)


def main(options: Options) -> None:
    import os

    import numpy as np

    from samestep.readers.splits.policy import load
    from samestep.tasks.mesh.points.data import PointsDataset
    from samestep.tasks.mesh.points.evaluation import nearest_meshes
    from samestep.tasks.mesh.reader import MeshReader
    from samestep.tasks.mesh.saving import open_points_model

    model = open_points_model(options.model)
    if options.picture:
        _draw(model, options.tries, options.picture)
    sizes: dict[str, Any] = {"max_faces": model.max_faces, "points": model.points}
    args = MeshOptions(train_data=(options.data,), checkpoint_dir=os.devnull, condition="points", **sizes)
    parts = load(MeshReader(args)).parts
    chosen = np.random.default_rng(0).permutation(len(parts["val"]))[: options.limit].tolist()
    score = partial(_score, model, PointsDataset(parts["val"], args), options.tries)
    with multiprocessing.get_context("fork").Pool(options.processes) as pool:
        scoring = pool.map_async(score, chosen, chunksize=1)
        truths = [parts["val"].triangles(index) for index in chosen]
        baseline = list(map(_measure, nearest_meshes(truths, parts["train"]), truths))
        rows = scoring.get()
    print(f"| {len(chosen)} meshes | Chamfer x 1,000, mean | median | Hausdorff | faces | closed |\n{'| --- ' * 6}|")
    for name, values in (
        {"the nearest training mesh": baseline} | {k: [row[k] for row in rows] for k in rows[0]}
    ).items():
        chamfer, hausdorff, faces, closed = np.mean(values, axis=0)
        median = np.median(values, axis=0)[0]
        print(f"| {name} | {1e3 * chamfer:.2f} | {1e3 * median:.2f} | {hausdorff:.3f} | {faces:.0f} | {closed:.0%} |")


if __name__ == "__main__":
    run_script(main, Options)
