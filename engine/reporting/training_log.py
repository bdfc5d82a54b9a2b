"""What a run says and writes about itself as it starts, at each step, and as it ends."""

import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from samestep.engine.checkpoints.format import CONFIG, stored_options
from samestep.engine.checkpoints.kept_options import plain_options
from samestep.engine.checkpoints.run_folder import RESULTS
from samestep.engine.checkpoints.state import State
from samestep.engine.data.order import UNCUT, LoaderSpec
from samestep.engine.distributed.backends import Backend
from samestep.engine.distributed.collectives import on_main
from samestep.engine.distributed.launch import precision_in_use
from samestep.engine.randomness.seeding import derive_seed
from samestep.engine.weights.precision import count_parameters
from samestep.utils.errors import UserError
from samestep.utils.logger import Logger, json_numbers
from samestep.utils.options import TrainOptions
from samestep.utils.outputs import RUN_FILES, claim_run_files, write_run_file
from samestep.utils.overlaps import overlap_numbers
from samestep.utils.redaction import redacted


def write_config(args: TrainOptions, folder: Path) -> dict[str, Any]:
    """Returns the options as config.yaml has them."""
    options = plain_options(args) | {"start_epoch": None}
    del options["config"]
    claim_run_files(folder, RUN_FILES)
    # To change a value there is to change the option, so only a file with comments or the like is worth setting aside.
    with suppress(UserError, OSError, UnicodeError):
        if (before := (folder / CONFIG).read_text(encoding="utf-8")) == _as_yaml(stored_options(folder)):
            write_run_file(folder, CONFIG, before)
    write_run_file(folder, CONFIG, _as_yaml(options))
    return options


def _as_yaml(options: dict[str, Any]) -> str:
    return yaml.safe_dump(options, sort_keys=False, allow_unicode=True)


def start_logs(args: TrainOptions, state: State, logger: Logger) -> None:
    """config.yaml, TensorBoard and the other trackers. For the main process."""
    accelerator, folder = logger.accelerator, logger.folder
    options = write_config(args, folder)
    logger.write_accepted()
    logger.open(resumed_step=state.step)
    logger.write_skipped()
    if accelerator.log_with and not accelerator.trackers:
        name = f"{derive_seed(str(folder.resolve()), json.dumps(state.identity['fixed'])):x}"
        wandb: dict[str, Any] = {"id": name, "resume": "allow", "name": folder.name, "dir": str(folder)}
        if any(redacted(word) != word for word in sys.argv):  # W&B's metadata has the command line
            wandb["settings"] = {"x_disable_meta": True}
        accelerator.init_trackers("samestep", options, {"wandb": wandb})
        for tracker in accelerator.trackers:
            if tracker.name == "wandb":  # whose own step cannot go back, as a resumed run's does
                logger.with_step_metric.add(tracker.name)
                tracker.run.define_metric("*", step_metric="step")


def announce(
    args: TrainOptions, state: State, backend: Backend, source: LoaderSpec, steps: int, logger: Logger
) -> None:
    accelerator = backend.accelerator
    trained = sum(each.numel() for each in backend.trainable)
    total = count_parameters(backend.module) + sum(each.numel() for each in backend.outside)
    batch = f"{args.batch_size} examples"
    if source.makes_batches:
        batch = f"{source.units_per_step(args.batch_size)} of the loader's own batches (of about {source.batch_size})"
    micro = "" if state.micro_batch_size == UNCUT else f"in micro-batches of {state.micro_batch_size} "
    plural = f"es ({accelerator.distributed_type.value})" if state.processes > 1 else ""
    logger.log_messages(
        f"Training {trained:,} of {total:,} parameters for {steps:,} steps of {batch}, {micro}on {state.processes} "
        f"{accelerator.device.type} process{plural}, mixed precision: {precision_in_use(accelerator)}."
    )
    if args.bitwise:
        logger.log_messages(f"Bit-identical on any number of processes that each have {state.threads} thread(s).")
        if state.processes > 1 and state.micro_batch_size == args.batch_size:
            logger.warn("--bitwise leaves the batch as one micro-batch, so one process works. Add --micro_batch_size.")
    if args.ema_decay:
        logger.log_messages(f"What is evaluated and exported is the EMA of the weights, with decay {args.ema_decay:g}.")


def write_results(state: State, best: Mapping[str, Any], logger: Logger) -> None:
    results = {"step": state.step, **({"best_step": best["step"]} if best else {})}
    results |= {f"val/{name}": value for name, value in best.get("metrics", {}).items()}
    results |= {f"start/{name}": value for name, value in json_numbers(state.start_metrics).items()}
    results |= best.get("intervals", {}) | overlap_numbers(logger.overlaps, "val")
    path, text = logger.folder / RESULTS, json.dumps(results, indent=1) + "\n"
    on_main(logger.accelerator, lambda: write_run_file(logger.folder, RESULTS, text), f"write {path}")
