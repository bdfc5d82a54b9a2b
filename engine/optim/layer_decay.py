"""Layer-wise learning rate decay, for --layer_decay."""

from collections.abc import Iterator

from torch import Tensor, nn

from samestep.utils.errors import UserError

# timm keeps a model's blocks in an nn.Sequential under one of these names.
_STACK_NAMES = ("blocks", "stages", "layers")


def layer_scales(model: nn.Module, decay: float) -> dict[Tensor, float]:
    """Of each tower's n blocks, block i (from 0) gets decay^(n - i), and what comes before them decay^(n + 1).

    What comes after them, such as a head, is not listed: it learns at the full learning rate.
    """
    stacks = dict(_stacks(model, ()))
    if not stacks:
        raise UserError("--layer_decay finds no layers: the model has no nn.ModuleList of blocks. Leave it out.")
    scales: dict[Tensor, float] = {}
    for stack in stacks.values():
        for index, block in enumerate(stack):
            scales |= dict.fromkeys(block.parameters(), decay ** (len(stack) - index))

    passed = set()
    for name, parameter in model.named_parameters():
        tower = _nearest(name.split("."), list(stacks))
        if parameter in scales:
            passed.add(tower)
        elif tower is not None and tower not in passed and not _is_out_of_order(name, parameter):
            scales[parameter] = decay ** (len(stacks[tower]) + 1)
    return scales


def _stacks(module: nn.Module, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], list[nn.Module]]]:
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList) or (isinstance(child, nn.Sequential) and name in _STACK_NAMES):
            if members := [each for each in child if list(each.parameters())]:
                yield (*path, name), members
        else:
            yield from _stacks(child, (*path, name))


def _nearest(path: list[str], stacks: list[tuple[str, ...]]) -> tuple[str, ...] | None:
    """The stack whose name has most in common with a parameter's. One between two towers belongs to neither."""
    shared = {stack: sum(tuple(path[:n]) == stack[:n] for n in range(1, len(stack) + 1)) for stack in stacks}
    nearest = [stack for stack in stacks if shared[stack] == max(shared.values())]
    return nearest[0] if len(nearest) == 1 else None


def _is_out_of_order(name: str, parameter: Tensor) -> bool:
    """Listed before the blocks, and used after them: a temperature, or OPT's final_layer_norm."""
    return "final" in name or ("." not in name and parameter.ndim < 2)
