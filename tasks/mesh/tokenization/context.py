"""What the decoder is told of the compact tokenization's state.

The gate and the corners around it follow from the earlier tokens, so this reveals nothing. It spares the decoder from
learning to replay the walk, which is what lets a small one learn shapes.
"""

import torch
from torch import Tensor, nn

from samestep.tasks.mesh.tokenization.grid import BINS, SHIFTS
from samestep.tasks.mesh.tokenization.walks import CompactWalk

_CORNERS, _PAIRS = 5, 10


class ContextEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.table = nn.EmbeddingBag(CompactWalk.slots + 6 * BINS, width, mode="sum")
        self.geometry = nn.Linear(3 * _CORNERS + 10 * _PAIRS, width, bias=False)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.01)

    def forward(self, context: Tensor) -> Tensor:
        """Rows of `CompactWalk.context`, [tokens, 6], to [tokens, width]."""
        corners = torch.stack([context[:, 1:] >> shift & (BINS - 1) for shift in SHIFTS], dim=-1)  # [tokens, 5, 3]
        gate = corners[:, :2].flatten(1) + BINS * torch.arange(6, device=context.device)
        exact = self.table(torch.cat([context[:, :1], CompactWalk.slots + gate], dim=1))

        corners = corners.float()
        steps = torch.cat([corners[:, first, None] - corners[:, first + 1 :] for first in range(_CORNERS - 1)], dim=1)
        lengths = steps.norm(dim=-1, keepdim=True)
        features = [
            corners / (BINS / 2) - 1,
            steps == 0,
            steps / lengths.clamp(min=1),
            steps.sign() * steps.abs().log1p() / 3,
            lengths.log1p() / 2 - 1,
        ]
        flat = torch.cat([feature.flatten(1) for feature in features], dim=1)
        embedding: Tensor = exact + self.geometry(flat.to(exact.dtype))
        return embedding
