"""Before and after training: the model to start from, the one test, and the closing summary."""

import gc
import json
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch import nn

from samestep.engine.checkpoints import run_folder
from samestep.engine.checkpoints.format import MANIFEST, find_damage
from samestep.engine.checkpoints.model_state import load_weights
from samestep.engine.checkpoints.run_folder import RESULTS, SCORES
from samestep.engine.data.fingerprints import describe_data, describe_examples
from samestep.engine.data.order import LoaderSpec
from samestep.engine.digests import describe_values
from samestep.engine.distributed.backends import unwrap
from samestep.engine.distributed.collectives import on_main
from samestep.engine.distributed.launch import limit_waiting
from samestep.engine.engine import do_eval
from samestep.engine.evaluation import for_evaluation, named_loaders
from samestep.engine.findings import Findings, intervals_of, write_findings
from samestep.engine.protocols import stays_sharded
from samestep.engine.reporting.summary import START, summarise
from samestep.engine.run.agreeing import handed_out
from samestep.engine.scoring import ComputeMetrics
from samestep.engine.traits import set_traits, traits_of
from samestep.engine.weights.deferred import Deferred
from samestep.engine.weights.placement import deferring_weights, off_device
from samestep.utils.errors import UserError
from samestep.utils.files import read_json
from samestep.utils.logger import Logger, json_numbers
from samestep.utils.named_sets import check_names
from samestep.utils.options import EvaluationOptions, TrainOptions
from samestep.utils.outputs import check_run_files, write_run_file
from samestep.utils.overlaps import overlap_numbers
from samestep.utils.redaction import redacted_options
from samestep.utils.saved import any_model, find_model
from samestep.utils.uncertainty import split_of

Sets = dict[str, LoaderSpec]  # by name, which is empty where there is none

_HISTORY = "tests.jsonl"
_SIGNS_OF_A_RUN = ("checkpoints", "metrics.jsonl", "model/scores.json", "best/scores.json")


def starting_model(args: TrainOptions) -> Path | None:
    """The saved model that a script should load, or None if it should build one from its options."""
    if args.test_only and args.test_ckpt and _tested_checkpoint(args) is None:
        return _model_at(args.test_ckpt)
    if args.test_only and not args.test_ckpt and (trained := any_model(args.checkpoint_dir)):
        return trained
    if args.pretrained_weights:
        handed_out.add(args.pretrained_weights)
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
    compute_metrics: ComputeMetrics | None = None,
    start: Callable[[], nn.Module] | None = None,
) -> dict[str, Any]:
    """End a script: score the test data once, write results.json, and say where things are.

    After training, the model scored is best/ (or else model/) as `load` reads it back. Under `--test_only` it is
    `model`, on the test data or, if there is none, on `val`. Every score is also kept in tests.jsonl, with its data.
    Either may be a dict of loaders by name. `start` builds the model that the run began with, to score it beside.
    """
    limit_waiting(accelerator, args)
    folder, tests = logger.folder, _sources(dataloader, accelerator)
    check_names("--test_data", args.test_data, tests)
    path, results = folder / RESULTS, on_main(accelerator, lambda: read_json(folder / RESULTS), f"read {folder}")
    if args.test_only:
        path, results = _test_only(args, model, tests, val, results, logger, compute_metrics)
    elif tests:
        if stored := on_main(accelerator, lambda: run_folder.stored_micro_batch(folder), f"read {folder}"):
            args = for_evaluation(args, *stored)
        results = _final_test(args, model, load, start, tests, results, logger, compute_metrics)
    summarise(results, path, logger, trained=not args.test_only)
    for tracker in accelerator.trackers:
        tracker.finish()
    run_folder.unlock(folder)
    return results


def _sources(loaders: Any, accelerator: Accelerator) -> Sets:
    return {name: LoaderSpec(loader, accelerator.num_processes) for name, loader in named_loaders([loaders])}


