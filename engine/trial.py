"""A forward and backward pass outside any step, to measure memory or FLOPs. It leaves the model as it was."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import DistributedType
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from samestep.engine.data.loading import Loaded, StepReader, to_device
from samestep.engine.data.order import Item, IterableStream, Position, Source, Step
from samestep.engine.data.randomness import StepRandomness
from samestep.engine.data.seeding import borrowed_globals
from samestep.engine.distributed import internals
from samestep.engine.distributed.backends import Backend, copy_into, is_sharded
from samestep.engine.distributed.launch import precision_in_use
from samestep.engine.modules import layers_with_extra_state
from samestep.engine.plans import losses_of


@dataclass
class Trial:
    backend: Backend
    randomness: StepRandomness  # keyed dropout changes which attention kernel runs, and so the memory
    source: Source
    seed: int
    _watching: Any = None  # the parameters, while `restoring`

    @property
    def may_use_up_data(self) -> bool:
        """A plain IterableDataset may hand out each example only once."""
        return isinstance(self.source.dataset, IterableStream)

    def load(self, items: list[Item]) -> Loaded:
        """One micro-batch, or none if no example can be read."""
        return StepReader(self.source, self.seed, 1, 0, len(items)).load(Step(0, items, Position()))

    def run(self, loaded: Loaded) -> None:
        """Call it inside `restoring`. Under FSDP all processes must call it together, and otherwise none waits."""
        if not loaded.batches:
            return
        accelerator, module = self.backend.accelerator, self.backend.module
        try:
            with self.randomness.of_step(0, loaded) as running:
                with self._autocast(), running(0), self._watching:
                    loss = losses_of(module(to_device(loaded.batches[0], accelerator.device)))["loss"]
                if accelerator.num_processes == 1 or is_sharded(module):
                    torch.autograd.backward(loss)
                else:  # DDP and DeepSpeed take note of any gradient that is accumulated
                    torch.autograd.grad(loss, self.backend.trainable, allow_unused=True)
        finally:
            self.backend.zero_grad()

    def _autocast(self) -> Any:
        accelerator = self.backend.accelerator
        if accelerator.distributed_type == DistributedType.DEEPSPEED:  # whose wrapper, left out here, would do this
            return torch.autocast(accelerator.device.type, torch.bfloat16, precision_in_use(accelerator) == "bf16")
        return accelerator.autocast()

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """Undo what passes do to the random generators and the model: statistics, queues, momentum encoders."""
        module, device = self.backend.module, self.backend.accelerator.device
        attributes = [_Attributes(layer) for layer in module.modules()]
        buffers = [(buffer, buffer.detach().clone()) for buffer in module.buffers()]
        stateful = layers_with_extra_state(module).values()
        extra_states = [(layer, copy.deepcopy(layer.get_extra_state())) for layer in stateful]
        self._watching = _CopyOnWrite([each for each in module.parameters() if not isinstance(each, DTensor)])
        try:
            with borrowed_globals(device), torch.compiler.set_stance("force_eager"):
                yield
        finally:
            self._watching.restore()
            self._watching = None
            for each in attributes:
                each.restore()
            for buffer, value in buffers:
                copy_into(buffer, value)
            for layer, extra_state in extra_states:
                layer.set_extra_state(extra_state)


class _Attributes:
    """What a layer's names refer to, and what its lists, dicts, sets and generators hold."""

    def __init__(self, layer: nn.Module) -> None:
        values = [vars(layer), *vars(layer).values()]
        self.containers = [(each, copy.copy(each)) for each in values if isinstance(each, dict | list | set)]
        self.generators = [(each, each.get_state()) for each in values if isinstance(each, torch.Generator)]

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

    def restore(self) -> None:
        for data, value in self.copies:
            copy_into(data, value)
        for parameter, data in self.data:
            if _address(parameter) != _address(data):  # as after `parameter.data = average`
                parameter.data = data


def _address(tensor: Tensor) -> int:
    is_plain = tensor.layout == torch.strided and not isinstance(tensor, DTensor)
    return tensor.untyped_storage().data_ptr() if is_plain else 0
