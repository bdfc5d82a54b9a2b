"""Direct preference optimization (Rafailov et al., 2023)."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from samestep.tasks.vlm.objectives.preference import Compared, Preference


class Dpo(Preference):
    def losses(self, compared: Compared) -> Tensor:
        return -logsigmoid(self.margins(compared))
