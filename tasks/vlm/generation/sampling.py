"""Sampling in which an answer depends on the seed and its question's number, and not on the rest of its batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import TopPLogitsWarper

from samestep.engine.toolkit import derive_seed


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_p: float = 1.0
    seed: int = 0

    def processors(self, numbers: Sequence[int]) -> list[Callable[[Tensor, Tensor], Tensor]]:
        """For one call of greedy `generate`, whose rows are the questions of these numbers.

        The largest of the logits plus Gumbel noise is a sample from their softmax. transformers' own sampling draws
        for the batch from one generator.
        """
        # On the host, so that the noise is the same on any device.
        generators = [torch.Generator().manual_seed(derive_seed(self.seed, "answer", number)) for number in numbers]

        def scale(_: Tensor, scores: Tensor) -> Tensor:
            # With the best at 0, no temperature is small enough to overflow.
            return (scores - scores.amax(1, keepdim=True)) / max(self.temperature, 1e-20)

        def add_noise(_: Tensor, scores: Tensor) -> Tensor:
            uniform = torch.stack([torch.rand(scores.shape[1], generator=each) for each in generators])
            return scores - (-uniform.to(scores.device).clamp(min=1e-20).log()).log()

        nucleus = [TopPLogitsWarper(self.top_p)] if self.top_p < 1 else []
        return [scale, *nucleus, add_noise]
