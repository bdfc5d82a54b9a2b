"""Building an optimizer, and stepping any."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from samestep.engine.optim.layer_decay import layer_scales
from samestep.engine.optim.muon import Muon, embeddings, hidden_matrices
from samestep.engine.protocols import SwitchesWeights, implements
from samestep.utils.adapter_libraries import import_bitsandbytes
from samestep.utils.errors import UserError
from samestep.utils.options import OptimizationOptions
from samestep.utils.options.namespace import read_namespace

Groups = list[dict[str, Any]]
built_from_options: WeakSet[Any] = WeakSet()
_FUSING_DEVICES = ("cuda", "xpu", "mps")  # beside the CPU


def build_optimizer(args: Any, model: nn.Module, lr_scales: Mapping[str, float] | None = None) -> torch.optim.Optimizer:
    """The --optimizer. `lr_scales` multiplies the learning rate of parameters whose names start with a key."""
    if not isinstance(args, OptimizationOptions):
        args = OptimizationOptions(**read_namespace(args, OptimizationOptions)[0])
    by_depth = layer_scales(model, args.layer_decay) if args.layer_decay != 1 else {}
    mark, find_marked = _MARKS.get(args.optimizer, ("", None))
    marked = find_marked(model) if find_marked else set()
    groups: dict[tuple[float, bool, bool], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            prefix = max((key for key in lr_scales or {} if name.startswith(key)), key=len, default=None)
            scale = (lr_scales[prefix] if lr_scales and prefix is not None else 1.0) * by_depth.get(parameter, 1.0)
            # Norms, biases and the temperature are the parameters with fewer than two dimensions.
            groups.setdefault((scale, parameter.ndim >= 2, parameter in marked), []).append(parameter)
    if not groups:
        raise UserError("Every parameter is frozen, so there is nothing to train. Freeze less, or add LoRA.")
    settings = [
        {"params": parameters, "lr_scale": scale, "weight_decay": args.weight_decay if decays else 0.0}
        | ({mark: is_marked} if mark else {})
        for (scale, decays, is_marked), parameters in groups.items()
    ]
    optimizer = _OPTIMIZERS[args.optimizer](settings, args)
    built_from_options.add(optimizer)
    return optimizer


def _adam(kind: type[torch.optim.Adam], groups: Groups, args: OptimizationOptions) -> torch.optim.Optimizer:
    device = torch.accelerator.current_accelerator(check_available=True)
    fused = device is None or device.type in _FUSING_DEVICES
    return kind(groups, lr=args.base_lr, betas=args.betas, eps=args.eps, fused=fused)


def _sgd(groups: Groups, args: OptimizationOptions) -> torch.optim.Optimizer:
    return torch.optim.SGD(groups, lr=args.base_lr, momentum=args.betas[0])


def _adamw_8bit(groups: Groups, args: OptimizationOptions) -> torch.optim.Optimizer:
    base: Any = import_bitsandbytes("--optimizer adamw_8bit").optim.AdamW8bit

    class AdamW8bit(base):  # type: ignore[misc]
        def get_config(self, group_index: int, index: int, group: dict[str, Any]) -> Any:
            bits = 32 if group.get("full_precision") else 8
            return super().get_config(group_index, index, group) | {"optim_bits": bits}

    # Its first step would do this, and the forward pass after a resume would then see another memory layout.
    for parameter in (each for group in groups for each in group["params"]):
        parameter.data = parameter.data.contiguous()
    optimizer: torch.optim.Optimizer = AdamW8bit(groups, lr=args.base_lr, betas=args.betas, eps=args.eps)
    return optimizer


_OPTIMIZERS: dict[str, Callable[[Groups, OptimizationOptions], torch.optim.Optimizer]] = {
    "adamw": partial(_adam, torch.optim.AdamW),
    "adam": partial(_adam, torch.optim.Adam),
    "sgd": _sgd,
    "muon": partial(_adam, Muon),
    "adamw_8bit": _adamw_8bit,
}
# The parameters that an optimizer treats apart, and the key that marks their groups.
_MARKS = {"muon": ("muon", hidden_matrices), "adamw_8bit": ("full_precision", embeddings)}


class Optimizers:
    """The optimizer or optimizers of a run, as the user made them, stepping as one."""

    def __init__(self, given: Any) -> None:
        self.all = [unwrap_optimizer(each) for each in (given if isinstance(given, list | tuple) else [given])]
        if not self.all or not all(isinstance(getattr(each, "param_groups", None), list) for each in self.all):
            raise UserError(f"do_train needs an optimizer or a list of them, not {type(given).__name__}.")
        for each in self.all:
            if needs_arguments(each.step):
                raise UserError(
                    f"{type(each).__name__}.step needs a closure, and the engine computes one gradient a step. "
                    "Use an optimizer that does without."
                )

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for each in self.all for group in each.param_groups]

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def state_bytes(self) -> int:
        """What their first step will allocate on this rank."""
        return round(
            sum(
                _state_copies(optimizer, group) * local_bytes(parameter)
                for optimizer in self.all
                for group in optimizer.param_groups
                for parameter in group["params"]
                if parameter.requires_grad and not getattr(optimizer, "state", {}).get(parameter)
            )
        )

    def takes_sparse_gradient(self, parameter: Tensor) -> bool:
        kinds = (torch.optim.SparseAdam, torch.optim.Adagrad, torch.optim.SGD)
        groups = [group for each in self.all if isinstance(each, kinds) for group in each.param_groups]
        plain = [group for group in groups if not (group.get("weight_decay") or group.get("fused"))]
        return any(parameter is each for group in plain for each in group["params"])

    def check_shardable(self, by: str) -> None:
        for each in self.all:
            if _is_quantized(each):
                raise UserError(
                    f"{by} cannot shard the state of bitsandbytes' optimizers, such as --optimizer adamw_8bit, which "
                    "is quantized in blocks. Use --optimizer adamw, or launch with DDP."
                )
            if by == "DeepSpeed" and isinstance(each, Muon | torch.optim.Muon):
                raise UserError(
                    "--optimizer muon needs each matrix intact, and DeepSpeed flattens them. Launch with DDP or FSDP."
                )

    def step(self, scaler: Any) -> None:
        """Not through Accelerate's wrappers: each would update fp16's loss scale before the next had used it."""
        for each in self.all:
            each.step() if scaler is None else scaler.step(each)

    def train(self, mode: bool = True) -> None:
        for each in self.all:
            if implements(each, SwitchesWeights):
                each.train() if mode else each.eval()


def _is_quantized(optimizer: Any) -> bool:
    return any(kind.__module__.startswith("bitsandbytes") for kind in type(optimizer).__mro__)


def _state_copies(optimizer: Any, group: dict[str, Any]) -> float:
    """The size of a parameter's state, in copies of the parameter. An unknown optimizer is taken to be like Adam."""
    if isinstance(optimizer, torch.optim.SGD):
        return 1 if group["momentum"] else 0
    if isinstance(optimizer, torch.optim.Adafactor):
        return 0
    if isinstance(optimizer, torch.optim.Muon | torch.optim.Adagrad) or group.get("muon"):
        return 1
    if _is_quantized(optimizer) and "8bit" in type(optimizer).__name__ and not group.get("full_precision"):
        return 0.5
    return 3 if group.get("amsgrad") else 2


def local_bytes(tensor: Tensor) -> int:
    """Of this rank's shard."""
    own = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return own.numel() * own.element_size()


def unwrap_optimizer(optimizer: Any) -> Any:
    return unwrap_optimizer(optimizer.optimizer) if isinstance(optimizer, AcceleratedOptimizer) else optimizer


def needs_arguments(method: Callable[..., Any]) -> bool:
    try:
        # A scheduler replaces `step` by a wrapper, whose signature still shows `self`.
        parameters = [each for name, each in inspect.signature(method).parameters.items() if name != "self"]
    except ValueError:
        return False
    return any(each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters)
