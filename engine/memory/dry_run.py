"""A forward and backward pass outside any step, to measure memory or FLOPs. It leaves the model as it was."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import DistributedType
from torch import Tensor

from samestep.engine.calling import call_model
from samestep.engine.data.loading import StepBatch, StepReader
from samestep.engine.data.order import Item, IterableStream, LoaderSpec, Position, Step
from samestep.engine.data.transfer import to_device
from samestep.engine.distributed.backends import Backend, is_sharded
from samestep.engine.distributed.launch import precision_in_use
from samestep.engine.memory.no_trace import Trace, leaving_no_trace
from samestep.engine.protocols import losses_of
from samestep.engine.randomness.step import StepRandomness


@dataclass
class DryRun:
    backend: Backend
    randomness: StepRandomness
    source: LoaderSpec
    seed: int
    _trace: Any = None  # while `restoring`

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
                with self.autocast(), running(0), self._trace.watching:
                    loss = losses_of(call_model(module, module, to_device(loaded.batches[0], accelerator.device)))[
                        "loss"
                    ]
                self.backward(loss, keeps_gradients)
        finally:
            self.backend.zero_grad()

    def backward(self, loss: Tensor, keeps_gradients: bool) -> None:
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
        with self.restoring() as trace:
            self.run(loaded, keeps_gradients=False)
            return trace.has_changed()

    def autocast(self) -> Any:
        accelerator = self.backend.accelerator
        if accelerator.distributed_type == DistributedType.DEEPSPEED:  # whose wrapper, left out here, would do this
            return torch.autocast(accelerator.device.type, torch.bfloat16, precision_in_use(accelerator) == "bf16")
        return accelerator.autocast()

    @contextmanager
    def restoring(self) -> Iterator[Trace]:
        """Undo what passes do to the random generators and the model."""
        with leaving_no_trace(self.backend.module, self.backend.accelerator.device) as self._trace:
            yield self._trace


def _forget_gradient(parameter: Tensor) -> None:
    parameter.grad = None


def _without_memory(gradient: Tensor) -> Tensor:
    return gradient if gradient.is_sparse else gradient.new_zeros(()).expand_as(gradient)
