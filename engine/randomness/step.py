"""The randomness inside a step: keyed dropout, the seeds of --bitwise, and a report of what is neither."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, resolve_name

from samestep.engine.distributed.collectives import all_gather_objects
from samestep.engine.randomness import dropout, dropout_masks
from samestep.engine.randomness.dropout_masks import Layout
from samestep.engine.randomness.seeding import RandomState, derive_seed, host_generators, seed_globals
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
        self.args, self.logger, self.device = args, logger, logger.accelerator.device
        self.keyed = None if args.native_dropout else dropout.KeyedDropout(module)
        # LayerDrop draws its number even at a rate of 0.
        self.ignored = {type(each).__name__ for each in module.modules() if getattr(each, "layerdrop", None) == 0}

    def seed(self, step: int) -> None:
        rank = 0 if self.args.bitwise else self.logger.accelerator.process_index
        seed_globals(self.args.seed, "step", step, rank, device=self.device)

    @contextmanager
    def of_step(self, step: int, loaded: MicroBatches) -> Iterator[Callable[[int], Any]]:
        """Yields the context in which to run the micro-batch of a given index. The first step is also audited."""
        is_audited = step == 1 and self.keyed is not None
        dropout.unkeyed.clear()
        with ExitStack() as stack:
            stack.callback(dropout_masks.end_step)
            if self.keyed is not None:
                stack.enter_context(self.keyed.in_place())
            if is_audited and self.args.compile:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield partial(self._of_micro_batch, step, loaded, is_audited)
        if self.keyed is not None:
            found = [f"{what} in {layer}" for layer, what in dropout.unkeyed.items()]
            found += ["collate_fn"] if loaded.collate_is_random else []
            everywhere = all_gather_objects(self.logger.accelerator, found) if is_audited else [found]
            for name in itertools.chain(*everywhere):
                self.logger.warn_once(
                    f"{name} draws random numbers that are not tied to an example, so the step depends on how the "
                    "batch is cut into micro-batches. Resuming is exact even so."
                )

    @contextmanager
    def _of_micro_batch(self, step: int, loaded: MicroBatches, is_audited: bool, index: int) -> Iterator[None]:
        seed = self.args.seed
        place = (self.logger.accelerator.process_index, index)
        if loaded.places is not None:
            place = (0, loaded.places.start + index)
            seed_globals(seed, "micro-batch", step, *place, device=self.device)
        if self.keyed is not None and index < len(loaded.keys):
            layout = _layout(loaded.keys[index], loaded.batches[index], self.device)
            dropout_masks.begin_micro_batch(layout, derive_seed(seed, "dropout", step), *place)
        if not is_audited:
            yield
            return
        before = host_generators()
        with _Audit(self.device, self.ignored):
            yield
        for name, state in host_generators().items():
            if name != "torch" and state != before[name]:
                dropout.unkeyed.setdefault("the model", name)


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
