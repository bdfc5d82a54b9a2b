"""Attention for sequence packing: several sequences in one row, without padding and without a mask.

A block-diagonal mask would have the fused kernels compute the full row against itself. FlashAttention takes the
sequences' bounds in one call. Where it cannot run, each sequence gets a call of its own.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from samestep.engine.toolkit import drop_values, has_flash_attention, is_keyed

# Values of transformers' `attn_implementation`. It builds masks only for those that are given a mask function below.
PACKED, PACKED_ENCODER = "samestep_packed", "samestep_packed_encoder"
# These are transformers' own attention wherever nothing is packed.
PRETRAINED_DECODER = "samestep_pretrained_decoder"
PRETRAINED_TOWER = "samestep_flash_tower"  # Qwen's towers hand over their bounds only to a name with "flash" in it

_WIDEST_HEAD = 256  # that FlashAttention takes
_CAUSAL = (-1, 0)
# A window that holds any sequence. For (-1, -1), torch 2.14 picks cuDNN, which builds a plan for each new shape.
_BIDIRECTIONAL = (1 << 24, 1 << 24)


def packs_in_one_call(device: torch.device) -> bool:
    """Whether FlashAttention can run here, under the autocast that is now in force."""
    is_cast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return is_cast and bool(has_flash_attention(device, torch.get_autocast_dtype(device.type)))


def sequence_bounds(lengths: Sequence[int], device: torch.device) -> dict[str, Any]:
    """A model's keyword arguments for sequences that follow each other. The bounds go to whatever will read them."""
    bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    longest = 0
    if packs_in_one_call(device):
        bounds = bounds.to(device, non_blocking=True)
        longest = 1 << (max(lengths) - 1).bit_length()  # any upper bound will do, and each gets its own CUDA graph
    return {"cu_seq_lens_q": bounds, "max_length_q": longest, **without_mask(device)}


def without_mask(device: torch.device) -> dict[str, Any]:
    """A model's keyword argument that keeps transformers from building a mask. Other attention than ours refuses it.

    Given None, transformers would search the positions for packed sequences, which costs a host synchronisation.
    """
    return {"attention_mask": torch.empty(0, 0, 0, 0, dtype=torch.bool, device=device)}


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float,
    dropout: float = 0.0,
    cu_seq_lens_q: Tensor | None = None,
    max_length_q: int = 0,
    **_: Any,
) -> tuple[Tensor, None]:
    """[rows, heads, tokens, head width] to [rows, tokens, heads, head width].

    `cu_seq_lens_q` bounds the sequences, counting along one row after another. Without it nothing is packed, and the
    keys may begin with a cache's.
    """
    # On a CPU, half precision builds a kernel for each new length, which costs more than it saves.
    given = value.dtype
    dtype = torch.promote_types(given, torch.float32) if value.is_cpu else given
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    new, cached = query.shape[2], key.shape[2] - query.shape[2]
    is_causal = bool(module.is_causal and not cached)
    if cu_seq_lens_q is not None:
        output = _packed(query, key, value, cu_seq_lens_q, max_length_q, scaling, dropout, is_causal)
    else:
        if cached and new > 1:
            attention_mask = query.new_ones(new, cached + new, dtype=torch.bool).tril(cached)
        output = _attend(query, key, value, attention_mask, scaling, dropout, is_causal)
    return output.to(given).contiguous(), None


def _packed_or_plain(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **settings: Any
) -> Any:
    attend = packed_attention if "cu_seq_lens_q" in settings else sdpa_attention_forward
    mask = attention_mask if attention_mask is not None and attention_mask.numel() else None
    return attend(module, query, key, value, mask, **settings)


