"""Plain functions that `do_train` calls after a step, an evaluation or a checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from torch import nn


@dataclass(frozen=True)
class Event:
    """What a callback gets, on every process. A change that it makes to the model is part of the next checkpoint."""

    kind: Literal["step", "evaluation", "save"]
    step: int
    model: nn.Module  # unwrapped
    is_main: bool
    metrics: dict[str, float] = field(default_factory=dict)  # a step's losses, grad_norm and lr, or the scores
    path: Path | None = None  # the checkpoint


Callback = Callable[[Event], object]
