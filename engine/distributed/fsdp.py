"""FSDP2: parameters, gradients and optimizer state are sharded."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from samestep.engine.distributed import internals
from samestep.engine.distributed.backends import Backend, copy_into, make_contiguous, unsharded
from samestep.engine.modules import blocks, layers_with_extra_state, state_tensors


class Fsdp(Backend):
    """A copy in host memory serves evaluation and export."""

    twin: nn.Module | None = None

    def _prepare(self, model: Any) -> Any:
        self._refuse_unsharded_gradients("FSDP")
        self.twin = copy.deepcopy(model.cpu())
        make_contiguous(model)
        classes = {type(each).__name__ for each in blocks(model) if list(each.children())}
        internals.name_fsdp_blocks(model, sorted(classes))
        return super()._prepare(model)

    def _set_up(self) -> None:
        self._refuse_unsharded_gradients("FSDP")

    def gather(self, tensor: Tensor) -> Tensor:
        gathered: Tensor = unsharded(tensor.detach()).cpu()
        return gathered

    @contextmanager
    def _ordinary_model(self, on_device: bool) -> Iterator[nn.Module]:
        if self.twin is None:  # the caller sharded the model before the engine saw it
            yield self.module
            assert isinstance(self.module, FSDPModule)
            self.module.reshard()
            return
        tensors, layers = state_tensors(self.module), layers_with_extra_state(self.module)
        for name, tensor in state_tensors(self.twin).items():
            copy_into(tensor, self.gather(tensors[name]))
        for name, layer in layers_with_extra_state(self.twin).items():
            layer.set_extra_state(layers[name].get_extra_state())
        try:
            yield self.twin.to(self.accelerator.device if on_device else "cpu")
        finally:
            self.twin.cpu()
