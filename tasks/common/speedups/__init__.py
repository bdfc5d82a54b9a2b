"""What changes the speed and, beyond rounding, never the result. `--no_speedups` turns all of it off."""

from typing import Any

from torch import nn

from samestep.tasks.common.speedups.fused_lora import fuse_lora
from samestep.tasks.common.speedups.fused_pointwise import fuse_pointwise
from samestep.tasks.common.speedups.onednn_linear import use_onednn
from samestep.tasks.common.speedups.shared_cast import share_cast
from samestep.tasks.common.speedups.token_layout import lay_out_tokens


def use_speedups(model: Any, enabled: bool) -> None:
    """Once the model has its adapters. It is built and loaded with the fast losses and layers on."""
    model.speedups = enabled
    speed_up_layers(model, enabled)


def speed_up_layers(model: nn.Module, enabled: bool = True) -> None:
    """Without `enabled`, the layers get their own code back."""
    for layer in model.modules():
        for speed_up in (use_onednn, share_cast, fuse_lora, fuse_pointwise, lay_out_tokens):
            speed_up(layer, enabled)
