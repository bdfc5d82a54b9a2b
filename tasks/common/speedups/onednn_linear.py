"""Linear layers through oneDNN. On AMD's processors it uses AVX-512, which torch's own float32 products leave idle."""

from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from samestep.engine.toolkit import onednn_linear
from samestep.tasks.common.speedups.swapping import swap_forward

# oneDNN builds a kernel for each new shape, which smaller products do not repay.
_LEAST_ROWS, _LEAST_WIDTH = 128, 128


def use_onednn(layer: nn.Module, enabled: bool) -> None:
    if type(layer) is nn.Linear and min(layer.in_features, layer.out_features) >= _LEAST_WIDTH:
        swap_forward(layer, _forward, enabled and _is_faster_here())


@cache
def _is_faster_here() -> bool:
    """Decided from the hardware, never from a timing, so that a resumed run is bit-identical."""
    about = Path("/proc/cpuinfo")
    is_amd = about.exists() and "AuthenticAMD" in about.read_text()
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or not _pays(inputs, layer.weight):
        return nn.Linear.forward(layer, inputs)
    if not torch.is_grad_enabled():
        return onednn_linear(inputs, layer.weight, layer.bias)
    rows = inputs.reshape(-1, layer.in_features)
    outputs: Tensor = _Linear.apply(rows, layer.weight, layer.bias)  # type: ignore[no-untyped-call]
    return outputs if inputs.ndim == 2 else outputs.unflatten(0, inputs.shape[:-1])


def _pays(inputs: Tensor, weight: Tensor) -> bool:
    is_plain = type(inputs) is Tensor and type(weight) is nn.Parameter and inputs.is_cpu
    is_float32 = inputs.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_generating = inputs.ndim == 3 and inputs.shape[1] == 1 and not torch.is_grad_enabled()  # so its shape repeats
    return is_plain and is_float32 and (is_generating or inputs.numel() >= _LEAST_ROWS * weight.shape[1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs if context.needs_input_grad[1] else None, weight)
        return onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), gradient = context.saved_tensors, upstream[0].contiguous()
        for_inputs, for_weight, for_bias = context.needs_input_grad
        return (
            onednn_linear(gradient, weight.T) if for_inputs else None,
            onednn_linear(gradient.T, inputs.contiguous().T) if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )
