"""Cross-entropy straight from hidden states, a slice of the vocabulary at a time.

torch's `linear_cross_entropy` chunks by token and takes the gradient in its forward pass. That is the faster way
where the logits are too many to keep, so it is used there if it can be. It cannot cap logits, as Gemma 2 needs, and in
half precision it rounds the loss to that type. Slicing the vocabulary writes each row of the output matrix's gradient
once.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import cross_entropy, linear, pad

from samestep.tasks.common.speedups import huge_pages

# Logits in one slice. A CPU is fastest when they stay in its cache, and a GPU when it launches few kernels.
CPU_SLICE, GPU_SLICE = 1 << 20, 1 << 26
# Up to this many logits (256 MB) are kept for the backward pass. More are computed again there, or go to torch.
KEPT_LOGITS = 1 << 26


@dataclass(frozen=True)
class Head:
    """logits = cap * tanh(scale * (hidden @ weight.T + bias) / cap)"""

    weight: Tensor  # [vocabulary, width]
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, network: Any) -> "Head":
        """The output layer of a transformers model, with what its configuration does to the logits."""
        layer, config = network.get_output_embeddings(), network.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(layer.weight, layer.bias, scale, getattr(config, "final_logit_softcapping", None))

    def logits(self, hidden: Tensor, part: slice = slice(None)) -> Tensor:
        """[tokens, part], multiplied in `hidden`'s precision and returned in at least float32."""
        bias = None if self.bias is None else self.bias[part].to(hidden.dtype)
        logits = linear(hidden, self.weight[part].to(hidden.dtype), bias)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


def plain_cross_entropy(hidden: Tensor, targets: Tensor, head: Head) -> Tensor:
    """The reference: the sum of the losses with which `hidden` [tokens, width] predicts `targets` [tokens]."""
    return cross_entropy(head.logits(hidden), targets, reduction="sum")


def log_probabilities(hidden: Tensor, targets: Tensor, head: Head) -> Tensor:
    """Of each target, [tokens]. Few logits exist at a time, unless their gradient is needed."""
    size = max(KEPT_LOGITS // len(head.weight), 1)
    parts = zip(hidden.split(size), targets.split(size), strict=True)
    return -torch.cat([cross_entropy(head.logits(states), ids, reduction="none") for states, ids in parts])


def summed_cross_entropy(hidden: Tensor, targets: Tensor, head: Head) -> Tensor:
    """The same in slices, with a hand-written gradient."""
    if _is_large(hidden, head) and _suits_torch(hidden, head, _product_type(hidden, head)):
        return _torch_cross_entropy(hidden, targets, head)
    return _sliced(hidden, targets, head).sum()


def sliced_log_probabilities(hidden: Tensor, targets: Tensor, head: Head) -> Tensor:
    """As `log_probabilities`, but few logits exist at a time even where their gradient is needed."""
    return -_sliced(hidden, targets, head)[: len(targets), 0]


def _is_large(hidden: Tensor, head: Head) -> bool:
    return len(hidden) * len(head.weight) > KEPT_LOGITS


def _product_type(hidden: Tensor, head: Head) -> torch.dtype:
    device = hidden.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.weight.dtype


def _sliced(hidden: Tensor, targets: Tensor, head: Head) -> Tensor:
    """Each token's loss, [tokens, 1], which rows of zeros may follow."""
    device, dtype = hidden.device.type, _product_type(hidden, head)
    keep = torch.is_grad_enabled() and not _is_large(hidden, head)
    if device == "cpu" and dtype == torch.bfloat16:
        # oneDNN builds a kernel for each new shape. The added rows have the target -1, and count for nothing.
        extra = -len(hidden) % (16 if len(hidden) < 256 else 64)
        hidden, targets = pad(hidden, (0, 0, 0, extra)), pad(targets, (0, extra), value=-1)
    with torch.autocast(device, enabled=False):
        losses: Tensor = _CrossEntropy.apply(  # type: ignore[no-untyped-call]
            hidden.to(dtype), head.weight, head.bias, targets, head.scale, head.cap, keep
        )
    return losses


def _suits_torch(hidden: Tensor, head: Head, dtype: torch.dtype) -> bool:
    is_there = hasattr(functional, "linear_cross_entropy")  # from torch 2.13
    is_plain = head.cap is None and head.bias is None and type(head.weight) in (Tensor, nn.Parameter)
    return is_there and is_plain and dtype == hidden.dtype == torch.float32 and torch.is_grad_enabled()


def _torch_cross_entropy(hidden: Tensor, targets: Tensor, head: Head) -> Tensor:
    """With its own choice of chunks, which are small, it is several times slower."""
    rows = max(KEPT_LOGITS // len(head.weight), 1)
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=rows, chunking_method=None)
    return functional.linear_cross_entropy(hidden * head.scale, head.weight, targets, reduction="sum", options=options)


def _slices(hidden: Tensor, vocabulary: int) -> list[slice]:
    budget = CPU_SLICE if hidden.device.type == "cpu" else GPU_SLICE
    size = max(budget // max(hidden.shape) // 128, 1) * 128
    return [slice(start, min(start + size, vocabulary)) for start in range(0, vocabulary, size)]


def _places(targets: Tensor, part: slice) -> tuple[Tensor, Tensor]:
    """Each target's column in this slice, and whether it is there at all. Both [tokens, 1]."""
    column = targets[:, None] - part.start
    nearest = column.clamp(0, part.stop - part.start - 1)
    return nearest, nearest == column


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        scale: float,
        cap: float | None,
        keep: bool,
    ) -> Tensor:
        head = Head(weight, bias, scale, cap)
        log_sums, chosen, kept = [], [], []
        for part in _slices(hidden, len(weight)):
            logits = head.logits(hidden, part)
            column, present = _places(targets, part)
            log_sums.append(logits.logsumexp(1, keepdim=True))
            chosen.append(logits.gather(1, column) * present)
            if keep:
                kept.append(logits)
        log_sum = torch.stack(log_sums).logsumexp(0)
        ctx.save_for_backward(hidden, weight, bias, targets, log_sum, *kept)
        ctx.scale, ctx.cap = scale, cap
        return (log_sum - torch.stack(chosen).sum(0)) * (targets[:, None] >= 0)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, log_sum, *kept = ctx.saved_tensors
        head = Head(weight, bias, ctx.scale, ctx.cap)
        hidden_grad = torch.zeros_like(hidden, dtype=log_sum.dtype)
        weight_grad = huge_pages.empty_like(weight) if ctx.needs_input_grad[1] else None
        bias_grad = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        factor = upstream * head.scale * (targets[:, None] >= 0)
        with torch.autocast(hidden.device.type, enabled=False):
            for number, part in enumerate(_slices(hidden, len(weight))):
                logits = kept[number] if kept else head.logits(hidden, part)
                column, present = _places(targets, part)
                grad = (logits - log_sum).exp_().scatter_add_(1, column, -present.to(logits.dtype))
                if head.cap is not None:
                    grad *= 1 - (logits / head.cap).square()
                grad = grad.mul_(factor).to(hidden.dtype)
                hidden_grad += grad @ weight[part].to(hidden.dtype)
                if weight_grad is not None and weight_grad.dtype == grad.dtype:
                    torch.mm(grad.T, hidden, out=weight_grad[part])
                elif weight_grad is not None:
                    weight_grad[part] = grad.T @ hidden
                if bias_grad is not None:
                    bias_grad[part] = grad.sum(0, dtype=log_sum.dtype)
        return hidden_grad.to(hidden.dtype), weight_grad, bias_grad, None, None, None, None
