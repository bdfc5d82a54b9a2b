"""Undoing whatever a trial pass does to a model and to the random generators."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from samestep.engine import internals
from samestep.engine.digests import describe_values, tensors_digest
from samestep.engine.distributed.backends import copy_into
from samestep.engine.modules import layers_with_extra_state
from samestep.engine.randomness.seeding import borrowed_globals


class Trace:
    """A model's state as it was. Run its forward passes inside `watching`."""

    def __init__(self, module: nn.Module) -> None:
        self.watching = _CopyOnWrite([each for each in module.parameters() if not isinstance(each, DTensor)])
        self.attributes = [Attributes(layer) for layer in module.modules()]
        self.buffers = [(buffer, buffer.detach().clone()) for buffer in module.buffers()]
        stateful = layers_with_extra_state(module).values()
        self.extra_states = [(layer, copy.deepcopy(layer.get_extra_state())) for layer in stateful]

    def has_changed(self) -> bool:
        now = [tensors_digest(buffer for buffer, _ in self.buffers)]
        before = [tensors_digest(value for _, value in self.buffers)]
        now += [describe_values(layer.get_extra_state()) for layer, _ in self.extra_states]
        before += [describe_values(extra_state) for _, extra_state in self.extra_states]
        return now != before or self.watching.has_changed() or any(each.has_changed() for each in self.attributes)

    def restore(self) -> None:
        self.watching.restore()
        for each in self.attributes:
            each.restore()
        for buffer, value in self.buffers:
            copy_into(buffer, value)
        for layer, extra_state in self.extra_states:
            layer.set_extra_state(extra_state)


@contextmanager
def leaving_no_trace(module: nn.Module, device: torch.device) -> Iterator[Trace]:
    trace = Trace(module)
    try:
        with borrowed_globals(device), torch.compiler.set_stance("force_eager"):
            yield trace
    finally:
        trace.restore()


class Attributes:
    """What an object's names refer to, and what its lists, dicts, sets and generators hold."""

    def __init__(self, owner: Any) -> None:
        values = [vars(owner), *vars(owner).values()]
        self.containers = [(each, copy.copy(each)) for each in values if isinstance(each, dict | list | set)]
        self.generators = [(each, each.get_state()) for each in values if isinstance(each, torch.Generator)]

    def has_changed(self) -> bool:
        return any(_identities(now) != _identities(before) for now, before in self.containers)

    def restore(self) -> None:
        for container, content in self.containers:
            if isinstance(container, list):
                container[:] = content
            elif _identities(container) != _identities(content):  # some, like transformers' outputs, are read-only
                container.clear()
                container.update(content)
        for generator, state in self.generators:
            generator.set_state(state)


def _identities(container: Any) -> list[int]:
    return [id(each) for each in (*container, *(container.values() if isinstance(container, dict) else ()))]


class _CopyOnWrite(internals.DispatchMode):
    """Parameters are too large to copy in case. This copies one to the host just before an operator changes it."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.data = [(each, each.data) for each in parameters]
        self.intact: dict[int, list[Tensor]] = {}
        for _, data in self.data:
            self.intact.setdefault(_address(data), []).append(data)
        self.copies: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in internals.written_tensors(operator, args, kwargs or {}):
            self.copies += [(each, each.to("cpu", copy=True)) for each in self.intact.pop(_address(tensor), ())]
        return operator(*args, **kwargs or {})

    def has_changed(self) -> bool:
        return bool(self.copies) or any(_address(parameter) != _address(data) for parameter, data in self.data)

    def restore(self) -> None:
        for data, value in self.copies:
            copy_into(data, value)
        for parameter, data in self.data:
            if _address(parameter) != _address(data):  # as after `parameter.data = average`
                parameter.data = data


def _address(tensor: Tensor) -> int:
    is_plain = tensor.layout == torch.strided and not isinstance(tensor, DTensor)
    return tensor.untyped_storage().data_ptr() if is_plain else 0
