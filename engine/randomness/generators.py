"""The generators that a user's model or data set holds. They are seeded as the global ones are, so they resume."""

import random
from collections.abc import Iterator
from functools import partial
from itertools import islice
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from samestep.engine.randomness.seeding import derive_seed

_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_LEAVES = (str, bytes, int, float, type, ModuleType, torch.Tensor, np.ndarray, random.SystemRandom)
_MOST_ITEMS = 64  # a longer container holds examples
_MARK = 0x5A5E << 48  # in the top bits of each seed that the engine gives, which torch's CPU generator does not use


def held_generators(*owners: Any, depth: int = 6) -> list[Any]:
    """In their attributes, and in the transforms, containers and closures there, in a repeatable order."""
    found, seen, level = [], {id(torch.default_generator)}, list(owners)
    for _ in range(depth):
        fresh = [each for each in level if not isinstance(each, _LEAVES)]
        fresh = list({id(each): each for each in fresh if id(each) not in seen}.values())
        seen.update(map(id, fresh))
        found += [each for each in fresh if isinstance(each, _KINDS)]
        level = [part for each in fresh if not isinstance(each, _KINDS) for part in _parts(each)]
    return found


def _parts(held: Any) -> Iterator[Any]:
    if isinstance(held, dict | list | tuple):
        yield from islice(held.values() if isinstance(held, dict) else held, _MOST_ITEMS)
    elif isinstance(held, FunctionType):
        cells = [cell for cell in held.__closure__ or () if _is_filled(cell)]
        yield from (cell.cell_contents for cell in cells)
    elif isinstance(held, MethodType):
        yield held.__self__
    elif isinstance(held, partial):
        yield from (held.func, *held.args, *held.keywords.values())
    else:
        yield from getattr(held, "__dict__", {}).values()


def _is_filled(cell: CellType) -> bool:
    try:
        return cell.cell_contents is not None
    except ValueError:
        return False


def seed_held(generators: list[Any], *place: int | str) -> None:
    for number, generator in enumerate(generators):
        seed = derive_seed(*place, "generator", number) % 2**48
        if isinstance(generator, torch.Generator):
            generator.manual_seed(seed | _MARK)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            generator.seed(seed % 2**32)


def is_seeded_by_engine(generator: torch.Generator) -> bool:
    """Otherwise the model has seeded it itself, to get noise of its own choice."""
    return generator.initial_seed() >> 48 << 48 == _MARK
