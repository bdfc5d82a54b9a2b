"""The mix of the transformer and the fixed heads. The transformer's share of it is learned on held-out CV groups."""

import math

import torch
import xxhash
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from samestep.tasks.series.closed_form.fixed_heads import FixedHeads
from samestep.tasks.series.closed_form.ridge import SMOOTHING
from samestep.tasks.series.signals import Visible

_PRIOR_SHARE, _PRETRAINED_SHARE, _LEAST_SHARE = 0.1, 0.25, 0.05
_PRIOR_EXAMPLES = 5  # what the prior share is worth


def prior_share(held_out: Tensor, is_pretrained: bool) -> float:
    """From the fixed heads' held-out outputs, [windows, outputs].

    A trained transformer is sure of every window, right or wrong, so it starts lower beside heads that are in doubt.
    """
    classes = held_out.shape[1]
    if not len(held_out):
        confidence = 1.0
    elif classes == 1:
        confidence = float(held_out.square().mean().sqrt())
    else:
        surest = math.log(classes * (1 - SMOOTHING) / SMOOTHING + 1) * (1 - 1 / classes)
        confidence = float((held_out.amax(1) - held_out.mean(1)).mean()) / surest
    return max(_LEAST_SHARE, min(1, confidence) * (_PRETRAINED_SHARE if is_pretrained else _PRIOR_SHARE))


class Mix(nn.Module):
    """For `steps` steps, some CV groups train the share and not the transformer. Their windows are worth `examples`.

    The fixed heads' predictions for those windows were made without their CV groups too, so neither side knows them.
    """

    def __init__(self, fixed: FixedHeads, examples: float = 0, steps: int = 0, prior: float = _PRIOR_SHARE) -> None:
        super().__init__()
        self.fixed, self.examples, self.steps, self.prior = fixed, examples, steps, prior
        self.refitted: FixedHeads | None = None  # in a run: those that the saved model gets in the place of `fixed`
        self.share_logit = nn.Parameter(torch.full((1,), math.log(prior / (1 - prior))))
        self._remembered: dict[object, Tensor] = {}

    def forward(self, encoder: Tensor, fixed: Tensor) -> Tensor:
        share = self.share_logit.sigmoid()
        return share * encoder + (1 - share) * fixed

    def prior_loss(self) -> Tensor:
        """One window's part of a beta prior, which decides the share when the held-out windows are very few."""
        likelihood = self.prior * logsigmoid(self.share_logit) + (1 - self.prior) * logsigmoid(-self.share_logit)
        return -likelihood * _PRIOR_EXAMPLES / max(1, self.examples)

    def remembered(self, window: Visible) -> Tensor:
        """The fixed heads' output, computed once for a validation batch however often that is scored."""
        parts = (window.values.float(), window.inside)
        key = (window.values.shape, *(xxhash.xxh3_128_digest(each.cpu().numpy().tobytes()) for each in parts))
        if key not in self._remembered:
            self._remembered[key] = self.fixed(window)
        return self._remembered[key].to(window.values.device)
