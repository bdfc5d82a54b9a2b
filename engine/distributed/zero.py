"""DeepSpeed ZeRO stages 1 and 2: each process keeps a slice of one flat vector per parameter group."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from samestep.engine import internals
from samestep.engine.distributed.backends import Backend, make_contiguous, mirrors
from samestep.engine.distributed.collectives import all_reduce
from samestep.engine.modules import state_tensors
from samestep.utils.errors import UserError


class Zero(Backend):
    """DeepSpeed clips and steps inside the window's last backward, and skips a non-finite gradient by itself."""

    def _prepare(self, model: Any) -> Any:
        config = self.accelerator.state.deepspeed_plugin.deepspeed_config
        if config["zero_optimization"]["stage"] not in (1, 2):
            raise UserError("samestep runs DeepSpeed's ZeRO stages 1 and 2. To shard the weights too, use fsdp2.yaml.")
        if len(self.optimizers.all) > 1:
            raise UserError("DeepSpeed takes one optimizer, not a list. Use parameter groups, DDP or FSDP.")
        self._refuse_unsharded_gradients("DeepSpeed")
        # The engine decides where a window ends, so DeepSpeed's own batch arithmetic is given ones.
        config.update(train_micro_batch_size_per_gpu=1, gradient_accumulation_steps=1)
        config.update(train_batch_size=self.accelerator.num_processes)
        make_contiguous(model)
        return super()._prepare(model)

    def _set_up(self) -> None:
        self.outside = []  # the flat vectors, if the caller has prepared the optimizer
        self.view = _OrdinaryOptimizer(self.accelerator, self.model.optimizer)
        self.optimizers.all = [self.model.optimizer.optimizer]

    @property
    def gradient_bytes(self) -> int:
        return super().gradient_bytes // int(self.accelerator.num_processes)

    @property
    def can_begin_again(self) -> bool:
        return False

    def _wrap_again(self) -> None:
        raise UserError("DeepSpeed cannot freeze or unfreeze a layer during a run. Use DDP or FSDP.")

    def _averaged_over(self, micro_batches: int) -> float:
        return float(self.model.gradient_accumulation_steps() * self.accelerator.num_processes)

    def begin_step(self, clip: float) -> None:
        super().begin_step(clip)
        self.model.optimizer.clip_grad = clip
        self.model.optimizer.check_grad_overflow = True

    def checked_norm(self, norm: Any) -> Tensor:
        return torch.as_tensor(float("nan") if self.model.optimizer.overflow else norm)

    def optimizer_step(self) -> None:
        pass

    def zero_grad(self) -> None:
        pass

    def gather_weights(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From the float32 master copy, where there is one."""
        flats = dict(self.view.flat_vectors())
        return {
            name: self.view.gather(tensor, flats[tensor]) if tensor in flats else tensor.detach()
            for name, tensor in tensors.items()
        }

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        super().load_weights(weights)
        tensors, flats = state_tensors(self.module), dict(self.view.flat_vectors())
        for name, value in weights.items():
            if tensors[name] in flats:
                _scatter(tensors[name], value, flats[tensors[name]])

    def stateful_optimizers(self) -> list[Any]:
        return [self.view]


class _OrdinaryOptimizer:
    """ZeRO's optimizer as it would be over the model's own parameters."""

    def __init__(self, accelerator: Accelerator, zero: Any) -> None:
        self.accelerator, self.zero = accelerator, zero

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        pairs = zip(self.zero.optimizer.param_groups, self.zero.bit16_groups, strict=True)
        return [group | {"params": list(parameters)} for group, parameters in pairs]

    def flat_vectors(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each parameter, and this process's slice of its group."""
        for group, flat in zip(self.zero.bit16_groups, self.zero.single_partition_of_fp32_groups, strict=True):
            yield from ((parameter, flat) for parameter in group)

    def gather(self, parameter: Tensor, flat: Tensor) -> Tensor:
        joined = torch.zeros(parameter.shape, dtype=flat.dtype, device=self.accelerator.device)
        if (slices := internals.zero_slices(parameter)) is not None:
            joined.view(-1)[slices[0]] = flat.data[slices[1]]
        return all_reduce(self.accelerator, joined).cpu()

    def state_dict(self) -> dict[str, Any]:
        numbers: dict[Tensor, int] = {}
        state: dict[int, dict[str, Any]] = {}
        for number, (parameter, flat) in enumerate(self.flat_vectors()):
            numbers[parameter] = number
            for key, value in self.zero.optimizer.state.get(flat, {}).items():
                own = self.gather(parameter, value) if mirrors(flat, key, value) else _copy(value)
                state.setdefault(number, {})[key] = own
        groups = [group | {"params": [numbers[each] for each in group["params"]]} for group in self.param_groups]
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        state = self.zero.optimizer.state
        for number, (parameter, flat) in enumerate(self.flat_vectors()):
            for key, value in saved["state"].get(number, {}).items():
                if mirrors(parameter, key, value):
                    if key not in state[flat]:
                        state[flat][key] = torch.zeros_like(flat)
                    _scatter(parameter, value, state[flat][key])
                else:
                    state[flat][key] = value.to(flat.device, copy=True) if isinstance(value, Tensor) else value
        for group, settings in zip(self.zero.optimizer.param_groups, saved["param_groups"], strict=True):
            group.update({key: value for key, value in settings.items() if key != "params"})


def _copy(value: Any) -> Any:
    """A group's one step counter becomes each parameter's own, and other optimizers advance each of them."""
    return value.clone() if isinstance(value, Tensor) else value


def _scatter(parameter: Tensor, value: Tensor, flat: Tensor) -> None:
    if (slices := internals.zero_slices(parameter)) is not None:
        flat.data[slices[1]] = value.reshape(-1)[slices[0]]
