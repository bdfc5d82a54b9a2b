"""How a window of micro-batches becomes the global batch's loss.

A plan returns one closure per micro-batch. The closures' losses, summed over all processes, are the objective.
"""

import itertools
import math
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samestep.engine.calling import call_model
from samestep.engine.counting import count_labels, with_global_counts
from samestep.engine.distributed.collectives import all_gather_objects, all_reduce, gather_rows, wide_float
from samestep.engine.memory.activations import Saved, counting_saved, saving_nothing
from samestep.engine.modules import RunningStatistics
from samestep.engine.protocols import Closure, CountsUnits, PlansWindow, Window, implements, losses_of
from samestep.engine.randomness.seeding import RandomState
from samestep.engine.traits import traits_of


def counts_of(module: nn.Module, batch: Any, size: int) -> dict[str, Any]:
    """For each term of the micro-batch's loss, how many things it is a mean over. A single term is named "loss"."""
    if not implements(module, CountsUnits):
        return {"loss": size}
    counts = module.count(batch)
    named = counts if isinstance(counts, Mapping) else {"loss": counts}
    return {name: count if size else 0 for name, count in named.items()}


def plan_window(window: Window) -> list[Closure]:
    return window.module.plan_window(window) if implements(window.module, PlansWindow) else weighted_mean(window)


def weighted_mean(window: Window) -> list[Closure]:
    """Each term's mean over the global batch's examples, or over whatever `model.count(batch)` counts for it."""
    module, traits = window.module, traits_of(window.module)
    counts = _counts(window)
    names = list(counts[0])
    is_alone = len(counts) == 1 and window.accelerator.num_processes == 1 and not window.is_bitwise
    rescales = bool(traits.counted or traits.has_inner_sums) and not is_alone
    if "count" not in window.agreed:
        labels = _label_counts(window) if rescales else [[] for _ in counts]
        rows = [[*each.values(), *more] for each, more in zip(counts, labels, strict=True)]
        window.agreed["count"] = _global_counts(window, rows)
    term_totals, label_totals = window.agreed["count"].tensor_split([len(names)])
    totals = dict(zip(names, term_totals.unbind(), strict=True))

    def forward(batch: Any, own: dict[str, float]) -> dict[str, Tensor]:
        if not rescales:
            return losses_of(call_model(window.model, module, batch))
        share = max(1, own["loss"]) / totals["loss"]
        with with_global_counts(module, label_totals, share, share):
            return losses_of(call_model(window.model, module, batch))

    def run(batch: Any, own: dict[str, float]) -> dict[str, Tensor]:
        losses = forward(batch, own)
        if traits.is_sum and any(own.values()):
            return losses
        if not any(own.values()):
            # A mean over nothing is usually 0 / 0. It adds nothing, unless the global batch has no count either.
            _zero_gradients(losses["loss"])
            has_any = term_totals.sum() > 0
            return {name: torch.where(has_any, 0, loss) for name, loss in losses.items()}
        shares = {}
        for name, loss in losses.items():
            term = name if name in own else names[0]  # a loss that is only logged is weighted like the first term
            if own[term]:
                shares[name] = loss * (own[term] / totals[term])
        if "loss" not in own:
            shares["loss"] = torch.stack([shares[name] for name in names if own[name]]).sum()
        return shares

    return [partial(run, batch, own) for batch, own in zip(window.batches, counts, strict=True)]


def _global_counts(window: Window, counts: list[list[float]]) -> Tensor:
    """[terms], from this process's [micro-batches, terms]."""
    accelerator, device = window.accelerator, window.accelerator.device
    if window.is_bitwise:
        counts = list(itertools.chain(*all_gather_objects(accelerator, counts)))
    sums = [math.fsum(term) for term in zip(*counts, strict=True)]
    totals = torch.tensor(sums, dtype=wide_float(device)).to(device, non_blocking=True)
    return totals if window.is_bitwise else all_reduce(accelerator, totals)


def _label_counts(window: Window) -> list[list[float]]:
    counts = []
    for index, (batch, size) in enumerate(zip(window.host_batches or window.batches, window.sizes, strict=True)):
        with window.running(index):
            found = count_labels(window.module, batch, copy(window.batches[index]))
        counts.append([count * bool(size) for count in found])
    return counts


