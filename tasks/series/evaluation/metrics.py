"""Scores of classes and of numeric targets: over windows, over recordings, and for each group."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from samestep.readers.series.signal.recording import Array, natural_order
from samestep.readers.series.signal.windows import Windows
from samestep.readers.series.targets import window_targets
from samestep.tasks.series.data import class_numbers

CLASS_SCORES = ("accuracy", "balanced_accuracy", "macro_f1", "kappa", "auroc")


@dataclass
class Predictions:
    windows: Windows
    classes: Sequence[str]  # the model's; none for a regressor
    outputs: Array  # [windows, classes] of probabilities, or [windows, 1] in the target's units

    @cached_property
    def names(self) -> list[str]:
        return class_numbers(self.windows, self.classes)[0]

    @cached_property
    def truth(self) -> Array:
        """Each window's place in `names`, or its target."""
        return class_numbers(self.windows, self.classes)[1] if self.classes else window_targets(self.windows)

    def of_recordings(self) -> tuple[Array, Array]:
        """`truth` and `outputs`, with one row a recording."""
        owners = self.windows.owners
        truth = by_recording(self.truth[:, None], owners)[:, 0].astype(self.truth.dtype)
        return truth, by_recording(self.outputs, owners)

    def scores(self, kept: Array | None = None) -> dict[str, float]:
        """Of all windows, or of those in the mask `kept`, which has all or none of each recording's."""
        kept = np.ones(len(self.truth), bool) if kept is None else kept
        own = np.unique(self.windows.owners[kept])
        found = self._score(self.truth[kept], self.outputs[kept])
        is_cut = len(own) < kept.sum()
        per_recording = self._score(*(each[own] for each in self.of_recordings())) if is_cut else found
        return found | {f"recording_{name}": value for name, value in per_recording.items()}

    def group_scores(self) -> dict[str, dict[str, float]]:
        """Over each group's windows."""
        groups = np.array([each.group or "" for each in self.windows.recordings])[self.windows.owners]
        found = {}
        for group in sorted(set(groups.tolist()) - {""}, key=natural_order):
            own = groups == group
            found[group] = {"windows": int(own.sum()), **self._score(self.truth[own], self.outputs[own])}
        return found

    def _score(self, truth: Array, outputs: Array) -> dict[str, float]:
        return class_scores(truth, outputs) if self.classes else regression_scores(truth, outputs[:, 0])


def class_scores(truth: Array, probabilities: Array) -> dict[str, float]:
    """`auroc` is each class that occurs against the rest. One that the model lacks scores 0.5."""
    from sklearn import metrics  # it takes a second to load, which prediction has no use for

    predicted, present = probabilities.argmax(1), np.unique(truth)
    with warnings.catch_warnings(action="ignore"):  # of classes that do not occur, or are never predicted
        scores = {
            "accuracy": metrics.accuracy_score(truth, predicted),
            "balanced_accuracy": metrics.balanced_accuracy_score(truth, predicted),
            "macro_f1": metrics.f1_score(truth, predicted, average="macro"),
            "kappa": metrics.cohen_kappa_score(truth, predicted),
            "auroc": math.nan,
        }
    if len(present) > 1 and not np.isnan(probabilities).any():
        columns = np.pad(probabilities, ((0, 0), (0, truth.max() + 1)))[:, present]
        scores["auroc"] = metrics.roc_auc_score(truth[:, None] == present, columns)
    return {name: float(value) for name, value in scores.items()}


def regression_scores(truth: Array, predicted: Array) -> dict[str, float]:
    """Targets that are all the same have no r2."""
    from sklearn import metrics

    if not np.isfinite(predicted).all():
        return dict.fromkeys(("mae", "rmse", "r2"), math.nan)
    return {
        "mae": metrics.mean_absolute_error(truth, predicted),
        "rmse": metrics.root_mean_squared_error(truth, predicted),
        "r2": metrics.r2_score(truth, predicted) if np.ptp(truth) else math.nan,
    }


def by_recording(probabilities: Array, owners: Array) -> Array:
    """A recording's probabilities are the mean of its windows'."""
    sums = np.zeros((owners.max() + 1, probabilities.shape[1]))
    np.add.at(sums, owners, probabilities)
    return np.asarray(sums / np.bincount(owners)[:, None])
