"""What the folds of a run add up to: the cv/ scores, each group's score, and the closing summary."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from samestep.engine.toolkit import RESULTS, on_main, run_folder, write_config
from samestep.readers.series.signal.windows import Windows
from samestep.tasks.series import leakage
from samestep.tasks.series.config import ModelConfig
from samestep.tasks.series.cross_validation.folds import FOLDS, Fold
from samestep.tasks.series.evaluation.intervals import add_intervals
from samestep.tasks.series.evaluation.metrics import Predictions
from samestep.tasks.series.evaluation.scoring import OUTPUTS, draw_errors, report_groups
from samestep.tasks.series.options import FoldOptions
from samestep.tasks.series.splits import classes_of
from samestep.utils.files import read_json
from samestep.utils.logger import Logger, json_numbers
from samestep.utils.outputs import write_run_file
from samestep.utils.overlaps import overlap_numbers
from samestep.utils.saved import find_model
from samestep.utils.text.phrases import counted, listed
from samestep.utils.uncertainty import Uncertainty, jackknife_file, remark, split_of


def report_folds(args: FoldOptions, folds: Sequence[Fold], logger: Logger) -> None:
    """Add the cv/ scores to results.json, and end the run."""
    on_main(logger.accelerator, partial(_report, args, folds, logger), f"write to {logger.folder}")
    run_folder.unlock(logger.folder)


def _report(args: FoldOptions, folds: Sequence[Fold], logger: Logger) -> None:
    path, predictions = logger.folder / RESULTS, _pooled(folds)
    own = [read_json(each.folder / RESULTS) for each in folds]
    tested = [{name[5:]: value for name, value in each.items() if name.startswith("test/")} for each in own]
    values = {name: [each[name] for each in tested if each[name] is not None] for name in tested[0]}
    found: dict[str, Any] = {f"cv/{name}": float(np.mean(each)) if each else None for name, each in values.items()}
    found |= {f"cv/std/{name}": float(np.std(each)) if each else None for name, each in values.items()}
    found |= {f"cv/pooled/{name}": value for name, value in json_numbers(predictions.scores()).items()}
    for number, each in enumerate(tested, 1):
        found |= {f"cv/fold_{number}/{name}": value for name, value in each.items()}
    leak, seen = _leakage(args, folds)
    if seen is not None:
        found["cv/seen_in_pretraining"] = len(seen)
    if seen:
        found |= overlap_numbers([leakage.overlap("cv", seen, predictions.windows.recordings, "pretraining")], "cv")
    uncertainties = _uncertainties(folds, predictions) if args.intervals else {}
    for prefix, uncertainty in uncertainties.items():
        found |= uncertainty.numbers(prefix)

    before, has_model = read_json(path), bool(run_folder.list_checkpoints(logger.folder))
    rest = {name: value for name, value in before.items() if split_of(name) != "cv"}
    results = (rest if has_model and rest else {"step": max(each["step"] for each in own)}) | found
    if results != before:
        logger.open()
        draw_errors(predictions, logger, "cv")
        report_groups(predictions, logger, "cv")
        if estimates := {
            prefix + name: estimate._asdict()
            for prefix, uncertainty in uncertainties.items()
            for name, estimate in uncertainty.estimates().items()
        }:
            logger.log_file(jackknife_file("cv"), json.dumps(estimates) + "\n")
        if not has_model:
            write_config(args, logger.folder)
            logger.write_skipped()
        write_run_file(logger.folder, RESULTS, json.dumps(results, indent=1) + "\n")
    defined = {name: len(each) for name, each in values.items()}
    logger.log_messages(_summary(args, found, defined, _has_groups(folds), logger))
    if leak:
        logger.warn(leak)
    logger.close()


def _pooled(folds: Sequence[Fold]) -> Predictions:
    """Each window's prediction by the one model that held it out."""
    first = folds[0].splits.test
    windows = Windows([each for fold in folds for each in fold.splits.test.recordings], first.window, first.stride)
    classes, parts = classes_of(windows.recordings), []
    for fold in folds:
        outputs = np.load(fold.folder / OUTPUTS)
        if classes:  # a fold's training data may lack one
            spread = np.zeros((len(outputs), len(classes)))
            spread[:, [classes.index(name) for name in ModelConfig.read(find_model(fold.folder)).classes]] = outputs
            outputs = spread
        parts.append(outputs)
    return Predictions(windows, classes, np.concatenate(parts))


def _uncertainties(folds: Sequence[Fold], predictions: Predictions) -> dict[str, Uncertainty]:
    """By the prefix of their scores: the means over the folds, and those of all predictions together."""
    fold_of = np.repeat(np.arange(len(folds)), [len(each.splits.test) for each in folds])
    means, pooled = (Uncertainty(predictions.windows.fingerprint) for _ in range(2))
    add_intervals(means, predictions, fold_of)
    add_intervals(pooled, predictions)
    return {"cv/": means, "cv/pooled/": pooled}


def _has_groups(folds: Sequence[Fold]) -> bool:
    return any(each.group for fold in folds for each in fold.splits.test.recordings)


def _leakage(args: FoldOptions, folds: Sequence[Fold]) -> tuple[str, list[str] | None]:
    """A warning, and the held-out groups or recordings that the encoders had seen, if that is known."""
    seen = [leakage.seen_by(each.source, each.splits.test.recordings, args.group) for each in folds if each.source]
    if not seen:
        return "", None
    names = [name for each in seen for name in each or ()]
    if None in seen and not names:
        doubt = f"{args.pretrained_weights} has no record of the groups or recordings that it was trained on"
        return f"{doubt}. If held-out ones are among them, the cv scores are not of unseen data.", None
    fix = "" if args.repeat_pretraining else " --repeat_pretraining trains an encoder for each fold, without them."
    what = counted(len(names), "held-out group" if _has_groups(folds) else "held-out recording")
    warning = f"the pre-trained encoder has seen {what} ({listed(names, 6)}), so the cv scores are not of unseen data."
    return warning + fix if names else "", names


def _summary(
    args: FoldOptions, found: dict[str, Any], defined: dict[str, int], has_groups: bool, logger: Logger
) -> str:
    folder, kind = logger.folder, "group" if has_groups else "recording"
    lines = ["", f"Cross-validation in {args.folds} folds by {kind}, in {folder / RESULTS}:"]
    for name, count in defined.items():
        score = f"{found[f'cv/{name}']:.4g}, with a deviation of {found[f'cv/std/{name}']:.2g}" if count else "none"
        if count < (args.folds or 0):
            score += f" ({count} folds have one; see cv/pooled/{name})"
        lines.append(f"  {'cv/' + name:32}{score}  {remark(found, f'cv/{name}')}".rstrip())
    if has_groups:
        lines.append(f"Each group's scores: {folder / 'cv_groups.csv'} and {folder / 'pictures' / 'cv_groups.png'}")
    lines.append(f"Each fold's model: {folder / FOLDS / 'fold-N'}")
    if args.refit:
        lines.append(f"The model to use is {find_model(folder)}, from all of the data. The cv scores estimate its own.")
    else:
        lines.append("There is no model from all of the data. The same command with --refit adds it.")
    return "\n".join(lines)
