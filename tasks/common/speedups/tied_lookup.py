"""One gradient for a matrix that is both the input embedding and the output layer.

Autograd would make a full-size gradient for each use and a third for their sum. A CPU pays for that fresh memory by the
page, so there the few rows that were looked up are added into the output layer's gradient.
"""

from typing import Any

import torch
from torch import Tensor, nn


def tied_lookup(embedding: Any, ids: Tensor, output_weight: Tensor) -> tuple[Tensor, Tensor]:
    """`embedding(ids)`, and what the output layer must use in place of `output_weight`."""
    plain = type(embedding) is nn.Embedding or type(embedding).__name__.endswith("ScaledWordEmbedding")
    if not (plain and embedding.weight is output_weight and output_weight.is_cpu and output_weight.requires_grad):
        return embedding(ids), output_weight
    rows, weight = _TiedLookup.apply(output_weight, ids, embedding.padding_idx)  # type: ignore[no-untyped-call]
    return rows * getattr(embedding, "embed_scale", 1), weight


class _TiedLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding: int | None) -> tuple[Tensor, Tensor]:
        ctx.ids, ctx.padding = ids.flatten(), -1 if padding is None else padding
        return weight[ids], weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, rows_grad: Tensor, weight_grad: Tensor) -> tuple[Tensor | None, ...]:
        rows_grad = rows_grad.flatten(0, -2) * (ctx.ids[:, None] != ctx.padding)
        return weight_grad.index_add_(0, ctx.ids, rows_grad), None, None
