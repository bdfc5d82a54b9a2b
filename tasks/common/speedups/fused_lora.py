"""A linear layer and its LoRA adapter as one operation, in half of the kernels that peft launches under autocast.

peft casts the input to the adapter's float32 and back, and scales and adds an output of the layer's full width.
Here the adapter's second product is accumulated into the layer's own.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from samestep.engine.toolkit import computing_dtype
from samestep.tasks.common.speedups.swapping import swap_forward

_ADAPTER = "default"


def fuse_lora(layer: Any, enabled: bool) -> None:
    """Only plain LoRA without dropout or a bias, on a layer that is not quantised."""
    if type(layer).__module__ != "peft.tuners.lora.layer" or type(getattr(layer, "base_layer", None)) is not nn.Linear:
        return
    is_quantized = layer.base_layer.weight.dtype == torch.uint8
    swap_forward(layer, _forward, enabled and _is_plain(layer) and not is_quantized)


def _is_plain(layer: Any) -> bool:
    if list(layer.lora_A) != [_ADAPTER] or layer.lora_variant:
        return False
    return layer.lora_B[_ADAPTER].bias is None and isinstance(layer.lora_dropout[_ADAPTER], nn.Identity)


def _forward(layer: Any, inputs: Tensor) -> Any:
    base, dtype = layer.base_layer, computing_dtype(inputs)
    is_off = layer.disable_adapters or layer.merged
    outputs: Tensor
    if is_off or not torch.is_autocast_enabled(inputs.device.type) or torch.compiler.is_compiling():
        outputs = type(layer).forward(layer, inputs)
        return outputs
    rows = inputs.to(dtype).reshape(-1, base.in_features)
    weights = base.weight, base.bias, layer.lora_A[_ADAPTER].weight, layer.lora_B[_ADAPTER].weight
    outputs = _Adapted.apply(rows, *weights, layer.scaling[_ADAPTER])  # type: ignore[no-untyped-call]
    return outputs.view(*inputs.shape[:-1], base.out_features)


class _Adapted(torch.autograd.Function):
    """Autograd casts each gradient to the type of its weight."""

    @staticmethod
    def forward(
        context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        weight, down, up = weight.to(rows.dtype), down.to(rows.dtype), up.to(rows.dtype)
        bias = None if bias is None else bias.to(rows.dtype)
        narrow = functional.linear(rows, down)
        context.save_for_backward(rows, weight, down, up, narrow)
        context.scale = scale
        return functional.linear(rows, weight, bias).addmm_(narrow, up.T, alpha=scale)

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight, down, up, narrow), gradient = context.saved_tensors, upstream[0]
        for_rows, for_weight, for_bias, for_down, for_up, _ = context.needs_input_grad
        # With a beta of 0, the first argument gives only the shape, and the scaling costs no kernel.
        of_narrow = narrow.addmm(gradient, up, beta=0, alpha=context.scale)
        return (
            (gradient @ weight).addmm_(of_narrow, down) if for_rows else None,
            gradient.T @ rows if for_weight else None,
            gradient.sum(0) if for_bias else None,
            of_narrow.T @ rows if for_down else None,
            up.addmm(gradient.T, narrow, beta=0, alpha=context.scale) if for_up else None,
            None,
        )
