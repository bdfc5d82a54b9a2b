"""Fills in the options that a plain `argparse.Namespace` leaves out."""

from typing import Any

from accelerate import Accelerator

from samestep.engine.checkpoints.kept_options import keep_stored_options, report_kept_options
from samestep.engine.data.order import LoaderSpec
from samestep.engine.devices import allow_tf32
from samestep.engine.optim.optimizers import Optimizers
from samestep.engine.optim.schedule import peak_lr
from samestep.utils.errors import UserError
from samestep.utils.logger import Logger
from samestep.utils.options import TrainOptions
from samestep.utils.options.namespace import misnamed, read_namespace


def resolve_options(
    args: Any, source: LoaderSpec, accelerator: Accelerator, logger: Logger, optimizer: Any = None
) -> TrainOptions:
    """What a Namespace does not say comes from its loader and optimizer. It gets no clipping or warm-up unasked."""
    if isinstance(args, TrainOptions):
        return args
    given, warnings = read_namespace(args, TrainOptions)
    for warning in warnings:
        logger.warn_once(warning)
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
        if options.test_only:
            raise UserError("args.test_only is set, and do_train would train. Call do_eval in its place.")
        if "tf32" in given and accelerator.device.type != "cpu":
            allow_tf32(options.tf32)
        _warn_of_unread(args, given, options, logger)
        report_kept_options(keep_stored_options(options), logger)
    return options


def _warn_of_unread(args: Any, given: dict[str, Any], options: TrainOptions, logger: Logger) -> None:
    """Not of a value that has reached the engine through the script's optimizer, loader or Accelerator."""
    accelerator = logger.accelerator
    in_effect = {
        "gradient_accumulation_steps": accelerator.gradient_accumulation_steps,
        **{name: accelerator.mixed_precision == name for name in ("bf16", "fp16")},
    }
    for spelling, value, meant in misnamed(args, given):
        if value != in_effect.get(spelling, getattr(options, meant)):
            logger.warn_once(f"the engine does not read args.{spelling}. Its option for that is args.{meant}.")
    trackers = {str(each) for each in accelerator.log_with} | {"tensorboard", "none"}
    if missing := [name for name in options.report_to if name not in trackers]:
        logger.warn_once(f'args.report_to has no effect. Pass it on: Accelerator(log_with="{missing[0]}").')
