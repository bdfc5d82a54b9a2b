"""How the scores of generated answers get their intervals."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from samestep.utils.uncertainty import SHARE, Limits, Uncertainty


class Draws(NamedTuple):
    uncertainty: Uncertainty
    groups: np.ndarray  # for each answer: those about one image, product or person are one draw

    @classmethod
    def unused(cls, count: int) -> "Draws":
        return cls(Uncertainty(), np.arange(count))

    def of(self, answers: Sequence[int]) -> "Draws":
        return Draws(self.uncertainty, self.groups[list(answers)])

    def mean(self, name: str, values: Sequence[float], limits: Limits = SHARE) -> dict[str, float]:
        """The score of that name, which is 0 without any value."""
        self.uncertainty.add_mean(name, values, groups=self.groups, limits=limits)
        return {name: fmean(values or [0.0])}
