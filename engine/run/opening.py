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
from samestep.engine.checkpoints.identity import accept_other_examples, compare_runs, describe_run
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
from samestep.engine.evaluation import for_evaluation, named_loaders
from samestep.engine.memory.activations import graph_memory
from samestep.engine.memory.dry_run import DryRun
from samestep.engine.memory.micro_batch_search import choose_micro_batch
from samestep.engine.memory.retry import Retry
from samestep.engine.modules import compile_model, enable_checkpointing, enable_hub_kernels, start_training
from samestep.engine.optim.optimizers import Optimizers
from samestep.engine.optim.schedule import LearningRate, Schedule
from samestep.engine.protocols import BeginsStep, implements, is_verified
from samestep.engine.randomness.seeding import repeatable_kernels
from samestep.engine.randomness.step import StepRandomness
from samestep.engine.reporting.progress import Progress
from samestep.engine.reporting.throughput import Throughput
from samestep.engine.reporting.training_log import announce, start_logs
from samestep.engine.run.agreeing import check_options_agree, load_pretrained_weights
from samestep.engine.run.callbacks import Callback
from samestep.engine.run.checking import act_on_traits, check_model
from samestep.engine.run.criterion import Criterion
from samestep.engine.run.health import Health
from samestep.engine.run.namespace import resolve_options
from samestep.engine.run.running import Run
from samestep.engine.run.validation import Validation, ValidationSet
from samestep.engine.traits import traits_of
from samestep.utils.errors import BadExample, UserError
from samestep.utils.files import read_json
from samestep.utils.logger import Logger
from samestep.utils.named_sets import check_names
from samestep.utils.options import CheckpointOptions, OptimizationOptions, SpeedOptions, TrainOptions

_BACKENDS = {DistributedType.FSDP: Fsdp, DistributedType.DEEPSPEED: Zero}
_OF_THE_START = ("trainable", "examples", "scheduler settings", "origin", "newer options")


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
        module, optimizers = unwrap(accelerator, model), Optimizers(optimizer)
        if not is_verified(module):
            if not args.resumes:
                check_options_agree(args, optimizers)
            load_pretrained_weights(args, module, logger)
        criterion = Criterion.of(args, module, logger, [each.name for each in held_out]) if held_out else None
        learning_rate = LearningRate(_schedule(args, source), optimizers, scheduler, logger)
        checkpoint, state = _starting_point(args, learning_rate, logger)
        direction = criterion.direction if criterion else None
        learning_rate.check(direction, may_step_by_itself=implements(module, BeginsStep))

        training = describe_training(module, optimizers, learning_rate.schedulers, checkpoint)
        changes = _identify(args, state, source, held_out, training, logger)
        if args.push_to_hub:
            on_main(accelerator, partial(create_repository, args), "reach the Hub")

        backend = _prepare(args, accelerator, model, optimizers, logger)
        checkpointer = Checkpointer(args, state, backend, learning_rate.schedulers, logger)
        randomness = StepRandomness(args, module, logger)
        dry_run = DryRun(backend, randomness, source, args.seed)
        failure = check_model(args, state, dry_run, learning_rate, logger)
        changes += _divide_work(args, state, dry_run, logger)
        act_on_traits(args, state, dry_run, failure, logger)

        sizes = state.micro_batch_size, state.processes
        held_out = [replace(each, args=for_evaluation(each.args, *sizes)) for each in held_out]
        state.overlaps = [f"{each}." for each in logger.overlaps]
        validation = Validation(args, state, held_out, criterion or Criterion("loss", "min"), logger)
        if checkpoint is None:
            state.best_metrics = {name.removeprefix("val/"): float(score) for name, score in score_to_beat.items()}
            validation.plan_start(module)

        progress = Progress(logger, Throughput.of(args, dry_run, state.micro_batch_size))
        with catching_signals(accelerator.num_processes) as stop_request, closing(progress):
            run = Run(
                args=args,
                logger=logger,
                state=state,
                source=source,
                backend=backend,
                randomness=randomness,
                learning_rate=learning_rate,
                validation=validation,
                checkpointer=checkpointer,
                health=Health(args, state, backend, source, logger),
                progress=progress,
                stop_request=stop_request,
                callbacks=[callbacks] if callable(callbacks) else list(callbacks),
                graph_memory=graph_memory(args, backend, logger),
                retry=Retry(args, dry_run, logger),
            )
            yield _resume(run, checkpoint, changes)


