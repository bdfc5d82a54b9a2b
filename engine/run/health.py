"""Ends a run that diverges or meets too many bad examples, and knows the last step that was sound."""

import itertools
import math
from contextlib import closing
from dataclasses import dataclass
from typing import NoReturn

import torch

from samestep.engine.checkpoints import run_folder
from samestep.engine.checkpoints.state import State
from samestep.engine.data.loading import StepBatch, load_steps
from samestep.engine.data.order import LoaderSpec, Position
from samestep.engine.distributed.backends import Backend
from samestep.engine.distributed.collectives import all_gather_objects, failing_together, on_main
from samestep.engine.modules import evaluation_mode
from samestep.engine.protocols import losses_of
from samestep.engine.reporting.step_result import StepResult
from samestep.utils.bad_examples import check_bad_fraction
from samestep.utils.errors import RunError, UserError
from samestep.utils.logger import Logger
from samestep.utils.options import TrainOptions

# A stream's share of bad examples means little before this many have been seen.
_ENOUGH_TO_JUDGE = 200
# A loss this many times the first one has exploded, though it is finite. The limit rises while it is exceeded, so
# that a lasting new level becomes ordinary.
_EXPLODED, _CEILING_GROWTH = 10.0, 1.01
_PROBED_STEPS = 3


@dataclass
class Health:
    args: TrainOptions
    state: State
    backend: Backend
    source: LoaderSpec
    logger: Logger

    def note(self, loaded: StepBatch, result: StepResult) -> None:
        state, scaler = self.state, self.backend.accelerator.scaler
        self._count_dropped(loaded, result)
        if result.finite:
            state.skipped_in_a_row = 0
            state.loss_ceiling = state.loss_ceiling or _EXPLODED * abs(result.loss)
            if result.loss <= state.loss_ceiling:
                state.sound_step = state.step - 1
            else:
                state.loss_ceiling *= _CEILING_GROWTH
            return
        state.skipped_steps += 1
        cause = "its loss or gradient is not finite" if loaded.batches else "none of its examples can be used"
        # fp16 overflows on purpose while its scale settles.
        is_settling = scaler is not None and math.isfinite(result.loss) and scaler.get_scale() > 1
        if is_settling:
            cause = f"fp16 overflowed. The loss scale is now {scaler.get_scale():g}"
        self.logger.warn(f"step {state.step} is skipped: {cause}.")
        if loaded.batches and not is_settling:
            state.skipped_in_a_row += 1
        elif state.sound_step == state.step - 2:  # no sign of trouble
            state.sound_step += 1

    def check(self) -> None:
        streak, step = self.state.skipped_in_a_row, self.state.step
        if streak >= self.args.max_nonfinite_steps:
            self._diverged(f"{streak} steps in a row, up to step {step}, had a non-finite loss or gradient")

    def check_weights(self) -> None:
        """Before a checkpoint, and so before any export."""
        has_nan = [each.detach().isnan().any() for each in self.backend.trainable]
        if has_nan and any(all_gather_objects(self.backend.accelerator, bool(torch.stack(has_nan).any()))):
            self._diverged(f"The weights are NaN after step {self.state.step}")

    def check_at_end(self, validated_well: bool) -> None:
        """A short run may end before its skipped steps reach the limit. Other batches show if the model is at fault."""
        state = self.state
        if state.skipped_steps == state.step:
            if self.backend.accelerator.scaler and not (state.skipped_in_a_row or state.examples_dropped):
                raise RunError(
                    f"All {state.step:,} steps were skipped while fp16's loss scale settled. Train for longer, or use "
                    "--mixed_precision bf16."
                )
            self._diverged(f"All {state.step:,} steps were skipped")
        if (state.skipped_in_a_row or not validated_well) and not self._has_finite_loss():
            self._diverged(f"The loss is not finite after step {state.step}, the last")
        if state.sound_step >= state.step - 1 - state.skipped_in_a_row:
            state.sound_step = state.step
        else:
            self.logger.warn(
                f"since step {state.sound_step + 2} the loss has been over {_EXPLODED:g} times the first step's, "
                "so the run may have diverged."
            )

    def _has_finite_loss(self) -> bool:
        args, backend, accelerator = self.args, self.backend, self.backend.accelerator
        steps = itertools.islice(self.source.steps(args.seed, args.batch_size, Position(), True), _PROBED_STEPS)
        loader = load_steps(self.source, steps, accelerator, args.seed, self.state.micro_batch_size, workers=0)
        with closing(loader), failing_together(accelerator, "read the data"):
            batches = [batch for loaded in loader for batch in loaded.on_device[:1]]
        with evaluation_mode(backend.module), torch.no_grad(), accelerator.autocast():
            finite = [bool(losses_of(backend.module(batch))["loss"].isfinite()) for batch in batches]
        return any(all_gather_objects(accelerator, any(finite)))

    def _diverged(self, symptom: str) -> NoReturn:
        """Checkpoints from after the trouble began are set aside, so that the same command goes on from before it."""
        folder = self.logger.folder

        def roll_back() -> int:
            step = max(
                (each for each in run_folder.list_checkpoints(folder) if each <= self.state.sound_step), default=0
            )
            run_folder.set_aside(self.logger, step)
            return step

        step = on_main(self.backend.accelerator, roll_back, f"write to {folder}")
        start = f"goes on from {run_folder.checkpoint_path(folder, step)}" if step else "starts again"
        raise RunError(f"{symptom}. Check the data, or lower --base_lr; the run then {start}.")

    def _count_dropped(self, loaded: StepBatch, result: StepResult) -> None:
        state, logger = self.state, self.logger
        state.examples_seen += int(result.counts.examples)
        state.examples_dropped += int(result.counts.dropped)
        if result.counts.dropped:
            bad = sorted(itertools.chain(*all_gather_objects(self.backend.accelerator, loaded.skipped)), key=str)
            new = [each for each in bad if (each.file, each.row, each.reason) not in logger.skipped]
            state.dropped += [[each.file, each.reason, each.row] for each in new]
            logger.note_skipped(new)
        if state.examples_dropped and (state.examples_seen >= _ENOUGH_TO_JUDGE or state.position.epoch > 0):
            limit, listing = self.args.max_bad_fraction, logger.folder / "skipped.csv"
            try:
                check_bad_fraction(state.examples_dropped, state.examples_seen, limit, "examples so far", listing)
            except UserError:
                logger.write_skipped()
                raise
