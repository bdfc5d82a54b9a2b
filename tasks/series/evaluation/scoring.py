"""Scoring a classifier or a regressor, and the images and tables that go with the scores."""

import math

import numpy as np
import torch

from samestep.engine import Evaluation
from samestep.engine.toolkit import Direction
from samestep.readers.series.signal.recording import Array
from samestep.tasks.common.figures import confusion_image
from samestep.tasks.series.data import WindowDataset
from samestep.tasks.series.evaluation.intervals import add_intervals, independent_units
from samestep.tasks.series.evaluation.metrics import CLASS_SCORES, Predictions
from samestep.tasks.series.evaluation.plots import bars_image, scatter_image
from samestep.tasks.series.options import FoldOptions
from samestep.utils.logger import Logger
from samestep.utils.outputs import claim_run_files, replacing_run_file
from samestep.utils.uncertainty import POSITIVE, SHARE

OUTPUTS = "test_outputs.npy"  # with --folds, which pools them
_SIDES = ("encoder_accuracy", "fixed_accuracy")
CLASSIFIER_SCORES = (*CLASS_SCORES, *(f"recording_{name}" for name in CLASS_SCORES), *_SIDES)
REGRESSOR_DIRECTIONS: dict[str, Direction] = {
    **dict.fromkeys(("loss", "mae", "rmse", "recording_mae", "recording_rmse"), "min"),
    **dict.fromkeys(("r2", "recording_r2"), "max"),
}


def score_classes(parts: list[torch.Tensor], evaluation: Evaluation) -> dict[str, float]:
    """`parts` has each batch's log-probabilities, [windows, 2 or 3, classes]: the mix's, then each side's."""
    examples: WindowDataset = evaluation.dataset
    both, *sides = _gather(parts, evaluation).swapaxes(0, 1)
    # Normalised again in float64, or confident windows would tie at 1.
    probabilities = np.exp(both) / np.exp(both).sum(1, keepdims=True)
    predictions = Predictions(examples.windows, examples.config.classes, probabilities)
    _report(predictions, evaluation)
    truth = predictions.truth
    known = np.flatnonzero(truth < both.shape[1])
    units, uncertainty = independent_units(examples.windows), evaluation.uncertainty
    add_intervals(uncertainty, predictions)
    uncertainty.add_mean("loss", -both[known, truth[known]], groups=units[known], limits=POSITIVE)
    for name, each in zip(_SIDES, sides, strict=False):
        chance = uncertainty.chance["accuracy"]
        uncertainty.add_mean(name, each.argmax(1) == truth, groups=units, limits=SHARE, chance=chance)
    return {
        **predictions.scores(),
        **{name: float(np.mean(each.argmax(1) == truth)) for name, each in zip(_SIDES, sides, strict=False)},
        "loss": float(-both[known, truth[known]].mean()) if len(known) else math.nan,
    }


def score_targets(parts: list[torch.Tensor], evaluation: Evaluation) -> dict[str, float]:
    """`parts` has each batch's standardised predictions, [windows, 1]. The loss is their mean squared error."""
    examples: WindowDataset = evaluation.dataset
    mean, std = examples.config.target
    predictions = Predictions(examples.windows, (), _gather(parts, evaluation) * std + mean)
    _report(predictions, evaluation)
    add_intervals(evaluation.uncertainty, predictions)
    errors = ((predictions.outputs[:, 0] - predictions.truth) / std) ** 2
    evaluation.uncertainty.add_mean("loss", errors, groups=independent_units(examples.windows), limits=POSITIVE)
    found = predictions.scores()
    return found | {"loss": (found["rmse"] / std) ** 2}


def score_reconstructions(parts: list[torch.Tensor], evaluation: Evaluation) -> dict[str, float]:
    """`parts` has each batch's [windows, 3]: the model's squared error, interpolation's, and the masked values."""
    *errors, counts = _gather(parts, evaluation).T
    units, scores = independent_units(evaluation.dataset.windows), {}
    for name, sums in zip(("loss", "interpolation_loss"), errors, strict=True):
        evaluation.uncertainty.add_mean(name, sums / counts.clip(min=1), counts, units, POSITIVE)
        scores[name] = float(sums.sum() / max(counts.sum(), 1))
    return scores


def draw_errors(predictions: Predictions, logger: Logger, split: str) -> None:
    truth, outputs, names = predictions.truth, predictions.outputs, predictions.names
    if not predictions.classes:
        logger.log_image(f"{split}_scatter", scatter_image(truth, outputs[:, 0]))
        return
    levels = {"windows": (truth, outputs)} if len(truth) > len(predictions.windows.recordings) else {}
    levels["recordings"] = predictions.of_recordings()
    chosen = {title: (true, probabilities.argmax(1)) for title, (true, probabilities) in levels.items()}
    logger.log_image(f"{split}_confusion", confusion_image(chosen, names))


def report_groups(predictions: Predictions, logger: Logger, split: str) -> None:
    """SPLIT_groups.csv and its image, where there are groups. A score that a group does not have is left empty."""
    groups = predictions.group_scores()
    if not groups:
        return
    rows = [[name, *("" if math.isnan(each) else each for each in own.values())] for name, own in groups.items()]
    logger.log_table(f"{split}_groups", ["group", *next(iter(groups.values()))], rows)
    shown = "balanced_accuracy" if predictions.classes else "mae"
    if values := {name: own[shown] for name, own in groups.items() if math.isfinite(own[shown])}:
        logger.log_image(f"{split}_groups", bars_image(values, f"{shown} of each group"))


def _gather(parts: list[torch.Tensor], evaluation: Evaluation) -> Array:
    return np.array(evaluation.gather(list(torch.cat(parts).cpu().numpy()) if parts else []), float)


def _report(predictions: Predictions, evaluation: Evaluation) -> None:
    evaluation.report(lambda: _write_report(predictions, evaluation))


def _write_report(predictions: Predictions, evaluation: Evaluation) -> None:
    args, logger, split = evaluation.args, evaluation.logger, evaluation.split
    draw_errors(predictions, logger, split)
    if split.startswith("test"):  # --test_only replaces no score of a run
        report_groups(predictions, logger, f"{split}_only" if args.test_only else split)
    if split == "test" and isinstance(args, FoldOptions) and args.folds and not args.test_only:
        claim_run_files(logger.folder, [OUTPUTS])
        with replacing_run_file(logger.folder, OUTPUTS) as temporary:
            np.save(temporary, predictions.outputs)