def _starting_point(args: CheckpointOptions, learning_rate: LearningRate, logger: Logger) -> tuple[Path | None, State]:
    """The checkpoint to go on from and its state, or None and the state of a new run."""
    accelerator, reading = logger.accelerator, f"read {logger.folder}"
    stable_until = None if learning_rate.schedulers else learning_rate.schedule.stable_until
    found = on_main(accelerator, partial(run_folder.resume_point, logger, args.start_epoch), reading)
    if found is None:
        return None, State({}, stable_until=stable_until)
    checkpoint, state = on_main(accelerator, partial(run_folder.before_decay, logger, *found, stable_until), reading)
    state.stable_until = stable_until
    return checkpoint, state


def _divide_work(args: TrainOptions, state: State, dry_run: DryRun, logger: Logger) -> list[str]:
    """Give `state` this launch's micro-batch size, threads and processes. Returns what that changes for --bitwise."""
    before = state.micro_batch_size, state.threads
    state.micro_batch_size = choose_micro_batch(args, state, dry_run, logger)
    state.threads = torch.get_num_threads()
    state.processes = logger.accelerator.num_processes
    if args.bitwise and state.step and before != (state.micro_batch_size, state.threads):
        return [f"--bitwise no longer holds: the micro-batch size and the thread count were {before}"]
    if traits_of(dry_run.backend.module).mixes and state.step and before[0] != state.micro_batch_size:
        return [f"--micro_batch_size, which changes this model's step, was {before[0]}"]
    return []


def _read_loaders(
    given: Any,
    loaders: Mapping[str, Any],
    accelerator: Accelerator,
    logger: Logger,
    optimizer: Any,
) -> tuple[TrainOptions, LoaderSpec, list[ValidationSet]]:
    if loaders.get("train") is None:
        raise UserError("This run would take no step: there are no training examples.")
    if unknown := [name for name in loaders if name not in ("train", "test") and loaders[name] is not None]:
        logger.warn_once(f'dataloaders["{unknown[0]}"] is not used. Validation loaders go in a list under "test".')
    source = LoaderSpec(loaders["train"], accelerator.num_processes)
    args = resolve_options(given, source, accelerator, logger, optimizer)
    source.bitwise = args.bitwise
    held_out: list[ValidationSet] = []
    for name, loader in named_loaders(loaders.get("test")):
        number = 1 + sum(each.name == name for each in held_out)
        own = LoaderSpec(loader, accelerator.num_processes)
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
    has_other_examples = accept_other_examples(state, identity, args)
    changes = compare_runs(state.identity, identity, logger.folder) if state.identity else []
    if has_other_examples:
        logger.warn(
            "this run began in an earlier release, and its data now gives other examples. It goes on with these: "
            f"{identity['training data']} for training, and {identity['validation data']} for validation."
        )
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


def _schedule(args: OptimizationOptions, source: LoaderSpec) -> Schedule:
    lengths = source.epoch_lengths(args.seed, args.batch_size) if source.makes_batches else None
    return Schedule.of(args, source.steps_per_epoch(args.seed, args.batch_size), lengths)


def _prepare(
    args: SpeedOptions, accelerator: Accelerator, model: Any, optimizers: Optimizers, logger: Logger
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
    start_training(backend.module, optimizers.parameters())
    backend.zero_grad()
    return backend


def _resume(run: Run, checkpoint: Path | None, changes: list[str]) -> Run:
    args, state, logger, model = run.args, run.state, run.logger, run.checkpointer.model
    accelerator, folder = logger.accelerator, logger.folder
    as_built = model.frozen_values(checkpoint) if checkpoint else {}
    if checkpoint is not None:
        changes += run.checkpointer.load(checkpoint)
        logger.step = state.step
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
        is_asked = args.start_epoch is not None
        on_main(accelerator, lambda: run_folder.rewind(logger, state, is_asked), f"write to {folder}")
        on_main(accelerator, lambda: start_logs(args, state, logger), f"write to {folder}")
        if checkpoint is not None:
            logger.log_messages(f"Resuming from {checkpoint}.", *(f"{change}." for change in changes))
        announce(args, state, run.backend, run.source, run.total_steps, logger)
        logger.log_messages(run.learning_rate.describe())
    if checkpoint is not None and run.validation.restore_best(model, as_built):
        model.load(checkpoint)

    if args.compile:
        compile_model(run.backend.module, args)
    run.backend.optimizers.train()
    limit_waiting(accelerator, args)
    return replace(run, was_finished=was_finished)
