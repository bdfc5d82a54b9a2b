"""Things done to any model: finding its blocks, recomputing and compiling them, and minding BatchNorm."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from samestep.engine import internals
from samestep.engine.protocols import (
    CheckpointsActivations,
    ChoosesCompileTargets,
    UsesHubKernels,
    implements,
    is_verified,
)
from samestep.utils.errors import require
from samestep.utils.options import SpeedOptions


def blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost ModuleLists: a transformer's layers, or a ResNet's stages."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from blocks(child)


def batch_norms(module: nn.Module) -> list[nn.Module]:
    """The layers whose output depends on the other examples in the micro-batch."""
    return [each for each in module.modules() if isinstance(each, internals.BatchNorm) and each.training]


class RunningStatistics:
    """BatchNorm's running statistics as they are now, to undo a forward pass that should not count."""

    def __init__(self, module: nn.Module) -> None:
        self.buffers = [buffer for layer in batch_norms(module) for buffer in layer.buffers(recurse=False)]
        self.values = internals.clones(self.buffers)

    def restore(self) -> None:
        for buffer, value in zip(self.buffers, self.values, strict=True):
            buffer.data.copy_(value)


def enable_checkpointing(module: nn.Module) -> bool:
    """Use transformers' own support where there is some, and otherwise recompute each block."""
    if implements(module, CheckpointsActivations) and module.supports_gradient_checkpointing:
        module.activation_checkpointing_enable({"use_reentrant": False})
        # Only the re-entrant kind needs inputs that require a gradient. They would drag backward into frozen layers.
        internals.stop_requiring_input_gradients(module)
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


def enable_hub_kernels(module: nn.Module) -> bool:
    if implements(module, UsesHubKernels):
        require("kernels", "kernels", "--use_kernels")
        module.set_use_kernels(True)
        return True
    return any([enable_hub_kernels(child) for child in module.children()])  # noqa: C419 (no short circuit)


def compile_model(module: nn.Module, args: SpeedOptions) -> None:
    """In place, so that parameters keep their names, and with dynamic shapes, so that a new length costs nothing."""
    # transformers' models all enter through one wrapper, so they share this limit. Past it, nothing more is compiled.
    internals.allow_recompilations(32)
    internals.keep_out_of_cuda_graphs("samestep::keep_mask")  # a replay would repeat one step's dropout
    for target in module.compile_targets() if implements(module, ChoosesCompileTargets) else [module]:
        target.compile(dynamic=True, mode=args.compile_mode)
    begin_compiled_step(args)


def begin_compiled_step(args: SpeedOptions) -> None:
    """Tell CUDA graphs that the last step's outputs may be overwritten, and that nothing later may be.

    Left to guess, they take any compiled call with no backward pass pending for a new step (`can_start_new_generation`
    in torch/_inductor/cudagraph_trees.py). One tower would then overwrite the other's output in the gradient cache and
    in evaluation, and a micro-batch the gradients of the one before.
    """
    if args.compile and args.compile_mode in ("reduce-overhead", "max-autotune"):
        torch.compiler.cudagraph_mark_step_begin()


def state_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The parameters, each once, and the persistent buffers."""
    tensors: dict[str, Tensor] = dict(module.named_parameters())
    for prefix, layer in module.named_modules():
        for name, buffer in internals.persistent_buffers(layer).items():
            tensors[f"{prefix}.{name}".lstrip(".")] = buffer
    return {internals.uncompiled_name(name): tensor for name, tensor in tensors.items()}


def changing_tensors(module: nn.Module) -> dict[str, Tensor]:
    """What training is expected to change: trainable parameters and persistent buffers."""
    tensors = state_tensors(module).items()
    return {name: each for name, each in tensors if each.requires_grad or not isinstance(each, nn.Parameter)}


def layers_with_extra_state(module: nn.Module) -> dict[str, nn.Module]:
    """By the key that their `get_extra_state()` has in a state dict."""
    return {
        internals.uncompiled_name(f"{prefix}._extra_state".lstrip(".")): layer
        for prefix, layer in module.named_modules()
        if type(layer).get_extra_state is not nn.Module.get_extra_state
    }


@contextmanager
def keeping_buffers_shared(module: nn.Module) -> Iterator[None]:
    """A move to another device gives each layer its own copy of a buffer that several hold."""
    holders: dict[Tensor, list[tuple[nn.Module, str]]] = {}
    for layer in module.modules():
        for name, buffer in layer.named_buffers(recurse=False, remove_duplicate=False):
            holders.setdefault(buffer, []).append((layer, name))
    yield
    for first, *others in holders.values():
        for layer, name in others:
            setattr(layer, name, getattr(*first))


def start_training(module: nn.Module, optimized: Iterable[Tensor]) -> None:
    """`module.train()`, but a frozen part or a BatchNorm that the user has put in evaluation mode stays in it."""
    learning = {each for each in optimized if each.requires_grad}

    def is_frozen(part: nn.Module) -> bool:
        return learning.isdisjoint(part.parameters())

    def in_evaluation_mode(parent: nn.Module) -> Iterator[nn.Module]:
        for part in parent.children():
            # `from_pretrained` leaves all of a model in evaluation mode, and that is nobody's choice.
            is_chosen = parent.training and not part.training
            has_statistics = any(isinstance(layer, internals.BatchNorm) for layer in part.modules())
            would_change = parent is module and has_statistics and not part.training
            is_frozen_part = is_frozen(part) and (is_chosen or would_change)
            if is_frozen_part or (is_chosen and isinstance(part, internals.BatchNorm)):
                yield part
            else:
                yield from in_evaluation_mode(part)

    kept = [] if is_verified(module) else list(in_evaluation_mode(module))
    module.train()
    for part in kept:
        part.eval()


@contextmanager
def evaluation_mode(module: nn.Module) -> Iterator[None]:
    """Each layer's mode comes back through `train`, which some override, as transformers does to pick kernels."""
    modes = [(layer, layer.training) for layer in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for layer, training in modes:
            if layer.training != training:
                layer.train(training)
                layer.training = training
