"""Hard negatives: for each row, the wrong texts or images that a model finds nearest, short of the right one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from samestep.tasks.common.dual_encoder.evaluation import RightAnswers, distinct_rows

_SCORES_AT_ONCE = 1 << 24


class Pairs(NamedTuple):
    """Each row with each of its captions. Pairs with equal values in any of `links` are right for each other."""

    rows: np.ndarray
    answer_ids: np.ndarray
    links: Sequence[np.ndarray]


def pair_up(
    captions: Sequence[Sequence[str]], image_ids: np.ndarray, groups: np.ndarray, of_texts: bool
) -> tuple[np.ndarray, Pairs]:
    """The id of each row's own answer, and the pairs. Captions that differ only in case or spacing are one."""
    ids: dict[str, int] = {}
    text_ids = np.array(
        [ids.setdefault(" ".join(text.casefold().split()), len(ids)) for own in captions for text in own]
    )
    rows = np.repeat(np.arange(len(captions)), list(map(len, captions)))
    answer_ids = text_ids if of_texts else image_ids[rows]
    firsts = np.unique(rows, return_index=True)[1]
    return answer_ids[firsts], Pairs(rows, answer_ids, [image_ids[rows], text_ids, groups[rows]])


def mine(
    queries: Tensor, answers: Tensor, answer_ids: np.ndarray, right: Pairs, count: int, margin: float
) -> list[list[int]]:
    """For each row, up to `count` rows whose answer is wrong for its query, nearest first.

    A negative scores at least `margin` below the row's own answer, since one that scores as well is likely to be
    right too.
    """
    first, answer_of = (each.numpy() for each in distinct_rows(torch.from_numpy(answer_ids)))
    candidates = answers[first]
    # An answer that is no row's own cannot be chosen, so the row's own stands in for it.
    places = dict(zip(answer_ids[first].tolist(), range(len(first)), strict=True))
    pairs = zip(right.rows.tolist(), right.answer_ids.tolist(), strict=True)
    candidate_of = np.array([places.get(answer, answer_of[row]) for row, answer in pairs])
    positives = [RightAnswers(len(queries), right.rows, candidate_of, each) for each in right.links]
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
