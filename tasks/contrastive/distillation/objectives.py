"""What a student minimises. Its rows also hold "teacher_images" and "teacher_texts"."""

from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from samestep.tasks.common.dual_encoder.objectives import BatchObjective, Rows, contrastive_loss
from samestep.tasks.contrastive.distillation.options import DistillationOptions


def feature_loss(tower: str, model: Any, rows: Rows, accelerator: Accelerator | None) -> Tensor:
    """One less the cosine between the student's embedding and the teacher's."""
    return 1 - (rows[f"{tower}s"] * rows[f"teacher_{tower}s"]).sum(1).mean()


def affinity_loss(model: Any, rows: Rows, accelerator: Accelerator | None) -> Tensor:
    """The cross-entropy from the teacher's softmax over the batch to the student's, in both directions."""
    with torch.autocast(rows["images"].device.type, enabled=False):
        own = rows["scale"] * rows["images"] @ rows["texts"].T
        teachers = rows["scale"].detach() * rows["teacher_images"] @ rows["teacher_texts"].T
    both_ways = [-(teachers.softmax(axis) * own.log_softmax(axis)).sum(axis).mean() for axis in (0, 1)]
    return torch.stack(both_ways).mean()


def objectives_of(args: DistillationOptions, learning: list[str]) -> dict[str, BatchObjective]:
    chosen: dict[str, BatchObjective] = {f"{tower}_loss": partial(feature_loss, tower) for tower in learning}
    if args.affinity_weight:
        chosen["affinity_loss"] = partial(_weighted, args.affinity_weight, affinity_loss)
    if args.contrastive_weight:
        chosen["contrastive_loss"] = partial(_weighted, args.contrastive_weight, contrastive_loss)
    return chosen


def _weighted(weight: float, loss: BatchObjective, model: Any, rows: Rows, accelerator: Accelerator | None) -> Tensor:
    return weight * loss(model, rows, accelerator)
