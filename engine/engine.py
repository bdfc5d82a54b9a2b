"""The training loop, its step, and evaluation."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from samestep.engine.data.loading import StepBatch
from samestep.engine.data.order import LoaderSpec
from samestep.engine.distributed.backends import unwrap
from samestep.engine.distributed.bitwise import Alone
from samestep.engine.distributed.collectives import failing_together
from samestep.engine.distributed.fsdp import ready_to_evaluate
from samestep.engine.distributed.stopping import Interrupted
from samestep.engine.evaluation import Evaluation
from samestep.engine.findings import Findings
from samestep.engine.internals import accumulation_steps
from samestep.engine.modules import RunningStatistics
from samestep.engine.plans import plan_window
from samestep.engine.protocols import BeginsStep, Window, implements, losses_of
from samestep.engine.reporting.step_result import RankCounts, StepResult
from samestep.engine.run.callbacks import Callback
from samestep.engine.run.namespace import resolve_options
from samestep.engine.run.opening import open_run
from samestep.engine.run.running import Run, close_run, remaining_steps
from samestep.engine.scoring import ComputeMetrics, score
from samestep.engine.traits import traits_of
from samestep.utils.logger import Logger
from samestep.utils.outages import Outage


def do_train(
    args: Any,
    model: nn.Module,
    accelerator: Accelerator,
    optimizer: Any,
    dataloaders: Mapping[str, Any],
    best_val_metrics: dict[str, float] | None,
    logger: Logger,
    scheduler: Any = None,
    callbacks: Callback | Sequence[Callback] = (),
    compute_metrics: ComputeMetrics | None = None,
) -> dict[str, float]:
    """Train, or resume the run that the logger's folder holds, and return the best model's validation metrics.

    `dataloaders` is `{"train": loader, "test": [loader, ...]}`; the second are for validation, and a dict of them
    by name is scored as `val/NAME/...`. `optimizer` and `scheduler` may be lists, and anything may be prepared or
    not. `best_val_metrics` holds any score to beat, and is updated in place. Each of `callbacks` gets an `Event`
    after a step, an evaluation and a checkpoint. `compute_metrics` gets all predictions and labels of a validation.
    """
    best = {} if best_val_metrics is None else best_val_metrics
    opened = open_run(args, model, accelerator, optimizer, dataloaders, best, logger, scheduler, callbacks)
    with opened as run, stopping_cleanly(run), closing(remaining_steps(run)) as steps:
        state = run.state

        def validate_if_due() -> None:
            if not run.validation.is_due(run.is_over):
                return
            save(run, provisional=not run.is_over)  # so that a crash in validation costs no step
            metrics: dict[str, float] = {}
            findings = [run.validation.findings(each, run.is_over) for each in run.validation.sets]
            with run.backend.unsharded_model(on_device=True) as module:
                for each, own in zip(run.validation.sets, findings, strict=True):
                    details = each.split, run.is_over, run.stop_request.check, compute_metrics, own
                    found = do_eval(each.args, module, accelerator, each.source, logger, *details)
                    metrics |= each.labelled(found)
            run.validation.record(run.backend, metrics, findings, run.is_over)
            if state.step:
                run.learning_rate.after_evaluation(run.validation.criterion.value(metrics))
            run.notify("evaluation", metrics=metrics)

        validate_if_due()  # a checkpoint is from before its step's validation
        for loaded in steps:
            state.step = logger.step = state.step + 1
            run.learning_rate.set_for_step(state.step)
            result = take_step(run, loaded)
            state.position = loaded.after
            log_step(run, loaded, result)
            run.health.check()
            if result.counts.save_requests or run.checkpointer.is_scheduled:
                save(run)
            if result.counts.stop_requests:
                stop(run)
            validate_if_due()

        if not run.was_finished:
            run.health.check_at_end(run.validation.went_well)
            save(run)
        best.update(close_run(run))
    return best


def take_step(run: Run, loaded: StepBatch) -> StepResult:
    """One optimizer step on the global batch, with one host synchronisation however many micro-batches it has."""
    args, backend, accelerator = run.args, run.backend, run.backend.accelerator
    run.randomness.seed(run.state.step)
    if implements(backend.module, BeginsStep):
        backend.module.begin_step(run.state.step, run.total_steps)
    backend.begin_step(args.clip_gradient)
    statistics = RunningStatistics(backend.batch_norms)

    grad_norm = torch.tensor(math.nan)  # stays so if no process could read any of the examples
    totals = {"loss": grad_norm}
    if loaded.batches:
        totals = accumulate_within_memory(run, loaded)
        grad_norm = accelerator.clip_grad_norm_(backend.reduced_parameters(), args.clip_gradient or math.inf)
        grad_norm = backend.checked_norm(grad_norm)

    counts = RankCounts(loaded.examples, len(loaded.skipped), run.stop_request.is_made, run.checkpointer.is_overdue)
    result = StepResult.of(accelerator, totals, grad_norm, counts, run.learning_rate.in_use())
    if result.finite:
        backend.optimizer_step()
        backend.average.update(args.ema_decay, run.state.step - run.state.skipped_steps)
    else:
        statistics.restore()
    if accelerator.scaler is not None and loaded.batches:
        accelerator.scaler.update()
    backend.zero_grad()
    run.learning_rate.after_step()
    return result


def accumulate_within_memory(run: Run, loaded: StepBatch) -> dict[str, Tensor]:
    """Where memory runs out and it is safe to begin again, the micro-batches are halved until they fit."""
    agreed: dict[str, Tensor] = {}
    graph_memory = run.graph_memory
    while True:
        try:
            return accumulate_gradients(run, loaded, graph_memory, agreed)
        except Exception as error:
            if not run.retry.is_possible(error, loaded):
                raise
            failure = error.with_traceback(None)  # which holds the activations
        halved = run.retry.in_halves(loaded)
        if halved is None:
            raise failure
        loaded, graph_memory = halved, graph_memory and 0


def accumulate_gradients(
    run: Run, loaded: StepBatch, graph_memory: int | None, agreed: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Forward and backward for each micro-batch. Returns this process's part of the losses."""
    backend, accelerator = run.backend, run.backend.accelerator
    with run.randomness.of_step(run.state.step, loaded) as running:
        window = Window(
            model=backend.model,
            module=backend.module,
            batches=loaded.on_device,
            sizes=[len(each) for each in loaded.numbers],
            accelerator=accelerator,
            host_batches=loaded.batches,
            running=running,
            places=loaded.places,
            graph_memory=graph_memory,
            agreed=agreed,
        )
        with accelerator.autocast():
            closures = plan_window(window)
        with accumulation_steps(accelerator, backend.begin_window(window, len(closures))):
            for index, closure in enumerate(closures):
                with accelerator.accumulate(backend.model):
                    with accelerator.autocast(), running(index):
                        outputs = closure()
                    losses = losses_of({"loss": outputs} if isinstance(outputs, Tensor) else outputs)
                    # Backward runs even on NaN: a process that skips it leaves the others waiting.
                    accelerator.backward(backend.for_backward(losses["loss"], len(closures)))
                backend.add_micro_batch(losses)
    return backend.end_window()


