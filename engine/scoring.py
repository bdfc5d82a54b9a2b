"""The metrics of a model without an `evaluate` of its own: means of what it returns, and those of `compute_metrics`."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from samestep.engine.calling import call_model
from samestep.engine.checks import metrics, spread
from samestep.engine.checks.passes import Passes
from samestep.engine.checks.same_step import examine
from samestep.engine.checks.sample import Sample
from samestep.engine.counting import count_labels, with_global_counts
from samestep.engine.distributed.backends import is_sharded
from samestep.engine.distributed.collectives import all_gather_objects, wide_float
from samestep.engine.evaluation import Evaluation
from samestep.engine.plans import counts_of
from samestep.engine.protocols import Evaluates, PlansWindow, implements, losses_of, scalars_of
from samestep.engine.traits import set_traits, traits_of
from samestep.utils.errors import RunError, UserError

ComputeMetrics = Callable[..., Mapping[str, float]]
_PADDING = -100


class Predictions(NamedTuple):
    """What a `compute_metrics` of one parameter gets, as it does from transformers' Trainer."""

    predictions: np.ndarray
    label_ids: np.ndarray


def score(evaluation: Evaluation, module: nn.Module, compute_metrics: ComputeMetrics | None) -> dict[str, float]:
    own = dict(module.evaluate(evaluation)) if implements(module, Evaluates) else {}
    if implements(module, Evaluates) and compute_metrics is None:
        return own
    scoring = _Scoring(evaluation, module, compute_metrics)
    before = traits_of(module)
    if not before.is_checked and not implements(module, PlansWindow) and (passes := scoring.passes(7)):
        with suppress(Exception):  # outside a run. The pass itself shows any real fault
            set_traits(module, examine(passes))
    try:
        return scoring.run() | own
    finally:
        set_traits(module, replace(before, not_means=traits_of(module).not_means))


