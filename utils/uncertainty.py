"""The 95% interval and the chance level of a score, and whether two scores differ by more than noise.

A task's `evaluate` says what each score was computed from, with the same arrays on every process:

    right = np.array(evaluation.gather(own_right))
    evaluation.uncertainty.add_mean("accuracy", right, groups=subjects, limits=SHARE, chance=1 / classes)
    evaluation.uncertainty.add_statistics(lambda kept: scores(truth[kept], outputs[kept]), subjects, {"auc": SHARE})

Images and tables go through `evaluation.log_image` and `evaluation.report`, so that they describe best/.
Nothing is computed until a score turns out to be final. The engine then writes the summary, results.json and the
model card. Outside an evaluation, as for pooled folds, make an `Uncertainty`, add its `numbers("cv/")` to the results
and print them with `describe_scores`.

The standard error is the jackknife's, which leaves out one group at a time, and the interval is Student's, or Wilson's
for a share. With few groups that covers far better than a percentile bootstrap does. It depends on no seed of the run,
so two runs on the same examples leave out the same groups, and their difference has a paired interval.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

Limits = tuple[float, float]  # the least and the greatest value that a score can take
SHARE, POSITIVE, UNLIMITED = (0.0, 1.0), (0.0, math.inf), (-math.inf, math.inf)
# In results.json, each of these goes before a score's key, as in ci95_low/test/accuracy.
LOW, HIGH, CHANCE = "ci95_low/", "ci95_high/", "chance/"
BESIDE_A_SCORE = (LOW, HIGH, CHANCE, "overlap/")
# Beyond so many groups, several are left out together. The standard error is then known to about 5%.
MOST_PARTS = 200

Floats = NDArray[np.float64]
Statistics = Callable[[NDArray[np.bool_]], Mapping[str, float]]


def jackknife_file(split: str) -> str:
    """In a run folder: the `Estimate` of each of that split's scores."""
    return f"{split}_jackknife.json"


class Estimate(NamedTuple):
    value: float
    low: float
    high: float
    left_out: list[float]  # the score without each part of the examples
    parts: str  # equal where the same examples were divided in the same way. Empty if they cannot be paired


