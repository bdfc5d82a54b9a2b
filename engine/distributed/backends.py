"""What differs between one process or DDP, FSDP2 and DeepSpeed.

Each gives and takes whole tensors by name, so any checkpoint resumes on any of them.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType
from torch import Tensor, nn

from samestep.engine.modules import batch_norms, blocks, changing_tensors

OptimizerState = dict[str, dict[str, Any]]  # by parameter name


def is_sharded(module: nn.Module) -> bool:
    """Under FSDP each layer's forward is a collective, so every process must call it equally often."""
    return any(hasattr(parameter, "full_tensor") for parameter in module.parameters())


def whole(tensor: Any) -> Any:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def unwrap(accelerator: Accelerator, model: nn.Module) -> nn.Module:
    module: nn.Module = accelerator.unwrap_model(model, keep_torch_compile=False)
    return module


class Backend:
    """One process, or DDP: every process holds everything."""

    def __init__(self, accelerator: Accelerator, model: Any, optimizer: Any) -> None:
        self.accelerator = accelerator
        self.module: Any = unwrap(accelerator, model)
        prepared = any(each is model or each is self.module for each in accelerator._models)
        if not prepared:
            model, optimizer = self._prepare(model, optimizer)
        elif not hasattr(optimizer, "optimizer"):
            optimizer = accelerator.prepare(optimizer)
        self.model, self.optimizer = model, optimizer
        self.trainable = [parameter for parameter in self.module.parameters() if parameter.requires_grad]

    def _prepare(self, model: Any, optimizer: Any) -> Any:
        return self.accelerator.prepare(model, optimizer)

    def loss_factor(self, micro_batches: int) -> float:
        """Undoes the averaging over micro-batches and processes."""
        return float(micro_batches * self.accelerator.num_processes)

    def begin_step(self, clip: float) -> None:
        self.clip = clip or float("inf")

    def gradient_norm(self) -> Tensor:
        """The whole batch's, before it is clipped here. Equal on all processes."""
        norm: Tensor = self.accelerator.clip_grad_norm_(self.trainable, self.clip)
        return norm

    def end_step(self, finite: bool) -> None:
        if finite:
            self.optimizer.step()
        elif self.accelerator.scaler is not None:
            self.accelerator.scaler.update()  # lowers fp16's loss scale
        self.optimizer.zero_grad(set_to_none=True)

    def share_statistics(self) -> None:
        """Each process has seen other examples. Evaluate and save with the main one's BatchNorm statistics."""
        if self.accelerator.num_processes > 1:
            for layer in batch_norms(self.module):
                for buffer in layer.buffers():
                    dist.broadcast(buffer, src=0)

    def weights(self) -> dict[str, Tensor]:
        return {name: self._kept(tensor).contiguous() for name, tensor in changing_tensors(self.module).items()}

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        with torch.no_grad():
            for name, tensor in changing_tensors(self.module).items():
                tensor.copy_(self._like(tensor, weights[name]))

    def optimizer_state(self) -> OptimizerState:
        state = self.optimizer.state
        return {
            name: {key: self._kept(value) for key, value in state[parameter].items()}
            for name, parameter in changing_tensors(self.module).items()
            if parameter in state
        }

    def load_optimizer_state(self, saved: OptimizerState) -> None:
        """Rates, decay and betas stay as this run's options set them."""
        names = {parameter: name for name, parameter in changing_tensors(self.module).items()}
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        state = {
            index: {
                key: self._like(parameter, value) if mirrors(parameter, key, value) else value
                for key, value in saved[names[parameter]].items()
            }
            for index, parameter in enumerate(parameters)
            if names.get(parameter) in saved
        }
        self.optimizer.load_state_dict({"state": state, "param_groups": self.optimizer.state_dict()["param_groups"]})

    @contextmanager
    def whole_model(self, on_device: bool) -> Iterator[nn.Module]:
        """An ordinary model with the current weights. All processes must enter together."""
        self.share_statistics()
        yield self.module

    def _kept(self, value: Any) -> Any:
        return value.detach() if isinstance(value, Tensor) else value

    def _like(self, tensor: Any, value: Tensor) -> Tensor:
        """A fused optimizer needs its state in the parameter's own memory layout."""
        return torch.empty_like(tensor).copy_(value)


def make_contiguous(module: nn.Module) -> None:
    """Neither FSDP nor DeepSpeed can shard channels-last weights."""
    for parameter in module.parameters():
        parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)


def mirrors(parameter: Tensor, key: str, value: Any) -> bool:
    """Whether this piece of optimizer state has one entry per weight."""
    return key != "step" and isinstance(value, Tensor) and value.shape == parameter.shape


class Fsdp(Backend):
    """Weights and optimizer state are sharded. A copy in host memory serves evaluation and export."""

    twin: nn.Module | None = None

    def _prepare(self, model: Any, optimizer: Any) -> Any:
        self.twin = copy.deepcopy(model.cpu())
        make_contiguous(model)
        # Accelerate looks for the layers to wrap on the outermost module alone.
        if not getattr(model, "_no_split_modules", None):
            model._no_split_modules = sorted({type(each).__name__ for each in blocks(model) if each._modules})
        return super()._prepare(model, optimizer)

    def _kept(self, value: Any) -> Any:
        return whole(value.detach()).cpu() if isinstance(value, Tensor) else value

    def _like(self, tensor: Any, value: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor, distribute_tensor

        if not isinstance(tensor, DTensor):
            return super()._like(tensor, value)
        return distribute_tensor(value.to(tensor.device), tensor.device_mesh, tensor.placements, src_data_rank=None)

    @contextmanager
    def whole_model(self, on_device: bool) -> Iterator[nn.Module]:
        self.share_statistics()
        if self.twin is None:  # the caller sharded the model before the engine saw it
            yield self.module
            self.module.reshard()
            return
        weights = self.weights()
        with torch.no_grad():
            for name, tensor in changing_tensors(self.twin).items():
                tensor.copy_(weights.pop(name))
        try:
            yield self.twin.to(self.accelerator.device if on_device else "cpu")
        finally:
            self.twin.cpu()


def make_backend(accelerator: Accelerator, model: Any, optimizer: Any) -> Backend:
    if accelerator.distributed_type == DistributedType.DEEPSPEED:
        from samestep.engine.distributed.zero import Zero

        return Zero(accelerator, model, optimizer)
    return (Fsdp if accelerator.distributed_type == DistributedType.FSDP else Backend)(accelerator, model, optimizer)
