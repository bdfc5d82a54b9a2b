"""Fills in the options that a plain `argparse.Namespace` leaves out."""

import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, get_type_hints

import numpy as np
from accelerate import Accelerator

from samestep.engine.checkpoints.kept_options import keep_stored_options, report_kept_options
from samestep.engine.data.order import LoaderSpec
from samestep.engine.optim.optimizers import Optimizers
from samestep.engine.optim.schedule import peak_lr
from samestep.utils.logger import Logger
from samestep.utils.options import TrainOptions
from samestep.utils.options.flags import ALIASES
from samestep.utils.options.values import from_python

# Scripts in the field write 0 or -1 for "not set" in these.
_UNSET_BELOW_ONE = ("start_epoch", "save_every", "eval_every_iteration", "start_eval_after", "early_stopping_patience")
# A user's script reads its own data and weights and builds its own optimizer, whatever it calls those options.
_USERS_OWN = (
    *("config", "train_data", "val_data", "test_data", "val_fraction", "encoding", "test_ckpt", "pretrained_weights"),
    *("optimizer", "layer_decay", "checkpoint_dir", "push_to_hub"),
)


def resolve_options(
    args: Any, source: LoaderSpec, accelerator: Accelerator, logger: Logger, optimizer: Any = None
) -> TrainOptions:
    """What a Namespace does not say comes from its loader and optimizer. It gets no clipping or warm-up unasked."""
    if isinstance(args, TrainOptions):
        return args
    given = _given_options(args, logger)
    micro = given.get("micro_batch_size", source.batch_size)
    per_loader = micro if isinstance(micro, int) and not source.makes_batches else source.batch_size or 1
    processes = accelerator.num_processes
    if source.is_global_size and "micro_batch_size" not in given:
        micro, processes = max(1, per_loader // processes), 1
    values: dict[str, Any] = {
        "batch_size": per_loader * processes * accelerator.gradient_accumulation_steps,
        "micro_batch_size": None if source.makes_batches else micro,
        "num_workers": source.num_workers,
        "clip_gradient": 0.0,
        "warm_lr_iters": None if "warm_lr_epochs" in given else 0,
        "checkpoint_dir": str(logger.folder),
    }
    if optimizer is not None:
        values["base_lr"] = peak_lr(Optimizers(optimizer))
        if not given.keys() & {"max_epoch", "max_steps"}:
            logger.warn_once(
                f"args has neither max_epoch nor max_steps, so the run has {TrainOptions.default_epochs} epochs."
            )
    options = TrainOptions(**values | given)
    if optimizer is not None:
        report_kept_options(keep_stored_options(options), logger)
    return options


def _given_options(args: Any, logger: Logger) -> dict[str, Any]:
    kinds = get_type_hints(TrainOptions)
    names = {**ALIASES, **{field.name: field.name for field in fields(TrainOptions) if field.name not in _USERS_OWN}}
    given = {}
    for spelling, name in names.items():
        value = args.get(spelling) if isinstance(args, Mapping) else getattr(args, spelling, None)
        if value is None:
            continue
        parts = list(value) if isinstance(value, list | tuple) else [value]
        try:
            if not all(isinstance(each, str | int | float | np.generic | os.PathLike) for each in parts):
                raise ValueError(f"is a {type(value).__name__}")
            value = from_python(value, kinds[name])
        except ValueError as error:
            logger.warn_once(f"args.{spelling} {error}, so the engine leaves it to your script.")
            continue
        is_unset = value is None or (name in _UNSET_BELOW_ONE and value <= 0) or (name == "max_steps" and value == -1)
        if not is_unset:
            given[name] = value
    return given
