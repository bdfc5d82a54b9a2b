"""Attention for sequence packing: several sequences in one row, without padding and without a mask.

A block-diagonal mask would have the fused kernels compute the full row against itself. Giving them one sequence at a
time costs only each sequence's own block.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from samestep.engine.data.dropout import attention_by_sequence
from samestep.engine.data.dropout_masks import example_keys

# Values of transformers' `attn_implementation`. Only an encoder's has a mask function: for a decoder, transformers
# would search the positions for the sequences' ends, which needs a host synchronisation.
PACKED, PACKED_ENCODER = "samestep_packed", "samestep_packed_encoder"


def _attend(query: Tensor, key: Tensor, value: Tensor, **settings: Any) -> Tensor:
    """[rows, heads, tokens, head width] to [rows, tokens, heads, head width]."""
    with torch.autocast("cpu", enabled=False):
        return functional.scaled_dot_product_attention(query, key, value, **settings).transpose(1, 2)


def _each(query: Tensor, key: Tensor, value: Tensor, lengths: Tensor, **settings: Any) -> Tensor:
    if settings.get("dropout_p") and example_keys() is not None:
        with torch.autocast("cpu", enabled=False):
            keyed = attention_by_sequence(query, key, value, lengths.tolist(), **settings)
        if keyed is not None:
            return torch.cat(keyed, dim=2).transpose(1, 2)
    sequences = zip(*(part.split(lengths.tolist(), dim=2) for part in (query, key, value)), strict=True)
    return torch.cat([_attend(*sequence, **settings) for sequence in sequences], dim=1)


_each_uncompiled = torch.compiler.disable(_each)


# The compiler would unroll the loop anew for each batch, so it is shown one opaque operator.
@torch.library.custom_op("samestep::packed_attention", mutates_args=())
def _opaque(query: Tensor, key: Tensor, value: Tensor, lengths: Tensor, scale: float) -> Tensor:
    return _each(query, key, value, lengths, scale=scale, is_causal=True).contiguous()


@torch.library.custom_op("samestep::packed_attention_backward", mutates_args=())
def _opaque_backward(grad: Tensor, inputs: list[Tensor], lengths: Tensor, scale: float) -> list[Tensor]:
    pull_back = torch.func.vjp(lambda q, k, v: _each(q, k, v, lengths, scale=scale, is_causal=True), *inputs)[1]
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
    dropout: float = 0.0,
    sequence_lengths: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """`sequence_lengths` stays on the CPU. Without it nothing is packed, and the keys may begin with a cache's."""
    # On a CPU, half precision builds a kernel for each new length, which costs more than it saves.
    given = value.dtype
    dtype = torch.promote_types(given, torch.float32) if value.device.type == "cpu" else given
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    new, cached = query.shape[2], key.shape[2] - query.shape[2]
    settings = {"scale": scaling, "dropout_p": dropout, "is_causal": bool(module.is_causal and not cached)}
    if sequence_lengths is None:
        if cached and new > 1:
            attention_mask = query.new_ones(new, cached + new, dtype=torch.bool).tril(cached)
        output = _attend(query, key, value, attn_mask=attention_mask, **settings)
    elif torch.compiler.is_compiling() and module.is_causal and not dropout:
        output = _opaque(query, key, value, sequence_lengths, scaling)
    else:
        output = (_each_uncompiled if dropout else _each)(query, key, value, sequence_lengths, **settings)
    return output.to(given).contiguous(), None


AttentionInterface.register(PACKED, packed_attention)
AttentionInterface.register(PACKED_ENCODER, packed_attention)
AttentionMaskInterface.register(PACKED_ENCODER, AttentionMaskInterface()["sdpa"])
