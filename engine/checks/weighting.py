"""Whether some weighting of the pieces gives the whole gradient, and which `count` method would give those weights."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from samestep.engine.checks.passes import Passes, thinned
from samestep.engine.checks.sample import tensors_in
from samestep.engine.distributed.backends import is_sharded
from samestep.engine.protocols import losses_of
from samestep.engine.traits import Traits

_MOST_TERMS = 6
_COUNTS: dict[str, Callable[[Tensor], Any]] = {
    "({} != -100).sum()": lambda values: (values != -100).sum(),
    "{}.sum()": torch.sum,
    "({} != 0).sum()": torch.count_nonzero,
    "({} == 0).sum()": lambda values: (values == 0).sum(),
    "{}.isfinite().sum()": lambda values: values.isfinite().sum(),
    "({} >= 0).sum()": lambda values: (values >= 0).sum(),
}
_SIZES: dict[str, Callable[[Tensor], Any]] = {"len({})": len, "{}.numel()": torch.numel}


def explain_weighting(passes: Passes, traits: Traits, whole: Tensor, tolerance: float) -> str:
    """The message for a loss that is only weighted wrongly. Empty if the model mixes examples."""
    name, sizes = type(passes.randomness.module).__name__, passes.piece_sizes
    fault = (
        "count(batch) does not give what its loss is a mean over"
        if traits.has_count
        else "loss is not a mean over the examples"
    )
    opening = f"{name}'s {fault}, so micro-batches or several processes would change the step."
    if (weights := _fitted(passes.plainly(sizes, traits), whole, tolerance)) is not None:
        if not _fits_values(passes, traits, weights, tolerance):
            return ""
        count = next(_expressions(passes.sample.cut(sizes).batches, weights), "...  # what the loss is a mean over")
        return f"{opening} Give it this method:\n\n    def count(self, batch):\n        return {count}"

    if passes.dry_run is None or is_sharded(passes.randomness.module):
        return ""
    measure = partial(_term_gradients, passes.dry_run.backend.trainable)
    (terms,) = passes.plainly([passes.sample.size], traits, measure=measure)
    by_piece = passes.plainly(sizes, traits, measure=measure)
    if not terms or any(len(piece) != len(terms) for piece in by_piece):
        return ""
    for term, parts in zip(terms, zip(*by_piece, strict=True), strict=True):
        if term.count_nonzero() <= len(parts):
            continue  # it has too few parameters to tell
        weights = _fitted(list(parts), term, tolerance)
        if weights is None or min(abs(weights.sum() - 1), (weights - 1).abs().max()) > 3 * tolerance:
            return ""  # neither a mean nor a sum
    return (
        f"{opening} Its terms are means over different things. Return each from forward, with its factor applied and "
        '"loss" in its name, beside their sum as "loss". Divide a term that is a sum by the examples. Then count each:'
        "\n\n    def count(self, batch):\n"
        '        return {"token_loss": batch["mask"].sum(), "example_loss": len(batch["mask"])}'
    )


def _fitted(parts: list[Tensor], whole: Tensor, tolerance: float) -> Tensor | None:
    """The weights, if any fit. A piece with nothing to count has a gradient of NaN, and needs none."""
    matrix = torch.stack([each if each.isfinite().all() else torch.zeros_like(each) for each in parts], 1)
    if whole.count_nonzero() <= len(parts):  # anything would fit
        return None
    weights: Tensor = torch.linalg.lstsq(matrix, whole[:, None], driver="gelsd").solution[:, 0]
    return weights if (matrix @ weights - whole).norm() <= tolerance * whole.norm() else None


def _fits_values(passes: Passes, traits: Traits, weights: Tensor, tolerance: float) -> bool:
    """Weights that come from a count also give the loss. Those that fit the root of a mean, or its log, do not."""

    def value(outputs: Any) -> float:
        return float(losses_of(outputs)["loss"].detach().nan_to_num())

    (whole,) = passes.plainly([passes.sample.size], traits, measure=value)
    parts = torch.tensor(passes.plainly(passes.piece_sizes, traits, measure=value)) * weights
    is_average = abs(weights.sum() - 1) <= 3 * tolerance
    return bool(is_average and abs(parts.sum() - whole) <= 3 * tolerance * parts.abs().sum())


def _expressions(batches: list[Any], weights: Tensor) -> Iterator[str]:
    """Those whose values in the pieces are in the proportions of `weights`."""
    by_piece = [{repr(path): tensor for path, tensor in tensors_in(batch)} for batch in batches]
    for template, count in (_SIZES | _COUNTS).items():
        for path, first in tensors_in(batches[0]):
            place = "batch" + "".join(f'["{key}"]' if isinstance(key, str) else f"[{key}]" for key in path)
            for start in range(min(first.ndim, 2)):
                tensors = [piece.get(repr(path), first) for piece in by_piece]
                counts = torch.tensor([float(count(each[:, 1:] if start else each)) for each in tensors]).double()
                if torch.allclose(counts / counts.sum(), weights, atol=0.003):
                    yield template.format(place + "[:, 1:]" * start)


def _term_gradients(parameters: list[Tensor], outputs: Any) -> list[Tensor]:
    """Of each scalar that is added up to make the loss."""
    loss = losses_of(outputs)["loss"]
    terms = list(_terms(outputs["loss"].grad_fn, 0))
    vectors = []
    for term in terms if 1 < len(terms) <= _MOST_TERMS else ():
        found = torch.autograd.grad(
            [term], parameters, [torch.ones_like(loss)], retain_graph=True, materialize_grads=True
        )
        vectors.append(torch.cat([thinned(each) for each in found]))
    return vectors


def _terms(node: Node | None, output: int) -> Iterator[GradientEdge]:
    if node is None:
        return
    inputs = [each for each in node.next_functions if each[0] is not None]
    is_scaled = node.name().startswith(("Mul", "Div", "Neg", "ToCopy")) and len(inputs) == 1
    if is_scaled or node.name().startswith(("AddBackward", "SubBackward")):
        for each in inputs:
            yield from _terms(*each)
    else:
        yield GradientEdge(node, output)
