"""Turns steps into this process's collated micro-batches, in loader workers if there are any."""

import ctypes
import signal
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from samestep.engine.data.order import Item, Position, Source, Step, examples_in, micro_batches
from samestep.engine.data.seeding import derive_seed, host_generators, seed_globals
from samestep.engine.distributed import internals
from samestep.engine.protocols import Streams, implements
from samestep.utils.errors import BadExample, UserError

_PR_SET_PDEATHSIG = 1


def make_loader(dataset: Any, collate: Callable[[list[Any]], Any] | None = None) -> "DataLoader[Any] | None":
    """Tell the engine what to read and how to collate it. The options decide batch sizes and workers."""
    if dataset is None:
        return None
    is_stream = implements(dataset, Streams) or isinstance(dataset, IterableDataset)
    if is_stream:
        return DataLoader(dataset, collate_fn=collate)
    return DataLoader(dataset, collate_fn=collate, shuffle=True) if len(dataset) else None


@dataclass
class Loaded:
    """One process's part of a step."""

    epoch: int
    after: Position
    examples: int  # with those that were skipped
    batches: list[Any] = field(default_factory=list)
    numbers: list[list[int]] = field(default_factory=list)  # of each micro-batch's examples; none in a filler
    skipped: list[BadExample] = field(default_factory=list)
    keys: list[list[int]] = field(default_factory=list)  # for dropout: of each micro-batch's examples, a filler's too
    places: range | None = None  # under --bitwise: of these micro-batches among the step's
    collate_is_random: bool = False  # looked at in the first step

    def pin_memory(self) -> "Loaded":
        self.batches = recursively_apply(torch.Tensor.pin_memory, self.batches)
        return self


class StepReader(Dataset[Any]):
    def __init__(self, source: Source, seed: int, processes: int, rank: int, micro_batch_size: int) -> None:
        self.dataset, self.collate, self.worker_init_fn = source.dataset, source.collate, source.worker_init_fn
        self.seed, self.processes, self.rank, self.micro_batch_size = seed, processes, rank, micro_batch_size
        self.items_are_batches, self.bitwise = source.items_are_batches, source.bitwise

    def __getitem__(self, step: Any) -> Loaded | UserError:
        try:
            return self.load(step)
        except UserError as error:
            # Raised in a worker, it would reach the user with a traceback folded into its message.
            return error

    def load(self, step: Step) -> Loaded:
        loaded = Loaded(step.epoch, step.after, 0)
        pieces, loaded.places = micro_batches(step, self.processes, self.rank, self.micro_batch_size, self.bitwise)
        for piece in pieces:
            examples = list(self._read(piece, step.epoch, loaded.skipped))
            is_filler = not examples
            if is_filler:
                # Every process must run forward and backward equally often, so this one runs a filler of no weight.
                size = 1 if self.items_are_batches else min(2, self.micro_batch_size)
                examples = list(islice(self._read(step.items, step.epoch, []), size))
            numbers = self._add_batch(loaded, examples) if examples else []
            loaded.numbers.append([] if is_filler else numbers)
        loaded.examples = sum(map(len, loaded.numbers)) + len(loaded.skipped)
        return loaded

    def _add_batch(self, loaded: Loaded, examples: list[tuple[int, Any]]) -> list[int]:
        """Returns its examples' numbers."""
        numbers, contents = map(list, zip(*examples, strict=True))
        before = host_generators() if loaded.epoch == 0 and loaded.after.step <= 1 else None
        loaded.batches.append(self.collate(contents[0] if self.items_are_batches else contents))
        if before is not None and not self.items_are_batches:  # those are never cut
            loaded.collate_is_random |= host_generators() != before
        keys = numbers
        if self.items_are_batches:
            numbers = numbers * examples_in(loaded.batches[-1])
            keys = [derive_seed(number, row) for row, number in enumerate(numbers)]
        loaded.keys.append(keys)
        return numbers

    def _read(self, items: Iterable[Item], epoch: int, skipped: list[BadExample]) -> Iterator[tuple[int, Any]]:
        for number, key in items:
            seed_globals(self.seed, "example", epoch, number)
            try:
                yield number, self.dataset[key]
            except BadExample as error:
                skipped.append(error)

    def start_worker(self, worker: int) -> None:
        # A signal to the whole process group must leave the workers alive while the step ends and is saved.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker)


class _Steps(Sampler[Step]):
    def __init__(self, steps: Iterator[Step]) -> None:
        self.steps = steps

    def __iter__(self) -> Iterator[Step]:
        return self.steps


def _unchanged(loaded: Any) -> Any:
    return loaded


def to_device(batch: Any, device: torch.device) -> Any:
    return batch if device.type == "cpu" else recursively_apply(lambda t: t.to(device, non_blocking=True), batch)


def load_steps(
    source: Source, steps: Iterator[Step], accelerator: Accelerator, seed: int, micro_batch_size: int, workers: int
) -> Generator[Loaded, None, None]:
    """One loader serves all epochs, so workers start once and read ahead across an epoch's end."""
    reader = StepReader(source, seed, accelerator.num_processes, accelerator.process_index, micro_batch_size)
    loader = DataLoader(
        reader,
        batch_size=None,
        sampler=_Steps(steps),
        collate_fn=_unchanged,
        num_workers=workers,
        worker_init_fn=reader.start_worker,
        pin_memory=accelerator.device.type == "cuda",
        generator=torch.Generator(),
    )
    iterator: Any = iter(loader)
    try:
        for loaded in iterator:
            if isinstance(loaded, UserError):
                raise loaded
            yield loaded
    finally:
        if workers:
            internals.shut_down_workers(iterator)
