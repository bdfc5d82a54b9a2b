"""A run under way: its parts, its remaining steps, and its end."""

import itertools
import math
from collections.abc import Generator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from samestep.engine.checkpoints import run_folder
from samestep.engine.checkpoints.checkpointer import Checkpointer
from samestep.engine.checkpoints.export import export_model
from samestep.engine.checkpoints.model_card import upload
from samestep.engine.checkpoints.state import State
from samestep.engine.data.agreement import checked_stream
from samestep.engine.data.loading import StepBatch, load_steps
from samestep.engine.data.order import LoaderSpec
from samestep.engine.data.workers import Starvation, asked_workers, default_workers
from samestep.engine.distributed.backends import Backend
from samestep.engine.distributed.collectives import failing_together, on_main
from samestep.engine.distributed.stopping import StopRequest
from samestep.engine.memory.retry import Retry
from samestep.engine.modules import begin_compiled_step
from samestep.engine.optim.schedule import LearningRate
from samestep.engine.randomness.step import StepRandomness
from samestep.engine.reporting.profiling import profiling
from samestep.engine.reporting.progress import Progress
from samestep.engine.reporting.training_log import write_results
from samestep.engine.run.callbacks import Callback, Event
from samestep.engine.run.health import Health
from samestep.engine.run.validation import Validation
from samestep.utils.errors import UserError
from samestep.utils.logger import Logger
from samestep.utils.options import TrainOptions


@dataclass(frozen=True)
class Run:
    args: TrainOptions
    logger: Logger
    state: State
    source: LoaderSpec
    backend: Backend
    randomness: StepRandomness
    learning_rate: LearningRate
    validation: Validation
    checkpointer: Checkpointer
    health: Health
    progress: Progress
    stop_request: StopRequest
    callbacks: Sequence[Callback]
    graph_memory: int | None
    retry: Retry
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
            callback(Event(kind, self.state.step, self.backend.module, self.logger.is_main, **details))


def remaining_steps(run: Run) -> Generator[StepBatch, None, None]:
    """This process's micro-batches of each step, until the run is over."""
    args, state, accelerator = run.args, run.state, run.logger.accelerator
    if run.is_over:
        return
    left = run.total_steps - state.step
    steps = itertools.islice(run.source.steps(args.seed, args.batch_size, state.position, training=True), left)
    steps_of_all = checked_stream(accelerator, run.source, steps)
    workers, start = asked_workers(args, run.source), state.step
    loader = load_steps(run.source, steps_of_all, accelerator, args.seed, state.micro_batch_size, workers)
    started = default_workers(accelerator.device, run.source.dataset) if workers is None else workers
    starvation = Starvation(started, run.logger)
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
