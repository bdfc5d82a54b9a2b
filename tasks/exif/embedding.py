"""Patches to unit vectors, with no need of a text tower."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from samestep.tasks.common.towers.image import ImageTower


@dataclass
class PatchEmbedder:
    tower: ImageTower
    head: nn.Module
    bf16: bool = False

    @torch.no_grad()
    def __call__(self, patches: NDArray[np.uint8]) -> NDArray[np.float32]:
        """[patches, side, side, 3] -> [patches, width]"""
        device = self.tower.mean.device
        with torch.autocast(device.type, torch.bfloat16, enabled=self.bf16):
            vectors = self.head(self.tower(torch.tensor(patches, device=device).permute(0, 3, 1, 2)))
        return nn.functional.normalize(vectors.float(), dim=-1).cpu().numpy()
