"""DeepSpeed ZeRO stages 1 and 2: each process keeps a slice of one flat vector per parameter group."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from samestep.engine.distributed.backends import Backend, OptimizerState, make_contiguous, mirrors
from samestep.engine.distributed.collectives import all_reduce
from samestep.engine.modules import changing_tensors
from samestep.utils.errors import UserError


class Zero(Backend):
    """DeepSpeed clips and steps inside the window's last backward, and skips a non-finite gradient by itself."""

    def _prepare(self, model: Any, optimizer: Any) -> Any:
        config = self.accelerator.state.deepspeed_plugin.deepspeed_config
        if config["zero_optimization"]["stage"] not in (1, 2):
            raise UserError("samestep runs DeepSpeed's ZeRO stages 1 and 2. To shard the weights too, use fsdp2.yaml.")
        # The engine decides where a window ends, so DeepSpeed's own batch arithmetic is given ones.
        config.update(train_micro_batch_size_per_gpu=1, gradient_accumulation_steps=1)
        config.update(train_batch_size=self.accelerator.num_processes)
        make_contiguous(model)
        return super()._prepare(model, optimizer)

    def loss_factor(self, micro_batches: int) -> float:
        return float(self.model.gradient_accumulation_steps() * self.accelerator.num_processes)

    def begin_step(self, clip: float) -> None:
        self.model.optimizer.clip_grad = clip
        self.model.optimizer.check_grad_overflow = True

    def gradient_norm(self) -> Tensor:
        zero = self.model.optimizer
        return torch.as_tensor(float("nan") if zero.overflow else zero._global_grad_norm)

    def end_step(self, finite: bool) -> None:
        pass

    def weights(self) -> dict[str, Tensor]:
        master = {name: self._gather(parameter, flat) for name, parameter, flat in self._parameters()}
        return super().weights() | master

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        super().load_weights(weights)
        for name, parameter, flat in self._parameters():
            _scatter(parameter, weights[name], flat)

    def optimizer_state(self) -> OptimizerState:
        state = self.model.optimizer.optimizer.state
        return {
            name: {
                key: self._gather(parameter, value) if mirrors(flat, key, value) else copy_of(value)
                for key, value in state[flat].items()
            }
            for name, parameter, flat in self._parameters()
            if state.get(flat)
        }

    def load_optimizer_state(self, saved: OptimizerState) -> None:
        state = self.model.optimizer.optimizer.state
        for name, parameter, flat in self._parameters():
            for key, value in saved.get(name, {}).items():
                if mirrors(parameter, key, value):
                    if key not in state[flat]:
                        state[flat][key] = torch.zeros_like(flat)
                    _scatter(parameter, value, state[flat][key])
                else:
                    state[flat][key] = value.to(flat.device, copy=True) if isinstance(value, Tensor) else value

    def _parameters(self) -> Iterator[tuple[str, Any, Tensor]]:
        names = {parameter: name for name, parameter in changing_tensors(self.module).items()}
        zero = self.model.optimizer
        for group, flat in zip(zero.bit16_groups, zero.single_partition_of_fp32_groups, strict=True):
            for parameter in group:
                yield names[parameter], parameter, flat

    def _gather(self, parameter: Any, flat: Tensor) -> Tensor:
        joined = torch.zeros(parameter.shape, dtype=flat.dtype, device=self.accelerator.device)
        if (slices := _slices(parameter)) is not None:
            joined.view(-1)[slices[0]] = flat.data[slices[1]]
        return all_reduce(self.accelerator, joined).cpu()


def copy_of(value: Any) -> Any:
    """A group's one step counter becomes each parameter's own, and other optimizers advance each of them."""
    return value.clone() if isinstance(value, Tensor) else value


def _scatter(parameter: Any, value: Tensor, flat: Tensor) -> None:
    if (slices := _slices(parameter)) is not None:
        flat.data[slices[1]] = value.reshape(-1)[slices[0]]


def _slices(parameter: Any) -> list[slice] | None:
    """The part of the parameter that this process owns, and where it lies in the flat vector."""
    mapping = parameter._hp_mapping
    if mapping is None:
        return None
    return [slice(at.start, at.start + at.numel) for at in (mapping.lp_fragment_address, mapping.hp_fragment_address)]
