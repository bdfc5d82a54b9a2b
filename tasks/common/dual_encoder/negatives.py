"""Hard negatives: texts and images that join the loss as wrong answers for every row, and are no row's own."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

_ROWS_AT_ONCE = 1024
_ABSENT = -1e4  # a logit that adds nothing. -inf would make NaN of the gradient of a row that has no negative
# The columns of `negative_text_ids` and `negative_image_ids`: those of the training row that a negative comes from.
_IMAGE, _TEXT, _GROUP = range(3)


def log_sum_of_exponentials(rows: dict[str, Tensor]) -> Tensor:
    """[2, rows]: what the negatives add to InfoNCE's denominators, for each image and for each text."""
    return _reduced(rows, lambda logits, weights: (logits + weights.log().clamp(min=_ABSENT)).logsumexp(1))


def sigmoid_terms(rows: dict[str, Tensor]) -> Tensor:
    """What the negatives add to the sigmoid loss."""
    terms = _reduced(rows, lambda logits, weights: (functional.softplus(logits + rows["bias"]) * weights).sum(1))
    return terms.sum(0).mean()


def _reduced(rows: dict[str, Tensor], reduce: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """`reduce` takes some rows' logits against all negatives, and how much each counts."""

    def of_rows(queries: Tensor, negatives: Tensor, ids: Tensor, weights: Tensor, some: slice) -> Tensor:
        is_positive = rows["group_ids"][some, None] == ids[:, _GROUP]
        is_positive |= rows["text_ids"][some, None] == ids[:, _TEXT]
        return reduce(rows["scale"] * queries[some] @ negatives.T, torch.where(is_positive, 0, weights))

    count, found = len(rows["images"]), []
    for queries, kind, column in (("images", "text", _TEXT), ("texts", "image", _IMAGE)):
        ids = rows[f"negative_{kind}_ids"]
        own = ids[:, column].contiguous()
        # Each distinct negative counts once, and one that is also in the batch has been counted there.
        weights = (_occurrences(own, rows[f"{kind}_ids"]) == 0).to(rows[queries].dtype) / _occurrences(own, own)
        inputs = rows[queries], rows[f"negative_{kind}s"], ids, weights
        parts = [slice(start, start + _ROWS_AT_ONCE) for start in range(0, count, _ROWS_AT_ONCE)]
        found.append(torch.cat([checkpoint(of_rows, *inputs, some, use_reentrant=False) for some in parts]))
    return torch.stack(found)


def _occurrences(values: Tensor, among: Tensor) -> Tensor:
    ordered = among.sort().values
    return torch.searchsorted(ordered, values, right=True) - torch.searchsorted(ordered, values)
