"""One pass over a data set, with each example counted once on any number of processes."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from samestep.engine.data.loading import StepBatch, load_steps
from samestep.engine.data.order import UNCUT, LoaderSpec, Position
from samestep.engine.data.workers import asked_workers
from samestep.engine.distributed.backends import is_sharded
from samestep.engine.distributed.collectives import all_gather_objects, all_reduce, wide_float
from samestep.engine.distributed.on_demand import wait_for_all_ranks
from samestep.engine.modules import evaluation_mode
from samestep.engine.plans import counts_of
from samestep.engine.protocols import Evaluates, implements, losses_of
from samestep.engine.randomness.seeding import borrowed_globals, seed_globals
from samestep.utils.errors import BadExample, UserError
from samestep.utils.logger import Logger
from samestep.utils.options import TrainOptions

if TYPE_CHECKING:
    from PIL.Image import Image

T = TypeVar("T")

# What --micro_batch_size auto means where no training has searched for it, as under --test_only.
_UNSEARCHED = 8


@dataclass
class Evaluation:
    """What `model.evaluate(evaluation)` gets. Iterating gives this process's micro-batches, which may be none."""

    args: Any
    source: LoaderSpec
    accelerator: Accelerator
    logger: Logger
    split: str = "val"
    is_last: bool = True  # the run's last evaluation, or a test: the time for costly metrics
    between_batches: Callable[[], None] | None = None
    _numbers: list[int] = field(default_factory=list)
    _skipped: list[BadExample] = field(default_factory=list)

    @property
    def dataset(self) -> Any:
        return self.source.dataset

    @property
    def is_main(self) -> bool:
        return bool(self.accelerator.is_main_process)

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, size in self._batches() if size)

    def wait(self) -> None:
        """Before a collective of the model's own, if it `stays_sharded`. `gather` and `sum` do this themselves."""
        wait_for_all_ranks()

    def gather(self, records: Sequence[T]) -> list[T]:
        """From one record per example that this process saw, in that order, to all ranks' in the dataset's order."""
        self.wait()
        parts = all_gather_objects(self.accelerator, list(zip(self._numbers, records, strict=True)))
        return [record for _, record in sorted((pair for part in parts for pair in part), key=lambda pair: pair[0])]

    def sum(self, values: Sequence[float | Tensor]) -> list[float]:
        device = self.accelerator.device
        stacked = torch.stack([torch.as_tensor(value, dtype=wide_float(device), device=device) for value in values])
        self.wait()
        return list(all_reduce(self.accelerator, stacked).tolist())

    def log_image(self, name: str, image: "Image") -> None:
        self.logger.log_image(f"{self.split}_{name}", image)

    def run(self, module: nn.Module) -> dict[str, float]:
        device = self.accelerator.device
        with evaluation_mode(module), borrowed_globals(device), torch.no_grad(), self.accelerator.autocast():
            seed_globals(self.args.seed, "evaluation", device=device)
            metrics = module.evaluate(self) if implements(module, Evaluates) else self._means(module)
        self.wait()
        skipped = all_gather_objects(self.accelerator, self._skipped)
        self.logger.note_skipped(each for part in skipped for each in part)
        return {name: float(value) for name, value in metrics.items()}

    def _load(self) -> Iterator[StepBatch]:
        args, processes = self.args, self.accelerator.num_processes
        share = math.ceil(args.batch_size / processes)
        size = min(share, _UNSEARCHED if args.micro_batch_size == "auto" else int(args.micro_batch_size or share))
        per_process, size = (self.source.batch_size or 1, UNCUT) if self.source.makes_batches else (size, size)
        steps = self.source.steps(args.seed, per_process * processes, Position(), training=False)
        workers = asked_workers(args, self.source)
        with closing(load_steps(self.source, steps, self.accelerator, args.seed, size, workers)) as loader:
            yield from loader

    def _batches(self) -> Iterator[tuple[Any, int]]:
        self._numbers, self._skipped = [], []
        for loaded in self._load():
            self._skipped += loaded.skipped
            for batch, numbers in zip(loaded.on_device, loaded.numbers, strict=False):
                if self.between_batches is not None:
                    self.between_batches()
                self._numbers += numbers
                yield batch, len(numbers)
            self.wait()  # loading the next may take a collective

    def _means(self, module: nn.Module) -> dict[str, float]:
        """Losses are weighted as in training, and any other scalar that the model returns by its examples."""
        sums: dict[str, Tensor] = {}
        lockstep, terms = is_sharded(module), ["loss"]
        for batch, size in self._batches():
            if size or lockstep:
                outputs = module(batch)
                losses, counts = losses_of(outputs), counts_of(module, batch, size)
                terms = list(counts)
                for name, value in (_scalars(outputs) | losses).items():
                    count = counts.get(name, counts[terms[0]]) if name in losses else size
                    weight = torch.as_tensor(count, device=value.device)
                    weight = weight.to(wide_float(value.device))
                    weighted = torch.where(weight > 0, value * weight, 0)  # a mean over nothing is NaN
                    sums[name] = sums.get(name, 0) + torch.stack([weighted, weight])
        parts = all_gather_objects(self.accelerator, {name: pair.cpu() for name, pair in sums.items()})
        totals = {name: torch.stack([p[name] for p in parts if name in p]).sum(0) for part in parts for name in part}
        means = {name: float(total / weight) for name, (total, weight) in totals.items()}
        terms = [name for part in all_gather_objects(self.accelerator, terms) for name in part if name != "loss"]
        return means | ({"loss": sum(means[name] for name in dict.fromkeys(terms) if totals[name][1])} if terms else {})


def for_evaluation(args: TrainOptions, trained_size: int, processes: int) -> TrainOptions:
    """With the micro-batch size that training found, where the options leave it open."""
    was_cut = trained_size * processes < args.batch_size
    is_open = args.micro_batch_size == "auto" or (args.micro_batch_size is None and was_cut)
    return args.with_values(micro_batch_size=trained_size) if is_open else args


def named_loaders(given: Any) -> list[tuple[str, Any]]:
    """From a loader, a dict of them by name, or a list of either. The name is empty where there is none."""
    pairs: list[tuple[str, Any]] = []
    for each in given if isinstance(given, list | tuple) else [given]:
        pairs += each.items() if isinstance(each, Mapping) else [("", each)]
    if wrong := [name for name, _ in pairs if not re.fullmatch(r"[\w.-]*", str(name))]:
        raise UserError(f"'{wrong[0]}' cannot name a data set. Use letters, digits, '_', '-' and '.'.")
    return [(str(name), loader) for name, loader in pairs if loader is not None]


def _scalars(outputs: Mapping[str, Any]) -> dict[str, Tensor]:
    found = {name: torch.as_tensor(value) for name, value in outputs.items() if isinstance(value, Tensor | float)}
    return {name: value for name, value in found.items() if value.ndim == 0 and value.is_floating_point()}
