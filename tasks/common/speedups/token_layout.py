"""An image tower's tokens, laid out one after another in memory.

transformers' patch embeddings are a transposed view of a convolution's output. Every residual sum would inherit that
layout, and every norm would then begin with a slow copy.
"""

from typing import Any

from torch import nn

from samestep.tasks.common.speedups.swapping import swap_forward

_TRANSPOSING = ("SiglipVisionEmbeddings", "Idefics3VisionEmbeddings", "SmolVLMVisionEmbeddings")


def lay_out_tokens(layer: nn.Module, enabled: bool) -> None:
    if type(layer).__name__ in _TRANSPOSING:
        swap_forward(layer, _contiguous, enabled)


def _contiguous(layer: Any, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs).contiguous()
