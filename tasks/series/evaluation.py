"""The metrics of both models."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from samestep.engine import Evaluation
from samestep.readers.series.recording import Array
from samestep.tasks.series.data import Examples
from samestep.tasks.series.plots import confusion_picture, reconstruction_picture

if TYPE_CHECKING:
    from samestep.tasks.series.model import Classifier, MaskedAutoencoder

_SCORES = ("accuracy", "balanced_accuracy", "macro_f1")
CLASSIFIER_METRICS = ("loss", *_SCORES, *(f"recording_{name}" for name in _SCORES), "encoder_accuracy")
_SHOWN = 3


def confusion(truth: Array, predicted: Array, classes: int) -> Array:
    """[true class, predicted class]"""
    return np.bincount(truth * classes + predicted, minlength=classes**2).reshape(classes, classes)


def scores(matrix: Array) -> dict[str, float]:
    """Recall is averaged over the classes that occur, and F1 over those that occur or are predicted."""
    right, true, predicted = matrix.diagonal(), matrix.sum(1), matrix.sum(0)
    either = true + predicted
    values = (
        right.sum() / true.sum(),
        np.mean(right[true > 0] / true[true > 0]),
        np.mean(2 * right[either > 0] / either[either > 0]),
    )
    return dict(zip(_SCORES, map(float, values), strict=True))


def by_recording(probabilities: Array, owners: Array) -> Array:
    """A recording's probabilities are the mean of its windows'."""
    sums = np.zeros((owners.max() + 1, probabilities.shape[1]))
    np.add.at(sums, owners, probabilities)
    return np.asarray(sums / np.bincount(owners)[:, None])


def score_classes(model: "Classifier", evaluation: Evaluation) -> dict[str, float]:
    examples: Examples = evaluation.dataset
    parts = []
    for batch in evaluation:
        heads = model.batch_heads(batch)
        parts.append(torch.stack([model.combined(heads), heads["encoder"]], 1).float().log_softmax(2))
    rows = evaluation.gather(list(torch.cat(parts).cpu().numpy()) if parts else [])
    both, encoder = np.array(rows, float).swapaxes(0, 1)
    owners, classes = examples.windows.owners, len(examples.classes)
    truth = examples.labels[owners]
    matrix = confusion(truth, both.argmax(1), classes)
    whole = confusion(examples.labels, by_recording(np.exp(both), owners).argmax(1), classes)
    if evaluation.is_main and evaluation.is_last:
        matrices = {"windows": matrix, "recordings": whole} if len(truth) > whole.sum() else {"recordings": whole}
        evaluation.picture("confusion", confusion_picture(matrices, examples.classes))
    known = np.flatnonzero(truth < len(model.card.classes))
    return {
        **scores(matrix),
        **{f"recording_{name}": value for name, value in scores(whole).items()},
        "encoder_accuracy": float(np.mean(encoder.argmax(1) == truth)),
        "loss": float(-both[known, truth[known]].mean()) if len(known) else float("nan"),
    }


def score_reconstruction(model: "MaskedAutoencoder", evaluation: Evaluation) -> dict[str, float]:
    """`interpolation_loss` is what a straight line across each gap scores: the figure to beat."""
    sums = []
    shown: list[list[Array]] = []
    for batch in evaluation:
        window = model.see(batch["values"], batch["masks"], batch["lengths"])
        reconstructed, _ = model.reconstruct(window)
        errors = [model.squared_error(each, batch) for each in (reconstructed, window.values)]
        sums.append(torch.stack([*errors, model.count(batch)]))
        if evaluation.is_main and evaluation.is_last and len(shown) < _SHOWN:
            parts = (batch["values"], model.scaling.undo(reconstructed), batch["masks"])
            for row, length in enumerate(batch["lengths"][: _SHOWN - len(shown)].tolist()):
                shown.append([each[row, :, :length].float().cpu().numpy() for each in parts])
    error, plain, count = evaluation.sum(list(torch.stack(sums).sum(0)) if sums else [0.0] * 3)
    if shown:
        evaluation.picture("rebuilt", reconstruction_picture(shown, model.card.channels))
    return {"loss": error / max(count, 1), "interpolation_loss": plain / max(count, 1)}
