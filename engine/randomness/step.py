"""The randomness inside a step: keyed dropout, the seeds of --bitwise, and a report of what is neither."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, resolve_name

from samestep.engine.distributed.collectives import all_gather_objects
from samestep.engine.protocols import is_verified
from samestep.engine.randomness import dropout, dropout_masks
from samestep.engine.randomness.dropout_masks import Layout
from samestep.engine.randomness.generators import held_generators, seed_held
from samestep.engine.randomness.noise import KeyedNoise
from samestep.engine.randomness.seeding import (
    RandomState,
    derive_seed,
    host_generators,
    seed_globals,
    seed_python_and_numpy,
)
from samestep.engine.traits import traits_of
from samestep.utils.logger import Logger
from samestep.utils.options import TrainOptions


class MicroBatches(Protocol):
    """What randomness is keyed by, of the loader's `StepBatch`."""

    batches: list[Any]
    keys: list[list[int]]
    places: range | None
    collate_is_random: bool


class StepRandomness:
    def __init__(self, args: TrainOptions, module: nn.Module, logger: Logger) -> None:
        self.args, self.module, self.logger, self.device = args, module, logger, logger.accelerator.device
        self.keyed = None if args.native_dropout else dropout.KeyedDropout(module)
        self.noise = None if args.native_dropout or is_verified(module) else KeyedNoise(module)
        self.generators = [] if is_verified(module) else held_generators(*module.modules())
        self.is_in_place = False
        # LayerDrop draws its number even at a rate of 0.
        self.ignored = {type(each).__name__ for each in module.modules() if getattr(each, "layerdrop", None) == 0}

    def seed(self, step: int) -> None:
        rank = 0 if self.args.bitwise else self.logger.accelerator.process_index
        seed_globals(self.args.seed, "step", step, rank, device=self.device)
        seed_held(self.generators, self.args.seed, "step", step)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Dropout and noise are keyed inside this, once a micro-batch has begun."""
        dropout.unkeyed.clear()
        with ExitStack() as stack:
            stack.callback(dropout_masks.end_step)
            stack.callback(setattr, self, "is_in_place", self.is_in_place)
            parts: Any = () if self.is_in_place else (self.keyed, self.noise)
            self.is_in_place = True
            for part in filter(None, parts):
                stack.enter_context(part.in_place())
            yield

    @contextmanager
    def of_step(self, step: int, loaded: MicroBatches) -> Iterator[Callable[[int], Any]]:
        """Yields the context in which to run the micro-batch of a given index.

        The first step of a model that has not been checked is also audited.
        """
        warns = self.keyed is not None and not traits_of(self.module).is_checked
        is_audited = warns and step == 1
        with (
            self.in_place(),
            torch.compiler.set_stance("force_eager") if is_audited and self.args.compile else nullcontext(),
        ):
            yield partial(self.of_micro_batch, step, loaded, is_audited)
        if warns:
            found = unkeyed_draws() + ["collate_fn"] * loaded.collate_is_random
            everywhere = all_gather_objects(self.logger.accelerator, found) if is_audited else [found]
            for name in itertools.chain(*everywhere):
                self.logger.warn_once(
                    f"{name} draws random numbers that are not tied to an example, so the step depends on how the "
                    "batch is cut into micro-batches. Resuming is exact even so."
                )

    def begin_evaluation_batch(self, loaded: MicroBatches, index: int) -> None:
        """It is known by its first example, so every evaluation draws the same noise on any number of processes."""
        place = (0, loaded.keys[index][0])
        seed_globals(self.args.seed, "evaluation", *place, device=self.device)
        self._begin("evaluation", loaded, index, place)

    def _begin_micro_batch(self, step: int, loaded: MicroBatches, index: int) -> None:
        accelerator = self.logger.accelerator
        place = (accelerator.process_index, index)
        if loaded.places is not None or traits_of(self.module).mixes:  # the same micro-batch on any number of processes
            dealt = index * accelerator.num_processes + accelerator.process_index
            place = (0, dealt if loaded.places is None else loaded.places.start + index)
            seed_globals(self.args.seed, "micro-batch", step, *place, device=self.device)
        self._begin(step, loaded, index, place)

    def _begin(self, step: int | str, loaded: MicroBatches, index: int, place: tuple[int, int]) -> None:
        seed, traits = self.args.seed, traits_of(self.module)
        # What a model draws once for its batch is the same in all micro-batches, as long as they make one batch.
        is_one_batch = traits.is_checked and not traits.mixes
        if is_one_batch and traits.shares_host_draws:
            seed_python_and_numpy(seed, "batch", step)
        own = () if is_one_batch else place
        seed_held(self.generators, seed, step, *own)
        if self.keyed is not None and index < len(loaded.keys):
            layout = _layout(loaded.keys[index], loaded.batches[index], self.device)
            layout.copies, layout.shared_key = traits.copies, derive_seed(*own)
            dropout_masks.begin_micro_batch(layout, derive_seed(seed, "dropout", step), *place)

    @contextmanager
    def of_micro_batch(self, step: int, loaded: MicroBatches, is_audited: bool, index: int) -> Iterator[None]:
        self._begin_micro_batch(step, loaded, index)
        if not is_audited:
            yield
            return
        before = host_generators()
        with _Audit(self.device, self.ignored):
            yield
        for name, state in host_generators().items():
            if name != "torch" and state != before[name]:
                dropout.unkeyed.setdefault("the model", name)


def unkeyed_draws() -> list[str]:
    """What has drawn random numbers that could not be keyed, since `in_place` was entered."""
    return [f"{what} in {layer}" for layer, what in dropout.unkeyed.items()]


def _layout(keys: list[int], batch: Any, device: torch.device) -> Layout:
    """A batch in transformers' manner may be padded on the left."""
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    is_mask = isinstance(mask, Tensor) and mask.is_cpu and mask.ndim == 2 and len(mask) == len(keys)
    if mask is None or not is_mask or mask[:, :1].all():
        return Layout(torch.tensor(keys))
    positions = torch.arange(mask.shape[1]) - mask.long().argmax(1, keepdim=True)
    owners = torch.arange(len(keys))[:, None].expand_as(positions).contiguous()
    return Layout(torch.tensor(keys), positions.to(device, non_blocking=True), owners.to(device, non_blocking=True))


class _Audit(TorchFunctionMode):
    """Notes each of torch's functions that advances a generator."""

    def __init__(self, device: torch.device, ignored: set[str]) -> None:
        super().__init__()
        self.device, self.ignored = device, ignored

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or getattr(func, "__name__", "") == "__get__":
            return func(*args, **kwargs or {})
        before = RandomState(self.device)
        result = func(*args, **kwargs or {})
        # torch's own dropout hands a mode whatever now has its name. So only in this step is such a call keyed.
        if dropout.is_keyed(func) and torch.initial_seed() != before.seed:
            held = f"torch.nn.functional.{func.__name__}, held under another name,"
            dropout.unkeyed.setdefault(dropout.calling_layer(), held)
        if before.has_advanced() and (layer := dropout.calling_layer()) not in self.ignored:
            dropout.unkeyed.setdefault(layer, resolve_name(func) or func.__name__)
        return result
