"""Which examples make up each step, and how a step is cut into micro-batches."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import BatchSamplerShard, IterableDatasetShard
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from samestep.engine.data.samplers import Order
from samestep.engine.protocols import HasLengths, SetsEpoch, Streams, implements
from samestep.engine.randomness.generators import held_generators, seed_held
from samestep.engine.randomness.seeding import borrowed_globals, derive_seed, seed_globals
from samestep.utils.errors import UserError
from samestep.utils.outages import patient_items, patiently

# An example's number, which seeds its augmentation, and the key that the dataset is asked for.
Item = tuple[int, Any]
# The micro-batch size that leaves a loader's own batches as they are.
UNCUT = 2**31 - 1


@dataclass(frozen=True)
class Position:
    """Where the next step's examples start."""

    epoch: int = 0
    step: int = 0  # within the epoch
    cursor: Any = None  # a stream's own bookmark


@dataclass
class Step:
    epoch: int
    items: list[Item]  # of all processes
    after: Position
    batch_sizes: list[int] | None = None  # in items, where the loader has made the batches


class LoaderSpec:
    """What a DataLoader, prepared or not, says about its data.

    The engine does the batching itself, unless the loader has a batch sampler or its items are batches already. Then
    a step takes as many of those batches as the batch size holds.
    """

    def __init__(self, loader: Any, processes: int = 1) -> None:
        if not isinstance(loader, DataLoader):
            raise UserError(f"The data must come as a DataLoader, not as {type(loader).__name__}. Use make_loader().")
        dataset = loader.dataset.dataset if isinstance(loader.dataset, IterableDatasetShard) else loader.dataset
        is_foreign_stream = isinstance(dataset, IterableDataset) and not implements(dataset, Streams)
        self.dataset: Any = IterableStream(dataset) if is_foreign_stream else dataset
        self.is_stream = implements(self.dataset, Streams)
        self.bitwise = False  # whether the micro-batches are fixed before the processes take them
        self.keeps_size = False  # whether they also have exactly the user's size, for a model that mixes examples
        self.keys_collate = False  # whether what the collate function draws is keyed by example
        self.split = "train"
        self.label_totals: dict[str, list[float]] = {}  # what evaluation has counted in it
        self.num_workers: int = loader.num_workers
        self.worker_init_fn = loader.worker_init_fn

        batches = _unsharded(loader.batch_sampler)
        is_plain = type(batches) is BatchSampler
        self.samples_batches = batches is not None and not is_plain
        self.items_are_batches = batches is None
        self.makes_batches = not is_plain
        self.collate = loader.collate_fn
        self.drop_last: bool = getattr(batches, "drop_last", False) and not self.makes_batches
        sampler = batches.sampler if is_plain else _unsharded(loader.sampler) if batches is None else batches
        self.order: Any = None if self.is_stream else Order(sampler, self.dataset, processes)
        self.lengths = None
        if not (self.is_stream or self.makes_batches) and implements(self.dataset, HasLengths):
            self.lengths = np.asarray(self.dataset.lengths)

        self.batch_size: int | None = getattr(batches, "batch_size", None)
        if self.makes_batches and not isinstance(self.batch_size, int):
            self.batch_size = self._usual_batch_size()
        # Accelerate's `split_batches` makes the loader's batch size the global one.
        self.is_global_size: bool = getattr(loader.batch_sampler, "split_batches", False)

    def use_for(self, split: str) -> None:
        """A data set that draws its examples from a generator of its own must not draw those of training again."""
        self.split = split
        if isinstance(self.dataset, IterableStream):
            self.dataset.split = split

    def steps_per_epoch(self, seed: int, batch_size: int) -> int | None:
        """A stream may not know."""
        return next(self.epoch_lengths(seed, batch_size))

    def epoch_lengths(self, seed: int, batch_size: int) -> Iterator[int | None]:
        """The steps of each epoch. They may differ where a sampler makes its own batches."""
        counts: Iterator[int | None]
        if self.is_stream:
            counts = itertools.repeat(getattr(self.dataset, "count", None))
        elif self.samples_batches or not isinstance(self.order.sampler, Sized):
            counts = (len(self._units(order)) for order in self.order.epochs(seed))
        else:
            counts = itertools.repeat(len(self.order.sampler))
        size = self.units_per_step(batch_size)
        return (count and (count // size if self.drop_last else math.ceil(count / size)) for count in counts)

    def units_per_step(self, batch_size: int) -> int:
        """Examples, or the loader's own batches."""
        return max(1, batch_size // (self.batch_size or 1)) if self.makes_batches else batch_size

    def steps(self, seed: int, batch_size: int, start: Position, training: bool) -> Iterator[Step]:
        """Training goes on for ever. Evaluation is one pass, in the dataset's order, that drops and repeats nothing."""
        size = self.units_per_step(batch_size)
        orders = itertools.repeat(None) if self.is_stream else self.order.epochs(seed, start.epoch)
        for order in orders:
            if self.is_stream:
                epoch = self._stream_epoch(seed, size, start, training)
            else:
                epoch = self._epoch(self._units(order), size, start, training)
            first = next(epoch, None)
            if first is not None:
                yield first
                yield from epoch
            if not training or (first is None and start.step == 0):
                return
            start = Position(start.epoch + 1)

    def _units(self, order: Any) -> Any:
        return [batch for batch in order if batch] if self.samples_batches else order

    def _epoch(self, units: Any, size: int, start: Position, training: bool) -> Iterator[Step]:
        if self.order.is_custom:
            units = _numbered(units if self.samples_batches else [[key] for key in units])
            units = units if training else _each_once(units, in_key_order=not self.makes_batches)
        elif not training:
            units = np.sort(units)
        steps = len(units) // size if self.drop_last and training else math.ceil(len(units) / size)
        for step in range(start.step, steps):
            taken = units[step * size : (step + 1) * size]
            batches = taken if self.order.is_custom else [[(index, index)] for index in taken.tolist()]
            items = list(itertools.chain(*batches))
            if self.lengths is not None and training:
                lengths = self.lengths[[key for _, key in items]].astype(np.int64)
                items = [items[at] for at in np.argsort(-lengths, kind="stable")]
            after = Position(start.epoch, step + 1) if step + 1 < steps else Position(start.epoch + 1)
            yield Step(start.epoch, items, after, [len(each) for each in batches] if self.makes_batches else None)

    def _stream_epoch(self, seed: int, size: int, start: Position, training: bool) -> Iterator[Step]:
        records = iter(self.dataset.records(seed, start.epoch, start.cursor))
        least = size if self.drop_last and training else 1
        taken, cursor = _take(records, size)
        step = start.step
        while len(taken) >= least:
            following, next_cursor = _take(records, size)
            more = len(following) >= least
            after = Position(start.epoch, step + 1, cursor) if more else Position(start.epoch + 1)
            items = list(enumerate(taken, step * size))
            yield Step(start.epoch, items, after, [1] * len(items) if self.makes_batches else None)
            taken, cursor, step = following, next_cursor, step + 1

    def _usual_batch_size(self) -> int:
        """A batch sampler's largest batch, or the size of the first item."""
        if self.samples_batches:
            return max(map(len, self.order.first_epoch(0)), default=1)
        with borrowed_globals(torch.device("cpu")):
            step = next(self.steps(0, 1, Position(), training=False), None)
            return examples_in(patiently(lambda: self.collate(self.dataset[step.items[0][1]]))) if step else 1


def _take(records: Iterator[tuple[Any, Any]], count: int) -> tuple[list[Any], Any]:
    """With the last one's cursor. Keeping every cursor would have Python's garbage collector walk them all."""
    taken, last = [], None
    for cursor, record in itertools.islice(records, count):
        taken.append(record)
        last = cursor
    return taken, last


def examples_in(batch: Any) -> int:
    """The length of a ready-made batch's first tensor, or 1 if it has none."""
    pending = [batch]
    while pending:
        part = pending.pop(0)
        if isinstance(part, torch.Tensor | np.ndarray) and part.ndim:
            return len(part)
        if isinstance(part, Mapping | list | tuple):
            pending += part.values() if isinstance(part, Mapping) else part
    return 1


def _unsharded(sampler: Any) -> Any:
    return _unsharded(sampler.batch_sampler) if isinstance(sampler, BatchSamplerShard) else sampler


def _number(key: Any) -> int:
    return key if isinstance(key, int) else derive_seed(repr(key))


def _numbered(batches: list[list[Any]]) -> list[list[Item]]:
    """An example that an epoch repeats gets another number each time, and so another augmentation."""
    seen: Counter[int] = Counter()

    def item(key: Any) -> Item:
        number = _number(key)
        seen[number] += 1
        return number if seen[number] == 1 else derive_seed(number, "repeat", seen[number]), key

    return [[item(key) for key in batch] for batch in batches]


def _each_once(batches: list[list[Item]], in_key_order: bool) -> list[list[Item]]:
    firsts = ([(number, key) for number, key in batch if number == _number(key)] for batch in batches)
    kept = [batch for batch in firsts if batch]
    return sorted(kept, key=lambda batch: batch[0][0]) if in_key_order else kept


def micro_batches(
    step: Step, processes: int, rank: int, size: int, bitwise: bool = False, keeps_size: bool = False
) -> tuple[list[list[Item]], range | None]:
    """One process's part of a step. Every process gets the same number of micro-batches, so some may be empty.

    Under `bitwise` the micro-batches are those of a single process, and each takes a run of them, at the places given.
    With `keeps_size` they are also those of a single process, and the processes take them in turn.
    """
    if step.batch_sizes is None and not (bitwise or keeps_size):
        return cut(step.items, processes, rank, size), None
    bounds = itertools.pairwise([0, *itertools.accumulate(step.batch_sizes or [len(step.items)])])
    batches = [step.items[start:end] for start, end in bounds]
    pieces = [piece for each in batches for piece in (_chunks(each, size) if keeps_size else cut(each, 1, 0, size))]
    if bitwise:
        first, end = (math.ceil(len(pieces) * each / processes) for each in (rank, rank + 1))
        return pieces[first:end] or [[]], range(first, end)
    pieces += [[] for _ in range(-len(pieces) % processes)]
    return pieces[rank::processes], None


def cut(items: Sequence[Item], processes: int, rank: int, micro_batch_size: int) -> list[list[Item]]:
    pieces = math.ceil(math.ceil(len(items) / processes) / micro_batch_size)
    # Taking every n-th example gives each process as many long ones as the next.
    share = items[rank::processes]
    bounds = [math.ceil(len(share) * piece / pieces) for piece in range(pieces + 1)]
    return [list(share[start:end]) for start, end in itertools.pairwise(bounds)]


def _chunks(items: list[Item], size: int) -> list[list[Item]]:
    """As a DataLoader of that batch size would make them, but with no last one of a single example, for BatchNorm."""
    chunks = [items[start : start + size] for start in range(0, len(items), size)]
    if len(chunks) > 1 and len(chunks[-1]) == 1 and size > 2:
        chunks[-1].insert(0, chunks[-2].pop())
    return chunks


class IterableStream:
    """Any IterableDataset as a stream. It cannot seek, so resuming reads the epoch's earlier examples again."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.count = len(dataset) if isinstance(dataset, Sized) else None
        self.split = "train"
        self._begun: Iterator[tuple[int, Any]] | None = None

    def peek(self, seed: int, count: int) -> list[Any]:
        """The first examples. The first epoch goes on from them, since some streams hand out each only once."""
        self._begun, own = itertools.tee(self.records(seed, 0, None))
        return [example for _, example in itertools.islice(own, count)]

    def records(self, seed: int, epoch: int, cursor: int | None) -> Iterator[tuple[int, Any]]:
        begun, self._begun = self._begun, None
        records = begun if begun is not None and epoch == 0 else patient_items(partial(self._read, seed, epoch))
        return itertools.islice(records, cursor or 0, None)

    def _read(self, seed: int, epoch: int) -> Iterator[tuple[int, Any]]:
        if implements(self.dataset, SetsEpoch):
            self.dataset.set_epoch(epoch)
        generators = held_generators(self.dataset)

        def seed_example(number: int) -> None:
            seed_globals(seed, "stream", epoch, number)
            seed_held(generators, seed, "stream", self.split, epoch, number)

        seed_example(0)
        for number, example in enumerate(self.dataset, 1):
            yield number, example
            seed_example(number)

    def __getitem__(self, record: Any) -> Any:
        return record
