"""Before and after training: the model to start from, the one test, and the closing summary."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from samestep.engine.checkpoints import run_folder
from samestep.engine.checkpoints.format import MANIFEST, find_damage, read_weights
from samestep.engine.checkpoints.run_folder import RESULTS, SCORES, read_json
from samestep.engine.distributed.collectives import on_main
from samestep.engine.engine import do_eval
from samestep.engine.modules import changing_tensors
from samestep.engine.reporting.progress import format_metrics
from samestep.utils.errors import UserError
from samestep.utils.files import write_if_changed
from samestep.utils.logger import Logger, json_numbers
from samestep.utils.options import TrainOptions
from samestep.utils.saved import any_model, find_model


def starting_model(args: TrainOptions) -> Path | None:
    """The saved model that a script should load, or None if it should build one from its options."""
    if args.test_only and args.test_ckpt and _tested_checkpoint(args) is None:
        return _model_at(args.test_ckpt)
    if args.test_only and not args.test_ckpt and (trained := any_model(args.checkpoint_dir)):
        return trained
    if args.pretrained_weights:
        return _model_at(args.pretrained_weights)
    if args.test_only and not args.test_ckpt and not getattr(args, "model", None):
        raise UserError(f"--test_only found no model in {args.checkpoint_dir}. Name one with --test_ckpt.")
    return None


def do_test(
    args: TrainOptions,
    model: nn.Module,
    accelerator: Accelerator,
    dataloader: Any,
    logger: Logger,
    load: Callable[[Path], nn.Module],
    val: Any = None,
) -> dict[str, Any]:
    """End a script: score the test data once, write results.json, and say where things are.

    After training, the model scored is best/ (or else model/) as `load` reads it back. Under `--test_only` it is
    `model`, on the test data or, if there is none, on `val`.
    """
    folder = logger.folder
    results = on_main(accelerator, lambda: read_json(folder / RESULTS), f"read {folder}")
    path = folder / RESULTS
    tested = any(name.startswith("test/") for name in results)
    scores: dict[str, float] = {}
    if args.test_only:
        split, loader = ("val", val) if dataloader is None else ("test", dataloader)
        scores = _score(args, _with_tested_weights(args, model), accelerator, loader, logger, split)
        if (folder / "checkpoints").exists() and (tested or args.test_ckpt or split == "val" or not results):
            path, results = folder / "test_only.json", {}  # the run's own results stay as they are
        elif not (folder / "checkpoints").exists():
            results = {}
        source = starting_model(args)
        results = {"step": read_json(source / SCORES).get("step", 0) if source else 0} | results
    elif dataloader is not None and not tested:
        chosen = next(each for each in (folder / "best", folder / "model") if each.exists())
        scores = _score(args, load(chosen), accelerator, dataloader, logger, "test")
        accelerator.log(scores, step=results.get("step"))
    if scores:
        results |= json_numbers(scores)
        on_main(accelerator, lambda: _write(path, results, logger), f"write {path}")
    _summarise(results, path, logger, trained=not args.test_only)
    for tracker in accelerator.trackers:
        tracker.finish()
    run_folder.unlock(folder)
    return results


def _model_at(name: str) -> Path:
    """Weights in another project's layout have no card. They go as they are to the task, which may know them."""
    return any_model(name) or find_model(name)


def _tested_checkpoint(args: TrainOptions) -> Path | None:
    folder = Path(args.test_ckpt or "").expanduser()
    return folder if args.test_ckpt and (folder / MANIFEST).exists() else None


def _with_tested_weights(args: TrainOptions, model: nn.Module) -> nn.Module:
    if (checkpoint := _tested_checkpoint(args)) is not None:
        if damage := find_damage(checkpoint):
            raise UserError(f"{checkpoint} is damaged ({damage}). Name another --test_ckpt.")
        weights = read_weights(checkpoint, model)
        with torch.no_grad():
            for name, tensor in changing_tensors(model).items():
                tensor.copy_(weights[name])
    return model


def _score(
    args: TrainOptions, model: nn.Module, accelerator: Accelerator, loader: Any, logger: Logger, split: str
) -> dict[str, float]:
    if loader is None:
        raise UserError("--test_only has nothing to score. Add --test_data.")
    metrics = do_eval(args, model, accelerator, loader, logger, split)
    return {f"{split}/{name}": value for name, value in metrics.items()}


def _write(path: Path, results: dict[str, Any], logger: Logger) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.name == RESULTS and logger.skipped:
        logger.write_skipped()
    write_if_changed(path, json.dumps(results, indent=1) + "\n")


def _summarise(results: dict[str, Any], path: Path, logger: Logger, trained: bool) -> None:
    folder = logger.folder
    lines = ["", f"Results, in {path}:"]
    if trained:
        best = (
            f"; the scores are those of the best model, from step {results['best_step']}"
            if "best_step" in results
            else ""
        )
        lines.append(f"  {results['step']:,} steps{best}")
    for split in ("val/", "test/"):
        if scores := {name: value for name, value in results.items() if name.startswith(split) and value is not None}:
            lines.append(f"  {format_metrics(scores)}")
    if logger.skipped:
        lines.append(f"  {len(logger.skipped):,} examples were left out (skipped); see {folder / 'skipped.csv'}")
    places = {"Best model": "best", "Final model": "model", "Pictures": "pictures"} if trained else {}
    lines += [f"{label}: {folder / name}" for label, name in places.items() if (folder / name).exists()]
    if trained:
        lines.append(f"Curves: tensorboard --logdir {folder / 'tensorboard'}")
    logger.log_messages("\n".join(lines))
