"""Scores of splice heat maps against true masks. Exact, and lean enough for photos of tens of megapixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score

Values = NDArray[np.floating]
_CHUNK, _OTHER_PHOTOS = 1 << 20, 32


@dataclass(frozen=True)
class PhotoScores:
    score: float
    spliced: bool | None = None  # None: not known
    average_precision: float | None = None
    ciou: float | None = None


def score_photo(score: float, heat_map: Values, truth: NDArray[np.bool_]) -> PhotoScores:
    """Each pixel score is the better of the map's and its inverse's: nothing says which region was pasted in."""
    if not truth.any() or truth.all():
        return PhotoScores(score, spliced=bool(truth.any()))
    inside, outside = heat_map[truth], heat_map[~truth]
    inside.sort()
    outside.sort()
    upright, inverse = _sweep(inside, outside), _sweep(-inside[::-1], -outside[::-1])
    return PhotoScores(score, True, max(upright[0], inverse[0]), max(upright[1], inverse[1]))


def summarise(photos: Sequence[PhotoScores]) -> dict[str, float]:
    """`p_map` and `ciou` over the spliced photos, and `detection_ap` where there are authentic ones too."""
    results = {}
    if precisions := [photo.average_precision for photo in photos if photo.average_precision is not None]:
        results["p_map"] = fmean(precisions)
        results["ciou"] = fmean(photo.ciou for photo in photos if photo.ciou is not None)
    spliced, authentic = (np.sort([each.score for each in photos if each.spliced is kind]) for kind in (True, False))
    if len(spliced) and len(authentic):
        results["detection_ap"] = _sweep(spliced, authentic)[0]
    return results


def same_photo_auc(patches: Values) -> float:
    """How often two patches of one photo are closer than two of different photos, which is what localisation needs.

    `patches` is unit vectors, [photos, patches, width]. Chance is 0.5, and that is all that a single photo can show.
    """
    photos, count = patches.shape[:2]
    if photos < 2 or not np.isfinite(patches).all():
        return 0.5
    same = (patches @ patches.transpose(0, 2, 1))[:, *np.triu_indices(count, 1)].ravel()
    shifts = np.unique(np.linspace(1, photos - 1, _OTHER_PHOTOS, dtype=int))
    other = np.concatenate([(patches * np.roll(patches, shift, 0)).sum(2).ravel() for shift in shifts])
    return float(roc_auc_score(np.arange(len(same) + len(other)) < len(same), np.concatenate([same, other])))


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
