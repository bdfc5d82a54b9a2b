"""Causal attention over meshes that lie end to end in one row, without padding and without a mask.

A block-diagonal mask would have the fused kernels compute the whole row against itself. Giving them one mesh at a
time costs only each mesh's own triangle.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

PACKED = "samestep_packed"


def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float, cached: int = 0) -> Tensor:
    new = query.shape[2]
    mask = query.new_ones(new, cached + new, dtype=torch.bool).tril(cached) if cached and new > 1 else None
    with torch.autocast("cpu", enabled=False):
        return scaled_dot_product_attention(query, key, value, mask, is_causal=not cached, scale=scale).transpose(1, 2)


def _each(query: Tensor, key: Tensor, value: Tensor, lengths: Tensor, scale: float) -> Tensor:
    """[1, heads, tokens, head width] to [1, tokens, heads, head width]. `lengths` is on the CPU: no device waits."""
    meshes = zip(*(part.split(lengths.tolist(), dim=2) for part in (query, key, value)), strict=True)
    return torch.cat([_attend(q, k, v, scale) for q, k, v in meshes], dim=1)


# The compiler would unroll the loop anew for each batch, so it is shown one opaque operator.
@torch.library.custom_op("samestep::packed_attention", mutates_args=())
def _opaque(query: Tensor, key: Tensor, value: Tensor, lengths: Tensor, scale: float) -> Tensor:
    return _each(query, key, value, lengths, scale).contiguous()


@torch.library.custom_op("samestep::packed_attention_backward", mutates_args=())
def _opaque_backward(grad: Tensor, inputs: list[Tensor], lengths: Tensor, scale: float) -> list[Tensor]:
    pull_back = torch.func.vjp(lambda q, k, v: _each(q, k, v, lengths, scale), *inputs)[1]
    return [part.contiguous() for part in pull_back(grad)]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.scale = inputs[4]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, lengths = ctx.saved_tensors
    return (*_opaque_backward(grad, inputs, lengths, ctx.scale), None, None)


_opaque.register_fake(lambda query, *_: query.new_empty(query.transpose(1, 2).shape))
_opaque_backward.register_fake(lambda grad, inputs, *_: [part.new_empty(part.shape) for part in inputs])
_opaque.register_autograd(_backward, setup_context=_remember)


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float,
    mesh_lengths: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Without `mesh_lengths`, each row is one mesh, and its keys may begin with those of a cache."""
    # On a CPU, half precision builds a kernel for each new length, which costs more than it saves.
    given = value.dtype
    dtype = torch.promote_types(given, torch.float32) if value.device.type == "cpu" else given
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if mesh_lengths is None:
        output = _attend(query, key, value, scaling, cached=key.shape[2] - query.shape[2])
    else:
        output = (_opaque if torch.compiler.is_compiling() else _each)(query, key, value, mesh_lengths, scaling)
    return output.to(given).contiguous(), None


AttentionInterface.register(PACKED, packed_attention)
