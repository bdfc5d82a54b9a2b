"""Hard negatives: for each row, the wrong texts or images that a model finds nearest, short of the right one."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from samestep.tasks.common.dual_encoder.evaluation import distinct_rows

_SCORES_AT_ONCE = 1 << 24


def mine(
    queries: Tensor, answers: Tensor, answer_ids: np.ndarray, links: Sequence[np.ndarray], count: int, margin: float
) -> list[list[int]]:
    """For each row, up to `count` rows whose answer is wrong for its query, nearest first.

    Rows with equal values in any of `links` are positives. A negative scores at least `margin` below the row's own
    answer, since one that scores as well is likely to be right too.
    """
    first, answer_of = (each.numpy() for each in distinct_rows(torch.from_numpy(answer_ids)))
    candidates, rows, ones = answers[first], np.arange(len(queries)), np.ones(len(queries), bool)
    labels = [np.unique(each, return_inverse=True)[1] for each in links]
    paths = [(csr_array((ones, (rows, each))), csr_array((ones, (each, answer_of)))) for each in labels]
    limits = (queries * answers).sum(1, keepdim=True) - margin
    found, size = [], max(1, _SCORES_AT_ONCE // len(candidates))
    for some in (slice(start, start + size) for start in range(0, len(queries), size)):
        scores = queries[some] @ candidates.T
        scores[scores > limits[some]] = -torch.inf
        for to_labels, to_answers in paths:
            right = torch.from_numpy(np.stack((to_labels[some] @ to_answers).nonzero())).long().to(scores.device)
            scores[right[0], right[1]] = -torch.inf
        best = scores.topk(min(count, len(candidates)))
        for places, exist in zip(best.indices.cpu().numpy(), best.values.isfinite().cpu().numpy(), strict=True):
            found.append(first[places[exist]].tolist())
    return found
