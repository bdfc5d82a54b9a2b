"""The optimizer and its learning rate."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from samestep.utils.errors import UserError
from samestep.utils.options import TrainOptions


def build_optimizer(
    args: TrainOptions, model: nn.Module, lr_scales: Mapping[str, float] | None = None
) -> torch.optim.Optimizer:
    """AdamW or Adam. `lr_scales` multiplies the rate of the parameters whose names start with a key."""
    groups: dict[tuple[float, bool], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            prefix = max((key for key in lr_scales or {} if name.startswith(key)), key=len, default=None)
            scale = lr_scales[prefix] if lr_scales and prefix is not None else 1.0
            # Norms, biases and the temperature are the parameters with fewer than two dimensions.
            groups.setdefault((scale, parameter.ndim >= 2), []).append(parameter)
    if not groups:
        raise UserError("Every weight is frozen, so there is nothing to train. Freeze less, or add LoRA.")
    settings = [
        {"params": parameters, "lr_scale": scale, "weight_decay": args.weight_decay if decays else 0.0}
        for (scale, decays), parameters in groups.items()
    ]
    kind = torch.optim.AdamW if args.optimizer == "adamw" else torch.optim.Adam
    device = torch.accelerator.current_accelerator(check_available=True)
    fused = device is None or device.type in ("cuda", "xpu", "mps")
    return kind(settings, lr=args.base_lr, betas=args.betas, eps=args.eps, fused=fused)


@dataclass(frozen=True)
class Schedule:
    """Linear warm-up, then cosine. A function of the step, since a prepared scheduler advances once per process."""

    base_lr: float
    warm_lr: float
    final_lr: float
    warm_steps: int
    total_steps: int

    @classmethod
    def of(cls, args: TrainOptions, steps_per_epoch: int | None) -> "Schedule":
        epochs = args.default_epochs if args.max_epoch is None and args.max_steps is None else args.max_epoch
        by_epoch = None if epochs is None or steps_per_epoch is None else epochs * steps_per_epoch
        limits = [limit for limit in (args.max_steps, by_epoch) if limit is not None]
        if not limits:
            raise UserError("The stream does not say how long it is, and the schedule needs to know. Add --max_steps.")
        total = min(limits)
        if total == 0 or steps_per_epoch == 0:
            cause = "the training data has less than one batch" if steps_per_epoch == 0 else "its length is 0"
            raise UserError(f"This run would take no step: {cause}. Check --max_epoch, --max_steps and --batch_size.")
        warm = args.warm_lr_iters
        if warm is None and args.warm_lr_epochs is not None and steps_per_epoch is not None:
            warm = round(args.warm_lr_epochs * steps_per_epoch)
        base = args.base_lr
        return cls(
            base, min(args.warm_lr, base), min(args.final_lr, base), total // 20 if warm is None else warm, total
        )

    def rate(self, step: int) -> float:
        """Step 1 runs at `warm_lr`, the step after warm-up at `base_lr`, and the last one at `final_lr`."""
        done = step - 1
        if done < self.warm_steps:
            return self.warm_lr + (self.base_lr - self.warm_lr) * done / self.warm_steps
        progress = (done - self.warm_steps) / max(1, self.total_steps - 1 - self.warm_steps)
        return self.final_lr + (self.base_lr - self.final_lr) * (1 + math.cos(math.pi * progress)) / 2


def note_lr_scales(optimizer: Any, base_lr: float) -> None:
    """Groups of a user's optimizer keep the ratios of the rates that they were given."""
    rates = [float(group.setdefault("initial_lr", group["lr"])) for group in optimizer.param_groups]
    reference = base_lr if base_lr in rates else rates[0]
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group.setdefault("lr_scale", rate / reference if reference else 1.0)


def set_rate(optimizer: Any, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate * group["lr_scale"]
