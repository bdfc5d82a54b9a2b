"""A run's life around its steps: setting up or resuming, keeping count, saving, and ending."""

import itertools
import json
import math
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NoReturn

from accelerate import Accelerator

from samestep.engine.checkpoints import run_folder
from samestep.engine.checkpoints.export import export_model
from samestep.engine.checkpoints.format import State, load_checkpoint, save_checkpoint
from samestep.engine.checkpoints.identity import compare_runs, describe_run
from samestep.engine.checkpoints.run_folder import RESULTS, SCORES, read_json
from samestep.engine.data.loading import Loaded, load_steps
from samestep.engine.data.micro_batch_search import largest_micro_batch
from samestep.engine.data.order import Source
from samestep.engine.data.seeding import derive_seed, repeatable_kernels, seed_globals
from samestep.engine.distributed.backends import make_backend, unwrap
from samestep.engine.distributed.collectives import all_gather_objects, disk_failure, on_main
from samestep.engine.distributed.launch import check_launch, precision_in_use
from samestep.engine.distributed.stopping import Interrupted, StopRequest, catching_signals, command_to_continue
from samestep.engine.modules import batch_norms, compile_model, enable_checkpointing
from samestep.engine.optimizer import Schedule, note_lr_scales, set_rate
from samestep.engine.reporting.profiling import profiling
from samestep.engine.reporting.progress import Progress
from samestep.engine.settings import settle
from samestep.engine.step import Outcome
from samestep.engine.validation import Validation
from samestep.utils.config import to_yaml
from samestep.utils.errors import BadExample, RunError, UserError
from samestep.utils.files import write_if_changed
from samestep.utils.logger import Logger

# A stream's share of bad examples means little before this many have been seen.
_ENOUGH_TO_JUDGE = 200


