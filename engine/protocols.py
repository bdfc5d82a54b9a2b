"""The optional methods of a model, a data set, a sampler and an optimizer. None needs to inherit from these."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal, Protocol, TypeGuard, TypeVar, cast

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from samestep.utils.errors import UserError

P = TypeVar("P")
Closure = Callable[[], Tensor | Mapping[str, Tensor]]
Direction = Literal["min", "max"]


def implements(value: object, protocol: type[P]) -> TypeGuard[P]:
    """Unlike `isinstance`, this sees through wrappers that forward attributes, and wants a method to be callable."""
    methods, attributes = _members(cast(Any, protocol))
    has_methods = all(callable(getattr(value, name, None)) for name in methods)
    return has_methods and all(getattr(value, name, None) is not None for name in attributes)


@cache
def _members(protocol: type) -> tuple[list[str], list[str]]:
    return [name for name in vars(protocol) if not name.startswith("_")], list(protocol.__annotations__)


class Logged(str):
    """A key of what `forward` returns whose value is no loss, but is weighted and logged as one is."""


def losses_of(outputs: Any) -> dict[str, Tensor]:
    if not isinstance(outputs, Mapping) or not isinstance(outputs.get("loss"), Tensor):
        raise UserError(f'model(batch) must return a dict with a tensor under "loss", not {type(outputs).__name__}.')
    numbers = {name: value for name, value in outputs.items() if isinstance(value, Tensor | float)}
    kept = (name for name in numbers if "loss" in name or isinstance(name, Logged))
    return {name: torch.as_tensor(numbers[name]).mean() for name in kept}


def scalars_of(outputs: Mapping[str, Any]) -> dict[str, Tensor]:
    found = {name: torch.as_tensor(value) for name, value in outputs.items() if isinstance(value, Tensor | float)}
    return {name: value for name, value in found.items() if value.ndim == 0 and value.is_floating_point()}


# What the engine hands to a model.


@dataclass
class Window:
    """This process's micro-batches of one optimizer step."""

    model: Callable[..., Any]  # as prepared: call this, so that gradients are synchronised
    module: nn.Module  # the same model, unwrapped
    batches: list[Any]
    sizes: list[int]  # examples in each; 0 marks a dummy batch, which must be run but must add nothing
    accelerator: Accelerator
    host_batches: list[Any] | None = None  # the same before their copy to the device, so reading them is free
    # Run the micro-batch of an index inside this, for its dropout masks. The closure of that index is inside already.
    running: Callable[[int], AbstractContextManager[None]] = lambda index: nullcontext()
    places: range | None = None  # under --bitwise: of these micro-batches among the step's
    graph_memory: int | None = None  # bytes for graphs that wait for their backward pass; None if only one may
    # What the ranks have agreed on for this step. It outlasts an attempt that runs out of memory on this rank alone.
    agreed: dict[str, Tensor] = field(default_factory=dict)

    @property
    def is_bitwise(self) -> bool:
        return self.places is not None


# A model.


class CountsUnits(Protocol):
    def count(self, batch: Any) -> float | Tensor | Mapping[str, float | Tensor]:
        """How many things the loss is a mean over, such as tokens. Default: the examples.

        A loss of several terms gives a count for each term's name. The objective is then the sum of those terms.
        """


class CountsWork(Protocol):
    def count_work(self, batch: Any, /) -> Mapping[str, int]:
        """Such as {"tokens": 512, "images": 4}, logged as rates. FLOPs are taken to grow with the first."""


class PlansWindow(Protocol):
    def plan_window(self, window: Window) -> list[Closure]:
        """For a loss that is no mean. The closures' losses, summed over all processes, are the objective."""


class BeginsStep(Protocol):
    def begin_step(self, step: int, total_steps: int, /) -> None:
        """Called before each step, with the learning rate already set. The first step is 1."""


class Evaluates(Protocol):
    def evaluate(self, evaluation: Any, /) -> Mapping[str, float]:
        """Metrics from an `Evaluation`, equal on all processes. Default: the means of what `forward` returns."""


class DeclaresMetrics(Protocol):
    metric_directions: Mapping[str, Direction]  # for each metric, whether the lowest or the highest value is best


class NamesMetrics(Protocol):
    metric_names: Sequence[str]  # all of them, so that a mistyped --criterion is refused before the first step


class KnowsItsStart(Protocol):
    starts_trained: bool  # with no new head, and so worth an evaluation at step 0. Default: with --pretrained_weights


class Exports(Protocol):
    def export(self, folder: Path, /) -> None:
        """Write model/ or best/. Default: the state dict."""


class StaysSharded(Protocol):
    """Under FSDP, `evaluate` and `export` then get weights that are all-gathered at each use, and not all at once.

    The forward pass has no collective, so each rank may run the model as often as it likes, and under DDP take a step
    again that has run out of memory. In return, `evaluate` calls `evaluation.wait()` before any collective of its own
    that follows such a run, unless the loop over `evaluation` has ended in between.
    """

    stays_sharded: bool


def stays_sharded(module: nn.Module) -> bool:
    return implements(module, StaysSharded) and module.stays_sharded


class IsVerified(Protocol):
    """Its own tests show that its step does not depend on the micro-batches, and that it draws nothing but dropout.

    The engine then skips its check, and leaves the model's modes and starting weights to its script.
    """

    is_verified: bool


def is_verified(module: nn.Module) -> bool:
    return implements(module, IsVerified) and module.is_verified


class ChoosesCompileTargets(Protocol):
    def compile_targets(self) -> Sequence[nn.Module]:
        """What --compile compiles. Default: the whole model."""


class CheckpointsActivations(Protocol):
    """transformers' models. In any other, the engine recomputes the members of each ModuleList."""

    supports_gradient_checkpointing: bool

    def activation_checkpointing_enable(self, settings: dict[str, Any], /) -> None: ...


class UsesHubKernels(Protocol):
    """transformers' models, for --use_kernels."""

    def set_use_kernels(self, use_kernels: bool, /) -> None: ...


# A data set or a sampler.


class HasLengths(Protocol):
    lengths: Sequence[int]  # each batch is sorted by these before it is cut, so micro-batches need little padding


class HasFingerprint(Protocol):
    fingerprint: str  # changes with the data, so that a resume on other data is refused


class Streams(Protocol):
    """Read in order. `dataset[record]` makes the example, and an integer `count` gives an epoch's length."""

    def records(self, seed: int, epoch: int, cursor: Any) -> Iterator[tuple[Any, Any]]:
        """The epoch's records after `cursor`, each with the cursor that follows it."""


class FetchesAhead(Protocol):
    def fetch_ahead(self, keys: Sequence[Any], /) -> None:
        """Gets a step's keys before they are asked for one by one, so that slow storage can be read in parallel."""


class LoadsSlowly(Protocol):
    loads_slowly: bool  # making a batch takes about as long as a step on it, so a run on a CPU wants loader workers


class SetsEpoch(Protocol):
    def set_epoch(self, epoch: int, /) -> None: ...


# An optimizer or a scheduler.


class SwitchesWeights(Protocol):
    """A schedule-free optimizer, which trains at one point and is evaluated at another."""

    def train(self) -> None: ...

    def eval(self) -> None: ...


class Scheduler(Protocol):
    optimizer: Any

    def step(self, *metric: float) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> None: ...
