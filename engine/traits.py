"""What the engine has found out about a user's model, and needs to know in order to cut its batches."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn


@dataclass(frozen=True)
class Labels:
    """Where the labels of a cross-entropy come from, so that they can be counted before the forward pass."""

    path: list[str | int] | None  # keys into the batch. None if the model computes them
    is_shifted: bool  # the first of each sequence is not predicted
    ignore_index: int
    classes: int  # the number of class weights, or 0


@dataclass(frozen=True)
class Traits:
    is_checked: bool = False
    has_count: bool = False
    is_sum: bool = False  # the loss is a sum over the examples, and not a mean
    # Calls of torch's losses inside the model, which are given the global batch's count in place of their own.
    counted: dict[str, Labels] = field(default_factory=dict)
    has_inner_sums: bool = False  # those with reduction="sum" are terms beside a mean
    copies: int = 1  # the model stacks so many tensors of examples, as torch.cat([chosen, rejected]) does
    shared_draws: list[str] = field(default_factory=list)  # places in the code that draw once for the whole batch
    shares_host_draws: bool = False  # so does the model from Python's or NumPy's generator
    keys_collate: bool = False  # the collate function draws random numbers for each example
    mixes: str = ""  # why the step depends on the micro-batches, which are then kept as the user made them
    miscounts: str = ""  # the message for a loss that cannot be cut, since its count is unknown
    not_means: list[str] = field(default_factory=list)  # scalars that it returns, and that cannot be averaged

    @property
    def can_be_cut(self) -> bool:
        return not (self.mixes or self.miscounts)

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Traits":
        counted = {call: Labels(**labels) for call, labels in values["counted"].items()}
        return cls(**{**values, "counted": counted})


_UNCHECKED = Traits()
_found: WeakKeyDictionary[nn.Module, Traits] = WeakKeyDictionary()


def traits_of(module: nn.Module) -> Traits:
    return _found.get(module, _UNCHECKED)


def set_traits(module: nn.Module, traits: Traits) -> None:
    _found[module] = traits
