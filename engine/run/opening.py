"""Puts a run together from what `do_train` was given, and resumes it from what the run folder holds."""

import errno
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from torch import nn

from samestep.engine.checkpoints import run_folder
from samestep.engine.checkpoints.checkpointer import Checkpointer, describe_training
from samestep.engine.checkpoints.format import format_of
from samestep.engine.checkpoints.identity import compare_runs, describe_run
from samestep.engine.checkpoints.model_card import create_repository, describe_origin
from samestep.engine.checkpoints.state import State
from samestep.engine.data.agreement import check_same_data
from samestep.engine.data.order import LoaderSpec
from samestep.engine.distributed.backends import Backend, unwrap
from samestep.engine.distributed.bitwise import Bitwise
from samestep.engine.distributed.collectives import disk_failure, on_main
from samestep.engine.distributed.fsdp import Fsdp
from samestep.engine.distributed.launch import check_launch, limit_waiting, precision_in_use
from samestep.engine.distributed.stopping import catching_signals
from samestep.engine.distributed.zero import Zero
from samestep.engine.evaluation import named_loaders
from samestep.engine.memory.activations import graph_memory
from samestep.engine.memory.dry_run import DryRun
from samestep.engine.memory.micro_batch_search import choose_micro_batch
from samestep.engine.memory.retry import Retry
from samestep.engine.modules import compile_model, enable_checkpointing, enable_hub_kernels
from samestep.engine.optim.optimizers import Optimizers
from samestep.engine.optim.schedule import LearningRate, Schedule
from samestep.engine.protocols import BeginsStep, implements
from samestep.engine.randomness.seeding import repeatable_kernels
from samestep.engine.randomness.step import StepRandomness
from samestep.engine.reporting.progress import Progress
from samestep.engine.reporting.throughput import Throughput
from samestep.engine.reporting.training_log import announce, start_logs
from samestep.engine.run.callbacks import Callback
from samestep.engine.run.criterion import Criterion
from samestep.engine.run.health import Health
from samestep.engine.run.namespace import resolve_options
from samestep.engine.run.running import Run
from samestep.engine.run.validation import Validation, ValidationSet
from samestep.utils.errors import BadExample, UserError
from samestep.utils.files import read_json
from samestep.utils.logger import Logger
from samestep.utils.named_sets import check_names
from samestep.utils.options import TrainOptions

_BACKENDS = {DistributedType.FSDP: Fsdp, DistributedType.DEEPSPEED: Zero}
_OF_THE_START = ("trainable", "examples", "scheduler settings", "origin")


