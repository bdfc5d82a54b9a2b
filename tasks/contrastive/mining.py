"""Hard negatives: for each row, the wrong texts or images that a model finds nearest, short of the right one."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from samestep.tasks.common.dual_encoder.evaluation import RightAnswers, distinct_rows

_SCORES_AT_ONCE = 1 << 24


def mine(
    queries: Tensor, answers: Tensor, answer_ids: np.ndarray, links: Sequence[np.ndarray], count: int, margin: float
) -> list[list[int]]:
    """For each row, up to `count` rows whose answer is wrong for its query, nearest first.

    Rows with equal values in any of `links` are positives. A negative scores at least `margin` below the row's own
    answer, since one that scores as well is likely to be right too.
    """
    first, answer_of = (each.numpy() for each in distinct_rows(torch.from_numpy(answer_ids)))
    candidates = answers[first]
    positives = [RightAnswers(len(queries), np.arange(len(queries)), answer_of, each) for each in links]
    limits = (queries * answers).sum(1, keepdim=True) - margin
    found, size = [], max(1, _SCORES_AT_ONCE // len(candidates))
    for some in (slice(start, start + size) for start in range(0, len(queries), size)):
        scores = queries[some] @ candidates.T
        scores[scores > limits[some]] = -torch.inf
        for each in positives:
            rows, columns = each.of(some, scores.device)
            scores[rows, columns] = -torch.inf
        best = scores.topk(min(count, len(candidates)))
        for places, exist in zip(best.indices.cpu().numpy(), best.values.isfinite().cpu().numpy(), strict=True):
            found.append(first[places[exist]].tolist())
    return found
