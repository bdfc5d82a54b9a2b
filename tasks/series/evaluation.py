"""The classifier's metrics."""

import math

import numpy as np
import torch

from samestep.engine import Evaluation
from samestep.readers.series.recording import Array
from samestep.tasks.series.data import Examples
from samestep.tasks.series.plots import confusion_picture

_SCORES = ("accuracy", "balanced_accuracy", "macro_f1", "kappa", "auroc")
CLASSIFIER_SCORES = (*_SCORES, *(f"recording_{name}" for name in _SCORES), "encoder_accuracy")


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


def by_recording(probabilities: Array, owners: Array) -> Array:
    """A recording's probabilities are the mean of its windows'."""
    sums = np.zeros((owners.max() + 1, probabilities.shape[1]))
    np.add.at(sums, owners, probabilities)
    return np.asarray(sums / np.bincount(owners)[:, None])


def score_classes(parts: list[torch.Tensor], evaluation: Evaluation) -> dict[str, float]:
    """`parts` has each batch's log-probabilities, [windows, 2, classes]: of both heads, and of the encoder's alone."""
    examples: Examples = evaluation.dataset
    rows = evaluation.gather(list(torch.cat(parts).cpu().numpy()) if parts else [])
    both, encoder = np.array(rows, float).swapaxes(0, 1)
    owners, classes = examples.windows.owners, len(examples.classes)
    truth = examples.labels[owners]
    matrix = confusion(truth, both.argmax(1), classes)
    # Normalised again in float64, or confident windows would tie at 1.
    probabilities = np.exp(both) / np.exp(both).sum(1, keepdims=True)
    averaged = by_recording(probabilities, owners)
    per_recording = confusion(examples.labels, averaged.argmax(1), classes)
    if evaluation.is_main and evaluation.is_last:
        matrices = (
            {"windows": matrix, "recordings": per_recording}
            if len(truth) > per_recording.sum()
            else {"recordings": per_recording}
        )
        evaluation.picture("confusion", confusion_picture(matrices, examples.classes))
    known = np.flatnonzero(truth < both.shape[1])
    return {
        **scores(matrix),
        "auroc": auroc(truth, probabilities),
        **{f"recording_{name}": value for name, value in scores(per_recording).items()},
        "recording_auroc": auroc(examples.labels, averaged),
        "encoder_accuracy": float(np.mean(encoder.argmax(1) == truth)),
        "loss": float(-both[known, truth[known]].mean()) if len(known) else float("nan"),
    }
