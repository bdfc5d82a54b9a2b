"""Options that describe the objects which a user's script hands over. Each is honoured, or refused if it is not so."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from samestep.engine.calling import is_stock
from samestep.engine.distributed.backends import copy_into, unsharded
from samestep.engine.modules import state_tensors
from samestep.engine.optim.optimizers import Optimizers, built_from_options
from samestep.engine.weights.foreign import read_foreign_weights
from samestep.utils.errors import UserError
from samestep.utils.logger import Logger
from samestep.utils.options import ModelOptions, OptimizationOptions, TrainOptions
from samestep.utils.saved import any_model

_ADVICE = "Build it with samestep.engine.build_optimizer(args, model), or leave the option out of args."
handed_out: set[str] = (
    set()
)  # the --pretrained_weights that scripts have asked `starting_model` for, to load themselves


def check_options_agree(args: OptimizationOptions, optimizers: Optimizers) -> None:
    groups = optimizers.param_groups
    if all(each in built_from_options for each in optimizers.all):
        return
    kinds = [type(each).__name__ for each in optimizers.all]
    wanted = args.optimizer.replace("_", "")
    if "optimizer" in args.given and not any(_is_kind(each, wanted) for each in optimizers.all):
        raise UserError(f"args.optimizer is {args.optimizer}, but the optimizer is {' and '.join(kinds)}. {_ADVICE}")
    for name in args.given.keys() & {"weight_decay", "betas", "eps"}:
        values = [group[name] for group in groups if name in group]
        value = getattr(args, name)
        if values and not any(torch.tensor(each).double().equal(torch.tensor(value).double()) for each in values):
            raise UserError(f"args.{name} is {value}, but the optimizer has {max(values)}. {_ADVICE}")
    rates = {float(group["lr"]) * group.get("lr_scale", 1) for group in groups}
    if args.layer_decay != 1 and len(rates) < 2:
        raise UserError(f"args.layer_decay is {args.layer_decay}, but the optimizer has one learning rate. {_ADVICE}")


def _is_kind(optimizer: Any, wanted: str) -> bool:
    """FusedAdamW is an adamw, and AdamW is no adam."""
    return re.search(f"{wanted}(?!w)", type(optimizer).__name__.lower()) is not None


def load_pretrained_weights(args: ModelOptions, module: nn.Module, logger: Logger) -> None:
    """Unless the script has loaded them itself."""
    name = args.pretrained_weights
    sources = {str(getattr(layer, "name_or_path", "")) for layer in module.modules()}  # transformers notes these
    if not name or name in handed_out | sources:
        return
    advice = "Name a run folder or a file of weights. If your script loads them itself, give the option another name."
    if (path := any_model(name)) is None and type(args) is not TrainOptions:
        logger.warn(f"--pretrained_weights {name} is no file or run folder, so loading it is left to the script.")
        return
    if path is None:
        raise UserError(f"args.pretrained_weights {name} holds no model. {advice}")
    saved, own = _read(path, module), {key: unsharded(each) for key, each in state_tensors(module).items()}
    if _holds_renamed(own, saved):
        return
    fitting = {key: value for key, value in saved.items() if key in own and own[key].shape == value.shape}
    if 2 * len(fitting) < min(len(saved), len(own)) or not fitting:
        strange = ", ".join(sorted(saved.keys() - fitting.keys())[:3])
        raise UserError(f"args.pretrained_weights {name} does not fit the model, which lacks {strange}. {advice}")
    for key, tensor in state_tensors(module).items():
        if key in fitting:
            copy_into(tensor, fitting[key])
    rest = [key for key, each in module.named_parameters() if key not in fitting and each.requires_grad]
    left = f" These are not among them, and start as they were built: {', '.join(rest[:5])}{' ...' * (len(rest) > 5)}"
    logger.log_messages(f"Loaded {len(fitting):,} tensors from {path}.{left if rest else ''}")


def _read(path: Path, module: Any) -> dict[str, Tensor]:
    if (path / "adapter_model.safetensors").exists() and hasattr(module, "get_base_model"):
        weights = read_foreign_weights(path / "adapter_model.safetensors")[1]
        return {re.sub(r"(lora_\w+)\.", rf"\1.{module.active_adapter}.", key): each for key, each in weights.items()}
    if is_stock(module) and (path / "config.json").exists():
        kind = type(module.get_base_model() if hasattr(module, "get_base_model") else module)
        return dict(kind.from_pretrained(path).state_dict())  # transformers renames weights as it loads them
    return read_foreign_weights(path)[1]


def _holds_renamed(own: dict[str, Tensor], saved: dict[str, Tensor]) -> bool:
    """Whether the model has most of the file's matrices already, under other names than the file's."""

    def beginnings(tensors: dict[str, Tensor]) -> list[tuple[float, ...]]:
        matrices = [each for each in tensors.values() if each.ndim > 1 and each.layout == torch.strided]
        return [tuple(each.detach().flatten()[:8].cpu().float().tolist()) for each in matrices]

    theirs, ours = beginnings(saved), set(beginnings(own))
    return own.keys().isdisjoint(saved) and 2 * sum(each in ours for each in theirs) > len(theirs)
