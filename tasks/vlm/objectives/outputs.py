"""What an objective gets from a model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from samestep.tasks.common.objective import Objective
from samestep.tasks.vlm.data.batches import Batch
from samestep.tasks.vlm.objectives.cross_entropy import Head, log_probabilities, sliced_log_probabilities


@dataclass(frozen=True)
class AnswerOutputs:
    """Of the places that predict a batch's answer tokens. Their logits are too many to hold, so `head` makes them."""

    hidden: Tensor  # [answer tokens, width]
    head: Head
    targets: Tensor  # [answer tokens], in the head's vocabulary
    pointed: Tensor | None = (
        None  # [answer tokens]: where the head only says "a location", the log-probability of which
    )

    def log_probabilities(self, sliced: bool = False) -> Tensor:
        """Of each of the batch's `answer_ids`."""
        of_targets = (sliced_log_probabilities if sliced else log_probabilities)(self.hidden, self.targets, self.head)
        return of_targets if self.pointed is None else of_targets + self.pointed


class Predicts(Protocol):
    speedups: bool

    def outputs(self, batch: Batch) -> AnswerOutputs: ...


@dataclass
class KnownOutputs:
    """Stands in for a model that has already run `batch`."""

    model: Predicts
    batch: Batch
    known: AnswerOutputs
    speedups: bool

    def outputs(self, batch: Batch) -> AnswerOutputs:
        return self.known if batch is self.batch else self.model.outputs(batch)


class VlmObjective(Objective[Predicts], Protocol):
    def scores(self, losses: Mapping[str, float]) -> dict[str, float]:
        """What an evaluation reports beside the terms' means over its data, `losses`."""
