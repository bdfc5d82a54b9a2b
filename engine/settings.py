"""Fills in the options that a plain `argparse.Namespace` leaves out."""

from dataclasses import fields
from typing import Any

from accelerate import Accelerator

from samestep.engine.data.order import Source
from samestep.utils.config import ALIASES
from samestep.utils.logger import Logger
from samestep.utils.options import TrainOptions

# Scripts in the field write 0 or -1 for "not set" in these.
_UNSET_BELOW_ONE = ("start_epoch", "save_every", "eval_every_iteration", "start_eval_after", "early_stopping_patience")


def settle(args: Any, source: Source, accelerator: Accelerator, logger: Logger, optimizer: Any = None) -> TrainOptions:
    """What a Namespace does not say comes from its loader and optimizer. It gets no clipping or warm-up unasked."""
    if isinstance(args, TrainOptions):
        return args
    given = {name: value for name, value in vars(args).items() if value is not None}
    given = {ALIASES[name]: value for name, value in given.items() if name in ALIASES} | given
    given = {name: value for name, value in given.items() if name not in _UNSET_BELOW_ONE or value > 0}
    if given.get("max_steps") == -1:
        del given["max_steps"]
    micro = given.get("micro_batch_size", source.batch_size)
    per_process = micro if isinstance(micro, int) else source.batch_size or 1
    values: dict[str, Any] = {
        "batch_size": per_process * accelerator.num_processes * accelerator.gradient_accumulation_steps,
        "micro_batch_size": micro,
        "num_workers": source.num_workers,
        "clip_gradient": 0.0,
        "warm_lr_iters": None if "warm_lr_epochs" in given else 0,
    }
    if optimizer is not None:
        group = optimizer.param_groups[0]
        values["base_lr"] = float(group.get("initial_lr", group["lr"]))
    # A user's script reads its own data and weights, whatever it calls those options.
    own = ("config", "train_data", "val_data", "test_data", "test_ckpt", "pretrained_weights", "optimizer")
    values |= {field.name: given[field.name] for field in fields(TrainOptions) if field.name in given.keys() - own}
    trackers = values.get("report_to", ())
    values["report_to"] = (trackers,) if isinstance(trackers, str) else tuple(trackers)
    values["checkpoint_dir"] = str(logger.folder)
    return TrainOptions(**values)
