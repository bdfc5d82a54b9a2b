"""Comparing two models without captions: do they put the same inputs near each other?"""

import torch
from torch import Tensor

AMONG = 3


def nearest_kept(reference: Tensor, found: Tensor) -> float:
    """The share of the inputs whose nearest neighbour by `reference` is among their `AMONG` nearest by `found`.

    Both are unit vectors [inputs, width]. Near ties swap places at the least change, so the first place is not asked.
    """
    own = torch.eye(len(reference), dtype=torch.bool, device=reference.device)
    before, after = ((each @ each.T).masked_fill(own, -torch.inf) for each in (reference, found))
    ahead = (after > after.gather(1, before.argmax(1, keepdim=True))).sum(1)
    return float((ahead < AMONG).float().mean())
