"""Training only a tower's last blocks, and running those alone from what the frozen ones gave."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

from torch import Tensor, nn

from samestep.engine.toolkit import blocks
from samestep.utils.errors import UserError


def tower_blocks(model: nn.Module) -> list[nn.Module]:
    """A transformer's layers, or a convolutional network's stages. timm keeps them in no ModuleList."""
    trunk = dict(getattr(model, "timm_model", nn.Module()).named_children())
    stages = [each for name, each in trunk.items() if re.fullmatch(r"layer\d", name)]
    listed = [each for name in ("blocks", "stages") if name in trunk for each in trunk[name].children()]
    return listed or stages or list(blocks(model))


def freeze_all_but_last_blocks(model: nn.Module, trained: int) -> int:
    """Freeze the embeddings and the blocks before the last `trained`. Returns how many blocks that is."""
    count = len(tower_blocks(model))
    if not count:
        raise UserError(f"--train_last_blocks finds no list of blocks in {type(model).__name__}. Use --lora_rank.")
    depth = max(0, count - trained)
    later = set(getattr(model, "last_parameters", list)())
    for layer in _first_layers(model, depth):
        for parameter in set(layer.parameters(recurse=False)) - later:
            parameter.requires_grad_(False)
    return depth


def stop_frozen_dropout(model: nn.Module, depth: int) -> None:
    """So that the frozen blocks give the same output at each step, with or without a cache."""
    for layer in _first_layers(model, depth):
        if not any(each.requires_grad for each in layer.parameters()):
            layer.training = False


def _first_layers(model: nn.Module, depth: int) -> list[nn.Module]:
    """Those that come before the end of the first `depth` blocks, in the order in which the model lists them."""
    layers = tower_blocks(model)
    if depth < len(layers):
        return list(takewhile(lambda each: each is not layers[depth], model.modules()))
    return [*takewhile(lambda each: each is not layers[-1], model.modules()), *layers[-1].modules()]


class _Reached(Exception):
    """Ends a forward pass early, with a block's output."""


def frozen_output(model: nn.Module, depth: int, run: Callable[[], object]) -> Any:
    """What the first `depth` blocks give when `run` calls the model. The later ones do not run."""

    def stop(block: nn.Module, inputs: object, output: object) -> None:
        raise _Reached(output)

    with tower_blocks(model)[depth - 1].register_forward_hook(stop):
        try:
            run()
        except _Reached as reached:
            return reached.args[0]
    return None


@contextmanager
def skipping_frozen(model: nn.Module, depth: int, states: Tensor) -> Iterator[None]:
    """The first `depth` blocks compute nothing, and hand on `states` whatever they are given."""
    frozen = tower_blocks(model)[:depth]
    before = [vars(block).get("forward") for block in frozen]  # activation checkpointing may have put one there
    for block in frozen:
        block.forward = lambda *_, **__: states
    try:
        yield
    finally:
        for block, forward in zip(frozen, before, strict=True):
            if forward is None:
                del block.forward
            else:
                block.forward = forward
