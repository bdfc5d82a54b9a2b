"""Code length of held-out meshes, and the look and quality of samples."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from accelerate.utils import gather_object

from samestep.tasks.mesh.quality import copy_share, quality
from samestep.tasks.mesh.render import mesh_sheet
from samestep.tasks.mesh.sampling import Sample, Sampling, sample_batch

if TYPE_CHECKING:
    from samestep.tasks.mesh.model import MeshModel

_SAMPLES_AT_ONCE = 16


def evaluate(model: "MeshModel", evaluation: Any) -> dict[str, float]:
    nats, tokens, faces = torch.zeros((), device=model.decoder.device), 0, 0
    for batch in evaluation:
        nats = nats + model(batch)["loss"] * batch["token_count"]
        tokens, faces = tokens + batch["token_count"], faces + batch["face_count"]
    total, tokens, faces = evaluation.sum([nats, tokens, faces])
    loss = total / tokens
    scores = {"loss": loss, "perplexity": math.exp(min(loss, 700)), "bits_per_face": total / math.log(2) / faces}
    return scores | _judge_samples(model, evaluation) if math.isfinite(loss) else scores


def _judge_samples(model: "MeshModel", evaluation: Any) -> dict[str, float]:
    args, meshes = evaluation.args, evaluation.dataset.meshes
    # 1-NNA and COV mean what they should only for sets of one size.
    scored = min(args.quality_samples, len(meshes))
    shuffled = np.random.default_rng(args.seed).permutation(len(meshes))
    chosen = np.resize(shuffled, max(scored, args.sheet_samples)).tolist()
    texts = [meshes.text(index) if model.prompter else "" for index in chosen]
    samples = _draw(model, texts, Sampling(model.max_faces, seed=args.seed), evaluation.accelerator)

    if evaluation.is_main and (shown := samples[: args.sheet_samples]):
        labels = [f"{sample.label}\n{text}".strip() for sample, text in zip(shown, texts, strict=False)]
        evaluation.picture("samples", mesh_sheet([sample.faces for sample in shown], labels))
    if not scored:
        return {}
    drawn, references = [sample.faces for sample in samples[:scored]], [meshes.faces(i) for i in chosen[:scored]]
    scores = quality(drawn, references, args.quality_points, args.seed, model.decoder.device)
    if model.training_meshes:
        scores["copy_share"] = copy_share(drawn, model.training_meshes)
    return scores


def _draw(model: "MeshModel", texts: list[str], sampling: Sampling, accelerator: Any) -> list[Sample]:
    """One sample for each text. The processes share the work, and each gets them all."""
    mine = range(accelerator.process_index, len(texts), accelerator.num_processes)
    drawn: list[tuple[int, Sample]] = []
    for start in range(0, len(mine), _SAMPLES_AT_ONCE):
        indices = mine[start : start + _SAMPLES_AT_ONCE]
        drawn += zip(indices, sample_batch(model, indices, sampling, [texts[index] for index in indices]), strict=True)
    everyone = dict(gather_object(drawn))
    return [everyone[index] for index in range(len(texts))]
