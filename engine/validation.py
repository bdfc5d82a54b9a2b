"""Evaluating during a run, picking the best model, and stopping early."""

import difflib
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from samestep.engine.checkpoints.export import export_model
from samestep.engine.checkpoints.format import State
from samestep.engine.checkpoints.run_folder import SCORES, read_json
from samestep.engine.data.order import Source
from samestep.engine.distributed.backends import Backend
from samestep.engine.distributed.collectives import on_main
from samestep.engine.evaluation import Evaluation, lower_is_better
from samestep.engine.reporting.progress import format_metrics
from samestep.utils.errors import UserError
from samestep.utils.logger import Logger
from samestep.utils.options import TrainOptions


@dataclass
class Validation:
    args: TrainOptions
    sources: list[Source]
    logger: Logger

    @property
    def criterion(self) -> str:
        return self.args.criterion.removeprefix("val/")

    def check_criterion(self, names: Collection[str]) -> None:
        if self.criterion not in names:
            close = difflib.get_close_matches(self.criterion, names, n=1)
            hint = f" Did you mean {close[0]}?" if close else ""
            raise UserError(f"--criterion {self.criterion} is not one of the metrics: {', '.join(names)}.{hint}")

    def is_due(self, state: State, is_last: bool) -> bool:
        every = self.args.eval_every_iteration
        regular = state.step % every == 0 if every else state.position.step == 0
        wanted = is_last or (regular and state.step >= self.args.start_eval_after)
        return bool(self.sources) and wanted and state.step > state.evaluated_at

    def has_stalled(self, state: State) -> bool:
        patience = self.args.early_stopping_patience
        return patience is not None and state.stale_evaluations >= patience

    def run(self, backend: Backend, state: State, is_last: bool, check: Callable[[], None] | None) -> None:
        accelerator, logger = backend.accelerator, self.logger
        metrics: dict[str, float] = {}
        with backend.whole_model(on_device=True) as module:
            for number, source in enumerate(self.sources, 1):
                suffix = f"_{number}" if number > 1 else ""
                found = Evaluation(self.args, source, accelerator, logger, f"val{suffix}", is_last, check).run(module)
                metrics |= {name + suffix: value for name, value in found.items()}
        self.check_criterion(metrics)
        improved = self._beats(metrics, state.best_metrics)
        state.evaluated_at = state.step
        state.stale_evaluations = 0 if improved else state.stale_evaluations + 1
        if improved:
            state.best_metrics = metrics
        logger.log_scalars(metrics, state.step, "val/", epoch=state.position.epoch - (state.position.step == 0))
        logger.log_messages(f"step {state.step}  val: {format_metrics(metrics)}{'  (best)' if improved else ''}")

        # best/ answers for itself: it may be ahead of the checkpoint that the run resumed from, or have been set aside.
        best = logger.folder / "best"
        saved = on_main(accelerator, lambda: read_json(best / SCORES), f"read {best}")
        if self._beats(metrics, saved.get("metrics", {})):
            export_model(backend, best, state.step, metrics)

    def _beats(self, metrics: Mapping[str, float], other: Mapping[str, float | None]) -> bool:
        score, to_beat = metrics[self.criterion], other.get(self.criterion)
        if math.isnan(score) or to_beat is None:
            return not math.isnan(score)
        return score < to_beat if lower_is_better(self.criterion) else score > to_beat
