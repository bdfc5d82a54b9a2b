"""Which examples make up each step, and how a step is cut into micro-batches."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import BatchSamplerShard, IterableDatasetShard
from torch.utils.data import BatchSampler, IterableDataset, RandomSampler, SequentialSampler, default_collate

from samestep.engine.data.seeding import derive_seed, seed_globals

# An example's number, which seeds its augmentation, and the key that the dataset is asked for.
Item = tuple[int, Any]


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


class Source:
    """What a DataLoader, prepared or not, says about its data. The engine does the batching itself."""

    def __init__(self, loader: Any) -> None:
        dataset = loader.dataset
        batches = loader.batch_sampler
        while isinstance(batches, BatchSamplerShard):
            batches = batches.batch_sampler
        sharded = isinstance(dataset, IterableDatasetShard)
        self.dataset: Any = dataset.dataset if sharded else dataset
        if isinstance(self.dataset, IterableDataset) and not hasattr(self.dataset, "records"):
            self.dataset = _IterableStream(self.dataset)
        self.batch_size: int | None = getattr(batches, "batch_size", None)
        self.drop_last: bool = getattr(batches, "drop_last", False)
        self.sampler: Any = batches.sampler if type(batches) is BatchSampler else batches or loader.sampler
        self.yields_batches = batches is not None and type(batches) is not BatchSampler
        self.collate = default_collate if batches is None else loader.collate_fn
        self.num_workers: int = loader.num_workers
        self.worker_init_fn = loader.worker_init_fn
        self.is_stream = hasattr(self.dataset, "records") and callable(self.dataset.records)
        lengths = getattr(self.dataset, "lengths", None)
        self.lengths = None if lengths is None or self.is_stream else np.asarray(lengths)

    def count(self, seed: int) -> int | None:
        """Examples in an epoch. A stream may not know."""
        if self.is_stream:
            return getattr(self.dataset, "count", None)
        return len(self._order(seed, 0)) if self.yields_batches else len(self.sampler)

    def steps_per_epoch(self, seed: int, batch_size: int) -> int | None:
        count = self.count(seed)
        return None if count is None else count // batch_size if self.drop_last else math.ceil(count / batch_size)

    def steps(self, seed: int, batch_size: int, start: Position, training: bool) -> Iterator[Step]:
        """Training goes on for ever. Evaluation is one pass, in the dataset's order, that drops nothing."""
        while True:
            epoch = (self._stream_epoch if self.is_stream else self._epoch)(seed, batch_size, start, training)
            first = next(epoch, None)
            if first is not None:
                yield first
                yield from epoch
            if not training or (first is None and start.step == 0):
                return
            start = Position(start.epoch + 1)

    def _epoch(self, seed: int, size: int, start: Position, training: bool) -> Iterator[Step]:
        order = self._order(seed, start.epoch) if training else self._evaluation_order(seed)
        steps = len(order) // size if self.drop_last and training else math.ceil(len(order) / size)
        for step in range(start.step, steps):
            indices = order[step * size : (step + 1) * size]
            if self.lengths is not None and training:
                indices = indices[np.argsort(-self.lengths[indices].astype(np.int64), kind="stable")]
            after = Position(start.epoch, step + 1) if step + 1 < steps else Position(start.epoch + 1)
            yield Step(start.epoch, [(index, index) for index in indices.tolist()], after)

    def _stream_epoch(self, seed: int, size: int, start: Position, training: bool) -> Iterator[Step]:
        records = iter(self.dataset.records(seed, start.epoch, start.cursor))
        least = size if self.drop_last and training else 1
        taken = list(itertools.islice(records, size))
        step = start.step
        while len(taken) >= least:
            following = list(itertools.islice(records, size))
            more = len(following) >= least
            after = Position(start.epoch, step + 1, taken[-1][0]) if more else Position(start.epoch + 1)
            yield Step(start.epoch, [(step * size + i, record) for i, (_, record) in enumerate(taken)], after)
            taken, step = following, step + 1

    def _order(self, seed: int, epoch: int) -> np.ndarray:
        sampler = self.sampler
        if isinstance(sampler, SequentialSampler):
            return np.arange(len(sampler))
        if isinstance(sampler, RandomSampler) and not sampler.replacement and len(sampler) == len(self.dataset):
            # NumPy has frozen RandomState's stream, so an upgrade cannot reorder a run that is under way.
            return np.random.RandomState(derive_seed(seed, "order", epoch) % 2**32).permutation(len(sampler))
        seed_globals(seed, "order", epoch)
        if isinstance(getattr(sampler, "generator", None), torch.Generator):
            sampler.generator.manual_seed(derive_seed(seed, "order", epoch))
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
        return np.fromiter(itertools.chain.from_iterable(sampler) if self.yields_batches else sampler, np.int64)

    def _evaluation_order(self, seed: int) -> np.ndarray:
        return np.unique(self._order(seed, 0))


def cut(items: Sequence[Item], processes: int, rank: int, micro_batch_size: int) -> list[list[Item]]:
    """One process's micro-batches. Every process gets the same number of them, so some may be empty."""
    pieces = math.ceil(math.ceil(len(items) / processes) / micro_batch_size)
    # Dealing like cards gives each process as many long examples as the next.
    share = items[rank::processes]
    bounds = [math.ceil(len(share) * piece / pieces) for piece in range(pieces + 1)]
    return [list(share[start:end]) for start, end in itertools.pairwise(bounds)]


class _IterableStream:
    """Any IterableDataset as a stream. It cannot seek, so resuming reads the epoch's earlier examples again."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.count = len(dataset) if hasattr(dataset, "__len__") else None

    def records(self, seed: int, epoch: int, cursor: int | None) -> Iterator[tuple[int, Any]]:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        seed_globals(seed, "stream", epoch, 0)
        for number, example in enumerate(self.dataset, 1):
            if number > (cursor or 0):
                yield number, example
            seed_globals(seed, "stream", epoch, number)

    def __getitem__(self, record: Any) -> Any:
        return record