@contextmanager
def open_run(
    given: Any,
    model: nn.Module,
    accelerator: Accelerator,
    optimizer: Any,
    loaders: Mapping[str, Any],
    score_to_beat: Mapping[str, float],
    logger: Logger,
    scheduler: Any,
    callbacks: Callback | Sequence[Callback],
) -> Iterator[Run]:
    """Until everything has been checked, the folder's contents stay as they are."""
    args, source, held_out = _read_loaders(given, loaders, accelerator, logger, optimizer)
    check_launch(accelerator, args)
    with _holding_folder(args, logger), repeatable_kernels(accelerator.device, args.deterministic or args.bitwise):
        folder = logger.folder
        found = on_main(accelerator, partial(run_folder.resume_point, logger, args.start_epoch), f"read {folder}")
        checkpoint, state = found or (None, State({}))
        if state.first_format == 1:
            args, source, held_out = _read_loaders(given, loaders, accelerator, logger, optimizer, keep_batches=False)

        module, optimizers = unwrap(accelerator, model), Optimizers(optimizer)
        criterion = Criterion.of(args, module, logger, [each.name for each in held_out]) if held_out else None
        learning_rate = LearningRate(_schedule(args, source), optimizers, scheduler, logger)
        stable_until = None if learning_rate.schedulers else learning_rate.schedule.stable_until
        if found:
            choose = partial(run_folder.before_decay, logger, *found, stable_until)
            checkpoint, state = on_main(accelerator, choose, f"read {folder}")
        state.stable_until = stable_until
        direction = criterion.direction if criterion else None
        learning_rate.check(direction, may_step_by_itself=implements(module, BeginsStep))
        training = describe_training(module, optimizers, learning_rate.schedulers, checkpoint)
        changes = _identify(args, state, source, held_out, training, logger)
        if checkpoint is None:
            state.best_metrics = {name.removeprefix("val/"): float(score) for name, score in score_to_beat.items()}

        if args.push_to_hub:
            on_main(accelerator, partial(create_repository, args), "reach the Hub")
        backend = _prepare(args, accelerator, model, optimizers, logger)
        checkpointer = Checkpointer(args, state, backend, learning_rate.schedulers, logger)
        randomness = StepRandomness(args, module, logger, args.native_dropout or state.first_format == 1)
        dry_run = DryRun(backend, randomness, source, args.seed)
        before = (state.micro_batch_size, state.threads)
        state.micro_batch_size, state.threads = (
            choose_micro_batch(args, state, dry_run, logger),
            torch.get_num_threads(),
        )
        if args.bitwise and checkpoint and before != (state.micro_batch_size, state.threads):
            changes.append(f"--bitwise no longer holds: the micro-batch size and the thread count were {before}")
        state.processes = accelerator.num_processes
        validation = Validation(args, state, held_out, criterion or Criterion("loss", "min"), logger)
        if checkpoint is None:
            validation.plan_start(module)
        progress = Progress(logger, Throughput.of(args, dry_run, state.micro_batch_size))
        with catching_signals(accelerator.num_processes) as stop_request, closing(progress):
            health = Health(args, state, backend, source, logger)
            functions = [callbacks] if callable(callbacks) else list(callbacks)
            parts = (randomness, learning_rate, validation, checkpointer, health, progress, stop_request, functions)
            # Keeping graphs changes the order of the passes, and so the dropout masks of a run of release 0.1.
            room = None if state.first_format == 1 else graph_memory(args, backend, logger)
            retry = Retry(args, dry_run, logger)
            yield _resume(Run(args, logger, state, source, backend, *parts, room, retry), checkpoint, changes)


def _read_loaders(
    given: Any,
    loaders: Mapping[str, Any],
    accelerator: Accelerator,
    logger: Logger,
    optimizer: Any,
    keep_batches: bool = True,
) -> tuple[TrainOptions, LoaderSpec, list[ValidationSet]]:
    if loaders.get("train") is None:
        raise UserError("This run would take no step: there are no training examples.")
    if unknown := [name for name in loaders if name not in ("train", "test") and loaders[name] is not None]:
        logger.warn_once(f'dataloaders["{unknown[0]}"] is not used. Validation loaders go in a list under "test".')
    source = LoaderSpec(loaders["train"], accelerator.num_processes, keep_batches)
    args = resolve_options(given, source, accelerator, logger, optimizer)
    source.bitwise = args.bitwise
    held_out: list[ValidationSet] = []
    for name, loader in named_loaders(loaders.get("test")):
        number = 1 + sum(each.name == name for each in held_out)
        own = LoaderSpec(loader, accelerator.num_processes, keep_batches)
        suffix = f"_{number}" if number > 1 else ""
        held_out.append(ValidationSet(name, suffix, own, resolve_options(given, own, accelerator, logger)))
    check_names("--val_data", args.val_data, [each.name for each in held_out])
    if args.early_stopping_patience and not held_out:
        raise UserError("--early_stopping_patience needs validation data. Add --val_data or --val_fraction.")
    return args, source, held_out


def _identify(
    args: TrainOptions,
    state: State,
    source: LoaderSpec,
    held_out: list[ValidationSet],
    training: dict[str, Any],
    logger: Logger,
) -> list[str]:
    """Give `state` this run's identity, unless it is another run's. Returns what has changed and may."""
    identity = describe_run(args, source, [each.source for each in held_out]) | training
    if names := [each.name for each in held_out if each.name]:
        identity["validation data"] += f" (named {', '.join(names)})"
    identity["origin"] = describe_origin(args)
    identity["precision"] = precision_in_use(logger.accelerator)
    check_same_data(logger.accelerator, identity["examples"])
    changes = compare_runs(state.identity, identity, logger.folder) if state.identity else []
    # These describe the run's start, which objects that have trained in this process no longer show.
    state.identity = identity | {name: state.identity[name] for name in _OF_THE_START if name in state.identity}
    return changes


