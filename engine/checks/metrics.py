"""Which of the scalars that a model returns are means, and so can be averaged over micro-batches."""

import math
import re
from collections.abc import Collection
from typing import Any

from samestep.engine.checks.passes import Passes
from samestep.engine.plans import counts_of
from samestep.engine.protocols import scalars_of
from samestep.engine.traits import traits_of

SAMPLE_SIZE = 36
_LARGEST_PIECE = 6
# Such a score is the same in every piece while a model predicts only one class, and then the sample shows nothing.
_NEVER_MEANS = re.compile(r"(?i)(^|[_/])(f1|f_?score|auc|auroc|precision|mcc|r2|rmse|kappa|pearson|spearman)($|[_/])")


def weightings(passes: Passes, names: Collection[str], micro_batch_size: int) -> dict[str, str]:
    """For each metric that is a mean, what it is one over: "examples", or "count" for what the loss counts."""
    size, piece = passes.sample.size, min(max(2, micro_batch_size), _LARGEST_PIECE)
    coarse = _averages(passes, [min(piece, size - start) for start in range(0, size, piece)])
    try:
        fine = _averages(passes, [1] * size)
    except Exception:  # many a model cannot take one example
        fine = _averages(passes, [2] * (size // 2 - 1) + [2 + size % 2])

    tolerance, found = 0.03 if passes.autocasts else 1e-3, {}
    for name in names:
        for kind in ("count", "examples"):
            one, other = (each.get((name, kind), math.nan) for each in (coarse, fine))
            is_unseen = (name, kind) not in coarse
            is_telling = one not in (0, 1) or not _NEVER_MEANS.search(name)
            if is_unseen or (math.isclose(one, other, rel_tol=tolerance, abs_tol=1e-6) and is_telling):
                found[name] = kind
    return found


def _averages(passes: Passes, sizes: list[int]) -> dict[tuple[str, str], float]:
    module = passes.randomness.module

    def measure(outputs: Any) -> dict[str, float]:
        return {name: float(value) for name, value in scalars_of(outputs).items()}

    pieces = passes.plainly(sizes, traits_of(module), measure=measure)
    batches = passes.sample.cut(sizes).batches
    counts = [float(next(iter(counts_of(module, *each).values()))) for each in zip(batches, sizes, strict=True)]
    averages: dict[tuple[str, str], float] = {}
    for kind, weights in (("examples", sizes), ("count", counts)):
        for name in {name for piece in pieces for name in piece}:
            pairs = [
                (piece[name], weight) for piece, weight in zip(pieces, weights, strict=True) if weight and name in piece
            ]
            total = sum(weight for _, weight in pairs)
            averages[name, kind] = sum(value * weight / total for value, weight in pairs)
    return averages
