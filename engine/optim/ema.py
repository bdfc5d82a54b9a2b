"""The exponential moving average (EMA) of a model's weights, for --ema_decay."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from samestep.engine import internals
from samestep.engine.modules import state_tensors


class Average:
    """Of the floating-point buffers and of each parameter that has trained. The rest are the model's own."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.tensors: dict[str, Tensor] = {}  # by name, sharded as the model's are, and in at least float32

    @torch.no_grad()
    def update(self, decay: float, updates: int) -> None:
        """After optimizer step number `updates`. The decay warms up from 0, so the first weights are soon forgotten."""
        if not decay:
            self.tensors = {}
            return
        weight = max(1 - decay, updates ** (-2 / 3))
        averages, values = [], []  # of the parameters
        for name, tensor in state_tensors(self.module).items():
            if name in self.tensors:
                average = _local(self.tensors[name])
                value = _local(tensor).to(average.dtype)
                if isinstance(tensor, nn.Parameter):
                    averages.append(average)
                    values.append(value)
                else:  # a mask may hold infinities, which have no mean
                    average.lerp_(value, weight)
                    average.copy_(torch.where(average.isfinite(), average, value))
            elif _is_averaged(tensor):
                self.tensors[name] = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
        if averages:
            internals.lerp_all(averages, values, weight)

    @contextmanager
    def in_model(self) -> Iterator[None]:
        """Meanwhile the model's own weights wait in host memory."""
        tensors = state_tensors(self.module)
        own = {name: _local(tensors[name]).to("cpu", copy=True) for name in self.tensors}
        try:
            self._put(self.tensors)
            yield
        finally:
            self._put(own)

    def _put(self, values: dict[str, Tensor]) -> None:
        tensors = state_tensors(self.module)  # anew, because `module.to` may have replaced some
        for name, value in values.items():
            _local(tensors[name]).copy_(_local(value))


def _is_averaged(tensor: Tensor) -> bool:
    if isinstance(tensor, nn.Parameter):
        return tensor.requires_grad
    return tensor.is_floating_point() and tensor.layout == torch.strided and 0 not in tensor.stride()


def _local(tensor: Tensor) -> Tensor:
    detached = tensor.detach()
    return detached.to_local() if isinstance(detached, DTensor) else detached