@dataclass
class _Scoring:
    evaluation: Evaluation
    module: nn.Module
    compute_metrics: ComputeMetrics | None
    # By name and by what it is weighted with: the weighted sum and the weight.
    sums: dict[tuple[str, str], Tensor] = field(default_factory=dict)
    terms: list[str] = field(default_factory=list)
    kinds: dict[str, str] = field(default_factory=dict)  # of the metrics that are means
    records: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)

    def passes(self, size: int) -> Passes | None:
        evaluation = self.evaluation
        if evaluation.randomness is None:
            return None
        read = partial(Sample.of, evaluation.source, evaluation.args.seed, size, evaluation.accelerator.device)
        sample = evaluation.read_together(read)
        autocasts = evaluation.accelerator.mixed_precision != "no"
        return Passes(sample, evaluation.randomness, None, autocasts) if sample.size > 1 else None

    def run(self) -> dict[str, float]:
        evaluation, module, traits = self.evaluation, self.module, traits_of(self.module)
        totals = self._label_totals() if traits.counted or traits.has_inner_sums else None
        lockstep = is_sharded(module)
        for batch, on_host, size in evaluation.micro_batches():
            if not (size or lockstep):
                continue
            counts, labels = counts_of(module, batch, size), _labels_of(on_host)
            rescaling: Any = nullcontext()
            if totals is not None:
                share, of_a_batch = max(1, size) / totals[-1], max(1, size) / evaluation.args.batch_size
                rescaling = with_global_counts(module, totals[:-1], share, of_a_batch)
            with rescaling:
                outputs = call_model(module, module, batch)
            self._add(outputs, counts, size)
            if self.compute_metrics is not None and size:
                self.records += _records(outputs, labels, size)
        means = self._means()
        scores = means | self._computed()
        if evaluation.findings and evaluation.args.intervals and evaluation.findings.may_be_final(scores):
            self._add_spread({name: mean for name, mean in means.items() if scores[name] is mean})
        return scores

    def _add_spread(self, means: dict[str, float]) -> None:
        traits = traits_of(self.module)
        kinds = {name: kind for name, kind in self.kinds.items() if name in means}
        has_other_weights = len(traits.counted) > 1 or any(each.classes for each in traits.counted.values())
        is_plain = not (self.terms or traits.is_sum or traits.has_inner_sums or has_other_weights)
        kinds |= {"loss": "count"} if is_plain and "loss" in means else {}
        if kinds and traits.can_be_cut and not implements(self.module, PlansWindow):
            self.evaluation.read_together(partial(self._run_singly, means, kinds))

    def _run_singly(self, means: dict[str, float], kinds: dict[str, str]) -> None:
        evaluation = self.evaluation
        try:
            if passes := self.passes(2):
                spread.add_means(evaluation.uncertainty, evaluation.source, passes, means, kinds)
        except RunError:
            raise
        except Exception:  # many a model cannot take one example
            return

    def _label_totals(self) -> Tensor:
        """Those of `count_labels` over all examples, and last the examples. They are the same at every evaluation."""
        evaluation, module = self.evaluation, self.module
        known, key = evaluation.source.label_totals, repr(traits_of(module).counted)
        if key not in known:
            own = np.zeros(1 + sum(max(1, each.classes) for each in traits_of(module).counted.values()))
            for batch, on_host, size in evaluation.micro_batches():
                own += np.array([*count_labels(module, on_host, copy(batch)), size]) * bool(size)
            known[key] = evaluation.sum(own.tolist())
        device = evaluation.accelerator.device
        return torch.tensor(known[key], dtype=wide_float(device)).to(device)

    def _add(self, outputs: Any, counts: dict[str, Any], size: int) -> None:
        losses, first_count = losses_of(outputs), next(iter(counts.values()))
        self.terms = [name for name in counts if name != "loss"]
        # A sum is reported for as many examples as a step has, like the training loss.
        scale = self.evaluation.args.batch_size / max(1, size) if traits_of(self.module).is_sum else 1
        found = [(name, "loss", loss * scale, counts.get(name, first_count)) for name, loss in losses.items()]
        for name, value in scalars_of(outputs).items():
            if name not in losses:
                found += [(name, "examples", value, size), (name, "count", value, first_count)]
        for name, kind, value, count in found:
            weight = torch.as_tensor(count, device=value.device).to(wide_float(value.device))
            weighted = torch.where(weight > 0, value * weight, 0)  # a mean over nothing is NaN
            self.sums[name, kind] = self.sums.get((name, kind), 0) + torch.stack([weighted, weight])

    def _means(self) -> dict[str, float]:
        own = {key: pair.cpu() for key, pair in self.sums.items()}
        totals: dict[tuple[str, str], Any] = {}
        terms: list[str] = []
        for sums, names in all_gather_objects(self.evaluation.accelerator, (own, self.terms)):
            totals |= {key: totals.get(key, 0) + pair for key, pair in sums.items()}
            terms = terms or names
        self.terms = terms
        kinds = self.kinds = self._weightings([name for name, kind in totals if kind == "examples"])
        means = {
            name: float(total / weight)
            for (name, kind), (total, weight) in totals.items()
            if kind in ("loss", kinds.get(name))
        }
        if terms:
            means["loss"] = sum(means[name] for name in terms if totals[name, "loss"][1])
        return means

    def _weightings(self, names: list[str]) -> dict[str, str]:
        """Leaves out the metrics that are not means."""
        traits = traits_of(self.module)
        open_names = [name for name in names if name not in traits.not_means]
        kinds = dict.fromkeys(open_names, "examples")
        if open_names and (passes := self.passes(metrics.SAMPLE_SIZE)):
            with suppress(Exception):  # a model that takes only batches of one size
                kinds = metrics.weightings(passes, open_names, self.evaluation.micro_batch_size)
            kinds = all_gather_objects(self.evaluation.accelerator, kinds)[0]
        dropped = [name for name in names if name not in kinds]
        set_traits(self.module, replace(traits, not_means=dropped))
        for name in dropped if self.compute_metrics is None else ():
            message = (
                f"{name} is not a mean over the examples, so it cannot be averaged over micro-batches. Return "
                '"logits" from forward, and give do_train a compute_metrics, which gets all predictions and labels.'
            )
            if name == self.evaluation.args.criterion.rpartition("/")[2]:
                raise UserError(f"--criterion {message}")
            self.evaluation.logger.warn_once(f"{message} Until then it is left out.")
        return kinds

    def _computed(self) -> dict[str, float]:
        if self.compute_metrics is None or not (records := self.evaluation.gather(self.records)):
            return {}
        both = Predictions(*(_stacked(list(column)) for column in zip(*records, strict=True)))
        parameters = inspect.signature(self.compute_metrics).parameters.values()
        takes_one = sum(each.default is each.empty and each.kind is not each.VAR_KEYWORD for each in parameters) == 1
        given = self.compute_metrics

        def compute(kept: Any) -> Any:
            some = Predictions(both.predictions[kept], both.label_ids[kept])
            return given(some) if takes_one else given(*some)

        found = compute(slice(None))
        if not isinstance(found, Mapping):
            raise UserError(f'compute_metrics must return a dict, such as {{"f1": 0.9}}, not a {type(found).__name__}.')
        spread.add_computed(self.evaluation.uncertainty, compute, both.label_ids, found)
        return dict(found)


def _labels_of(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return next((batch[name] for name in ("labels", "label", "target", "y") if name in batch), None)
    return batch[1] if isinstance(batch, list | tuple) and len(batch) > 1 else None


def _records(outputs: Mapping[str, Any], batch_labels: Any, size: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each example's prediction and label."""
    columns = {
        '"predictions" or "logits"': outputs.get("predictions", outputs.get("logits")),
        '"labels"': outputs.get("labels", batch_labels),
    }
    arrays = []
    for name, values in columns.items():
        if isinstance(values, Tensor):
            values = (values.float() if values.dtype == torch.bfloat16 else values).cpu().numpy()
        if values is None or np.shape(values)[:1] != (size,):
            raise UserError(f"For compute_metrics, forward must return {name} with a row for each example.")
        arrays.append(np.asarray(values))
    return list(zip(*arrays, strict=True))


def _stacked(rows: list[np.ndarray]) -> np.ndarray:
    """Sequences of different lengths are padded on the right with -100."""
    shapes = np.array([row.shape for row in rows], int)
    if (shapes == shapes[0]).all():
        return np.stack(rows)
    longest = shapes.max(0)
    return np.stack(
        [np.pad(row, [(0, each) for each in longest - row.shape], constant_values=_PADDING) for row in rows]
    )
