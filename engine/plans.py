"""How a window of micro-batches becomes the global batch's loss.

A plan returns one closure per micro-batch. The closures' losses, summed over all processes, are the objective.
"""

import itertools
import math
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samestep.engine.data.seeding import RandomState
from samestep.engine.distributed.collectives import all_gather_objects, all_reduce, gather_rows, wide_float
from samestep.engine.modules import RunningStatistics
from samestep.engine.protocols import Closure, Counts, PlansWindow, Window, implements
from samestep.utils.errors import UserError


def losses_of(outputs: Any) -> dict[str, Tensor]:
    if not isinstance(outputs, Mapping) or not isinstance(outputs.get("loss"), Tensor):
        raise UserError(f'model(batch) must return a dict with a tensor under "loss", not {type(outputs).__name__}.')
    numbers = {name: value for name, value in outputs.items() if isinstance(value, Tensor | float)}
    return {name: torch.as_tensor(value).mean() for name, value in numbers.items() if "loss" in name}


def units_of(module: nn.Module, batch: Any, size: int) -> Any:
    """How many things the micro-batch's loss is a mean over."""
    return module.count(batch) if size and implements(module, Counts) else size


def plan_window(window: Window) -> list[Closure]:
    return window.module.plan_window(window) if implements(window.module, PlansWindow) else weighted_mean(window)


def weighted_mean(window: Window) -> list[Closure]:
    """The mean over the global batch's examples, or over whatever `model.count(batch)` counts."""
    counts = _counts(window)
    device = window.accelerator.device
    bitwise = window.places is not None
    own = math.fsum(itertools.chain(*all_gather_objects(window.accelerator, counts)) if bitwise else counts)
    total = torch.tensor(own, dtype=wide_float(device)).to(device, non_blocking=True)
    total = total if bitwise else all_reduce(window.accelerator, total)

    def run(batch: Any, count: float) -> dict[str, Tensor]:
        losses = losses_of(window.model(batch))
        if count:
            return {name: loss * (count / total) for name, loss in losses.items()}
        # A mean over nothing is usually 0 / 0. It adds nothing, unless the global batch has nothing to count either.
        _zero_gradients(losses["loss"])
        return {name: torch.where(total > 0, 0, loss) for name, loss in losses.items()}

    return [partial(run, batch, count) for batch, count in zip(window.batches, counts, strict=True)]


def _counts(window: Window) -> list[float]:
    """Counted on the host where `count` allows it, which spares a host synchronisation."""

    def count(batches: list[Any]) -> list[float]:
        return [float(units_of(window.module, each, size)) for each, size in zip(batches, window.sizes, strict=True)]

    try:
        return count(window.host_batches or window.batches)
    except RuntimeError:  # it mixes the batch with the model's own tensors
        return count(window.batches)


def _zero_gradients(loss: Tensor) -> None:
    """Make backward send zeros through the whole graph. Scaling the loss by 0 would leave a NaN as it is."""

    def zeros(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
        return tuple(each if each is None or each.is_sparse else torch.zeros_like(each) for each in gradients)

    seen, pending = set(), [loss.grad_fn]
    while pending:
        node = pending.pop()
        # A parameter's own node has no successor, and outlives this graph.
        if node is not None and node not in seen and node.next_functions:
            seen.add(node)
            node.register_hook(zeros)
            pending += [successor for successor, _ in node.next_functions]


def gradient_cache(
    window: Window,
    embed: Callable[[Any], dict[str, Tensor]],
    loss: Callable[[dict[str, Tensor]], Tensor],
    shared: Collection[str] = (),
) -> list[Closure]:
    """A loss that needs the global batch at once, in the memory of one micro-batch.

    `embed(batch)` calls `window.model` and returns tensors of rows, and under the names in `shared` values that
    belong to no row, such as a temperature. `loss` gets the rows of all micro-batches and processes joined.
    """
    accelerator = window.accelerator
    states: dict[int, RandomState] = {}
    gradients: list[dict[str, Tensor]] = []
    # A process's first micro-batch keeps its graph, so it alone is not run twice, and carries its share of the loss.
    # Under --bitwise only the step's first does, with all of the loss.
    keeps_first = window.places is None or accelerator.is_main_process
    share = 1 / accelerator.num_processes if window.places is None else float(keeps_first)

    def run(index: int) -> dict[str, Tensor]:
        with window.running(index):
            return embed(window.batches[index])

    def first() -> Tensor:
        others, twice = [], range(keeps_first, len(window.batches))
        statistics = RunningStatistics(window.module) if twice else None
        for index in twice:
            states[index] = RandomState(accelerator.device)
            with torch.no_grad():
                others.append(run(index))
        if statistics is not None:
            statistics.restore()  # the replay counts these micro-batches
            torch.clear_autocast_cache()  # weights that were cast under no_grad would get no gradient
        if not keeps_first:
            differentiate(others)
            return replay(0)
        outputs = run(0)
        value = differentiate([outputs, *others])
        return _push(outputs, gradients[0], value * share)

    def differentiate(outputs: list[dict[str, Tensor]]) -> Tensor:
        names = [name for name in outputs[0] if name not in shared]
        real = [
            {name: each[name].detach()[: None if size else 0] for name in names}
            for each, size in zip(outputs, window.sizes, strict=True)
        ]
        joined, starts = gather_rows(accelerator, {name: torch.cat([each[name] for each in real]) for name in names})
        joined |= {name: outputs[0][name].detach() for name in shared}

        def is_differentiated(name: str) -> bool:
            return outputs[0][name].requires_grad if window.places is None else joined[name].is_floating_point()

        leaves = {name: joined[name].requires_grad_() for name in joined if is_differentiated(name)}
        value = loss(joined)
        found = torch.autograd.grad(value, list(leaves.values()), materialize_grads=True)
        gradients.extend({} for _ in outputs)
        for name, gradient in zip(leaves, found, strict=True):
            if name in shared:
                gradients[0][name] = gradient * share
                continue
            rows = [len(each[name]) for each in real]
            parts = gradient[starts[name] : starts[name] + sum(rows)].split(rows)
            for cached, part, size in zip(gradients, parts, window.sizes, strict=True):
                if size:
                    cached[name] = part
        return value.detach()

    def replay(index: int) -> Tensor:
        states[index].restore()
        return _push(run(index), gradients[index], 0.0)

    return [first, *(partial(replay, index) for index in range(1, len(window.batches)))]


def _push(outputs: dict[str, Tensor], gradients: dict[str, Tensor], value: Tensor | float) -> Tensor:
    """A scalar that equals `value` and whose backward pass sends `gradients` into `outputs`, and zeros elsewhere."""
    terms = [(each * gradients.get(name, 0)).sum() for name, each in outputs.items() if each.requires_grad]
    total = torch.stack(terms).sum()
    return total - total.detach() + value