class Run:
    def __init__(
        self,
        args: Any,
        model: Any,
        accelerator: Accelerator,
        optimizer: Any,
        loaders: Mapping[str, Any],
        logger: Logger,
    ) -> None:
        if loaders.get("train") is None:
            raise UserError("This run would take no step: there are no training examples.")
        self.accelerator, self.logger, self.folder = accelerator, logger, logger.folder
        self.source = Source(loaders["train"])
        self.args = args = settle(args, self.source, accelerator, logger, optimizer)
        check_launch(accelerator, args)
        held_out = loaders.get("test") or []
        held_out = held_out if isinstance(held_out, list | tuple) else [held_out]
        self.validation = Validation(args, [Source(each) for each in held_out if each is not None], logger)
        self.schedule = Schedule.of(args, self.source.steps_per_epoch(args.seed, args.batch_size))
        self.model, self.optimizer = model, optimizer
        self.module: Any = unwrap(accelerator, model)
        if self.validation.sources and (names := getattr(self.module, "metric_names", None)):
            self.validation.check_criterion(names)
        if args.early_stopping_patience and not self.validation.sources:
            raise UserError("--early_stopping_patience needs validation data. Add --val_data or --val_fraction.")
        self.state = State(describe_run(args, self.module, self.source, self.validation.sources))
        self.request = StopRequest()
        self.saved_at, self.saved_step = time.monotonic(), (0, 0)
        self.already_finished = False

    @contextmanager
    def opened(self, best_val_metrics: dict[str, float]) -> Iterator[None]:
        """Claim the folder and continue from what it holds."""
        accelerator, logger = self.accelerator, self.logger
        with ExitStack() as stack:
            if on_main(accelerator, lambda: run_folder.lock(self.folder), f"lock {self.folder}"):
                stack.callback(run_folder.unlock, self.folder)
            stack.callback(logger.close)
            stack.enter_context(repeatable_kernels(accelerator.device, self.args.deterministic))
            self.state.best_metrics = {name.removeprefix("val/"): score for name, score in best_val_metrics.items()}
            try:
                self._resume()
                self.request = stack.enter_context(catching_signals())
                yield
            except OSError as error:
                failure = disk_failure(error, f"write to {self.folder}") if error.errno in (27, 28, 122) else None
                raise failure or error from None

    def _resume(self) -> None:
        args, accelerator, logger = self.args, self.accelerator, self.logger
        found = on_main(accelerator, lambda: run_folder.resume_point(logger, args.start_epoch), f"read {self.folder}")
        changes = []
        if found is not None:
            changes = compare_runs(found[1].identity, self.state.identity, self.folder)
            self.state = replace(found[1], identity=self.state.identity)
            self.saved_step = (self.state.step, self.state.evaluated_at)
            logger.note_skipped(BadExample(*each) for each in self.state.dropped)
        state = self.state
        results = on_main(accelerator, lambda: read_json(self.folder / RESULTS), f"read {self.folder}")
        self.already_finished = self.is_over and results.get("step") == state.step and args.start_epoch is None
        self._prepare(found[0] if found else None)
        if self.already_finished:
            logger.log_messages(
                f"{self.folder} is already finished, at step {state.step}, and is left as it is. "
                "Raise --max_epoch or --max_steps to extend it, or name another --checkpoint_dir."
            )
            return
        on_main(accelerator, self._start_writing, f"write to {self.folder}")
        if found is not None:
            logger.log_messages(f"Resuming from {found[0]}.", *(f"{change}." for change in changes))
        self._announce()

    def _prepare(self, checkpoint: Path | None) -> None:
        args, accelerator, state = self.args, self.accelerator, self.state
        if args.gradient_checkpointing and not enable_checkpointing(self.module):
            self.logger.warn("--gradient_checkpointing does nothing here: the model has no nn.ModuleList of blocks.")
        note_lr_scales(self.optimizer, args.base_lr)
        self.backend = make_backend(accelerator, self.model, self.optimizer)
        self.module.train()
        self.module.zero_grad(set_to_none=True)

        processes = accelerator.num_processes
        micro = math.ceil(args.batch_size / processes)
        if isinstance(args.micro_batch_size, int):
            micro = min(micro, args.micro_batch_size)
        elif args.micro_batch_size == "auto":
            # Dropout depends on the split, so a resumed run keeps the size that it had for as long as that fits.
            micro = min(micro, state.micro_batch_size) if checkpoint and state.processes == processes else micro
            micro = largest_micro_batch(self.backend, self.source, args.seed, micro)
        self.requested = asdict(args)
        if args.micro_batch_size == "auto":
            args.micro_batch_size = micro  # evaluation and the final test use it too
        state.processes, state.micro_batch_size = processes, micro
        if checkpoint is not None:
            load_checkpoint(self.backend, checkpoint)
        if args.compile:
            compile_model(self.module, args)

    def _start_writing(self) -> None:
        run_folder.rewind(self.logger, self.state, deliberate=self.args.start_epoch is not None)
        options = {name: value for name, value in self.requested.items() if name != "config"} | {"start_epoch": None}
        options = json.loads(json.dumps(options, default=str))
        write_if_changed(self.folder / "config.yaml", to_yaml(options))
        self.logger.open(resumed_step=self.state.step)
        self.logger.write_skipped()
        if self.accelerator.log_with and not self.accelerator.trackers:
            name = f"{derive_seed(str(self.folder.resolve()), json.dumps(self.state.identity['fixed'])):x}"
            wandb = {"id": name, "resume": "allow", "name": self.folder.name, "dir": str(self.folder)}
            self.accelerator.init_trackers("samestep", options, {"wandb": wandb})

    def _announce(self) -> None:
        accelerator, state = self.accelerator, self.state
        trained = sum(each.numel() for each in self.backend.trainable)
        kind = f" ({accelerator.distributed_type.value})" if state.processes > 1 else ""
        self.logger.log_messages(
            f"Training {trained:,} of {sum(each.numel() for each in self.module.parameters()):,} weights for "
            f"{self.schedule.total_steps:,} steps of {self.args.batch_size} examples, in micro-batches of "
            f"{state.micro_batch_size} on {state.processes} {accelerator.device.type} "
            f"process{'es' if state.processes > 1 else ''}{kind}, mixed precision: {precision_in_use(accelerator)}."
        )
        if batch_norms(self.module):
            self.logger.warn("BatchNorm uses batch statistics, so the step now depends on how the batch is split.")

    @property
    def is_over(self) -> bool:
        epochs = self.args.max_epoch
        out_of_epochs = epochs is not None and self.state.position.epoch >= epochs
        return self.state.step >= self.schedule.total_steps or out_of_epochs or self.validation.has_stalled(self.state)

    def windows(self) -> Generator[Loaded, None, None]:
        """Each remaining step's micro-batches, with the rate set and the generators seeded for that step."""
        args, state, total = self.args, self.state, self.schedule.total_steps
        steps = self.source.steps(args.seed, args.batch_size, state.position, training=True)
        steps = itertools.islice(steps, max(0, total - state.step))
        loader = load_steps(self.source, steps, self.accelerator, args.seed, state.micro_batch_size, args.num_workers)
        with ExitStack() as stack:
            stack.enter_context(closing(loader))
            self.progress = stack.enter_context(closing(Progress(self.logger, state.step, total)))
            profiled = stack.enter_context(profiling(self.logger, total - state.step)) if args.profile else None
            while not self.is_over:
                self.asked_at = time.perf_counter()
                loaded = next(loader, None)
                self.loaded_at = time.perf_counter()
                if loaded is None:
                    raise UserError("This run would take no step: the training data has less than one batch.")
                step = self.logger.step = state.step + 1
                set_rate(self.backend.optimizer, self.schedule.rate(step))
                seed_globals(args.seed, "step", step, self.accelerator.process_index, device=self.accelerator.device)
                if hasattr(self.module, "begin_step"):
                    self.module.begin_step(step, total)
                yield loaded
                if profiled:
                    profiled()

    def votes(self, loaded: Loaded) -> dict[str, float]:
        """What this process alone knows, and all must act on."""
        minutes = self.args.save_every_minutes
        overdue = minutes > 0 and time.monotonic() - self.saved_at > 60 * minutes
        return {"stop": bool(self.request.signal), "save": overdue, "dropped": len(loaded.skipped)}

    def record(self, loaded: Loaded, outcome: Outcome) -> None:
        state, logger = self.state, self.logger
        state.step, state.position = state.step + 1, loaded.after
        rate, loss = self.schedule.rate(state.step), outcome.losses["loss"]
        waited, worked = self.loaded_at - self.asked_at, time.perf_counter() - self.loaded_at
        self.progress.update(state.step, loss, rate, loaded.examples, waited, worked)
        self._count_dropped(loaded, int(outcome.votes["dropped"]))

        scaler = self.accelerator.scaler
        if outcome.finite:
            state.skipped_in_a_row = 0
        elif not loaded.batches:
            state.skipped_steps += 1
            logger.warn(f"step {state.step} is skipped: none of its examples can be used.")
        else:
            state.skipped_steps += 1
            # fp16 overflows on purpose while its scale settles.
            state.skipped_in_a_row += not (scaler is not None and math.isfinite(loss) and scaler.get_scale() > 1)
            logger.warn(f"step {state.step} is skipped: its loss or gradient is not finite.")
        if state.step % self.args.log_every == 0 or self.is_over or not outcome.finite:
            scalars = {**outcome.losses, "grad_norm": outcome.grad_norm, "lr": rate}
            scalars |= {"skipped_steps": state.skipped_steps} if state.skipped_steps else {}
            logger.log_scalars(scalars, state.step, "train/", epoch=loaded.epoch)
            logger.track(self.progress.speeds(), state.step)
        if state.skipped_in_a_row >= self.args.max_nonfinite_steps:
            raise RunError(
                f"{state.skipped_in_a_row} steps in a row, up to step {state.step}, had a non-finite loss or gradient. "
                f"No checkpoint in {self.folder} was touched by them. Check the data, or lower --base_lr."
            )

    def _count_dropped(self, loaded: Loaded, dropped: int) -> None:
        state = self.state
        state.examples_seen += loaded.examples
        state.examples_dropped += dropped
        if dropped:
            bad = sorted(itertools.chain(*all_gather_objects(self.accelerator, loaded.skipped)), key=str)
            new = [each for each in bad if (each.file, each.row, each.reason) not in self.logger.skipped]
            state.dropped += [[each.file, each.reason, each.row] for each in new]
            self.logger.note_skipped(new)
        enough = state.examples_seen >= _ENOUGH_TO_JUDGE or state.position.epoch > 0
        if enough and state.examples_dropped > self.args.max_bad_fraction * state.examples_seen:
            self.logger.write_skipped()
            raise UserError(
                f"{state.examples_dropped:,} of the {state.examples_seen:,} examples so far cannot be used; "
                f"{self.folder / 'skipped.csv'} lists them. That is above --max_bad_fraction "
                f"{self.args.max_bad_fraction}: mend them, or raise it."
            )

    def evaluate_if_due(self) -> None:
        if self.already_finished or not self.validation.is_due(self.state, self.is_over):
            return
        self.logger.step = self.state.step
        # Only a lone process can drop an evaluation without asking the others.
        check = self.request.check if self.accelerator.num_processes == 1 else None
        try:
            self.validation.run(self.backend, self.state, self.is_over, check)
        except Interrupted:
            self.stop()
        except UserError:
            self.save()  # a mistyped --criterion must not cost the steps so far
            raise
        if self.saved_step[0] == self.state.step:
            self.save()

    def save_is_due(self, outcome: Outcome) -> bool:
        args, position = self.args, self.state.position
        by_step = bool(args.save_every) and self.state.step % (args.save_every or 1) == 0
        by_epoch = bool(args.save_every_epochs) and position.step == 0 and position.epoch % args.save_every_epochs == 0
        return by_step or by_epoch or outcome.votes["save"] > 0

    def save(self) -> None:
        state, doing = self.state, f"write to {self.folder}"
        if self.saved_step != (state.step, state.evaluated_at):
            state.log_bytes = on_main(self.accelerator, self.logger.flush, doing)
            save_checkpoint(self.backend, state, run_folder.checkpoint_path(self.folder, state.step))
            on_main(self.accelerator, lambda: run_folder.prune(self.folder, self.args.keep_checkpoints), doing)
            self.saved_at, self.saved_step = time.monotonic(), (state.step, state.evaluated_at)

    def stop(self) -> NoReturn:
        self.save()
        self.logger.log_messages(
            f"Stopped at step {self.state.step} and saved. To continue, run:\n  {command_to_continue()}"
        )
        raise SystemExit(128 + max(all_gather_objects(self.accelerator, self.request.signal)))

    def finish(self) -> dict[str, float]:
        """Write the last checkpoint, model/ and results.json, in that order. Returns the best model's metrics."""
        state, accelerator = self.state, self.accelerator
        best = on_main(accelerator, lambda: read_json(self.folder / "best" / SCORES), f"read {self.folder}")
        metrics = best.get("metrics", {})
        if not self.already_finished:
            if self.validation.has_stalled(state):
                stale, criterion = state.stale_evaluations, self.validation.criterion
                self.logger.log_messages(f"Stopping early: {criterion} has not improved in {stale} evaluations.")
            self.save()
            export_model(self.backend, self.folder / "model", state.step, {})
            results = {"step": state.step, **({"best_step": best["step"]} if best else {})}
            results |= {f"val/{name}": value for name, value in metrics.items()}
            text = json.dumps(results, indent=1) + "\n"
            on_main(accelerator, lambda: write_if_changed(self.folder / RESULTS, text), f"write to {self.folder}")
        return {name: math.nan if value is None else value for name, value in metrics.items()}
