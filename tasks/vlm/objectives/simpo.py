"""SimPO (Meng et al., 2024): the reward is an answer's mean log-probability a token, so no reference is needed."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor
from torch.nn.functional import logsigmoid

from samestep.tasks.vlm.objectives.preference import Compared, Preference


@dataclass(frozen=True)
class SimPo(Preference):
    gamma: float
    uses_reference: ClassVar[bool] = False

    def rewards(self, compared: Compared) -> Tensor:
        return self.beta * compared.log_probabilities / compared.tokens

    def losses(self, compared: Compared) -> Tensor:
        return -logsigmoid(self.margins(compared) - self.gamma)
