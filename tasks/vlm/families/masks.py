"""A decoder's attention masks, in the form that it and its attention kernel take."""

from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask

from samestep.tasks.vlm.data.batches import Batch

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


def kept_apart(masks: Any, batch: Batch) -> Any:
    """The same masks, where a token sees only its own sequence, and of two answers only its own.

    transformers' way costs a host synchronisation.
    """
    if isinstance(masks, dict):
        return {kind: kept_apart(mask, batch) for kind, mask in masks.items()}
    owners = batch["owners"]
    same = owners[:, None, :, None] == owners[:, None, None, :]
    if "branches" in batch:
        of_query, of_key = batch["branches"][:, None, :, None], batch["branches"][:, None, None, :]
        same &= (of_key == 0) | (of_key == of_query)
        masks = _as_if_first(masks, batch)
    return masks & same if masks.dtype == torch.bool else torch.where(same, masks, torch.finfo(masks.dtype).min)


def _as_if_first(mask: Tensor, batch: Batch) -> Tensor:
    """A sliding window counts places in the row. The rival answer gets the mask that it would have after the prompt."""
    is_rival, positions = batch["branches"] == 2, batch["positions"]
    rows, tokens = positions.shape
    columns = torch.arange(tokens, device=positions.device)
    starts = torch.where(is_rival, 0, columns - positions).cummax(1).values  # of each token's sequence
    places = torch.where(is_rival, starts + positions, columns)
    mask = mask.expand(rows, 1, tokens, tokens)
    return mask.gather(2, places[:, None, :, None].expand_as(mask)).gather(3, places[:, None, None, :].expand_as(mask))
