"""The 95% intervals and the chance levels of a model's scores. A person's windows together are one draw."""

import math
from collections.abc import Hashable, Sequence
from functools import cache

import numpy as np

from samestep.readers.series.signal.recording import Array
from samestep.readers.series.signal.windows import Windows
from samestep.tasks.series.evaluation.metrics import Predictions
from samestep.utils.uncertainty import POSITIVE, SHARE, Uncertainty

_PARTS = 20
_LIMITS = {
    **dict.fromkeys(("accuracy", "balanced_accuracy", "macro_f1", "auroc"), SHARE),
    **{"kappa": (-1.0, 1.0), "mae": POSITIVE, "rmse": POSITIVE, "r2": (-math.inf, 1.0)},
}
_RECORDING = "recording_"


def independent_units(windows: Windows) -> Array:
    """For each window: its group, or its whole recording or, if there is only one of those, its epoch or stretch."""
    recordings = windows.recordings
    keys: Sequence[Hashable] = [each.group or (each.file, each.id) for each in recordings]
    if len(set(keys)) == 1 and not recordings[0].group:
        keys = range(len(recordings))
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    return np.asarray(np.array([numbers[key] for key in keys])[windows.owners])


def add_intervals(uncertainty: Uncertainty, predictions: Predictions, folds: Array | None = None) -> None:
    """For all of `predictions.scores()`. With each window's fold, for the means of the folds' scores."""
    owners, units = predictions.windows.owners, independent_units(predictions.windows)
    firsts = np.unique(owners, return_index=True)[1]
    parts = np.zeros(len(owners), int) if folds is None else folds

    @cache  # leaving out a group changes only its own fold
    def score(mask: bytes) -> dict[str, float]:
        return predictions.scores(np.frombuffer(mask, bool))

    def means(kept: Array) -> dict[str, float]:
        scores = [score((kept & (parts == fold)).tobytes()) for fold in np.unique(parts[kept])]
        return {name: _mean([each[name] for each in scores]) for name in scores[0]}

    limits = _LIMITS | {_RECORDING + name: each for name, each in _LIMITS.items()}
    uncertainty.add_statistics(means, units, limits, _PARTS)
    if predictions.classes and folds is None:  # a count has a more exact interval
        truth, outputs = predictions.of_recordings()
        right = predictions.outputs.argmax(1) == predictions.truth
        uncertainty.add_mean("accuracy", right, groups=units, limits=SHARE)
        uncertainty.add_mean(f"{_RECORDING}accuracy", outputs.argmax(1) == truth, groups=units[firsts], limits=SHARE)

    for prefix, truth, own in (
        ("", predictions.truth, parts),
        (_RECORDING, predictions.of_recordings()[0], parts[firsts]),
    ):
        levels = [_chance(truth[own == fold], bool(predictions.classes)) for fold in np.unique(own)]
        uncertainty.chance |= {prefix + name: _mean([each[name] for each in levels]) for name in levels[0]}


def _chance(truth: Array, has_classes: bool) -> dict[str, float]:
    """What the best constant answer scores."""
    varies = 1.0 if np.ptp(truth) else math.nan
    if not has_classes:
        return {"mae": float(np.abs(truth - np.median(truth)).mean()), "rmse": float(truth.std()), "r2": 0 * varies}
    counts = np.unique(truth, return_counts=True)[1]
    accuracy = float(counts.max() / len(truth))
    return {"accuracy": accuracy, "balanced_accuracy": 1 / len(counts), "kappa": 0 * varies, "auroc": 0.5 * varies}


def _mean(values: Sequence[float]) -> float:
    """Of those that are defined."""
    defined = [value for value in values if math.isfinite(value)]
    return float(np.mean(defined)) if defined else math.nan
