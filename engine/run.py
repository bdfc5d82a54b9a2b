"""The parts of a run, put together from what `do_train` was given, and resumed from what the run folder holds."""

import errno
import itertools
import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from accelerate import Accelerator, DistributedType
from torch import nn

from samestep.engine.callbacks import Callback, Event
from samestep.engine.checkpoints import run_folder
from samestep.engine.checkpoints.checkpointer import Checkpointer, describe_training
from samestep.engine.checkpoints.export import export_model
from samestep.engine.checkpoints.format import format_of
from samestep.engine.checkpoints.identity import compare_runs, describe_run
from samestep.engine.criterion import Criterion
from samestep.engine.data.agreement import check_same_data, checked_stream
from samestep.engine.data.loading import Loaded, load_steps
from samestep.engine.data.micro_batch_search import choose_micro_batch
from samestep.engine.data.order import Source
from samestep.engine.data.randomness import StepRandomness
from samestep.engine.data.seeding import repeatable_kernels
from samestep.engine.data.workers import Starvation, asked_workers
from samestep.engine.distributed.backends import Backend, unwrap
from samestep.engine.distributed.bitwise import Bitwise
from samestep.engine.distributed.collectives import disk_failure, failing_together, on_main
from samestep.engine.distributed.fsdp import Fsdp
from samestep.engine.distributed.launch import check_launch, limit_waiting
from samestep.engine.distributed.stopping import StopRequest, catching_signals
from samestep.engine.distributed.zero import Zero
from samestep.engine.evaluation import named_loaders
from samestep.engine.health import Health
from samestep.engine.modules import begin_compiled_step, compile_model, enable_checkpointing, enable_hub_kernels
from samestep.engine.optimizer import Optimizers
from samestep.engine.protocols import BeginsStep, implements
from samestep.engine.reporting.model_card import create_repository, describe_origin, upload
from samestep.engine.reporting.profiling import profiling
from samestep.engine.reporting.progress import Progress
from samestep.engine.reporting.throughput import Throughput
from samestep.engine.reporting.training_log import announce, start_logs, write_results
from samestep.engine.schedule import LearningRate, Schedule
from samestep.engine.settings import resolve_options
from samestep.engine.state import State
from samestep.engine.trial import Trial
from samestep.engine.validation import Validation, ValidationSet
from samestep.utils.errors import BadExample, UserError
from samestep.utils.files import read_json
from samestep.utils.logger import Logger
from samestep.utils.named_sets import check_names
from samestep.utils.options import TrainOptions

_BACKENDS = {DistributedType.FSDP: Fsdp, DistributedType.DEEPSPEED: Zero}
_OF_THE_START = ("trainable", "examples", "scheduler settings", "origin")


@dataclass(frozen=True)
class Run:
    args: TrainOptions
    logger: Logger
    state: State
    source: Source
    backend: Backend
    randomness: StepRandomness
    learning_rate: LearningRate
    validation: Validation
    checkpointer: Checkpointer
    health: Health
    progress: Progress
    stop_request: StopRequest
    callbacks: Sequence[Callback]
    was_finished: bool = False

    @property
    def total_steps(self) -> int:
        return self.learning_rate.schedule.total_steps

    @property
    def is_over(self) -> bool:
        epochs = self.args.max_epoch
        out_of_epochs = epochs is not None and self.state.position.epoch >= epochs
        return self.state.step >= self.total_steps or out_of_epochs or self.validation.has_stalled

    def notify(self, kind: Literal["step", "evaluation", "save"], **details: Any) -> None:
        for callback in self.callbacks:
            callback(Event(kind, self.state.step, self.backend.module, self.logger.speaks, **details))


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
        names = [each.name for each in held_out]
        criterion = Criterion.of(args, module, logger, names) if held_out else None
        learning_rate = LearningRate(_schedule(args, source), optimizers, scheduler, logger)
        stable_until = None if learning_rate.schedulers else learning_rate.schedule.stable_until
        if found:
            choose = partial(run_folder.before_decay, logger, *found, stable_until)
            checkpoint, state = on_main(accelerator, choose, f"read {folder}")
        state.stable_until = stable_until
        direction = criterion.direction if criterion else None
        learning_rate.check(direction, may_step_by_itself=implements(module, BeginsStep))
        identity = describe_run(args, source, [each.source for each in held_out])
        if any(names):
            identity["validation data"] += f" (named {', '.join(filter(None, names))})"
        check_same_data(accelerator, identity["examples"])
        identity |= describe_training(module, optimizers, learning_rate.schedulers, checkpoint)
        identity["origin"] = describe_origin(args)
        changes = compare_runs(state.identity, identity, folder) if checkpoint else []
        # These describe the run's start, which objects that have trained in this process no longer show.
        lasting = {name: state.identity[name] for name in _OF_THE_START if name in state.identity}
        state.identity = identity | lasting
        if checkpoint is None:
            state.best_metrics = {name.removeprefix("val/"): float(score) for name, score in score_to_beat.items()}

        if args.push_to_hub:
            on_main(accelerator, partial(create_repository, args), "reach the Hub")
        backend = _prepare(args, accelerator, model, optimizers, logger)
        checkpointer = Checkpointer(args, state, backend, learning_rate.schedulers, logger)
        randomness = StepRandomness(args, module, logger, args.native_dropout or state.first_format == 1)
        trial = Trial(backend, randomness, source, args.seed)
        before = (state.micro_batch_size, state.threads)
        state.micro_batch_size, state.threads = choose_micro_batch(args, state, trial, logger), torch.get_num_threads()
        if args.bitwise and checkpoint and before != (state.micro_batch_size, state.threads):
            changes.append(f"the micro-batch size and threads were {before[0]} and {before[1]}, so the bits now differ")
        state.processes = accelerator.num_processes
        validation = Validation(args, state, held_out, criterion or Criterion("loss", "min"), logger)
        if checkpoint is None:
            validation.plan_start(module)
        progress = Progress(logger, Throughput.of(args, trial, state.micro_batch_size))
        with catching_signals(accelerator.num_processes) as stop_request, closing(progress):
            health = Health(args, state, backend, source, logger)
            functions = [callbacks] if callable(callbacks) else list(callbacks)
            parts = (randomness, learning_rate, validation, checkpointer, health, progress, stop_request, functions)
            yield _resume(Run(args, logger, state, source, backend, *parts), checkpoint, changes)


