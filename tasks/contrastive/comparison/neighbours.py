"""Comparing two models without captions: do they put the same inputs near each other?"""

import torch
from torch import Tensor

AMONG = 5  # with which noise in SigLIP's vectors costs about as many points of this as of the recall at 1
_SCORES_AT_ONCE = 1 << 24


def nearest_kept(reference: Tensor, found: Tensor, among: int = AMONG) -> float:
    """The share of the inputs for which `kept_nearest` holds."""
    return float(kept_nearest(reference, found, among).float().mean())


def kept_nearest(reference: Tensor, found: Tensor, among: int = AMONG) -> Tensor:
    """For each input, whether its nearest neighbour by `reference` is among its `among` nearest by `found`.

    Both are unit vectors [inputs, width]. Near ties swap places at the least change, so the first place is not asked.
    A tie counts as ahead, or a model that maps everything to one point would be perfect.
    """
    kept = []
    for rows in torch.arange(len(reference), device=reference.device).split(max(1, _SCORES_AT_ONCE // len(found))):
        with torch.autocast(reference.device.type, enabled=False):
            before, after = ((each[rows] @ each.T).scatter(1, rows[:, None], -torch.inf) for each in (reference, found))
        nearest = after.gather(1, before.argmax(1, keepdim=True))
        kept.append(((after >= nearest).sum(1) <= among) & ~nearest[:, 0].isnan())
    return torch.cat(kept)
