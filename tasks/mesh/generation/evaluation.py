"""A contact sheet of samples, and their quality against held-out meshes."""

from typing import Any

import numpy as np

from samestep.engine.toolkit import all_gather_objects
from samestep.tasks.common.inference import batches
from samestep.tasks.mesh.distances import copy_share, quality
from samestep.tasks.mesh.generation.sampling import Decoder, Sample, Sampling, sample_batch
from samestep.tasks.mesh.render import mesh_sheet
from samestep.tasks.mesh.store import Meshes

_SAMPLES_AT_ONCE = 16


def score_samples(
    model: Decoder, evaluation: Any, conditioned: bool, training_meshes: Meshes | None
) -> dict[str, float]:
    args, meshes = evaluation.args, evaluation.dataset.meshes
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
    return scores


def _draw(model: Decoder, texts: list[str], sampling: Sampling, evaluation: Any) -> list[Sample]:
    """One sample for each text. The processes share the work, and each gets them all."""
    accelerator = evaluation.accelerator
    mine = range(accelerator.process_index, len(texts), accelerator.num_processes)
    drawn: list[tuple[int, Sample]] = []
    for indices in batches(mine, _SAMPLES_AT_ONCE):
        drawn += zip(indices, sample_batch(model, indices, sampling, [texts[index] for index in indices]), strict=True)
    evaluation.wait()
    gathered = {index: sample for part in all_gather_objects(accelerator, drawn) for index, sample in part}
    return [gathered[index] for index in range(len(texts))]
