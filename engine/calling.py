"""Calling a model on a batch, and standing in for functions that its code calls."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from torch import nn

from samestep.utils.errors import UserError

_NOT_THE_MODEL = ("torch.", "samestep.engine.")


def is_stock(module: nn.Module) -> bool:
    """A model of transformers or peft as it comes: it takes a batch's entries as keywords, and saves itself."""
    return hasattr(module, "save_pretrained") and _keywords(type(module).forward) != ()


@cache
def _keywords(forward: Callable[..., Any]) -> tuple[str, ...] | None:
    """Those that `forward` takes: None for any, and none if it takes the batch itself."""
    _, *parameters = inspect.signature(forward).parameters.values()
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return None if parameters[0].name != "batch" else ()
    names = tuple(each.name for each in parameters)
    return names if len(names) > 1 and names[0] != "batch" else ()


def call_model(model: Callable[..., Any], module: nn.Module, batch: Any) -> Any:
    """`model` is `module`, perhaps inside a wrapper such as DDP."""
    if not is_stock(module):
        return model(batch)
    name = type(module).__name__
    if not isinstance(batch, Mapping):
        raise UserError(f"{name} takes named inputs, so a batch must be a dict, not a {type(batch).__name__}.")
    accepted = _keywords(type(module).forward)
    outputs = model(**{key: value for key, value in batch.items() if accepted is None or key in accepted})
    if isinstance(outputs, Mapping) and outputs.get("loss") is None:
        raise UserError(f"{name} returned no loss. It needs `labels`, and the batch has: {', '.join(batch)}.")
    return outputs


def call_site() -> str:
    """The line of the model's own code that is running, by its place in its function."""
    frame: Any = inspect.currentframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_NOT_THE_MODEL):
        frame = frame.f_back
    return f"{frame.f_code.co_qualname}+{frame.f_lineno - frame.f_code.co_firstlineno}"


class StandIns:
    """Finds once where a model looks some functions up: in their `homes`, and where its code imported them by name."""

    def __init__(self, module: nn.Module, replacements: Mapping[Any, Any], *homes: Any) -> None:
        kinds = {type(layer) for layer in module.modules()}
        sources = {base.__module__ for kind in kinds for base in kind.__mro__}
        spaces = [vars(home) for home in homes]
        spaces += [vars(sys.modules[name]) for name in sources if name in sys.modules]
        spaces += [getattr(kind.forward, "__globals__", {}) for kind in kinds]
        by_identity = {id(original): replacement for original, replacement in replacements.items()}
        self.entries = [
            (space, name, by_identity[id(value)])
            for space in {id(space): space for space in spaces}.values()
            for name, value in space.items()
            if id(value) in by_identity
        ]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        before = [space[name] for space, name, _ in self.entries]
        for space, name, replacement in self.entries:
            space[name] = replacement
        try:
            yield
        finally:
            for (space, name, _), value in zip(self.entries, before, strict=True):
                space[name] = value
