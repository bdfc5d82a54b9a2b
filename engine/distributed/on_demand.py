"""Running a model whose weights stay sharded, though each rank calls it in its own way and as often as it likes.

An all-gather needs every rank. So before each one the ranks agree on which weight is next: the first, in the model's
order, that any of them waits for. Ranks that want a later one, or have finished, take part and drop the result.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from samestep.engine.modules import blocks
from samestep.engine.weights.deferred import Rows, deferred

# Elements of the smallest weight that is worth an all-gather at each use.
SMALLEST = 1 << 16


class _Turns:
    def __init__(self, shards: list[DTensor], device: torch.device) -> None:
        self.shards, self.device = shards, device

    def gather(self, index: int, rows: Rows) -> Tensor:
        self.wait_for(index)
        return self._gather(index)[rows]

    def wait_for(self, index: int) -> None:
        while True:
            first = torch.tensor(index, device=self.device)
            dist.all_reduce(first, dist.ReduceOp.MIN)
            if (turn := int(first)) == index:
                return
            self._gather(turn)

    def _gather(self, index: int) -> Tensor:
        with torch.no_grad():
            return self.shards[index].full_tensor()


_turns: ContextVar[_Turns | None] = ContextVar("turns", default=None)


def is_on_demand() -> bool:
    return _turns.get() is not None


def wait_for_all_ranks() -> None:
    """Call this before any other collective. It serves the other ranks' all-gathers until they have called it too."""
    if (turns := _turns.get()) is not None:
        turns.wait_for(len(turns.shards))


def large_in_blocks(module: nn.Module) -> set[str]:
    """The weights that stay sharded in evaluation. As in training, those outside the blocks are gathered once."""
    inside = {each for block in blocks(module) for each in block.parameters() if each.numel() >= SMALLEST}
    return {name for name, each in module.named_parameters() if each in inside}


@contextmanager
def gathering_on_demand(
    module: nn.Module, shards: Mapping[str, DTensor], device: torch.device, collective_device: torch.device
) -> Iterator[None]:
    """All ranks enter. Meanwhile each use of one of these parameters of `module` all-gathers it to `device`."""
    turns = _Turns(list(shards.values()), collective_device)
    values = {
        name: deferred(partial(turns.gather, index), shard.shape, shard.dtype, device)
        for index, (name, shard) in enumerate(shards.items())
    }
    token = _turns.set(turns)
    try:
        with with_parameters(module, values):
            yield
    finally:
        _turns.reset(token)


@contextmanager
def with_parameters(module: nn.Module, values: Mapping[str, Tensor]) -> Iterator[None]:
    """Meanwhile these parameters have other values, in every layer that shares them."""
    new = {
        each: nn.Parameter(values[name], each.requires_grad)
        for name, each in module.named_parameters()
        if name in values
    }
    places = [
        (layer, name, each)
        for layer in module.modules()
        for name, each in layer.named_parameters(recurse=False, remove_duplicate=False)
        if each in new
    ]
    for layer, name, each in places:
        setattr(layer, name, new[each])
    try:
        yield
    finally:
        for layer, name, each in places:
            setattr(layer, name, each)
