"""Scores of classes and of numeric targets: over windows, over recordings, and for each group."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from samestep.readers.series.recording import Array, natural_order
from samestep.readers.series.signal.windows import Windows
from samestep.readers.series.targets import window_targets

CLASS_SCORES = ("accuracy", "balanced_accuracy", "macro_f1", "kappa", "auroc")


@dataclass
class Predictions:
    windows: Windows
    classes: Sequence[str]  # the model's; none for a regressor
    outputs: Array  # [windows, classes] of probabilities, or [windows, 1] in the target's units

    @cached_property
    def names(self) -> list[str]:
        """Classes that the model does not know come after its own, so that they count as its mistakes."""
        return list(dict.fromkeys([*self.classes, *(each.label or "" for each in self.windows.recordings)]))

    @cached_property
    def truth(self) -> Array:
        """Each window's place in `names`, or its target."""
        if not self.classes:
            return window_targets(self.windows)
        numbers = {name: number for number, name in enumerate(self.names)}
        return np.array([numbers[each.label or ""] for each in self.windows.recordings], int)[self.windows.owners]

    def of_recordings(self) -> tuple[Array, Array]:
        """`truth` and `outputs`, with one row a recording."""
        owners = self.windows.owners
        truth = by_recording(self.truth[:, None], owners)[:, 0].astype(self.truth.dtype)
        return truth, by_recording(self.outputs, owners)

    def scores(self) -> dict[str, float]:
        per_recording = {f"recording_{name}": value for name, value in self._score(*self.of_recordings()).items()}
        return self._score(self.truth, self.outputs) | per_recording

    def group_scores(self) -> dict[str, dict[str, float]]:
        """Over each group's windows."""
        groups = np.array([each.group or "" for each in self.windows.recordings])[self.windows.owners]
        found = {}
        for group in sorted(set(groups.tolist()) - {""}, key=natural_order):
            own = groups == group
            found[group] = {"windows": int(own.sum()), **self._score(self.truth[own], self.outputs[own])}
        return found

    def _score(self, truth: Array, outputs: Array) -> dict[str, float]:
        if not self.classes:
            return regression_scores(truth, outputs[:, 0])
        return scores(confusion(truth, outputs.argmax(1), len(self.names))) | {"auroc": auroc(truth, outputs)}


def confusion(truth: Array, predicted: Array, classes: int) -> Array:
    """[true class, predicted class]"""
    return np.bincount(truth * classes + predicted, minlength=classes**2).reshape(classes, classes)


def scores(matrix: Array) -> dict[str, float]:
    """Recall is averaged over the classes that occur, and F1 over those that occur or are predicted."""
    right, true, predicted = matrix.diagonal(), matrix.sum(1), matrix.sum(0)
    either = true + predicted
    accuracy = right.sum() / true.sum()
    chance = (true / true.sum()) @ (predicted / true.sum())
    return {
        "accuracy": float(accuracy),
        "balanced_accuracy": float(np.mean(right[true > 0] / true[true > 0])),
        "macro_f1": float(np.mean(2 * right[either > 0] / either[either > 0])),
        "kappa": float((accuracy - chance) / (1 - chance)) if chance < 1 else math.nan,
    }


def auroc(truth: Array, probabilities: Array) -> float:
    """One class against the rest, averaged over the classes that occur. One that the model lacks scores 0.5."""
    present = np.unique(truth)
    if len(present) < 2 or np.isnan(probabilities).any():
        return math.nan
    areas = []
    for label in present:
        if label >= probabilities.shape[1]:
            areas.append(0.5)
            continue
        own, others = probabilities[truth == label, label], np.sort(probabilities[truth != label, label])
        beaten = (np.searchsorted(others, own, "left") + np.searchsorted(others, own, "right")) / 2
        areas.append(beaten.mean() / len(others))
    return float(np.mean(areas))


def regression_scores(truth: Array, predicted: Array) -> dict[str, float]:
    """Targets that are all the same have no r2."""
    errors = predicted - truth
    square = float(np.mean(errors**2))
    r2 = 1 - square / float(truth.var()) if np.ptp(truth) else math.nan
    return {"mae": float(np.abs(errors).mean()), "rmse": math.sqrt(square), "r2": r2}


def by_recording(probabilities: Array, owners: Array) -> Array:
    """A recording's probabilities are the mean of its windows'."""
    sums = np.zeros((owners.max() + 1, probabilities.shape[1]))
    np.add.at(sums, owners, probabilities)
    return np.asarray(sums / np.bincount(owners)[:, None])
