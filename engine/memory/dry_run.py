"""A forward and backward pass outside any step, to measure memory or FLOPs. It leaves the model as it was."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import DistributedType
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from samestep.engine import internals
from samestep.engine.data.loading import StepBatch, StepReader
from samestep.engine.data.order import Item, IterableStream, LoaderSpec, Position, Step
from samestep.engine.data.transfer import to_device
from samestep.engine.digests import describe_values, tensors_digest
from samestep.engine.distributed.backends import Backend, copy_into, is_sharded
from samestep.engine.distributed.launch import precision_in_use
from samestep.engine.modules import layers_with_extra_state
from samestep.engine.protocols import losses_of
from samestep.engine.randomness.seeding import borrowed_globals
from samestep.engine.randomness.step import StepRandomness


@dataclass
class DryRun:
    backend: Backend
    randomness: StepRandomness
    source: LoaderSpec
    seed: int
    _watching: Any = None  # the parameters, while `restoring`

    @property
    def may_use_up_data(self) -> bool:
        """A plain IterableDataset may hand out each example only once."""
        return isinstance(self.source.dataset, IterableStream)

    def load(self, items: list[Item]) -> StepBatch:
        """One micro-batch, or none if no example can be read."""
        return StepReader(self.source, self.seed, 1, 0, len(items)).load(Step(0, items, Position()))

    def run(self, loaded: StepBatch, keeps_gradients: bool = True) -> None:
        """Call it inside `restoring`. Under FSDP all processes must call it together, and otherwise none waits."""
        if not loaded.batches:
            return
        accelerator, module = self.backend.accelerator, self.backend.module
        try:
            with self.randomness.of_step(0, loaded) as running:
                with self._autocast(), running(0), self._watching:
                    loss = losses_of(module(to_device(loaded.batches[0], accelerator.device)))["loss"]
                self._backward(loss, keeps_gradients)
        finally:
            self.backend.zero_grad()

    def _backward(self, loss: Tensor, keeps_gradients: bool) -> None:
        """Without `keeps_gradients` each is freed at once, as if it had been added to an earlier one."""
        dropped = [] if keeps_gradients else self.backend.trainable
        with ExitStack() as hooks:
            if self.backend.accelerator.num_processes == 1 or is_sharded(self.backend.module):
                for parameter in dropped:
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(_forget_gradient))
                torch.autograd.backward(loss)
            else:  # DDP and DeepSpeed take note of any gradient that is accumulated
                for parameter in dropped:
                    hooks.enter_context(parameter.register_hook(_without_memory))
                torch.autograd.grad(loss, self.backend.trainable, allow_unused=True)

    def changes_model(self, loaded: StepBatch) -> bool:
        """Whether a forward pass leaves a trace, as BatchNorm's statistics, a queue and a momentum encoder do."""
        with self.restoring() as has_changed:
            self.run(loaded, keeps_gradients=False)
            return has_changed()

    def _autocast(self) -> Any:
        accelerator = self.backend.accelerator
        if accelerator.distributed_type == DistributedType.DEEPSPEED:  # whose wrapper, left out here, would do this
            return torch.autocast(accelerator.device.type, torch.bfloat16, precision_in_use(accelerator) == "bf16")
        return accelerator.autocast()

    @contextmanager
    def restoring(self) -> Iterator[Callable[[], bool]]:
        """Undo what passes do to the random generators and the model. What it yields says if the model has changed."""
        module, device = self.backend.module, self.backend.accelerator.device
        attributes = [_Attributes(layer) for layer in module.modules()]
        buffers = [(buffer, buffer.detach().clone()) for buffer in module.buffers()]
        stateful = layers_with_extra_state(module).values()
        extra_states = [(layer, copy.deepcopy(layer.get_extra_state())) for layer in stateful]
        self._watching = _CopyOnWrite([each for each in module.parameters() if not isinstance(each, DTensor)])

        def has_changed() -> bool:
            now = [tensors_digest(buffer for buffer, _ in buffers)]
            before = [tensors_digest(value for _, value in buffers)]
            now += [describe_values(layer.get_extra_state()) for layer, _ in extra_states]
            before += [describe_values(extra_state) for _, extra_state in extra_states]
            return now != before or any(each.has_changed() for each in (self._watching, *attributes))

        try:
            with borrowed_globals(device), torch.compiler.set_stance("force_eager"):
                yield has_changed
        finally:
            self._watching.restore()
            self._watching = None
            for each in attributes:
                each.restore()
            for buffer, value in buffers:
                copy_into(buffer, value)
            for layer, extra_state in extra_states:
                layer.set_extra_state(extra_state)


def _forget_gradient(parameter: Tensor) -> None:
    parameter.grad = None


def _without_memory(gradient: Tensor) -> Tensor:
    return gradient if gradient.is_sparse else gradient.new_zeros(()).expand_as(gradient)


class _Attributes:
    """What a layer's names refer to, and what its lists, dicts, sets and generators hold."""

    def __init__(self, layer: nn.Module) -> None:
        values = [vars(layer), *vars(layer).values()]
        self.containers = [(each, copy.copy(each)) for each in values if isinstance(each, dict | list | set)]
        self.generators = [(each, each.get_state()) for each in values if isinstance(each, torch.Generator)]

    def has_changed(self) -> bool:
        has_drawn = any(not generator.get_state().equal(state) for generator, state in self.generators)
        return has_drawn or any(_identities(now) != _identities(before) for now, before in self.containers)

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
