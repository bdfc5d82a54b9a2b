"""A model turns inputs into outputs. Its objective turns the model and a batch into named loss terms."""

from collections.abc import Mapping
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from samestep.engine.toolkit import Logged

Model = TypeVar("Model", contravariant=True)


class Objective(Protocol[Model]):
    """The model's `forward` returns `with_total(objective.terms(self, batch))`, and its `count` is the objective's."""

    def terms(self, model: Model, batch: Any) -> dict[str, Tensor]:
        """Each is a weighted mean with "loss" in its name, and the loss is their sum. A single term is named "loss".

        A `Logged` name holds a mean that is no part of the loss.
        """

    def count(self, batch: Any) -> Mapping[str, float]:
        """For each term, how many things it is a mean over. The batch is on the host."""


def with_total(terms: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The sum as "loss", and beside it the terms if there are several."""
    losses = [value for name, value in terms.items() if not isinstance(name, Logged)]
    if len(losses) == 1:
        return {"loss": losses[0], **{name: value for name, value in terms.items() if isinstance(name, Logged)}}
    return {"loss": torch.stack(losses).sum(), **terms}
