"""What came of a step, brought to the host in one transfer."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor

from samestep.engine.distributed.collectives import all_gather_objects, all_reduce, wide_float


class RankCounts(NamedTuple):
    """What each process alone knows, and all must act on. These are summed along with the loss."""

    examples: float
    dropped: float
    stop_requests: float
    save_requests: float


@dataclass
class StepResult:
    loss: float
    grad_norm: float
    counts: RankCounts
    local_losses: dict[str, float]  # this process's part of the other losses, whose names may differ elsewhere
    has_other_losses: bool
    lrs: dict[str, float]  # as the optimizer had them

    @classmethod
    def of(
        cls,
        accelerator: Accelerator,
        losses: Mapping[str, Tensor],
        grad_norm: Tensor,
        counts: RankCounts,
        lrs: dict[str, float],
    ) -> "StepResult":
        device, dtype = accelerator.device, wide_float(accelerator.device)
        others = [name for name in losses if name != "loss"]

        def vector(*scalars: Tensor) -> list[Tensor]:
            return [each.to(dtype=dtype).to(device, non_blocking=True).view(-1) for each in scalars]

        summed = all_reduce(
            accelerator, torch.cat(vector(losses["loss"], torch.tensor([len(others), *counts], dtype=dtype)))
        )
        values = torch.cat([summed, *vector(grad_norm, *(losses[name] for name in others))]).tolist()
        loss, other_count, *total = values[: len(summed)]
        norm, *parts = values[len(summed) :]
        return cls(loss, norm, RankCounts(*total), dict(zip(others, parts, strict=True)), other_count > 0, lrs)

    @property
    def finite(self) -> bool:
        return math.isfinite(self.grad_norm) and math.isfinite(self.loss)

    def losses(self, accelerator: Accelerator) -> dict[str, float]:
        """All of the global batch's. All processes call this."""
        totals = {"loss": self.loss}
        for part in all_gather_objects(accelerator, self.local_losses) if self.has_other_losses else ():
            totals |= {name: totals.get(name, 0.0) + value for name, value in part.items()}
        return totals
