"""What the preference objectives share. Each example has two answers to one prompt."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from samestep.engine.toolkit import Logged
from samestep.tasks.vlm.data.batches import Batch
from samestep.tasks.vlm.objectives.outputs import Predicts

_TIE = 1e-4  # nats. A model differs from its own stored log-probabilities by about this much, through rounding


class Compared(NamedTuple):
    """The two answers are the chosen and the rejected one or, in rated data, an example's own and another's."""

    log_probabilities: Tensor  # [examples, 2], summed over each answer's tokens
    reference: Tensor  # [examples, 2], the same under the model that the run began with
    tokens: Tensor  # [examples, 2]
    desirable: Tensor  # [examples], 1 or 0 for the first answer

    @classmethod
    def of(cls, model: Predicts, batch: Batch) -> "Compared":
        by_token = model.outputs(batch).log_probabilities(sliced=model.speedups)
        tokens = batch["answer_sizes"]
        # Not `index_add`, whose order of summation is left to chance on a GPU.
        slots = by_token.new_zeros(tokens.numel() * batch["longest_answer"])
        sums = slots.index_copy(0, batch["answer_slots"], by_token).view(len(tokens), 2, -1).sum(2)
        reference = batch["reference"] if "reference" in batch else torch.zeros_like(sums)
        desirable = batch["desirable"] if "desirable" in batch else sums.new_ones(len(sums))
        return cls(sums, reference, tokens, desirable)

    @property
    def log_ratios(self) -> Tensor:
        return self.log_probabilities - self.reference


@dataclass(frozen=True)
class Preference:
    """A subclass supplies `rewards` and `losses`. The loss is their mean over the global batch's examples."""

    beta: float
    uses_reference: ClassVar[bool] = True

    def rewards(self, compared: Compared) -> Tensor:
        """[examples, 2]"""
        return self.beta * compared.log_ratios

    def margins(self, compared: Compared) -> Tensor:
        """[examples]: how far the reward is on the right side."""
        chosen, rejected = self.rewards(compared).unbind(1)
        return chosen - rejected

    def losses(self, compared: Compared) -> Tensor:
        """[examples]"""
        raise NotImplementedError

    def by_example(self, compared: Compared) -> dict[str, Tensor]:
        """The loss and the scores whose means are reported, each [examples]."""
        margins = self.margins(compared).detach()
        scores = {"reward_accuracy": is_ahead(margins / self.beta), "reward_margin": margins}
        return {"loss": self.losses(compared), **{Logged(name): values for name, values in scores.items()}}

    def means(self, compared: Compared) -> dict[str, Tensor]:
        return {name: values.mean() for name, values in self.by_example(compared).items()}

    def terms(self, model: Predicts, batch: Batch) -> dict[str, Tensor]:
        return self.means(Compared.of(model, batch))

    def count(self, batch: Batch) -> dict[str, int]:
        return {"loss": len(batch["index"])}

    def scores(self, losses: Mapping[str, float]) -> dict[str, float]:
        return {}


def is_ahead(nats: Tensor) -> Tensor:
    """1 or 0, and a half for a tie."""
    return ((nats > _TIE).to(nats.dtype) + (nats >= -_TIE).to(nats.dtype)) / 2
