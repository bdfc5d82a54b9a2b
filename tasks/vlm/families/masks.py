"""A decoder's attention masks, in the form that it and its attention kernel take."""

from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask

# Language models in which tokens meet only through masked attention, and positions come only from `position_ids`.
# Any family may hold one of these. One with a decoder of its own overrides `shares_rows`.
_PACKABLE = (
    *("gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral", "olmo2", "phi", "phi3"),
    *("qwen2", "qwen3", "smollm3"),
)


def can_pack(config: Any) -> bool:
    return config.model_type in _PACKABLE


def attends_in_full(config: Any) -> bool:
    """Whether no layer has a sliding window."""
    kinds = getattr(config, "layer_types", None)
    return set(kinds) == {"full_attention"} if kinds else not getattr(config, "sliding_window", None)


def decoder_masks(
    config: Any, inputs: Tensor, present: Tensor | None, blocks: Tensor | None = None, cache: Any = None
) -> Any:
    """Causal, except that tokens with the same `blocks` value of 0 or more see each other. Both are [rows, tokens]."""
    arguments = {"attention_mask": present, "cache": cache, "block_sequence_ids": blocks, "allow_is_causal_skip": False}
    kinds = getattr(config, "layer_types", None)
    if kinds is None and getattr(config, "sliding_window", None):
        return create_sliding_window_causal_mask(config, inputs, **arguments)
    full = create_causal_mask(config, inputs, **arguments)
    if "sliding_attention" not in (kinds or ()):
        return full
    return {"full_attention": full, "sliding_attention": create_sliding_window_causal_mask(config, inputs, **arguments)}


def kept_apart(masks: Any, owners: Tensor) -> Any:
    """The same masks, where a token sees only its own sequence. transformers' way costs a host synchronisation."""
    if isinstance(masks, dict):
        return {kind: kept_apart(mask, owners) for kind, mask in masks.items()}
    same = owners[:, None, :, None] == owners[:, None, None, :]
    return masks & same if masks.dtype == torch.bool else torch.where(same, masks, torch.finfo(masks.dtype).min)
