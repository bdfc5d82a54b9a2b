"""InfoNCE and the sigmoid loss. Row i and column j are a positive pair when they share an image or a caption.

The `plain_` functions are the reference. The others give the same values and gradients a tile at a time, with
hand-written backward passes, so that the batch x batch matrix never exists.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor
from torch.nn import functional

from samestep.engine.toolkit import all_reduce, full_float32

# On a GPU, the plain loss of up to this many pairs takes little memory, and far fewer kernel launches than the tiled.
_PLAIN_ON_A_GPU = 2048


def tiles_pay(embeddings: Tensor) -> bool:
    return embeddings.is_cpu or len(embeddings) > _PLAIN_ON_A_GPU


def plain_info_nce(logits: Tensor, positive: Tensor, others: Tensor | None = None) -> Tensor:
    """Symmetric cross-entropy, whose target is spread evenly over a row's positives.

    `others` is [2, rows]: for each image and each text, the log-sum-exp of its logits with further negatives.
    """
    targets, both_ways = positive / positive.sum(1, keepdim=True), torch.stack([logits, logits.T])
    totals = both_ways.logsumexp(2) if others is None else both_ways.logsumexp(2).logaddexp(others)
    return (totals - (both_ways * targets).sum(2)).mean()


def plain_sigmoid_loss(logits: Tensor, positive: Tensor) -> Tensor:
    """SigLIP's: a binary loss for every pair, summed and divided by the batch size."""
    return functional.binary_cross_entropy_with_logits(logits, positive, reduction="sum") / len(logits)


@dataclass
class Tiles:
    """This process's part of the logit matrix. Every process holds all embeddings, and takes a band of rows."""

    image_ids: Tensor
    text_ids: Tensor
    accelerator: Accelerator | None = None
    size: int | None = None

    def __iter__(self) -> Iterator[tuple[slice, slice]]:
        """Each tile's rows and columns."""
        count = len(self.image_ids)
        size = self.size or (1024 if self.image_ids.device.type == "cpu" else 8192)
        start, end = count * self.rank // self.processes, count * (self.rank + 1) // self.processes
        for top in range(start, end, size):
            rows = slice(top, min(top + size, end))
            for left in range(0, count, size):
                yield rows, slice(left, left + size)

    @property
    def rank(self) -> int:
        return int(self.accelerator.process_index) if self.accelerator else 0

    @property
    def processes(self) -> int:
        return int(self.accelerator.num_processes) if self.accelerator else 1

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return all_reduce(self.accelerator, tensor) if self.accelerator else tensor

    def positive(self, rows: slice, columns: slice) -> Tensor:
        same_image = self.image_ids[rows, None] == self.image_ids[columns]
        return same_image.logical_or_(self.text_ids[rows, None] == self.text_ids[columns])


