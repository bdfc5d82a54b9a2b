"""Which pairs are dropped, and why."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from samestep.readers.image_text.rewriting import ReadData
from samestep.readers.splits.names import SPLITS

Rows = NDArray[np.intp]
_MOST_FILED_TWICE = 1 / 3  # of the images. Beyond that, several labels an image are meant


class Reason(IntEnum):
    KEPT = 0
    MISMATCH = 1
    TWO_CLASSES = 2
    NEAR_COPY = 3
    DUPLICATE = 4
    UNUSABLE = 5

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


@dataclass
class Verdicts:
    """For each example."""

    reasons: NDArray[np.int8]
    others: Rows  # the example that it copies or contradicts, or -1
    is_multi_label: bool = False

    def drop(self, rows: Rows, reason: Reason, others: Rows | None = None) -> None:
        """A row keeps the first reason that it gets."""
        is_new = self.reasons[rows] == Reason.KEPT
        self.reasons[rows[is_new]] = reason
        if others is not None:
            self.others[rows[is_new]] = others[is_new]

    def rows(self, reason: Reason) -> Rows:
        return np.flatnonzero(self.reasons == reason)


def decide(data: ReadData, scores: NDArray[np.float32], threshold: float, keep: float | None = None) -> Verdicts:
    """With `keep`, the lowest scores go until that share of all examples is left, whatever the threshold."""
    examples, count = data.examples, len(data.examples)
    verdicts = Verdicts(np.zeros(count, np.int8), np.full(count, -1))
    families = data.seen.originals(examples.image_ids, lambda row: examples[row].image)
    _drop_contradictions(data, families, verdicts)
    is_low = scores < threshold
    if keep is None:
        verdicts.drop(np.flatnonzero(is_low), Reason.MISMATCH)
    _drop_copies(data, families, is_low, verdicts)
    if keep is not None:
        left = verdicts.rows(Reason.KEPT)
        worst_first = left[np.argsort(scores[left], kind="stable")]  # NaN comes last
        verdicts.drop(worst_first[: max(0, len(left) - max(1, round(keep * count)))], Reason.MISMATCH)
    return verdicts


def _drop_contradictions(data: ReadData, families: NDArray[np.int64], verdicts: Verdicts) -> None:
    """All rows of an image whose copies have different labels, since nothing says which is meant."""
    examples = data.examples
    labelled = np.flatnonzero(examples.is_of_kind("label"))
    if not len(labelled):
        return
    rows = labelled[np.lexsort((examples.text_ids[labelled], families[labelled]))]
    ordered = families[rows]
    first, last = rows[ordered.searchsorted(ordered)], rows[ordered.searchsorted(ordered, "right") - 1]
    is_torn = examples.text_ids[first] != examples.text_ids[last]
    others = np.where(examples.text_ids[rows] == examples.text_ids[first], last, first)
    if len(np.unique(ordered[is_torn])) > _MOST_FILED_TWICE * len(np.unique(ordered)):
        verdicts.is_multi_label = True
        return
    places = [place for place in examples.select(np.sort(rows[is_torn])).places() if place[1] is not None]
    verdicts.is_multi_label = len(set(places)) < len(places)  # one row of a table lists several
    if not verdicts.is_multi_label:
        verdicts.drop(rows[is_torn], Reason.TWO_CLASSES, others[is_torn])


def _drop_copies(data: ReadData, families: NDArray[np.int64], is_low: NDArray[np.bool_], verdicts: Verdicts) -> None:
    """Of an image's copies one stays, with all of its captions: that of a scored split, or else the largest.

    So no test image is lost, and none stays in the training data.
    """
    examples, splits = data.examples, np.maximum(data.split_codes, 1 + SPLITS.index("train"))
    rows = verdicts.rows(Reason.KEPT)
    rows = rows[np.lexsort((rows, -(examples.widths * examples.heights)[rows], is_low[rows], -splits[rows]))]
    best = _first_with_same(families[rows], rows)
    is_leak = splits[rows] != splits[best]
    # Where the captions were split and not the images, nearly all training images would go.
    is_leak &= len(np.unique(families[rows[is_leak]])) <= len(np.unique(families)) / 2
    is_copy = is_leak | (examples.image_ids[rows] != examples.image_ids[best])
    verdicts.drop(rows[is_copy], Reason.NEAR_COPY, best[is_copy])

    rows = rows[~is_copy]
    pairs = examples.image_ids[rows] ^ (examples.text_ids[rows] >> 1)  # both are hashes
    first = _first_with_same(pairs, rows)
    verdicts.drop(rows[first != rows], Reason.DUPLICATE, first[first != rows])


def _first_with_same(ids: NDArray[np.int64], rows: Rows) -> Rows:
    _, first, which = np.unique(ids, return_index=True, return_inverse=True)
    return rows[first[which]]