@dataclass
class Uncertainty:
    examples: str = ""  # a fingerprint of the data that is scored
    chance: dict[str, float] = field(default_factory=dict)  # what guessing would score
    _pending: list[Callable[[], dict[str, Estimate]]] = field(default_factory=list)
    _estimates: dict[str, Estimate] = field(default_factory=dict)

    def add_mean(
        self,
        name: str,
        values: ArrayLike,
        weights: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        limits: Limits = UNLIMITED,
        chance: float | None = None,
    ) -> None:
        """For a score that is the mean of `values`. Examples with equal `groups`, such as a person's, are one draw."""
        numbers = np.asarray(values, float)
        counts = np.ones(len(numbers)) if weights is None else np.asarray(weights, float)
        owners = np.arange(len(numbers)) if groups is None else np.asarray(groups)
        self._pending.append(lambda: self._of_mean(name, numbers, counts, owners, limits))
        if chance is not None:
            self.chance[name] = float(chance)

    def add_sampled_mean(
        self, name: str, mean: float, count: int, values: ArrayLike, weights: ArrayLike | None, limits: Limits
    ) -> None:
        """For the `mean` of `count` independent examples, where only some, drawn at random, have known `values`."""
        numbers = np.asarray(values, float)
        counts = np.ones(len(numbers)) if weights is None else np.asarray(weights, float)
        found = self._of_mean(name, numbers, counts, np.arange(len(numbers)), limits).get(name)
        if found is None or not math.isfinite(mean):
            return
        if len(numbers) == count:
            if math.isclose(found.value, mean, rel_tol=0.03, abs_tol=1e-4):  # or it is no mean of the examples
                self.add_mean(name, numbers + (mean - found.value) * (limits != SHARE), weights, limits=limits)
            return
        if limits == SHARE and np.isin(numbers, (0, 1)).all() and np.ptp(counts) == 0:
            bounds = wilson(mean, count)
        else:
            bounds = _bounds(mean, np.multiply(found.left_out, math.sqrt(len(numbers) / count)), limits, count)
        self._estimates[name] = Estimate(mean, *bounds, [], "")

    def add_function(self, name: str, of: str, rising: Callable[[float], float]) -> None:
        """For a score that rises with an earlier one, as the perplexity does with the loss."""

        def estimate() -> dict[str, Estimate]:
            if (found := self._estimates.get(of)) is None:
                return {}
            value, low, high = map(rising, found[:3])
            return {name: Estimate(value, low, high, list(map(rising, found.left_out)), found.parts)}

        self._pending.append(estimate)

    def add_statistics(
        self, compute: Statistics, groups: ArrayLike, limits: Mapping[str, Limits] | None = None, parts: int = 40
    ) -> None:
        """For any other scores. `compute` gets a mask of the examples to keep, about `parts` times.

        `groups` has a value for each example: `range(count)` if they are independent. Set `chance` by name.
        """
        self._pending.append(lambda: self._of_statistics(compute, np.asarray(groups), limits or {}, parts))

    def estimates(self) -> dict[str, Estimate]:
        """A score has none if it comes from a single group, or is undefined without one of its groups."""
        while self._pending:
            self._estimates |= self._pending.pop(0)()
        return self._estimates

    def numbers(self, prefix: str = "", suffix: str = "") -> dict[str, float]:
        """As results.json has them, for the scores named PREFIXnameSUFFIX."""
        found: dict[str, float] = {}
        for name, estimate in self.estimates().items():
            found |= {f"{LOW}{prefix}{name}{suffix}": estimate.low, f"{HIGH}{prefix}{name}{suffix}": estimate.high}
        levels = {name: float(level) for name, level in self.chance.items() if math.isfinite(level)}
        return found | {f"{CHANCE}{prefix}{name}{suffix}": level for name, level in levels.items()}

    def _of_mean(self, name: str, values: Floats, weights: Floats, groups: Any, limits: Limits) -> dict[str, Estimate]:
        values, groups, weights = values[weights > 0], groups[weights > 0], weights[weights > 0]
        group_of, count = _numbered(groups)
        if count < 2 or not np.isfinite(values).all():
            return {}

        def without_each(part_of: NDArray[np.intp]) -> Floats:
            sums, sizes = np.bincount(part_of, values * weights), np.bincount(part_of, weights)
            return np.asarray((sums.sum() - sums) / (sizes.sum() - sizes), float)

        mean = float(np.average(values, weights=weights))
        is_counted = limits == SHARE and np.isin(values, (0, 1)).all()
        if is_counted and count == len(values) and np.ptp(weights) == 0:
            bounds = wilson(mean, count)
        else:
            bounds = _bounds(mean, without_each(group_of), limits, count, len(values) if is_counted else math.inf)
        part_of = group_of % MOST_PARTS
        return {name: Estimate(mean, *bounds, without_each(part_of).tolist(), self._name_of(part_of))}

    def _of_statistics(
        self, compute: Statistics, groups: Any, limits: Mapping[str, Limits], parts: int
    ) -> dict[str, Estimate]:
        group_of, count = _numbered(groups)
        if count < 2:
            return {}
        part_of = group_of % parts
        found: dict[str, Estimate] = {}
        without = [compute(part_of != part) for part in range(min(parts, count))]
        for name, value in compute(np.ones(len(groups), bool)).items():
            left_out = np.array([each.get(name, math.nan) for each in without], float)
            if np.isfinite([value, *left_out]).all():
                bounds = _bounds(float(value), left_out, limits.get(name, UNLIMITED), count)
                found[name] = Estimate(float(value), *bounds, left_out.tolist(), self._name_of(part_of))
        return found

    def _name_of(self, part_of: NDArray[np.intp]) -> str:
        return xxhash.xxh3_64_hexdigest(self.examples.encode() + part_of.astype(np.int64).tobytes())