def _final_test(
    args: TrainOptions,
    trained: nn.Module,
    load: Callable[[Path], nn.Module],
    start: Callable[[], nn.Module] | None,
    sets: Sets,
    results: dict[str, Any],
    logger: Logger,
    compute_metrics: ComputeMetrics | None,
) -> dict[str, Any]:
    accelerator, folder = logger.accelerator, logger.folder
    chosen = next(each for each in (folder / "best", folder / "model") if each.exists())
    record = _describe_test(args, args.test_data or args.train_data, sets, chosen) | {"file": RESULTS}
    if _has_test(results) and on_main(accelerator, lambda: _is_on_record(record, folder), f"read {folder}"):
        return results
    trained = unwrap(accelerator, trained)
    with off_device(trained, accelerator.device):
        with deferring_weights(args) if stays_sharded(trained) else nullcontext():
            tested = load(chosen)
        set_traits(tested, traits_of(trained))
        scores, remarks = _score(args, tested, sets, logger, "test", compute_metrics)
        del tested
        gc.collect()  # a model refers to itself through its hooks
        before = scores if start and results.get("best_step") == 0 else {}
        if start and not before:
            before = _score_start(args, start(), sets, logger, compute_metrics)
            gc.collect()
    accelerator.log(scores, step=results.get("step"))
    results = {name: value for name, value in results.items() if split_of(name.removeprefix(START)) != "test"}
    results |= json_numbers(scores) | remarks | {START + name: each for name, each in json_numbers(before).items()}
    _write(record, scores | remarks, results, logger)
    logger.write_skipped()
    return results


def _test_only(
    args: TrainOptions,
    model: nn.Module,
    test: Sets,
    val: Any,
    results: dict[str, Any],
    logger: Logger,
    compute_metrics: ComputeMetrics | None,
) -> tuple[Path, dict[str, Any]]:
    """No score of a run is replaced. One that was never tested gets these; else they go to test_only.json."""
    folder = logger.folder
    if not test and val is None:
        raise UserError("--test_only has nothing to score. Add --test_data.")
    split, data = ("test", args.test_data) if test else ("val", args.val_data)
    sets = test or _sources(val, logger.accelerator)
    check_names(f"--{split}_data", data, sets)
    record = _describe_test(args, data or args.train_data, sets, _tested_checkpoint(args) or starting_model(args))
    holds_run = "best_step" in results or any((folder / name).exists() for name in _SIGNS_OF_A_RUN)
    logger.spares_scored_files = holds_run
    is_own_test = split == "test" and not args.test_ckpt and (folder / "checkpoints").exists()
    completes_run = is_own_test and bool(results) and not _has_test(results)
    record["file"] = RESULTS if completes_run or not holds_run else "test_only.json"
    on_main(logger.accelerator, lambda: check_run_files(folder, [record["file"], _HISTORY]), f"claim {folder}")

    tested, is_result = _with_tested_weights(args, model), record["file"] == RESULTS
    scores, remarks = _score(args, tested, sets, logger, split, compute_metrics, is_result)
    # results.json holds numbers only, as the programs that read it expect.
    named = {name: record[name] for name in (("step",) if record["file"] == RESULTS else ("step", "data", "model"))}
    results = (results if completes_run else named) | json_numbers(scores) | remarks
    _write(record, scores | remarks, results, logger)
    if logger.skipped and not holds_run:
        logger.write_skipped()
    return folder / record["file"], results


def _describe_test(args: TrainOptions, data: Sequence[str], sets: Sets, model: Path | None) -> dict[str, Any]:
    step = read_json(model / SCORES).get("step") or read_json(model / MANIFEST).get("step") if model else None
    contents = [part for each in sets.values() for part in (describe_data(each), describe_examples(each, args.seed))]
    fingerprint = describe_values([*contents, *filter(None, sets)])
    name = str(model or getattr(args, "model", None))
    return {"data": redacted_options(data), "fingerprint": fingerprint, "model": name, "step": step or 0}


