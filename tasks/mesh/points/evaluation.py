"""Held-out meshes, reconstructed from their points, beside the baseline of looking up the nearest training mesh."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.ndimage import distance_transform_edt

from samestep.tasks.mesh.augment import TURNS, turn
from samestep.tasks.mesh.distances import cloud_distances, surface_points
from samestep.tasks.mesh.generation.evaluation import from_all_ranks
from samestep.tasks.mesh.generation.sampling import Sampling
from samestep.tasks.mesh.options import TEMPERATURE, SampleOptions
from samestep.tasks.mesh.points.cloud import Singles
from samestep.tasks.mesh.points.remeshing import Pointer, remesh
from samestep.tasks.mesh.render import comparison_sheet
from samestep.tasks.mesh.store import Meshes
from samestep.tasks.mesh.tokenization.grid import Floats
from samestep.utils.uncertainty import POSITIVE

# On each surface. With fewer, the gaps between the points would outweigh a good reconstruction's error.
SCORED_POINTS = 16_384
_MOST_SCORED = 200
_ROUGH_BINS = 21  # an odd number keeps a thin mesh, which lies about 0, in one cell
_ROUGH_POINTS, _FINALISTS = 2048, 8


def score_reconstructions(model: Pointer, evaluation: Any, training_meshes: Meshes | None) -> dict[str, float]:
    args: SampleOptions = evaluation.args
    dataset, accelerator = evaluation.dataset, evaluation.accelerator
    scored = args.quality_samples or (_MOST_SCORED if evaluation.is_last else 0)
    chosen = np.random.default_rng(args.seed).permutation(len(dataset))[: max(scored, args.sheet_samples)].tolist()
    own = chosen[accelerator.process_index :: accelerator.num_processes]
    sampling = Sampling(model.max_faces, temperature=TEMPERATURE, seed=args.seed)
    made = {index: remesh(model, dataset.cloud(index), sampling, args.tries).triangles for index in own}

    truths = {index: dataset.meshes.triangles(index) for index in own if index in chosen[:scored]}
    rows = {index: list(mesh_distances(made[index], truth)) for index, truth in truths.items()}
    if truths and training_meshes and evaluation.is_last:
        for index, nearest in zip(truths, nearest_meshes(list(truths.values()), training_meshes), strict=True):
            rows[index].append(mesh_distances(nearest, truths[index])[0])
    shown = from_all_ranks(evaluation, {index: made[index] for index in own if index in chosen[: args.sheet_samples]})
    if evaluation.is_main and shown:
        pairs = [(dataset.cloud(index), shown[index], "") for index in chosen[: args.sheet_samples]]
        evaluation.log_image("samples", comparison_sheet(pairs))
    table = list(from_all_ranks(evaluation, rows).values())
    means = np.mean(table, axis=0).tolist() if table else []
    names = ("chamfer", "hausdorff", "nearest_chamfer")
    for name, values in zip(names, np.transpose(table), strict=False):
        evaluation.uncertainty.add_mean(name, values, limits=POSITIVE)
    return dict(zip(names, means, strict=False))


def mesh_distances(mesh: Floats, truth: Floats, points: int = SCORED_POINTS) -> tuple[float, float]:
    """Chamfer and Hausdorff distance, on other points than the model was given."""
    random = np.random.default_rng([0, 1])
    on_truth = surface_points(truth, points, random)
    return cloud_distances(surface_points(mesh, points, random), on_truth)


def nearest_meshes(queries: Sequence[Floats], meshes: Meshes) -> list[Floats]:
    """For each query, the mesh with the least Chamfer distance in any of its 90° rotations and mirror images.

    All pairs are compared on a coarse grid, by one matrix product a mesh, and the best few then point by point.
    """
    turned = np.stack([_outline(turn(query, way)) for query in queries for way in range(TURNS)])
    turned = turned.reshape(len(turned), -1)
    rough = np.stack([turned @ _outline(meshes.triangles(index))[::-1].ravel() for index in range(len(meshes))])
    nearest = []
    for query, distances in zip(queries, rough.reshape(len(meshes), -1, TURNS).transpose(1, 0, 2), strict=True):
        best = [divmod(place, TURNS) for place in np.argsort(distances, axis=None, kind="stable")[:_FINALISTS].tolist()]
        finalists = [turn(meshes.triangles(index), _undoing(way)) for index, way in best]
        nearest.append(min(finalists, key=lambda mesh: mesh_distances(mesh, query, _ROUGH_POINTS)[0]))
    return nearest


def _undoing(way: int) -> int:
    """Each way undoes itself, but for the two quarter turns, which undo each other."""
    return {3: 5, 5: 3}.get(way, way)


def _outline(triangles: Floats) -> Singles:
    """[2, cells]: the share of the surface in each cell, and each cell's squared distance from the surface."""
    points = surface_points(triangles, _ROUGH_POINTS, np.random.default_rng(0))
    counts = np.histogramdd(points, _ROUGH_BINS, [(-1.05, 1.05)] * 3)[0]
    return np.stack([counts / len(points), distance_transform_edt(counts == 0) ** 2], dtype=np.float32).reshape(2, -1)