class _Targets:
    """InfoNCE's target matrix, summed over both directions, as a product that takes linear time and no tile."""

    def __init__(self, tiles: Tiles, like: Tensor) -> None:
        images, texts = _labels(tiles.image_ids), _labels(tiles.text_ids)
        self.groups = (images, 1), (texts, 1), (_labels(images * len(images) + texts), -1)
        self.share = 1 / self._sum_over_positives(like.new_ones(len(like), 1))

    def _sum_over_positives(self, values: Tensor) -> Tensor:
        """Those of the same image, plus those of the same caption, less those that were counted twice."""
        total = torch.zeros_like(values)
        for labels, sign in self.groups:
            total.add_(torch.zeros_like(values).index_add_(0, labels, values).index_select(0, labels), alpha=sign)
        return total

    def times(self, vectors: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Some of the product's columns at a time."""
        for start in range(0, vectors.shape[1], 128):
            columns = slice(start, start + 128)
            part = vectors[:, columns].contiguous()
            yield (
                columns,
                self._sum_over_positives(part * self.share).addcmul_(self._sum_over_positives(part), self.share),
            )


def _labels(ids: Tensor) -> Tensor:
    """Equal where the ids are, and below their count. Unlike `unique`, this needs no host synchronisation."""
    return torch.searchsorted(ids.sort().values, ids.contiguous())


def info_nce(images: Tensor, texts: Tensor, scale: Tensor, tiles: Tiles, others: Tensor | None = None) -> Tensor:
    loss: Tensor = _InfoNce.apply(images, texts, scale.reshape(()), tiles, others)  # type: ignore[no-untyped-call]
    return loss


def sigmoid_loss(images: Tensor, texts: Tensor, scale: Tensor, bias: Tensor, tiles: Tiles) -> Tensor:
    loss: Tensor = _Sigmoid.apply(  # type: ignore[no-untyped-call]
        images, texts, scale.reshape(()), bias.reshape(()), tiles, torch.is_grad_enabled()
    )
    return loss


class _Gradients:
    """Accumulates what each tile's gradient with respect to its logits means for the embeddings and the scale."""

    def __init__(self, images: Tensor, texts: Tensor) -> None:
        self.images, self.texts = images, texts
        self.for_images, self.for_texts = torch.zeros_like(images), torch.zeros_like(texts)

    def add(self, rows: slice, columns: slice, tile: Tensor) -> None:
        self.for_images[rows].addmm_(tile, self.texts[columns])
        self.for_texts[columns].addmm_(tile.T, self.images[rows])

    def finish(self, scale: Tensor, factor: Tensor | float, tiles: Tiles) -> tuple[Tensor, Tensor, Tensor]:
        for_images, for_texts = tiles.all_reduce(self.for_images), tiles.all_reduce(self.for_texts)
        pairs = zip(for_images.split(1024), self.images.split(1024), strict=True)
        for_scale = torch.stack([(gradient * rows).sum() for gradient, rows in pairs]).sum() * factor
        return for_images.mul_(scale * factor), for_texts.mul_(scale * factor), for_scale


class _InfoNce(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, images: Tensor, texts: Tensor, scale: Tensor, tiles: Tiles, others: Tensor | None
    ) -> Tensor:
        count = len(images)
        by_row, by_column = images.new_full((2, count), -torch.inf)  # log of the sum of exponentials
        for rows, columns in tiles:
            logits = (images[rows] * scale) @ texts[columns].T
            by_row[rows] = torch.logaddexp(by_row[rows], logits.logsumexp(1))
            by_column[columns] = torch.logaddexp(by_column[columns], logits.logsumexp(0))
        if tiles.processes > 1:
            parts = images.new_zeros(tiles.processes, 2, count)
            parts[tiles.rank] = torch.stack([by_row, by_column])
            parts = tiles.all_reduce(parts)
            by_row, by_column = parts[:, 0].amax(0), parts[:, 1].logsumexp(0)
        if others is not None:
            by_row, by_column = by_row.logaddexp(others[0]), by_column.logaddexp(others[1])
        context.save_for_backward(images, texts, scale, by_row, by_column, others)
        context.tiles, context.targets = tiles, _Targets(tiles, images)
        attraction = scale * sum((images[:, columns] * part).sum(1) for columns, part in context.targets.times(texts))
        return torch.mean(by_row + by_column - attraction) / 2

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        images, texts, scale, by_row, by_column, others = context.saved_tensors
        gradients = _Gradients(images, texts)
        with full_float32(images.device):
            for rows, columns in context.tiles:
                logits = (images[rows] * scale) @ texts[columns].T
                tile = (logits - by_row[rows, None]).exp_().add_(logits.sub_(by_column[columns]).exp_())
                gradients.add(rows, columns, tile)
        for gradient, partners in ((gradients.for_images, texts), (gradients.for_texts, images)):
            for columns, part in context.targets.times(partners):
                gradient[:, columns].sub_(part, alpha=1 / context.tiles.processes)
        factor = upstream[0] / (2 * len(images))
        for_others = None if others is None else (others - torch.stack([by_row, by_column])).exp() * factor
        return *gradients.finish(scale, factor, context.tiles), None, for_others


class _Sigmoid(torch.autograd.Function):
    """No pair's term depends on another's, so one pass gives the loss and its gradient."""

    @staticmethod
    def forward(
        context: Any, images: Tensor, texts: Tensor, scale: Tensor, bias: Tensor, tiles: Tiles, differentiate: bool
    ) -> Tensor:
        gradients = _Gradients(images, texts) if differentiate else None
        sums = images.new_zeros(2)  # the loss, and the bias's gradient
        for rows, columns in tiles:
            positive = tiles.positive(rows, columns)
            logits = torch.addmm(bias, images[rows] * scale, texts[columns].T)
            sums[0] -= functional.logsigmoid(torch.where(positive, logits, -logits)).sum()
            if gradients is not None:
                tile = logits.sigmoid_().sub_(positive.to(logits.dtype))
                sums[1] += tile.sum()
                gradients.add(rows, columns, tile)
        loss, for_bias = tiles.all_reduce(sums) / len(images)
        if gradients is not None:
            context.save_for_backward(*gradients.finish(scale, 1 / len(images), tiles), for_bias)
        return torch.clone(loss)

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient * upstream[0] for gradient in context.saved_tensors), None, None
