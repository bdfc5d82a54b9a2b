"""KTO (Ethayarajh et al., 2024): each answer is good or bad, and its reward is measured against a baseline."""

from dataclasses import dataclass

import torch
from torch import Tensor

from samestep.engine import Window, gradient_cache
from samestep.engine.toolkit import Closure, Logged
from samestep.tasks.vlm.objectives.preference import Compared, Preference


@dataclass(frozen=True)
class Kto(Preference):
    desirable_weight: float
    undesirable_weight: float

    def baseline(self, compared: Compared) -> Tensor:
        """An estimate of the KL divergence from the reference: the mean log-ratio of answers to other prompts."""
        return compared.log_ratios[:, 1].detach().mean().clamp(min=0)

    def margins(self, compared: Compared) -> Tensor:
        above = self.beta * (compared.log_ratios[:, 0] - self.baseline(compared))
        return torch.where(compared.desirable > 0, above, -above)

    def losses(self, compared: Compared) -> Tensor:
        weights = compared.desirable * self.desirable_weight + (1 - compared.desirable) * self.undesirable_weight
        return weights * torch.sigmoid(-self.margins(compared))

    def by_example(self, compared: Compared) -> dict[str, Tensor]:
        return super().by_example(compared) | {Logged("kl"): self.baseline(compared).expand(len(compared.desirable))}

    def plan_window(self, window: Window) -> list[Closure]:
        """The baseline is the global batch's, so all log-probabilities come before any gradient."""
        return gradient_cache(
            window, lambda batch: window.model(batch, by_answer=True), lambda rows: self.means(Compared(**rows))
        )
