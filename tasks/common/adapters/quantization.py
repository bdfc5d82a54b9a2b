"""QLoRA: the frozen weights under LoRA's adapters, stored as 4-bit NormalFloat by bitsandbytes.

Not its Linear4bit, which repacks its weight in place when it is evaluated on some CPUs, and which FSDP does not shard.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from accelerate import PartialState
from torch import Tensor, nn

from samestep.engine.toolkit import Compression, is_linear, reader_of, values_of
from samestep.utils.adapter_libraries import import_bitsandbytes
from samestep.utils.errors import UserError

_BLOCK = 64  # weights that share a scale


def quantize_adapted(model: nn.Module) -> None:
    """One layer at a time, on the run's device."""
    layers = list(_adapted(model))
    if not layers:
        raise UserError("--load_in_4bit finds no linear layer under a LoRA adapter. Leave it out.")
    for layer in layers:
        source, shape = layer.weight, _outputs_by_inputs(layer)
        packed, scales = _quantize(layer, PartialState().device)
        layer.weight = nn.Parameter(packed.cpu(), requires_grad=False)
        layer.register_buffer("weight_scales", scales.cpu(), persistent=False)
        layer.compression = Compression(source.shape, reader_of(source), partial(_dequantize, layer, shape))
        layer.forward = partial(_forward, layer, shape)


def is_quantized(model: nn.Module) -> bool:
    return any(layer.weight.dtype == torch.uint8 for layer in _adapted(model))


def round_adapted(model: nn.Module) -> None:
    """Give the layers under the adapters the values that QLoRA trained with, in float32."""
    for layer in _adapted(model):
        shape = _outputs_by_inputs(layer)
        packed, scales = _quantize(layer, torch.device("cpu"))
        layer.weight.data = _dequantize(layer, shape, packed, scales)


def _bitsandbytes() -> Any:
    return import_bitsandbytes("--load_in_4bit")


def _adapted(model: nn.Module) -> Iterator[Any]:
    bases = (getattr(layer, "base_layer", None) for layer in model.modules())
    return (base for base in bases if base is not None and is_linear(base))


def _outputs_by_inputs(layer: Any) -> torch.Size:
    """transformers' Conv1D holds the transpose."""
    return torch.Size(layer.weight.shape if isinstance(layer, nn.Linear) else layer.weight.shape[::-1])


def _quantize(layer: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    weight = values_of(layer.weight).to(device)
    weight = weight if isinstance(layer, nn.Linear) else weight.T  # [outputs, inputs]
    packed, state = _bitsandbytes().functional.quantize_4bit(weight.contiguous(), blocksize=_BLOCK, quant_type="nf4")
    return packed, state.absmax


def _state(shape: torch.Size, scales: Tensor, dtype: torch.dtype) -> Any:
    return _bitsandbytes().functional.QuantState(scales, shape, blocksize=_BLOCK, quant_type="nf4", dtype=dtype)


def _dequantize(layer: Any, shape: torch.Size, packed: Tensor, scales: Tensor | None = None) -> Tensor:
    state = _state(shape, (layer.weight_scales if scales is None else scales).to(packed.device), torch.float32)
    weight: Tensor = _bitsandbytes().functional.dequantize_4bit(packed, state)
    return weight if isinstance(layer, nn.Linear) else weight.T


def _forward(layer: Any, shape: torch.Size, inputs: Tensor) -> Tensor:
    device = inputs.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else inputs.dtype
    bias = None if layer.bias is None else layer.bias.to(dtype)
    state = _state(shape, layer.weight_scales, dtype)
    outputs: Tensor = _bitsandbytes().matmul_4bit(inputs.to(dtype), layer.weight, state, bias=bias)
    return outputs
