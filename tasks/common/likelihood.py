"""The loss of a model that predicts tokens, as a final score."""

import math

import numpy as np
from numpy.typing import ArrayLike

from samestep.utils.uncertainty import POSITIVE, Uncertainty


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))


def add_token_loss(
    uncertainty: Uncertainty, nats: ArrayLike, tokens: ArrayLike, groups: ArrayLike | None = None
) -> None:
    """Intervals for `loss` and `perplexity`, from each example's summed loss and its number of tokens."""
    uncertainty.add_mean("loss", np.divide(nats, np.maximum(tokens, 1)), tokens, groups, POSITIVE)
    uncertainty.add_function("perplexity", "loss", perplexity)
