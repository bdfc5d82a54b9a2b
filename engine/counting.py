"""torch's losses inside a user's model, with the global batch's count in place of their micro-batch's.

The engine weights a micro-batch's loss by its share of the examples. A cross-entropy is a mean over something else: the
labels that are not ignored, or their class weights. So its stand-in returns the sum, over the global count and over
that share. The loss is then exact however the model weights it and whatever it adds to it.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from inspect import signature
from operator import getitem
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional

from samestep.engine.calling import StandIns, call_model, call_site
from samestep.engine.traits import Labels, traits_of

_COUNTING = (functional.cross_entropy, functional.nll_loss)
_OTHERS = (
    *(functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss, functional.kl_div),
    *(functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits),
    *(functional.poisson_nll_loss, functional.gaussian_nll_loss),
)


@dataclass
class LossCall:
    name: str  # its place in the code, and how often that has been reached before
    function: Callable[..., Tensor]
    arguments: dict[str, Any]

    @property
    def is_sum(self) -> bool:
        return bool(self.arguments["reduction"] == "sum")

    @property
    def counts_labels(self) -> bool:
        is_mean = self.function in _COUNTING and self.arguments["reduction"] == "mean"
        return is_mean and not self.arguments["target"].is_floating_point()

    def run(self, **changes: Any) -> Tensor:
        return self.function(**self.arguments | changes)


Handler = Callable[[LossCall], Tensor]
_handler: list[tuple[Handler, Counter[str]]] = []
_stand_ins: WeakKeyDictionary[nn.Module, StandIns] = WeakKeyDictionary()


def _stand_in(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    defaults = {name: each.default for name, each in signature(function).parameters.items()}

    def handled(*positional: Any, **named: Any) -> Tensor:
        if not _handler:  # under a torch function mode, torch's own function calls whatever now has its name
            return function(*positional, **named)
        handler, reached = active = _handler.pop()
        try:
            reached[site := call_site()] += 1
            arguments = defaults | dict(zip(defaults, positional, strict=False)) | named
            return handler(LossCall(f"{site} {reached[site]}", function, arguments))
        finally:
            _handler.append(active)

    uncompiled: Callable[..., Tensor] = torch.compiler.disable(handled)
    return uncompiled


@contextmanager
def handling_losses(module: nn.Module, handler: Handler) -> Iterator[None]:
    """For one forward pass."""
    if module not in _stand_ins:
        _stand_ins[module] = StandIns(module, {each: _stand_in(each) for each in (*_COUNTING, *_OTHERS)}, functional)
    _handler.append((handler, Counter()))
    try:
        with _stand_ins[module].in_place():
            yield
    finally:
        _handler.pop()


def labels_in(batch: Any, labels: Labels) -> Tensor:
    found: Tensor = reduce(getitem, labels.path or [], batch)
    return found[..., 1:] if labels.is_shifted else found


def count_labels(module: nn.Module, batch: Any, on_device: Any) -> list[float]:
    """For each counted call in turn: its labels, or those of each class if it has class weights.

    Labels that the model computes itself take a forward pass.
    """
    counted, computed = traits_of(module).counted, {}

    def note(call: LossCall) -> Tensor:
        target = call.arguments["target"]
        computed[call.name] = target[target != call.arguments["ignore_index"]]  # which may differ between batches
        return call.run()

    if any(labels.path is None for labels in counted.values()):
        with torch.no_grad(), handling_losses(module, note):
            call_model(module, module, on_device)
        torch.clear_autocast_cache()  # weights that were cast without a graph would get no gradient
    counts: list[float] = []
    for name, labels in counted.items():
        if labels.path is None:
            found = computed.get(name, torch.zeros(0))
        else:
            found = labels_in(batch, labels)
            found = found[found != labels.ignore_index]
        if labels.classes:
            counts += found.long().bincount(minlength=labels.classes)[: labels.classes].tolist()
        else:
            counts.append(found.numel())
    return counts


@contextmanager
def with_global_counts(
    module: nn.Module, totals: Tensor, share: Tensor | float, sum_share: Tensor | float
) -> Iterator[None]:
    """For one forward pass, whose loss will be weighted by `share`. `totals` are the sums of `count_labels`."""
    traits = traits_of(module)
    sizes = [max(1, labels.classes) for labels in traits.counted.values()]
    by_call: Mapping[str, Tensor] = dict(zip(traits.counted, totals.split(sizes), strict=True))

    def rescaled(call: LossCall) -> Tensor:
        if call.is_sum and traits.has_inner_sums:
            loss = call.run()
            return (loss / sum_share).to(loss.dtype)
        if call.name not in by_call or not call.counts_labels:
            return call.run()
        loss, weights = call.run(reduction="sum"), call.arguments["weight"]
        count = (by_call[call.name] * (1 if weights is None else weights)).sum()
        return (loss / (count * share)).to(loss.dtype)

    with handling_losses(module, rescaled):
        yield
