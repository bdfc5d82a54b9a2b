"""The score below which a pair is dropped, found without knowing which pairs are wrong.

Pairing the data's images with other rows' texts shows how wrong pairs score. The data's own scores are a mixture of
that distribution and a bell of right pairs, so fitting the mixture gives the share of wrong pairs, and the score at
which a pair is too likely to be one. On clean data the share is about zero, and nothing is dropped.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d

Floats = NDArray[np.floating[Any]]
_BINS, _ROUNDS, _STEPS = 400, 6, 50
_COST = 5.0  # keeping one wrong pair is taken to be as bad as losing so many right ones
_MOST_RIGHT_LOST = 0.03
# Beyond these, the fit cannot tell wrong pairs from a model's own mistakes. Margins between classes separate more
# easily than they should, since the model's choice is the only one with a margin above zero.
_LEAST_SEPARATION = {"captions": 0.9, "classes": 0.95}
_MOST_WRONG = {"captions": 0.8, "classes": 0.4}
LEAST_PAIRS = 10


class Threshold(NamedTuple):
    score: float  # pairs below it are dropped
    wrong_share: float
    is_reliable: bool


def choose_threshold(scores: Floats, wrong: Floats, origins: Floats, are_margins: bool = False) -> Threshold:
    """`wrong` are the scores of pairs that were given another text, and `origins` their scores with their own.

    Scores that `are_margins` compare a class with the best other one, so above zero nothing speaks against a label.
    """
    if min(len(scores), len(wrong)) < LEAST_PAIRS or not np.ptp(wrong) > 0:
        return Threshold(-math.inf, math.nan, False)
    edges = np.histogram_bin_edges(np.concatenate([scores, wrong]).astype(float), _BINS)
    centres, counts = (edges[1:] + edges[:-1]) / 2, np.histogram(scores, edges)[0].astype(float)
    weights = np.ones(len(wrong))
    for _ in range(_ROUNDS):
        of_wrong = _smoothed(wrong, weights, edges)
        share, of_right = _fit(counts, centres, of_wrong, least_spread=float(wrong.std()) / 10)
        # Among few classes, another label often mends a wrong pair. So only right ones should be made wrong.
        weights = np.interp(origins, centres, _chance_of_right(share, of_right, of_wrong)) + 1e-6

    wrong_below, right_below = np.cumsum(of_wrong), np.cumsum(of_right)
    separation = float(of_right @ (wrong_below - of_wrong / 2))  # how often a right pair scores above a wrong one
    kind, ceiling = ("classes", 0.0) if are_margins else ("captions", math.inf)
    found = Threshold(-math.inf, share, separation >= _LEAST_SEPARATION[kind] and share <= _MOST_WRONG[kind])
    gain = _COST * share * wrong_below - (1 - share) * right_below
    allowed = (right_below <= _MOST_RIGHT_LOST) & (gain > 0)
    if not (found.is_reliable and allowed.any()) or share * len(scores) < 0.5:
        return found
    return found._replace(score=min(ceiling, float(edges[1 + np.argmax(gain * allowed)])))


def _smoothed(values: Floats, weights: Floats, edges: Floats) -> Floats:
    """The share of each bin: a kernel density by Scott's rule, and a little of a wide bell for the unseen tails."""
    centres, step = (edges[1:] + edges[:-1]) / 2, edges[1] - edges[0]
    shares = np.histogram(values, edges, weights=weights)[0] / weights.sum()
    mean, spread = _moments(centres, shares, step)
    density = gaussian_filter1d(shares, spread * len(values) ** -0.2 / step)
    return np.asarray(0.99 * density + 0.01 * _bell(centres, mean, 1.5 * spread))


def _fit(counts: Floats, centres: Floats, of_wrong: Floats, least_spread: float) -> tuple[float, Floats]:
    """Expectation-maximisation: the share of wrong pairs, and the distribution of the right ones."""
    right = counts * np.cumsum(of_wrong) ** 2
    for _ in range(_STEPS):
        share = max(0.0, float(1 - right.sum() / counts.sum()))
        of_right = _bell(centres, *_moments(centres, right, max(least_spread, centres[1] - centres[0])))
        right = counts * _chance_of_right(share, of_right, of_wrong)
    return share, of_right


def _chance_of_right(share: float, of_right: Floats, of_wrong: Floats) -> Floats:
    """It never falls as the score rises, though the bell does: a pair that scores far above it is right too."""
    chance = (1 - share) * of_right / ((1 - share) * of_right + share * of_wrong + 1e-300)
    peak = int(of_right.argmax())
    return np.concatenate([chance[:peak], np.maximum.accumulate(chance[peak:])])


def _moments(centres: Floats, weights: Floats, least_spread: float) -> tuple[float, float]:
    mean = float(np.average(centres, weights=weights + 1e-12))
    return mean, max(least_spread, math.sqrt(np.average((centres - mean) ** 2, weights=weights + 1e-12)))


def _bell(centres: Floats, mean: float, spread: float) -> Floats:
    heights = np.exp(-0.5 * ((centres - mean) / spread) ** 2)
    return np.asarray(heights / heights.sum())
