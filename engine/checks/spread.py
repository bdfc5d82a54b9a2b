"""Intervals for a user's own model. It returns means, so their spread comes from running examples one at a time."""

import io
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from torch import nn

from samestep.engine.checks.passes import Passes
from samestep.engine.counting import count_labels
from samestep.engine.data.order import LoaderSpec, Position
from samestep.engine.plans import counts_of
from samestep.engine.protocols import scalars_of
from samestep.engine.randomness.seeding import borrowed_globals
from samestep.engine.traits import traits_of
from samestep.utils.uncertainty import SHARE, UNLIMITED, Limits, Uncertainty

_MOST_EXAMPLES, _AT_ONCE = 256, 32
_PARTS = 20  # so many times more is compute_metrics called
_SHARES = re.compile(r"(?i)(^|[_/])(acc|accuracy|top\d+|f1|precision|recall|auc|auroc|iou|dice|match)($|[_/])")


def add_means(
    uncertainty: Uncertainty, source: LoaderSpec, passes: Passes, means: Mapping[str, float], kinds: Mapping[str, str]
) -> None:
    """`kinds` says what each of the `means` is one over: "examples", or "count" for what the loss counts."""
    module = passes.randomness.module
    if source.is_stream or source.makes_batches or source.items_are_batches:
        return  # no example can be drawn from all of the data by itself
    steps = source.steps(passes.sample.reader.seed, 4096, Position(), training=False)
    items = [item for step in islice(steps, len(source.dataset) // 4096 + 1) for item in step.items]
    drawn = np.sort(np.random.default_rng(0).permutation(len(items))[:_MOST_EXAMPLES])
    rows: list[dict[str, float]] = []
    counts: list[float] = []
    for start in range(0, len(drawn), _AT_ONCE):
        with borrowed_globals(passes.sample.device):
            read = passes.sample.reader.read([items[at] for at in drawn[start : start + _AT_ONCE]], 0, [])
            examples = [example for _, example in read]
        sample, ones = replace(passes.sample, examples=examples, size=len(examples)), [1] * len(examples)
        rows += replace(passes, sample=sample).plainly(ones, traits_of(module), measure=_scalars)
        cut = sample.cut(ones)
        counts += [_count(module, *batches) for batches in zip(cut.batches, cut.on_device, strict=True)]
    for name in (name for name in kinds if all(name in row for row in rows)):
        values, weights = [row[name] for row in rows], counts if kinds[name] == "count" else None
        limits = _limits(name, means[name])
        uncertainty.add_sampled_mean(name, means[name], len(items), values, weights, limits)


def add_computed(uncertainty: Uncertainty, compute: Callable[[Any], Any], labels: np.ndarray, found: Any) -> None:
    """`compute` gives the metrics of the examples in a mask, and `found` are those of all."""

    def quietly(kept: np.ndarray) -> Mapping[str, float]:
        if kept.all():
            return dict(found)
        try:
            with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
                return dict(compute(kept))
        except Exception:  # such as an AUC without its only positive
            return {}

    limits = {name: _limits(name, value) for name, value in found.items()}
    uncertainty.add_statistics(quietly, range(len(labels)), limits, _PARTS)
    if labels.ndim == 1 and limits.get("accuracy") == SHARE:
        uncertainty.chance["accuracy"] = np.unique(labels, return_counts=True)[1].max() / len(labels)


def _count(module: nn.Module, on_host: Any, on_device: Any) -> float:
    if traits_of(module).counted:
        return float(count_labels(module, on_host, on_device)[0])
    return float(next(iter(counts_of(module, on_device, 1).values())))


def _scalars(outputs: Any) -> dict[str, float]:
    return {name: float(value) for name, value in scalars_of(outputs).items()}


def _limits(name: str, value: float) -> Limits:
    return SHARE if _SHARES.search(name) and 0 <= value <= 1 else UNLIMITED
