"""Norms and activations that transformers writes as many small operations, each of which is a pass over memory."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from samestep.tasks.common.speedups.swapping import swap_forward

_LIKE_LLAMA = ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen2VL", "Qwen2_5_VL", "Qwen3VLText", "SmolLM3", "Phi3")
_LIKE_GEMMA = ("Gemma", "Gemma2", "Gemma3")
_SLOPE = 1.702  # of QuickGELU's sigmoid


def fuse_pointwise(layer: nn.Module, enabled: bool) -> None:
    if type(layer).__module__.startswith("transformers.") and (forward := _FUSED.get(type(layer).__name__)):
        swap_forward(layer, forward, enabled)


def _llama_norm(layer: Any, states: Tensor) -> Any:
    if states.is_cpu:  # which has no fused kernel
        return type(layer).forward(layer, states)
    normed = functional.rms_norm(states.float(), layer.weight.shape, layer.weight.float(), layer.variance_epsilon)
    return normed.to(torch.promote_types(states.dtype, layer.weight.dtype))


def _gemma_norm(layer: Any, states: Tensor) -> Any:
    if states.is_cpu:
        return type(layer).forward(layer, states)
    return functional.rms_norm(states.float(), layer.weight.shape, 1 + layer.weight.float(), layer.eps).type_as(states)


def _quick_gelu(layer: Any, inputs: Tensor) -> Any:
    if not inputs.requires_grad or torch.compiler.is_compiling():
        return type(layer).forward(layer, inputs)
    return _QuickGelu.apply(inputs)  # type: ignore[no-untyped-call]


class _QuickGelu(torch.autograd.Function):
    """Its derivative is SiLU's at the scaled input, which is one kernel in place of five, and keeps one tensor."""

    @staticmethod
    def forward(context: Any, inputs: Tensor) -> Tensor:
        context.save_for_backward(scaled := _SLOPE * inputs)
        return scaled.sigmoid().mul_(inputs)

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> Any:
        return torch.ops.aten.silu_backward(upstream[0], *context.saved_tensors)


_FUSED = {
    **{f"{family}RMSNorm": _llama_norm for family in _LIKE_LLAMA},
    **{f"{family}RMSNorm": _gemma_norm for family in _LIKE_GEMMA},
    "QuickGELUActivation": _quick_gelu,
}
