"""A dual encoder's objectives. Each is one term of the loss, and a function of the global batch's embeddings."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor
from torch.nn import functional

from samestep.tasks.common.dual_encoder import negatives
from samestep.tasks.common.dual_encoder.loss import (
    Tiles,
    info_nce,
    plain_info_nce,
    plain_sigmoid_loss,
    sigmoid_loss,
    tiles_pay,
)

Rows = dict[str, Tensor]  # what `DualEncoder.forward` gives: "images" and "texts" as [rows, width], their ids, "scale"
BatchObjective = Callable[[Any, Rows, Accelerator | None], Tensor]  # from the model and the rows to a mean over them


def contrastive_loss(model: Any, rows: Rows, accelerator: Accelerator | None) -> Tensor:
    """InfoNCE or the sigmoid loss, averaged over the full width and the Matryoshka widths."""
    at_one_width = _sigmoid if model.loss == "sigmoid" else _info_nce
    tiles = Tiles(rows.get("group_ids", rows["image_ids"]), rows["text_ids"], accelerator)
    loss = at_one_width(rows, tiles, model.speedups)
    narrower = [at_one_width(truncated(rows, width), tiles, model.speedups) for width in model.matryoshka_dims]
    return torch.stack([loss, *narrower]).mean() if narrower else loss


def pairs_info_nce(
    left: Tensor, right: Tensor, scale: Tensor, tiles: Tiles, speedups: bool, others: Tensor | None = None
) -> Tensor:
    """In tiles where that pays, and otherwise from the full matrix of logits."""
    if speedups and tiles_pay(left):
        return info_nce(left, right, scale, tiles, others)
    return plain_info_nce(scale * left @ right.T, _positives(tiles, left), others)


def _info_nce(rows: Rows, tiles: Tiles, speedups: bool) -> Tensor:
    others = negatives.log_sum_of_exponentials(rows) if "negative_texts" in rows else None
    return pairs_info_nce(rows["images"], rows["texts"], rows["scale"], tiles, speedups, others)


def _sigmoid(rows: Rows, tiles: Tiles, speedups: bool) -> Tensor:
    images, texts, scale, bias = rows["images"], rows["texts"], rows["scale"], rows["bias"]
    if speedups and tiles_pay(images):
        loss = sigmoid_loss(images, texts, scale, bias, tiles)
    else:
        loss = plain_sigmoid_loss(scale * images @ texts.T + bias, _positives(tiles, images))
    return loss + negatives.sigmoid_terms(rows) if "negative_texts" in rows else loss


def _positives(tiles: Tiles, like: Tensor) -> Tensor:
    return tiles.positive(slice(None), slice(None)).to(like.dtype)


def truncated(rows: Rows, width: int) -> Rows:
    """With unit vectors of the embeddings' first `width` dimensions."""
    names = ("images", "texts", "negative_images", "negative_texts")
    return rows | {name: unit(rows[name][:, :width]) for name in names if name in rows}


def unit(vectors: Tensor) -> Tensor:
    return functional.normalize(vectors.to(torch.promote_types(vectors.dtype, torch.float32)), dim=-1)