def _read_loaders(
    given: Any,
    loaders: Mapping[str, Any],
    accelerator: Accelerator,
    logger: Logger,
    optimizer: Any,
    keep_batches: bool = True,
) -> tuple[TrainOptions, Source, list[ValidationSet]]:
    if loaders.get("train") is None:
        raise UserError("This run would take no step: there are no training examples.")
    if unknown := [name for name in loaders if name not in ("train", "test") and loaders[name] is not None]:
        logger.warn_once(f'dataloaders["{unknown[0]}"] is not used. Validation loaders go in a list under "test".')
    source = Source(loaders["train"], accelerator.num_processes, keep_batches)
    args = resolve_options(given, source, accelerator, logger, optimizer)
    source.bitwise = args.bitwise
    held_out: list[ValidationSet] = []
    for name, loader in named_loaders(loaders.get("test")):
        number = 1 + sum(each.name == name for each in held_out)
        own = Source(loader, accelerator.num_processes, keep_batches)
        suffix = f"_{number}" if number > 1 else ""
        held_out.append(ValidationSet(name, suffix, own, resolve_options(given, own, accelerator, logger)))
    check_names("--val_data", args.val_data, [each.name for each in held_out])
    if args.early_stopping_patience and not held_out:
        raise UserError("--early_stopping_patience needs validation data. Add --val_data or --val_fraction.")
    return args, source, held_out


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


def _schedule(args: TrainOptions, source: Source) -> Schedule:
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


def remaining_steps(run: Run) -> Generator[Loaded, None, None]:
    """This process's micro-batches of each step, until the run is over."""
    args, state, accelerator = run.args, run.state, run.logger.accelerator
    if run.is_over:
        return
    left = run.total_steps - state.step
    steps = itertools.islice(run.source.steps(args.seed, args.batch_size, state.position, training=True), left)
    steps_of_all = checked_stream(accelerator, run.source, steps)
    workers, start = asked_workers(args, run.source), state.step
    loader = load_steps(run.source, steps_of_all, accelerator, args.seed, state.micro_batch_size, workers)
    starvation = Starvation(workers, run.logger)
    with closing(loader), profiling(run.logger, left) if args.profile else nullcontext() as profile_step:
        run.progress.start(state.step, run.total_steps)
        while not run.is_over:
            # A process learns of a later step's failure one step early, and tells the others along with its loss.
            together = failing_together(accelerator, "read the data") if state.step == start else nullcontext()
            with run.progress.waiting_for_data(), together:
                loaded = next(loader, None)
            if loaded is None:
                raise UserError("This run would take no step: the training data has less than one batch.")
            begin_compiled_step(args)
            run.stop_request.failure = loaded.next_failure
            yield loaded
            starvation.check(run.progress.waiting, run.progress.working)
            if profile_step:
                profile_step()


def close_run(run: Run) -> dict[str, float]:
    """After the last checkpoint: write model/ and then results.json. Returns the best model's metrics."""
    state, logger, validation = run.state, run.logger, run.validation
    model, best = logger.folder / "model", validation.best_scores()
    if validation.has_stalled and not run.was_finished:
        stale, criterion = state.stale_evaluations, validation.criterion.name
        logger.log_messages(f"Stopping early: {criterion} has not improved in {stale} evaluations.")
    run.checkpointer.prune_spare()
    is_there = on_main(logger.accelerator, lambda: run_folder.model_step(model) == state.step, f"read {model}")
    if not (run.was_finished and is_there):
        export_model(run.backend, model, state.step, {}, state)
    if not run.was_finished:
        write_results(state, best, logger)
    run.backend.optimizers.train(False)
    if run.args.push_to_hub:
        chosen = validation.best if best else model
        address = on_main(logger.accelerator, partial(upload, run.args, chosen), f"upload {chosen}")
        logger.log_messages(f"Uploaded {chosen} to {address}")
    return {name: math.nan if value is None else value for name, value in best.get("metrics", {}).items()}
