"""One pass over a data set, with each example counted once on any number of processes."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from samestep.engine.data.loading import Failure, StepBatch, load_steps
from samestep.engine.data.order import UNCUT, LoaderSpec, Position
from samestep.engine.data.workers import asked_workers
from samestep.engine.distributed.backends import is_sharded
from samestep.engine.distributed.collectives import all_gather_objects, all_reduce, failing_together, wide_float
from samestep.engine.distributed.on_demand import is_on_demand, wait_for_all_ranks
from samestep.engine.distributed.stopping import Interrupted, unless_stopped
from samestep.engine.findings import Findings
from samestep.engine.modules import evaluation_mode
from samestep.engine.protocols import is_verified
from samestep.engine.randomness.generators import seed_held
from samestep.engine.randomness.seeding import borrowed_globals, seed_globals
from samestep.engine.randomness.step import StepRandomness
from samestep.engine.traits import traits_of
from samestep.utils.errors import BadExample, RunError, UserError
from samestep.utils.logger import Logger
from samestep.utils.options import TrainOptions
from samestep.utils.uncertainty import Uncertainty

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
    findings: Findings | None = None  # without, images and tables are written at once
    randomness: StepRandomness | None = field(default=None, init=False)
    _numbers: list[int] = field(default_factory=list)
    _skipped: list[BadExample] = field(default_factory=list)
    _in_lockstep: bool = False  # whether each micro-batch takes collectives
    _failure: Failure | None = None  # of this process's loading. The others learn of it at the next collective

    def __post_init__(self) -> None:
        self.source.use_for(self.split)

    @property
    def dataset(self) -> Any:
        return self.source.dataset

    @property
    def is_main(self) -> bool:
        return bool(self.accelerator.is_main_process)

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, _, size in self.micro_batches() if size)

    def wait(self) -> None:
        """Before a collective of the model's own, if it `stays_sharded`. `gather` and `sum` do this themselves."""
        wait_for_all_ranks()

    def gather(self, records: Sequence[T]) -> list[T]:
        """From one record per example that this process saw, in that order, to all ranks' in the dataset's order."""
        self._stop_if_any_failed()
        parts = all_gather_objects(self.accelerator, list(zip(self._numbers, records, strict=True)))
        return [record for _, record in sorted((pair for part in parts for pair in part), key=lambda pair: pair[0])]

    def sum(self, values: Sequence[float | Tensor]) -> list[float]:
        device = self.accelerator.device
        stacked = torch.stack([torch.as_tensor(value, dtype=wide_float(device), device=device) for value in values])
        self._stop_if_any_failed()
        return list(all_reduce(self.accelerator, stacked).tolist())

    def log_image(self, name: str, image: "Image") -> None:
        """TensorBoard gets every evaluation's, and pictures/ that of best/."""
        self.logger.track_image(f"{self.split}_{name}", image)
        self.report(partial(self.logger.save_image, f"{self.split}_{name}", image))

    def report(self, write: Callable[[], None]) -> None:
        """Call `write` on the main process, unless this is a validation that does not pick best/. It has no model."""
        if self.is_main and self.findings is None:
            write()
        elif self.is_main and self.findings is not None:
            self.findings.reports.append(write)

    @cached_property
    def uncertainty(self) -> Uncertainty:
        """Tell it what each score was computed from, and a final score gets its 95% interval."""
        return self.findings.uncertainty if self.findings and self.args.intervals else Uncertainty()

    def run(self, module: nn.Module, score: Callable[[], Mapping[str, float]]) -> dict[str, float]:
        """`score` makes the metrics by iterating over this. The noise that a model draws is the same every time."""
        device = self.accelerator.device
        self._in_lockstep = is_sharded(module) or is_on_demand()
        self.source.keys_collate = traits_of(module).keys_collate
        with ExitStack() as stack:
            for context in (
                evaluation_mode(module),
                borrowed_globals(device),
                torch.no_grad(),
                self.accelerator.autocast(),
            ):
                stack.enter_context(context)
            if not is_verified(module):
                self.randomness = StepRandomness(self.args.with_values(native_dropout=False), module, self.logger)
                stack.enter_context(self.randomness.in_place())
            self._seed()
            metrics = score()
        self._stop_if_any_failed()
        skipped = all_gather_objects(self.accelerator, self._skipped)
        self.logger.note_skipped(each for part in skipped for each in part)
        return {name: float(value) for name, value in metrics.items()}

    @property
    def micro_batch_size(self) -> int:
        asked, processes = self.args.micro_batch_size, 1 if self.source.keeps_size else self.accelerator.num_processes
        share: int = math.ceil(self.args.batch_size / processes)
        return min(share, _UNSEARCHED if asked == "auto" else int(asked or share))

    def _load(self) -> Iterator[StepBatch]:
        args, processes, size = self.args, self.accelerator.num_processes, self.micro_batch_size
        per_process, size = (self.source.batch_size or 1, UNCUT) if self.source.makes_batches else (size, size)
        steps = self.source.steps(args.seed, per_process * processes, Position(), training=False)
        workers = asked_workers(args, self.source)
        with closing(load_steps(self.source, steps, self.accelerator, args.seed, size, workers)) as loader:
            while (loaded := self._next(loader)) is not None:
                yield loaded

    def read_together(self, read: Callable[[], T]) -> T:
        """For reading examples outside the loader, on all processes. An outage or a signal on one stops them all."""
        self.wait()
        with failing_together(self.accelerator, "read the data"):
            if self._failure:
                raise self._failure
            if isinstance(result := unless_stopped(read), Interrupted):
                raise result
        return result

    def _next(self, loader: Iterator[StepBatch]) -> StepBatch | None:
        try:
            loaded = next(loader, None)
        except (UserError, RunError) as error:
            loaded, self._failure = None, error
        if self._in_lockstep or self.accelerator.num_processes == 1:
            self._stop_if_any_failed()
        return loaded

    def _stop_if_any_failed(self) -> None:
        """No score is made from a part of the data."""
        self.wait()
        for failure in filter(None, all_gather_objects(self.accelerator, self._failure)):
            raise failure

    def micro_batches(self) -> Iterator[tuple[Any, Any, int]]:
        """Each on the device and on the host, with its number of examples. That is 0 for a dummy batch."""
        self._numbers, self._skipped = [], []
        for loaded in self._load():
            self._skipped += loaded.skipped
            for index, (batch, numbers) in enumerate(zip(loaded.on_device, loaded.numbers, strict=False)):
                if self.between_batches is not None:
                    self.between_batches()
                if self.randomness is not None:
                    self.randomness.begin_evaluation_batch(loaded, index)
                self._numbers += numbers
                yield batch, loaded.batches[index], len(numbers)
            self.wait()  # loading the next may take a collective
        if self.randomness is not None:
            self._seed()  # for what a model draws afterwards, such as samples

    def _seed(self) -> None:
        seed_globals(self.args.seed, "evaluation", device=self.accelerator.device)
        seed_held(self.randomness.generators if self.randomness else [], self.args.seed, "evaluation")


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