def _has_test(results: dict[str, Any]) -> bool:
    return any(name.startswith("test/") for name in results)


def _is_on_record(record: dict[str, Any], folder: Path) -> bool:
    """Whether the test scores in results.json are of this data."""
    earlier = [each for each in _history(folder) if each.get("file") == RESULTS]
    return bool(earlier) and earlier[-1].get("fingerprint") == record["fingerprint"]


def _history(folder: Path) -> list[dict[str, Any]]:
    path = folder / _HISTORY
    return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()] if path.exists() else []


def _model_at(name: str) -> Path:
    """Weights in another project's layout have no card. They go as they are to the task, which may know them."""
    return any_model(name) or find_model(name)


def _tested_checkpoint(args: EvaluationOptions) -> Path | None:
    folder = Path(args.test_ckpt or "").expanduser()
    return folder if args.test_ckpt and (folder / MANIFEST).exists() else None


def _with_tested_weights(args: EvaluationOptions, model: nn.Module) -> nn.Module:
    if (checkpoint := _tested_checkpoint(args)) is not None:
        if damage := find_damage(checkpoint):
            raise UserError(f"{checkpoint} is damaged ({damage}). Name another --test_ckpt.")
        load_weights(checkpoint, model)
    return model


def _score(
    args: TrainOptions,
    model: nn.Module,
    sets: Sets,
    logger: Logger,
    split: str,
    compute_metrics: ComputeMetrics | None,
    is_result: bool = True,
) -> tuple[dict[str, float], dict[str, float]]:
    """The scores, and the numbers that go beside them. `is_result` says that they will be those of results.json."""
    scores, findings = _evaluate(args, model, sets, logger, split, compute_metrics)
    remarks = intervals_of(findings) | overlap_numbers(logger.overlaps, split)
    on_main(
        logger.accelerator,
        lambda: write_findings(findings, logger, split if is_result else None),
        f"write to {logger.folder}",
    )
    return scores, remarks


def _score_start(
    args: TrainOptions, model: nn.Module, sets: Sets, logger: Logger, compute_metrics: ComputeMetrics | None
) -> dict[str, float]:
    """Its pictures and tables are not written."""
    scores, _ = _evaluate(args.with_values(intervals=False), model, sets, logger, "start_test", compute_metrics)
    return {name.removeprefix("start_"): value for name, value in scores.items()}


def _evaluate(
    args: TrainOptions, model: nn.Module, sets: Sets, logger: Logger, split: str, compute_metrics: ComputeMetrics | None
) -> tuple[dict[str, float], list[Findings]]:
    for parameter in model.parameters():
        if isinstance(parameter, Deferred):
            parameter.requires_grad_(False)  # and so it is loaded in bf16 under bf16
    scores: dict[str, float] = {}
    findings = []
    for name, source in sets.items():
        place = [split, name] if name else [split]
        findings.append(Findings(source, "/".join([*place, ""])))
        details = "_".join(place), True, None, compute_metrics, findings[-1]
        metrics = do_eval(args, model, logger.accelerator, source, logger, *details)
        scores |= {"/".join([*place, metric]): value for metric, value in metrics.items()}
    return scores, findings


def _write(record: dict[str, Any], scores: dict[str, float], results: dict[str, Any], logger: Logger) -> None:
    folder, name = logger.folder, record["file"]

    def write() -> None:
        history, replaced = _history(folder), read_json(folder / name)
        if _has_test(replaced) and not any(each.get("file") == name for each in history):
            history.append({"data": None, "file": name, **replaced})
        history.append(record | json_numbers(scores))
        write_run_file(folder, name, json.dumps(results, indent=1) + "\n")
        write_run_file(folder, _HISTORY, "".join(json.dumps(redacted_options(each)) + "\n" for each in history))

    on_main(logger.accelerator, write, f"write {folder / name}")
