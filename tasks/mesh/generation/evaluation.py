"""A contact sheet of samples, and their quality against held-out meshes."""

from collections import ChainMap
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from samestep.engine.toolkit import all_gather_objects
from samestep.tasks.common.inference import batches
from samestep.tasks.mesh.augment import TURNS, turn
from samestep.tasks.mesh.distances import chamfer_distances, surface_points
from samestep.tasks.mesh.generation.sampling import Decoder, Sample, Sampling, sample_batch
from samestep.tasks.mesh.options import SampleOptions
from samestep.tasks.mesh.render import mesh_sheet
from samestep.tasks.mesh.store import Meshes
from samestep.tasks.mesh.tokenization.grid import Floats, Ints, dequantise, to_grid
from samestep.utils.uncertainty import SHARE

T = TypeVar("T")
_SAMPLES_AT_ONCE = 16


def score_samples(
    model: Decoder, evaluation: Any, conditioned: bool, training_meshes: Meshes | None
) -> dict[str, float]:
    args: SampleOptions = evaluation.args
    meshes: Meshes = evaluation.dataset.meshes
    # 1-NNA and COV mean what they should only for sets of one size.
    scored = min(args.quality_samples, len(meshes))
    shuffled = np.random.default_rng(args.seed).permutation(len(meshes))
    chosen = np.resize(shuffled, max(scored, args.sheet_samples)).tolist()
    texts = [meshes.text(index) if conditioned else "" for index in chosen]
    samples = _draw(model, texts, Sampling(model.max_faces, seed=args.seed), evaluation)

    if evaluation.is_main and (shown := samples[: args.sheet_samples]):
        labels = [f"{sample.label}\n{text}".strip() for sample, text in zip(shown, texts, strict=False)]
        evaluation.log_image("samples", mesh_sheet([sample.faces for sample in shown], labels))
    if not scored:
        return {}
    drawn, references = [sample.faces for sample in samples[:scored]], [meshes.faces(i) for i in chosen[:scored]]
    scores = quality(drawn, references, args.quality_points, args.seed, evaluation.accelerator.device)
    if training_meshes:
        scores["copy_share"] = copy_share(drawn, training_meshes)
        evaluation.uncertainty.add_mean(
            "copy_share", np.arange(scored) < round(scores["copy_share"] * scored), limits=SHARE
        )
    return scores


def _draw(model: Decoder, texts: list[str], sampling: Sampling, evaluation: Any) -> list[Sample]:
    """One sample for each text. The ranks share the work, and each gets them all."""
    accelerator = evaluation.accelerator
    own = range(accelerator.process_index, len(texts), accelerator.num_processes)
    drawn: dict[int, Sample] = {}
    for indices in batches(own, _SAMPLES_AT_ONCE):
        drawn.update(zip(indices, sample_batch(model, indices, sampling, [texts[i] for i in indices]), strict=True))
    return list(from_all_ranks(evaluation, drawn).values())


def from_all_ranks(evaluation: Any, own: dict[int, T]) -> dict[int, T]:
    """All-gather the entries, in the order of their keys."""
    evaluation.wait()
    entries = ChainMap(*all_gather_objects(evaluation.accelerator, own))
    return {index: entries[index] for index in sorted(entries)}


def set_scores(distances: Floats, samples: int) -> dict[str, float]:
    """COV, MMD and 1-NNA, from the distances within a pool that has its `samples` first and its references after."""
    across = distances[:samples, samples:]
    is_sample = np.arange(len(distances)) < samples
    nearest = (distances + np.diag(np.full(len(distances), np.inf))).argmin(1)
    return {
        "cov": len(set(across.argmin(1))) / across.shape[1],
        "mmd": float(across.min(0).mean()),
        "1nna": float((is_sample[nearest] == is_sample).mean()),
    }


def quality(
    samples: Sequence[Ints], references: Sequence[Ints], points: int, seed: int, device: torch.device
) -> dict[str, float]:
    random = np.random.default_rng(seed)
    clouds = np.stack([surface_points(dequantise(mesh), points, random) for mesh in (*samples, *references)])
    return set_scores(chamfer_distances(torch.tensor(clouds, dtype=torch.float32, device=device)), len(samples))


def copy_share(samples: Sequence[Ints], training: Meshes) -> float:
    """The share of samples with the vertices and face count of a training mesh, as it is, rotated or mirrored."""

    def key(faces: Ints) -> tuple[int, bytes]:
        return len(faces), np.unique(faces).tobytes()

    known = set()
    for index in np.flatnonzero(np.isin(training.face_counts, [len(sample) for sample in samples])).tolist():
        triangles = training.triangles(index)
        known |= {key(to_grid(turn(triangles, way))) for way in range(1, TURNS)} | {key(training.faces(index))}
    return sum(key(sample) in known for sample in samples) / len(samples)