def log_step(run: Run, loaded: StepBatch, result: StepResult) -> None:
    state, logger = run.state, run.logger
    run.progress.update(state.step, loaded, result)
    run.health.note(loaded, result)
    run.checkpointer.prune_spare()
    is_logged = state.step % run.args.log_every == 0 or run.is_over or not result.finite
    if is_logged or run.callbacks:
        scalars = {**result.losses(logger.accelerator), "grad_norm": result.grad_norm, **result.lrs}
        scalars |= {"skipped_steps": state.skipped_steps} if state.skipped_steps else {}
        if is_logged:
            logger.log_scalars(scalars, state.step, "train/", epoch=loaded.epoch)
            logger.track(run.progress.speeds(), state.step)
        run.notify("step", metrics=scalars)


def save(run: Run, provisional: bool = False) -> None:
    if not run.checkpointer.is_current:
        run.health.check_weights()
        with run.checkpointer.writing(provisional) as folder:
            run.backend.accelerator.save_state(folder)
        run.notify("save", path=run.checkpointer.path)


def stop(run: Run) -> NoReturn:
    save(run)
    run.stop_request.leave(run.logger, run.state.step)


@contextmanager
def stopping_cleanly(run: Run) -> Iterator[None]:
    """For a signal or an outage between two steps, as in a validation."""
    try:
        yield
    except Interrupted:
        stop(run)
    except Outage:
        if run.checkpointer.is_current:
            run.stop_request.say_how_to_continue(run.logger, run.state.step)
        raise


def do_eval(
    args: Any,
    model: nn.Module,
    accelerator: Accelerator,
    dataloader: Any,
    logger: Logger,
    split: str = "val",
    is_last: bool = True,
    between_batches: Callable[[], None] | None = None,
    compute_metrics: ComputeMetrics | None = None,
    findings: Findings | None = None,
) -> dict[str, float]:
    """The model's metrics over the loader's examples, each counted once. Equal on all processes."""
    source = dataloader if isinstance(dataloader, LoaderSpec) else LoaderSpec(dataloader, accelerator.num_processes)
    module = unwrap(accelerator, model)
    options = resolve_options(args, source, accelerator, logger)
    source.keeps_size = bool(traits_of(module).mixes)
    # Under --bitwise each process evaluates by itself, and hears of another's failure only at the end.
    together = failing_together(accelerator, "evaluate") if options.bitwise else nullcontext()
    with together, ready_to_evaluate(module, accelerator):
        accelerator = Alone(accelerator) if options.bitwise else accelerator
        evaluation = Evaluation(options, source, accelerator, logger, split, is_last, between_batches, findings)
        return evaluation.run(module, partial(score, evaluation, module, compute_metrics))
