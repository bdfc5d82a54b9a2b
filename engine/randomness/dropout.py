"""torch's dropout, attention dropout and drop-path with keyed masks, put in place for the length of a step."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from samestep.engine.calling import StandIns
from samestep.engine.devices import computing_dtype, has_flash_attention
from samestep.engine.randomness.dropout_masks import keep_mask, next_offsets

# What drew random numbers in this step that could not be keyed, by the layer that it was in.
unkeyed: dict[str, str] = {}
_torch_attention = functional.scaled_dot_product_attention


def calling_layer() -> str:
    """The innermost layer on the stack that is not torch's own, for a message."""
    layers = [frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None)]
    kinds = [type(each) for each in layers if isinstance(each, nn.Module)]
    return next((each.__name__ for each in kinds if not each.__module__.startswith("torch.")), "the model")


def _mask(like: Tensor, shape: Sequence[int], p: float) -> Tensor:
    offsets = next_offsets(shape, like.device)
    if offsets is not None:
        return keep_mask(offsets, shape[-1], p)
    unkeyed.setdefault(calling_layer(), "dropout on a tensor whose first axis is not the batch")
    return torch.rand(list(shape), device=like.device) >= p


# The compiler is shown one opaque operator, which it must run at each call and in the program's order.
_opaque_mask = torch.library.custom_op("samestep::keep_mask", _mask, mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
_opaque_mask.register_fake(lambda like, shape, p: like.new_empty(shape, dtype=torch.bool))
_opaque_mask.register_effect(torch.library.EffectType.ORDERED)  # type: ignore[attr-defined]
_side_effect: list[None] = [None]


def _next_mask(like: Tensor, shape: Sequence[int], p: float) -> Tensor:
    if not torch.compiler.is_compiling():
        return _mask(like, shape, p)
    # Inductor loses that order inside a checkpointed region. A side effect there leaves the region uncompiled.
    _side_effect[0] = None
    keep: Tensor = _opaque_mask(like.detach(), list(shape), p)
    return keep


def _dropped(values: Tensor, p: float, scaled: bool = True) -> Tensor:
    return _masked(values, _next_mask(values, values.shape, p), 1 / (1 - p) if scaled else 1.0)


def _masked(values: Tensor, keep: Tensor, scale: float) -> Tensor:
    if values.is_cpu:  # a product of two types is not vectorised there
        return values * keep.view(torch.uint8).to(values.dtype).mul_(scale)
    if torch.compiler.is_compiling():
        return values * keep * scale
    masked: Tensor = _Masked.apply(values, keep.expand_as(values), scale)  # type: ignore[no-untyped-call]
    return masked


class _Masked(torch.autograd.Function):
    """`values * keep * scale` as one kernel in each pass. It is the kernel of the backward pass of torch's dropout."""

    @staticmethod
    def forward(context: Any, values: Tensor, keep: Tensor, scale: float) -> Any:
        context.save_for_backward(keep)
        context.scale = scale
        return torch.ops.aten.native_dropout_backward(values, keep, scale)

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return torch.ops.aten.native_dropout_backward(upstream[0], *context.saved_tensors, context.scale), None, None


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not (training and 0 < p < 1 and not input.is_nested and input.ndim and input.numel()):
        return torch.dropout_(input, p, training) if inplace else torch.dropout(input, p, training)
    output = _dropped(input, p) if input.ndim > 1 else input * _noise(input, 1, p)
    return input.copy_(output) if inplace else output


def _channel_dropout(original: Callable[..., Tensor], batched_axes: int) -> Callable[..., Tensor]:
    def channel_dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        if not (training and 0 < p < 1 and input.ndim == batched_axes):
            return original(input, p, training, inplace)
        output = input * _noise(input, 2, p)
        return input.copy_(output) if inplace else output

    return channel_dropout


def _noise(values: Tensor, axes: int, p: float, scaled: bool = True) -> Tensor:
    """One factor for each index of the first one or two axes."""
    ones = values.new_ones(len(values), values.shape[1] if axes == 2 else 1)
    return _dropped(ones, p, scaled).view(*ones.shape[:axes], *[1] * (values.ndim - axes))


def _drop_path(layer: Any, values: Tensor) -> Tensor:
    p = getattr(layer, "drop_prob", None) or getattr(layer, "p", 0)
    if not (layer.training and p and p < 1):
        return type(layer).forward(layer, values)  # type: ignore[no-any-return]
    return values * _noise(values, 1, p, getattr(layer, "scale_by_keep", True))


def _is_drop_path(layer: nn.Module) -> bool:
    """As transformers, timm and torchvision write it."""
    name = type(layer).__name__
    is_by_row = name == "StochasticDepth" and getattr(layer, "mode", None) == "row"
    return is_by_row or (name.endswith("DropPath") and "drop_prob" in vars(layer))


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch's fused attention, with its dropout done beforehand on the values."""
    drops = 0 < dropout_p < 1
    # Each query head has a mask of its own. And on a GPU only the half-precision kernels take grouped queries.
    if enable_gqa and (drops or not (value.is_cpu or has_flash_attention(value.device, computing_dtype(value)))):
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
        enable_gqa = False
    if drops:
        leading = torch.broadcast_shapes(query.shape[:-2], value.shape[:-2])
        value, dropout_p = drop_values(value.expand(*leading, -1, -1), dropout_p), 0.0
    return _torch_attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


def drop_values(value: Tensor, p: float) -> Tensor:
    """Attention dropout for any kernel: zero some of the values [..., heads, keys, head width], and scale up the rest.

    To drop a key's value is to drop its attention weight for every query. So each query's output has the distribution
    that torch's dropout gives it, and the queries of a head share their mask.
    """
    if value.ndim < 4:  # there is no axis of heads
        keep = _next_mask(value, [*value.shape[:-1], 1], p)
    else:
        *batch, heads, keys, _ = value.shape
        keep = _next_mask(value, [*batch, keys, heads], p).mT[..., None]
    return _masked(value, keep, 1 / (1 - p))


_KEYED: dict[Any, Any] = {
    functional.dropout: dropout,
    functional.scaled_dot_product_attention: attention,
    functional.dropout1d: _channel_dropout(functional.dropout1d, 3),
    functional.dropout2d: _channel_dropout(functional.dropout2d, 4),
    functional.dropout3d: _channel_dropout(functional.dropout3d, 5),
}


def is_keyed(function: object) -> bool:
    return any(function is each for each in _KEYED.values())


class KeyedDropout:
    def __init__(self, module: nn.Module) -> None:
        self.stand_ins = StandIns(module, _KEYED, functional)
        self.drop_paths = [(layer, partial(_drop_path, layer)) for layer in module.modules() if _is_drop_path(layer)]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        for layer, forward in self.drop_paths:
            layer.forward = forward
        try:
            with self.stand_ins.in_place():
                yield
        finally:
            for layer, _ in self.drop_paths:
                del layer.forward
