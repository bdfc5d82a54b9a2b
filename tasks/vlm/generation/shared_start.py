"""The tokens that all prompts of a batch begin with, such as a system prompt, run once for all of them."""

from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

# The tokens that this must save to repay one more forward pass. That is little on a CPU, and much on a GPU.
_LEAST_SAVED = {"cpu": 64, "other": 4096}


def cache_of_shared_start(decoder: Any, ids: Tensor, mask: Tensor) -> DynamicCache | None:
    """The keys and values of the first columns of a batch that is padded on the left, or None if too little is shared.

    A token's position counts from its row's first one, so a padded row takes the same keys, moved to the right.
    """
    padding = (mask == 0).sum(1)
    rows = [row[count:-1] for row, count in zip(ids.tolist(), padding.tolist(), strict=True)]
    shared = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))]
    if (len(rows) - 1) * len(shared) < _LEAST_SAVED.get(ids.device.type, _LEAST_SAVED["other"]):
        return None
    once = decoder(input_ids=ids.new_tensor([shared]), use_cache=True).cache
    places = (torch.arange(len(shared), device=ids.device) - padding[:, None]).clamp(min=0)  # [rows, columns]
    cache = DynamicCache(config=decoder.config)
    for depth, layer in enumerate(once.layers):
        keys, values = (each[0][:, places].transpose(0, 1) for each in (layer.keys, layer.values))
        cache.update(keys, values, depth)
    return cache