def _packed(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, longest: int, scale: float, p: float, is_causal: bool
) -> Tensor:
    rows, heads, tokens, width = query.shape
    if key.shape[1] != heads:
        key, value = (each.repeat_interleave(heads // each.shape[1], 1) for each in (key, value))
    in_one_call = not bounds.is_cpu and width <= _WIDEST_HEAD and has_flash_attention(value.device, value.dtype)
    if 0 < p < 1 and (in_one_call or is_keyed(functional.dropout)):
        value, p = drop_values(value, p), 0.0
    query, key, value = (each.transpose(1, 2).flatten(0, 1) for each in (query, key, value))  # [tokens, heads, width]
    output: Tensor
    if in_one_call:
        output = _in_one_call(query, key, value, bounds, longest, scale, is_causal)
    elif torch.compiler.is_compiling() and not p:
        output = _opaque(query, key, value, bounds, scale, is_causal)
    else:
        output = _one_by_one_uncompiled(query, key, value, bounds, scale, p, is_causal)
    return output.view(rows, tokens, heads, -1)


def _in_one_call(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, longest: int, scale: float, is_causal: bool
) -> Tensor:
    width = query.shape[-1]
    if extra := -width % 8:  # the kernel takes multiples of 8
        query, key, value = (functional.pad(each, (0, extra)) for each in (query, key, value))
    window = _CAUSAL if is_causal else _BIDIRECTIONAL
    output = varlen_attn(query, key, value, bounds, bounds, longest, longest, scale=scale, window_size=window)
    assert isinstance(output, Tensor)
    return output[..., :width] if extra else output


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, p: float, is_causal: bool
) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        output = functional.scaled_dot_product_attention(query, key, value, mask, p, is_causal, scale=scale)
    return output.transpose(1, 2)


def _one_by_one(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float, p: float, is_causal: bool
) -> Tensor:
    lengths = bounds.diff().tolist()
    parts = (each.transpose(0, 1)[None].split(lengths, dim=2) for each in (query, key, value))
    outputs = [_attend(q, k, v, None, scale, p, is_causal) for q, k, v in zip(*parts, strict=True)]
    return torch.cat(outputs, dim=1).squeeze(0)


_one_by_one_uncompiled = torch.compiler.disable(_one_by_one)
# The compiler would unroll the loop anew for each batch, so it is shown one opaque operator. That reads the bounds on
# the host, so a CUDA graph must leave it out: a replay would use the bounds of the batch that was recorded.
_READS_ON_HOST = [torch.Tag.cudagraph_unsafe]


@torch.library.custom_op("samestep::packed_attention", mutates_args=(), tags=_READS_ON_HOST)
def _opaque(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float, is_causal: bool) -> Tensor:
    return _one_by_one(query, key, value, bounds, scale, 0.0, is_causal).contiguous()


@torch.library.custom_op("samestep::packed_attention_backward", mutates_args=(), tags=_READS_ON_HOST)
def _opaque_backward(grad: Tensor, inputs: list[Tensor], bounds: Tensor, scale: float, is_causal: bool) -> list[Tensor]:
    pull_back = torch.func.vjp(lambda q, k, v: _one_by_one(q, k, v, bounds, scale, 0.0, is_causal), *inputs)[1]
    return [part.contiguous() for part in pull_back(grad)]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.settings = inputs[4:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, bounds = ctx.saved_tensors
    return (*_opaque_backward(grad, inputs, bounds, *ctx.settings), None, None, None)


_opaque.register_fake(lambda query, *_: query.new_empty(query.shape))
_opaque_backward.register_fake(lambda grad, inputs, *_: [part.new_empty(part.shape) for part in inputs])
_opaque.register_autograd(_backward, setup_context=_remember)

AttentionInterface.register(PACKED, packed_attention)
AttentionInterface.register(PACKED_ENCODER, packed_attention)
AttentionInterface.register(PRETRAINED_DECODER, _packed_or_plain)
AttentionInterface.register(PRETRAINED_TOWER, _packed_or_plain)
AttentionMaskInterface.register(PACKED_ENCODER, AttentionMaskInterface()["sdpa"])
AttentionMaskInterface.register(PRETRAINED_DECODER, AttentionMaskInterface()["sdpa"])
