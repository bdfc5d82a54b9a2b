"""Patch dropout (Li et al., 2023): in training, a vision transformer sees a random part of each image's patches."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from samestep.engine.toolkit import blocks, random_order
from samestep.utils.errors import UserError

# These add each patch's position once, before the first block, so that the blocks take any subset.
_ABSOLUTE_POSITIONS = (
    *("clip_vision_model", "siglip_vision_model", "open_clip_vit"),
    *("vit", "deit", "dinov2", "dinov2_with_registers"),
)


@dataclass
class _Drop:
    patches: int
    kept: int

    def __call__(self, block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        if not block.training:
            return inputs
        states, *others = inputs  # [batch, class and register tokens + patches, width]
        chosen = self._choose(states)[..., None].expand(-1, -1, states.shape[2])
        return torch.cat([states[:, : -self.patches], states[:, -self.patches :].gather(1, chosen)], 1), *others

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _choose(self, states: Tensor) -> Tensor:
        return random_order(len(states), self.patches, states.device)[:, : self.kept]


def takes_any_patches(model: Any) -> bool:
    return model.config.model_type in _ABSOLUTE_POSITIONS


def drop_patches(model: Any, patches: int, fraction: float, depth: int = 0) -> int:
    """Drop that fraction of the `patches` after the first `depth` blocks. Returns how many are dropped."""
    if not takes_any_patches(model):
        raise UserError(
            f"--patch_dropout needs a ViT, DeiT, DINOv2, CLIP or SigLIP image tower, not {type(model).__name__}."
        )
    trained = list(blocks(model))[depth:]
    if not any(each.requires_grad for block in trained for each in block.parameters()):
        raise UserError("--patch_dropout needs image blocks that are trained. Leave it out, or unfreeze some.")
    kept = max(1, round(patches * (1 - fraction)))
    trained[0].register_forward_pre_hook(_Drop(patches, kept))
    return patches - kept