def _counts(window: Window) -> list[dict[str, float]]:
    """Counted on the host where `count` allows it, which spares a host synchronisation."""

    def count(batches: list[Any]) -> list[dict[str, float]]:
        found = (counts_of(window.module, each, size) for each, size in zip(batches, window.sizes, strict=True))
        return [{name: float(value) for name, value in each.items()} for each in found]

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
    loss: Callable[[dict[str, Tensor]], Tensor | Mapping[str, Tensor]],
    shared: Collection[str] = (),
) -> list[Closure]:
    """A loss that needs the global batch at once, in the memory of one micro-batch. More memory saves second passes.

    `embed(batch)` calls `window.model` and returns tensors of rows, and under the names in `shared` values that
    belong to no row, such as a temperature. `loss` gets the rows of all micro-batches and processes joined, and
    returns a scalar, or a dict with it under "loss" beside terms to log.
    """
    accelerator, count = window.accelerator, len(window.batches)
    states: dict[int, RandomState] = {}
    kept: dict[int, dict[str, Tensor]] = {}  # outputs with their graphs, of the micro-batches that are not run twice
    gradients: list[dict[str, Tensor]] = []
    # A process's first micro-batch always keeps its graph, and carries its share of the loss.
    # Under --bitwise only the step's first does, with all of the loss.
    keeps_first = not window.is_bitwise or accelerator.is_main_process
    share = float(keeps_first) if window.is_bitwise else 1 / accelerator.num_processes

    def run(index: int) -> dict[str, Tensor]:
        with window.running(index):
            return embed(window.batches[index])

    def keep_graphs(room: int) -> None:
        # DDP all-reduces only after a forward pass that was made in the last closure.
        most = count if accelerator.num_processes == 1 else count - 1
        with counting_saved(window.module) if room and most > 1 else nullcontext(Saved()) as saved:
            kept[0] = run(0)
        for index in range(1, min(most, room // max(1, saved.size))):
            kept[index] = run(index)

    def run_without_graphs(indices: range) -> list[dict[str, Tensor]]:
        outputs, statistics = [], RunningStatistics(window.module) if indices else None
        for index in indices:
            states[index] = RandomState(accelerator.device)
            # How many graphs fit must not change the rounding, or a resume would not be exact.
            with torch.no_grad() if window.graph_memory is None else saving_nothing():
                outputs.append({name: each.detach() for name, each in run(index).items()})
        if statistics is not None:
            statistics.restore()  # the replay counts these micro-batches
            torch.clear_autocast_cache()  # weights that were cast without a graph would get no gradient
        return outputs

    def first() -> Tensor | dict[str, Tensor]:
        if window.graph_memory is None:
            others = run_without_graphs(range(keeps_first, count))
            if keeps_first:
                kept[0] = run(0)
        else:
            keep_graphs(window.graph_memory)
            others = run_without_graphs(range(len(kept), count))
        shares = {name: value * share for name, value in differentiate([*kept.values(), *others]).items()}
        total = push(0, shares.pop("loss"))
        return {"loss": total, **shares} if shares else total

    def differentiate(outputs: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        names = [name for name in outputs[0] if name not in shared]
        real = [
            {name: each[name].detach()[: None if size else 0] for name in names}
            for each, size in zip(outputs, window.sizes, strict=True)
        ]
        joined, starts = gather_rows(accelerator, {name: torch.cat([each[name] for each in real]) for name in names})
        joined |= {name: outputs[0][name].detach() for name in shared}

        def is_differentiated(name: str) -> bool:
            return joined[name].is_floating_point() if window.is_bitwise else outputs[0][name].requires_grad

        leaves = {name: joined[name].requires_grad_() for name in joined if is_differentiated(name)}
        value = loss(joined)
        losses = value if isinstance(value, Mapping) else {"loss": value}
        found = torch.autograd.grad(losses["loss"], list(leaves.values()), materialize_grads=True)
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
        return {name: each.detach() for name, each in losses.items()}

    def push(index: int, value: Tensor | float = 0.0) -> Tensor:
        if index in kept:
            return _push(kept.pop(index), gradients[index], value)
        states[index].restore()
        return _push(run(index), gradients[index], value)

    return [first, *(partial(push, index) for index in range(1, count))]


def _push(outputs: dict[str, Tensor], gradients: dict[str, Tensor], value: Tensor | float) -> Tensor:
    """A scalar that equals `value` and whose backward pass sends `gradients` into `outputs`, and zeros elsewhere."""
    terms = [(each * gradients.get(name, 0)).sum() for name, each in outputs.items() if each.requires_grad]
    total = torch.stack(terms).sum()
    return total - total.detach() + value