def _numbered(groups: Any) -> tuple[NDArray[np.intp], int]:
    """Each example's group as a number, and how many there are. A fixed shuffle keeps any order out of the parts."""
    distinct, group_of = np.unique(groups, return_inverse=True)
    return np.random.default_rng(0).permutation(len(distinct))[group_of], len(distinct)


def _variance(left_out: Floats) -> float:
    return float((len(left_out) - 1) * left_out.var())


def student(degrees: float) -> float:
    """How many standard errors a 95% interval reaches to each side."""
    from scipy.special import stdtrit

    return float(stdtrit(degrees, 0.975))


def wilson(share: float, count: float, degrees: float = math.inf) -> Limits:
    spread = student(degrees) ** 2 / count
    centre, reach = share + spread / 2, math.sqrt(spread * max(0, share * (1 - share)) + spread**2 / 4)
    return min(share, max(0.0, (centre - reach) / (1 + spread))), max(share, min(1.0, (centre + reach) / (1 + spread)))


def _bounds(value: float, left_out: Floats, limits: Limits, groups: int, most_draws: float = math.inf) -> Limits:
    variance, degrees = _variance(left_out), len(left_out) - 1
    if limits != SHARE:
        reach = student(degrees) * math.sqrt(variance)
        return max(limits[0], value - reach), min(limits[1], value + reach)
    if variance < 1e-20 or not 0 < value < 1:  # A perfect score shows no spread, and is still not certain.
        return wilson(value, groups)
    # Korn and Graubard (1998): as many independent draws as would give this variance.
    return wilson(value, min(value * (1 - value) / variance, most_draws), degrees)


class Difference(NamedTuple):
    value: float
    low: float
    high: float
    is_paired: bool

    @property
    def is_more_than_noise(self) -> bool:
        return self.low > 0 or self.high < 0


def difference(first: Estimate, second: Estimate) -> Difference:
    """`second` less `first`, with its 95% interval."""
    value = second.value - first.value
    if first.parts and first.parts == second.parts:
        changes = np.subtract(second.left_out, first.left_out)
        reach = student(len(changes) - 1) * math.sqrt(_variance(changes))
        return Difference(value, value - reach, value + reach, True)
    # Newcombe (1998), which needs only the two intervals.
    below = math.hypot(second.value - second.low, first.high - first.value)
    above = math.hypot(second.high - second.value, first.value - first.low)
    return Difference(value, value - below, value + above, False)


def remark(numbers: Mapping[str, Any], key: str) -> str:
    """What follows the score `key` of results.json, such as `(95% interval 0.52 to 0.76; chance 0.025)`."""
    parts = [f"95% interval {interval_text(numbers, key)}"] if LOW + key in numbers else []
    parts += [f"chance {numbers[CHANCE + key]:.4g}"] if CHANCE + key in numbers else []
    return f"({'; '.join(parts)})" if parts else ""


def interval_text(numbers: Mapping[str, Any], key: str) -> str:
    return f"{numbers[LOW + key]:.4g} to {numbers[HIGH + key]:.4g}" if LOW + key in numbers else ""


def split_of(key: str) -> str:
    """`test` for test/loss, and for what goes with a test score, such as ci95_low/test/loss and overlap/test/images."""
    return key.split("/")[1 if key.startswith(BESIDE_A_SCORE) else 0]


def describe_scores(numbers: Mapping[str, Any], prefix: str) -> list[str]:
    """One line for the scores under `prefix` that have no remark, and then a line for each that has."""
    scores = {
        key: f"{key} {value:.4g}" for key, value in numbers.items() if key.startswith(prefix) and value is not None
    }
    plain = "  ".join(text for key, text in scores.items() if not remark(numbers, key))
    remarked = [f"{text}  {remark(numbers, key)}" for key, text in scores.items() if remark(numbers, key)]
    return [plain, *remarked] if plain else remarked