@contextmanager
def _holding_folder(args: TrainOptions, logger: Logger) -> Iterator[None]:
    folder = logger.folder
    with ExitStack() as stack:
        if on_main(logger.accelerator, lambda: run_folder.claim(folder, args), f"claim {folder}"):
            stack.callback(run_folder.unlock, folder)
        stack.callback(logger.close)
        try:
            yield
        except OSError as error:
            is_full = error.errno in (errno.EFBIG, errno.ENOSPC, errno.EDQUOT)
            if is_full and (failure := disk_failure(error, f"write to {folder}")):
                raise failure from None
            raise


def _schedule(args: TrainOptions, source: LoaderSpec) -> Schedule:
    lengths = source.epoch_lengths(args.seed, args.batch_size) if source.makes_batches else None
    return Schedule.of(args, source.steps_per_epoch(args.seed, args.batch_size), lengths)


def _prepare(
    args: TrainOptions, accelerator: Accelerator, model: Any, optimizers: Optimizers, logger: Logger
) -> Backend:
    if args.gradient_checkpointing and not enable_checkpointing(unwrap(accelerator, model)):
        logger.warn("--gradient_checkpointing does nothing here: the model has no nn.ModuleList of blocks.")
    kind = _BACKENDS.get(accelerator.distributed_type)
    if kind is not None:
        name = "FSDP" if kind is Fsdp else "DeepSpeed"
        optimizers.check_shardable(name)
        if args.bitwise:
            raise UserError(f"--bitwise cannot cover {name}, which sums gradients in its own order. Launch with DDP.")
    backend = (kind or (Bitwise if args.bitwise else Backend))(accelerator, model, optimizers)
    if args.use_kernels and not enable_hub_kernels(backend.module):
        logger.warn("--use_kernels does nothing here: no part of the model is from transformers.")
    backend.module.train()
    backend.zero_grad()
    return backend


def _resume(run: Run, checkpoint: Path | None, changes: list[str]) -> Run:
    args, state, logger, model = run.args, run.state, run.logger, run.checkpointer.model
    accelerator, folder = logger.accelerator, logger.folder
    as_built = model.frozen_values(checkpoint) if checkpoint else {}
    if checkpoint is not None:
        changes += run.checkpointer.load(checkpoint)
        run.learning_rate.check_length()
        logger.note_skipped(BadExample(*each) for each in state.dropped)

    results = on_main(accelerator, lambda: read_json(folder / run_folder.RESULTS), f"read {folder}")
    was_finished = run.is_over and results.get("step") == state.step and args.start_epoch is None
    if was_finished:
        logger.log_messages(
            f"{folder} is already finished, at step {state.step}. Raise --max_epoch or --max_steps to extend it, or "
            "name another --checkpoint_dir.",
            *(f"That {change} has no effect." for change in changes),
        )
    else:
        # Format 1 kept no earlier best model, so there a best/ from after the checkpoint stays unless the user rewinds.
        rewinds_models = args.start_epoch is not None or checkpoint is None or format_of(checkpoint) > 1
        on_main(accelerator, lambda: run_folder.rewind(logger, state, rewinds_models), f"write to {folder}")
        on_main(accelerator, lambda: start_logs(args, state, logger), f"write to {folder}")
        if checkpoint is not None:
            logger.log_messages(f"Resuming from {checkpoint}.", *(f"{change}." for change in changes))
        announce(args, state, run.backend, run.source, run.total_steps, logger)
        logger.log_messages(run.learning_rate.describe())
    if checkpoint is not None and run.validation.restore_best(model, as_built):
        model.load(checkpoint)

    was_cut = state.micro_batch_size * state.processes < args.batch_size
    for options in (args, *(each.args for each in run.validation.sets)):
        if options.micro_batch_size == "auto" or (options.micro_batch_size is None and was_cut):
            options.micro_batch_size = state.micro_batch_size  # evaluation and the final test use it too
    if args.compile:
        compile_model(run.backend.module, args)
    run.backend.optimizers.train()
    limit_waiting(accelerator, args)
    return replace(run, was_finished=was_finished)
