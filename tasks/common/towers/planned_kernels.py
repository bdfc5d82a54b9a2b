"""cuDNN's attention, which is planned for each new shape. It pays in image towers, whose shapes repeat."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

_WITH_CUDNN = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.OVERRIDEABLE,
    SDPBackend.MATH,
]


def allow_planned_attention(tower: nn.Module) -> None:
    """For a tower of one input size. The layers themselves switch, so activation checkpointing repeats their choice."""
    if torch.accelerator.current_accelerator(check_available=True) is None:
        return
    for layer in tower.modules():
        is_innermost = sum(map(_is_attention, layer.modules())) == 1
        if _is_attention(layer) and is_innermost:
            layer.forward = partial(_with_cudnn, layer)


def _is_attention(layer: nn.Module) -> bool:
    return type(layer).__name__.endswith("Attention")


def _with_cudnn(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    with sdpa_kernel(_WITH_CUDNN):
        return type(layer).forward(layer, *args, **kwargs)
