"""When a run evaluates, which model is the best, and when it stops early."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from samestep.engine.checkpoints import run_folder
from samestep.engine.checkpoints.export import export_model
from samestep.engine.checkpoints.model_state import ModelState
from samestep.engine.checkpoints.run_folder import SCORES
from samestep.engine.checkpoints.state import State
from samestep.engine.data.order import LoaderSpec
from samestep.engine.distributed.backends import Backend
from samestep.engine.distributed.collectives import on_main
from samestep.engine.findings import Findings, intervals_of, write_findings
from samestep.engine.protocols import KnowsItsStart, implements
from samestep.engine.reporting.progress import format_metrics
from samestep.engine.run.criterion import Criterion
from samestep.utils.files import read_json
from samestep.utils.logger import Logger, json_numbers
from samestep.utils.options import TrainOptions


@dataclass
class ValidationSet:
    name: str  # of a named set, whose metrics are such as shop/loss
    suffix: str  # of the metrics of a second unnamed set, such as loss_2
    source: LoaderSpec
    args: TrainOptions  # with its own loader's batch size, where the script's options give none

    @property
    def split(self) -> str:
        return f"val_{self.name}" if self.name else f"val{self.suffix}"

    def labelled(self, metrics: Mapping[str, float]) -> dict[str, float]:
        prefix = f"{self.name}/" if self.name else ""
        return {prefix + name + self.suffix: value for name, value in metrics.items()}


@dataclass
class Validation:
    args: TrainOptions
    state: State
    sets: list[ValidationSet]
    criterion: Criterion
    logger: Logger
    went_well: bool = True  # the last evaluation's criterion and loss were finite

    @property
    def best(self) -> Path:
        return self.logger.folder / "best"

    @property
    def has_stalled(self) -> bool:
        patience = self.args.early_stopping_patience
        return patience is not None and self.state.stale_evaluations >= patience

    def plan_start(self, module: nn.Module) -> None:
        """A new run that starts from a trained model is evaluated at step 0, which the later steps have to beat."""
        args = self.args
        is_trained = module.starts_trained if implements(module, KnowsItsStart) else bool(args.pretrained_weights)
        if self.sets and (is_trained or args.eval_on_start) and not args.start_eval_after:
            self.state.evaluated_at = -1

    def is_due(self, is_last: bool) -> bool:
        state, every = self.state, self.args.eval_every_iteration
        regular = state.step % every == 0 if every else state.position.step == 0
        wanted = is_last or (regular and state.step >= self.args.start_eval_after)
        return bool(self.sets) and wanted and state.step > state.evaluated_at

    def findings(self, of: ValidationSet, is_last: bool) -> Findings:
        saved = self.best_scores()

        def may_be_final(metrics: Mapping[str, float]) -> bool:
            own = of.labelled(metrics)
            if is_last or self.args.early_stopping_patience or self.criterion.name not in own:
                return True
            return saved.get("step") == self.state.step or self.criterion.beats(own, saved.get("metrics", {}))

        return Findings(of.source, f"val/{of.name}/" if of.name else "val/", of.suffix, may_be_final)

    def record(self, backend: Backend, metrics: dict[str, float], findings: list[Findings], is_last: bool) -> None:
        """Log the scores. If the model is the best so far, export it and write what was found about it."""
        state, logger = self.state, self.logger
        improved = self.criterion.beats(metrics, state.best_metrics)
        state.evaluated_at, state.last_metrics = state.step, metrics
        state.stale_evaluations = 0 if improved or not state.step else state.stale_evaluations + 1
        if not state.step:
            state.start_metrics = metrics
        if improved:
            state.best_metrics = metrics
        numbers = json_numbers(metrics)
        self.went_well = None not in (numbers[self.criterion.name], numbers.get("loss", 0))
        epoch = max(0, state.position.epoch - (state.position.step == 0))
        logger.log_scalars(metrics, state.step, "val/", epoch=epoch)
        logger.log_messages(f"step {state.step}  val: {format_metrics(metrics)}{'  (best)' if improved else ''}")

        # best/ answers for itself: the caller's score to beat is not its score, and it may be from this very step.
        saved = self.best_scores()
        state.best_step = saved.get("step", 0)
        is_best = self.criterion.beats(metrics, saved.get("metrics", {}))
        describes_best = is_best or saved.get("step") == state.step
        state.last_intervals = intervals_of(findings) if describes_best or is_last or self.has_stalled else {}
        if describes_best:
            state.best_intervals = state.last_intervals
        if is_best:
            folder = logger.folder
            # Before the export, which a resumed run does not repeat.
            on_main(backend.accelerator, lambda: write_findings(findings, logger, "val"), f"write to {folder}")
            on_main(backend.accelerator, lambda: run_folder.keep_best_weights(folder, state.step), f"write to {folder}")
            export_model(backend, self.best, state.step, metrics, state)
            state.best_step = state.step

    def best_scores(self) -> dict[str, Any]:
        return on_main(self.logger.accelerator, lambda: read_json(self.best / SCORES), f"read {self.best}")

    def restore_best(self, model: ModelState, as_built: Mapping[str, Tensor]) -> bool:
        """Export best/ again if it was deleted or set aside. Says whether that has overwritten the model's weights.

        `as_built` has the frozen parameters that have changed since the start, perhaps only after the best step.
        """
        accelerator, folder = self.logger.accelerator, self.logger.folder
        if self.best_scores():
            return False
        step, metrics = on_main(accelerator, self._logged_best, f"read {folder}")
        if not step:
            metrics = self.state.start_metrics
            if self.criterion.name not in metrics or not self.criterion.beats(metrics, {}):
                return False  # no model has been the best yet
        weights = on_main(accelerator, lambda: run_folder.best_weights(folder, step), f"read {folder}")
        if weights is not None:
            model.backend.load_weights(as_built)
            model.load(weights)
            export_model(model.backend, self.best, step, metrics, self.state)
            self.logger.log_messages(f"{self.best} is the model of step {step} again.")
        else:
            self.logger.warn(f"the best model so far, of step {step}, is gone. best/ will hold the best from here on.")
        return weights is not None

    def _logged_best(self) -> tuple[int, dict[str, float]]:
        """The best step's own scores. `state.best_metrics` may be the caller's score to beat."""
        log, state = self.logger.folder / "metrics.jsonl", self.state
        for text in log.read_bytes()[: state.log_bytes].splitlines() if log.exists() else ():
            line = json.loads(text)
            metrics = {name.removeprefix("val/"): value for name, value in line.items() if name.startswith("val/")}
            if metrics and line["step"] == state.best_step:
                return line["step"], metrics
        return state.best_step, state.best_metrics
