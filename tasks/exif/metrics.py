"""Scores of splice heat maps against true masks. Exact, and lean enough for photos of tens of megapixels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import nan, sqrt
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.floating]
Mask = NDArray[np.bool_]
_CHUNK, _OTHER_PHOTOS = 1 << 20, 32


@dataclass(frozen=True)
class PhotoScores:
    score: float
    spliced: bool | None = None  # None: not known
    average_precision: float | None = None
    ciou: float | None = None
    pixel_auroc: float | None = None
    f1: float | None = None
    mcc: float | None = None
    found: bool | None = None  # None: the model is not calibrated


def score_photo(score: float, heat_map: Values, truth: Mask, mask: Mask | None = None) -> PhotoScores:
    """Average precision and cIoU are the better of the map's and its inverse's, as in the paper.

    AUROC is of the map as it is, and F1 and MCC of `mask` as it is.
    """
    if not truth.any() or truth.all():
        return PhotoScores(score, spliced=bool(truth.any()))
    inside, outside = heat_map[truth], heat_map[~truth]
    inside.sort()
    outside.sort()
    upright, inverse = _sweep(inside, outside), _sweep(-inside[::-1], -outside[::-1])
    precision, ciou = max(upright[0], inverse[0]), max(upright[1], inverse[1])
    f1, mcc = (None, None) if mask is None else _f1_and_mcc(mask, truth)
    return PhotoScores(score, True, precision, ciou, _auroc(inside, outside), f1, mcc)


def summarise(photos: Sequence[PhotoScores]) -> dict[str, float]:
    """Pixel scores are means over the spliced photos. Detection needs authentic ones too."""
    results = {}
    averaged: dict[str, Sequence[float | None]] = {
        "p_map": [photo.average_precision for photo in photos],
        "ciou": [photo.ciou for photo in photos],
        "pixel_auroc": [photo.pixel_auroc for photo in photos],
        "f1": [photo.f1 for photo in photos],
        "mcc": [photo.mcc for photo in photos],
        "spliced_marked": [photo.found for photo in photos if photo.spliced],
        "authentic_marked": [photo.found for photo in photos if photo.spliced is False],
    }
    for name, values in averaged.items():
        if known := [value for value in values if value is not None]:
            results[name] = fmean(known)
    spliced, authentic = (np.sort([each.score for each in photos if each.spliced is kind]) for kind in (True, False))
    if len(spliced) and len(authentic):
        results["detection_ap"] = _sweep(spliced, authentic)[0]
        results["detection_auroc"] = _auroc(spliced, authentic)
    return results


def same_photo_auc(patches: Values) -> float:
    """How often two patches of one photo are closer than two of different photos, which is what localisation needs.

    `patches` is unit vectors, [photos, patches, width]. Chance is 0.5, and that is all that a single photo can show.
    """
    return same_photo_auc_of(patches)(np.ones(len(patches), bool))


def same_photo_auc_of(patches: Values) -> Callable[[Mask], float]:
    """The same for some of the photos, from the same pairs of patches."""
    photos, count = patches.shape[:2]
    if photos < 2 or not np.isfinite(patches).all():
        return lambda kept: 0.5
    same = (patches @ patches.transpose(0, 2, 1))[:, *np.triu_indices(count, 1)]
    shifts = np.unique(np.linspace(1, photos - 1, _OTHER_PHOTOS, dtype=int))
    other = np.stack([(patches * np.roll(patches, shift, 0)).sum(2) for shift in shifts])  # [shifts, photos, patches]

    def auc(kept: Mask) -> float:
        both_kept = np.stack([kept & np.roll(kept, shift) for shift in shifts])
        return _auroc(np.sort(same[kept], None), np.sort(other[both_kept], None)) if both_kept.any() else nan

    return auc


def _sweep(positives: Values, negatives: Values) -> tuple[float, float]:
    """Average precision, and the best mean of the two classes' IoU, from each class's sorted values.

    A threshold that admits only more negatives improves neither, so the positives' values are the only ones to try.
    """
    n_positive, n_negative = len(positives), len(negatives)
    precision, best = 0.0, n_negative / (n_negative + n_positive) / 2  # nothing marked
    for start in range(0, n_positive, _CHUNK):
        thresholds = positives[start : start + _CHUNK]
        hits = n_positive - np.searchsorted(positives, thresholds)
        false_alarms = n_negative - np.searchsorted(negatives, thresholds)
        precision += float((hits / (hits + false_alarms)).sum())
        both = hits / (n_positive + false_alarms) + (n_negative - false_alarms) / (n_negative + n_positive - hits)
        best = max(best, float(both.max()) / 2)
    return precision / n_positive, best


def _auroc(positives: Values, negatives: Values) -> float:
    """The share of pairs in which the positive is higher, from each class's sorted values. A tie counts half."""
    halves = 0
    for start in range(0, len(positives), _CHUNK):
        values = positives[start : start + _CHUNK]
        halves += int(np.searchsorted(negatives, values, "left").sum())
        halves += int(np.searchsorted(negatives, values, "right").sum())
    return halves / (2 * len(positives) * len(negatives))


def _f1_and_mcc(mask: Mask, truth: Mask) -> tuple[float, float]:
    """Both are 0 for an empty mask."""
    hits, marked, spliced = (int(np.count_nonzero(each)) for each in (mask & truth, mask, truth))
    spread = sqrt(marked * spliced * (truth.size - marked) * (truth.size - spliced))
    return 2 * hits / (marked + spliced), (hits * truth.size - marked * spliced) / spread if spread else 0.0
