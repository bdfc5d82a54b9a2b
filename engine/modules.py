"""Things done to any model: finding its blocks, recomputing and compiling them, and minding BatchNorm."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from samestep.utils.options import TrainOptions


def blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost ModuleLists: a transformer's layers, or a ResNet's stages."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from blocks(child)


def batch_norms(module: nn.Module) -> list[nn.Module]:
    """The layers whose output depends on the other examples in the micro-batch."""
    return [each for each in module.modules() if isinstance(each, _BatchNorm) and each.training]


class RunningStatistics:
    """BatchNorm's running statistics as they are now, to undo a forward pass that should not count."""

    def __init__(self, module: nn.Module) -> None:
        self.buffers = [buffer for layer in batch_norms(module) for buffer in layer.buffers()]
        self.values = [buffer.clone() for buffer in self.buffers]

    def restore(self) -> None:
        for buffer, value in zip(self.buffers, self.values, strict=True):
            buffer.data.copy_(value)


def enable_checkpointing(module: Any) -> bool:
    """Use transformers' own support where there is some, and otherwise recompute each block."""
    if getattr(module, "supports_gradient_checkpointing", False) and hasattr(module, "activation_checkpointing_enable"):
        module.activation_checkpointing_enable({"use_reentrant": False})
        # Only the re-entrant kind needs inputs that require a gradient. They would drag backward into frozen layers.
        if getattr(module, "_require_grads_hooks", None):
            module.disable_input_require_grads()
        return True
    if not isinstance(module, nn.ModuleList):
        return any([enable_checkpointing(child) for child in module.children()])  # noqa: C419 (no short circuit)
    for block in blocks(module):
        if "forward" not in vars(block):
            block.forward = partial(_recomputed, block, block.forward)
    return len(module) > 0


def _recomputed(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # Recomputing would count the micro-batch twice in BatchNorm's running statistics.
    if not (block.training and torch.is_grad_enabled()) or batch_norms(block):
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def compile_model(module: Any, args: TrainOptions) -> None:
    """In place, so that parameters keep their names, and with dynamic shapes, so that a new length costs nothing."""
    # transformers' models all enter through one wrapper, so they share this limit. Past it, nothing more is compiled.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 32)
    for target in module.compile_targets() if hasattr(module, "compile_targets") else [module]:
        target.compile(dynamic=True, mode=args.compile_mode)


def changing_tensors(module: nn.Module) -> dict[str, Tensor]:
    """What training can change, and so what a checkpoint holds: trainable parameters and persistent buffers."""
    tensors: dict[str, Tensor] = {name: each for name, each in module.named_parameters() if each.requires_grad}
    for prefix, layer in module.named_modules():
        for name, buffer in layer.named_buffers(recurse=False):
            if name not in layer._non_persistent_buffers_set:
                tensors[f"{prefix}.{name}".lstrip(".")] = buffer
    return {name.replace("_orig_mod.", ""): tensor for name, tensor in tensors.items()}
