"""Finds how a model's batches can be cut without changing the step, by comparing a sample whole and in pieces."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from samestep.engine.checks.observing import Observer
from samestep.engine.checks.passes import Passes
from samestep.engine.checks.weighting import explain_weighting
from samestep.engine.protocols import CountsUnits, implements
from samestep.engine.randomness import dropout
from samestep.engine.randomness.step import unkeyed_draws
from samestep.engine.traits import Traits

_MOST_COPIES = 4
_STEPS_OF_CHANCE = 12  # a model that tosses a coin for each batch may mix its examples only in some steps


class NothingToCompare(Exception):
    """Any weighting of the pieces would pass for the whole sample's gradient."""


def examine(passes: Passes) -> Traits:
    """Raises whatever the model does, and `NothingToCompare`."""
    module, noise = passes.randomness.module, passes.randomness.noise
    assert noise is not None
    noise.seen = {}
    base = Traits(is_checked=True, has_count=implements(module, CountsUnits), keys_collate=passes.sample.keys_collate)
    observer, whole = passes.observe(base)
    draws, tolerance = unkeyed_draws(), _tolerance(passes, observer)
    base = replace(base, shares_host_draws="the model" in dropout.unkeyed)
    if noise.seen:  # a draw that has the same shape in a smaller batch is not one for each example
        passes.plainly(passes.piece_sizes[-1:], base, measure=bool)
        base = replace(base, shared_draws=[site for site, shapes in noise.seen.items() if _is_constant(shapes, passes)])
    noise.seen = None
    if base.shared_draws or base.shares_host_draws:
        (whole,) = passes.plainly([passes.sample.size], base)
    if not (whole.isfinite().all() and whole.any()):
        raise NothingToCompare("the gradient of the examples that were tried is zero or not finite")

    tried = []
    for stacking, expected in _stackings(passes, base, whole):
        tried.append((stacking, expected))
        for traits in _weightings(stacking, observer):
            parts = passes.as_trained(traits)
            if _adds_up(parts, expected, tolerance):
                telling = [index for index, part in enumerate(parts) if part.any()]
                if traits.is_sum and len(telling) == 1 and not passes.sizes:
                    # With all labels in one piece, a mean over them cannot be told from a sum.
                    return examine(passes.with_piece_twice(telling[0]))
                if not _holds_in_other_steps(passes, traits, tolerance):
                    return _mixing(base, draws, passes)
                return replace(traits, mixes="collate_fn draws random numbers" * passes.sample.collate_is_random)
    for stacking, expected in tried:
        if message := explain_weighting(passes, stacking, expected, tolerance):
            return replace(stacking, miscounts=message)
    return _mixing(base, draws, passes)


def _tolerance(passes: Passes, observer: Observer) -> float:
    """Of the relative difference. Each is some ten times the rounding that ordinary models show."""
    if observer.has_half_precision or passes.autocasts:
        return 0.05
    return 3e-4 if passes.sample.device.type == "cpu" else 2e-3


def _is_constant(shapes: set[tuple[int, ...]], passes: Passes) -> bool:
    """A site that draws for each example has given a multiple of the sample's size, and another of the piece's."""
    firsts = {shape[0] if shape else 1 for shape in shapes}
    size, piece = passes.sample.size, passes.piece_sizes[-1]
    return not any(first % size == 0 and first // size * piece in firsts for first in firsts)


def _stackings(passes: Passes, base: Traits, whole: Tensor) -> Iterator[tuple[Traits, Tensor]]:
    """Each way to tell whose a row of a dropout mask is, with what the whole sample then gives."""
    yield base, whole
    for copies in range(2, _MOST_COPIES + 1):
        traits = replace(base, copies=copies)
        (stacked,) = passes.plainly([passes.sample.size], traits)
        if not stacked.equal(whole):
            yield traits, stacked


def _weightings(base: Traits, observer: Observer) -> Iterator[Traits]:
    """Counted labels come first, since they stay exact in batches that are more uneven than the sample."""
    if base.has_count:
        yield base
        return
    if observer.counted:
        yield replace(base, counted=observer.counted)
    yield base
    yield replace(base, is_sum=True)
    if observer.has_sums:
        yield replace(base, counted=observer.counted, has_inner_sums=True)


def _adds_up(parts: list[Tensor], whole: Tensor, tolerance: float) -> bool:
    """Rounding goes by the size of the parts, which may cancel."""
    stacked = torch.stack(parts)
    return bool((stacked.sum(0) - whole).norm() <= tolerance * stacked.norm(dim=1).sum())


def _holds_in_other_steps(passes: Passes, traits: Traits, tolerance: float) -> bool:
    has_chance = traits.shared_draws or traits.shares_host_draws or passes.randomness.generators
    for step in range(1, _STEPS_OF_CHANCE if has_chance else 1):
        (whole,) = passes.plainly([passes.sample.size], traits, step)
        if whole.isfinite().all() and not _adds_up(passes.as_trained(traits, step), whole, tolerance):
            return False
    return True


def _mixing(base: Traits, draws: list[str], passes: Passes) -> Traits:
    cause = f"{type(passes.randomness.module).__name__}'s loss for an example depends on the rest of its micro-batch"
    return replace(base, mixes=f"{cause} ({', '.join(draws)} is not tied to an example)" if draws else cause)
