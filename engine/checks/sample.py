"""A few examples, which can be collated as one batch or in pieces."""

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.utils.data import ConcatDataset

from samestep.engine import internals
from samestep.engine.data.loading import StepBatch, StepReader
from samestep.engine.data.order import Item, IterableStream, LoaderSpec, Position, examples_in
from samestep.engine.data.transfer import to_device
from samestep.engine.digests import tensors_digest
from samestep.engine.memory.no_trace import Attributes
from samestep.engine.randomness.generators import seed_held
from samestep.engine.randomness.noise import keyed_collation
from samestep.engine.randomness.seeding import borrowed_globals, seed_globals
from samestep.utils.outages import Outage, patiently

_CANDIDATES, _SPAN = 24, 4096  # so many examples are read, from among the first so many
_ATTEMPTS = 6
Path = list[str | int]


def tensors_in(batch: Any, path: Sequence[str | int] = ()) -> Iterator[tuple[Path, Tensor]]:
    """Each with the keys that lead to it."""
    if isinstance(batch, Tensor):
        yield list(path), batch
    elif isinstance(batch, Mapping | list | tuple):
        for key, part in batch.items() if isinstance(batch, Mapping) else enumerate(batch):
            yield from tensors_in(part, [*path, key])


@dataclass
class Sample:
    reader: StepReader
    examples: list[Any]
    device: torch.device
    size: int
    collate_is_random: bool = False  # in a way that cannot be keyed by example
    keys_collate: bool = False
    order: Sequence[int] = ()  # if given, the sample is these of its examples, which may repeat

    @classmethod
    def of(cls, source: LoaderSpec, seed: int, most: int, device: torch.device, number: int = 0) -> "Sample":
        """Examples that differ as much as possible in their lengths and masks, so that a wrong weight shows.

        Another `number` gives other examples, if there are enough.
        """
        reader = StepReader(source, seed, 1, 0, most)
        with borrowed_globals(device), _unchanged(source.dataset, source.collate):
            candidates = _candidates(source, seed, max(most, _CANDIDATES), number)
            examples = [example for _, example in reader.read(candidates, 0, [])]
            if source.items_are_batches:
                ready = cls(reader, examples, device, 0)
                return cls(reader, examples, device, min(most, examples_in(ready.collated(examples))))
            sample = cls(reader, examples, device, min(most, len(examples)))
            examples.sort(key=sample.extent)
            sample.examples = [
                examples[at] for at in np.linspace(0, len(examples) - 1, sample.size).round().astype(int)
            ]
            if sample.varies():
                sample.keys_collate = True
                sample.collate_is_random = sample.varies()
                sample.keys_collate = not sample.collate_is_random
        return sample

    def varies(self) -> bool:
        return len({_digest(self.collated(self.examples, attempt)) for attempt in range(_ATTEMPTS)}) > 1

    def cut(self, sizes: Sequence[int]) -> StepBatch:
        """Made anew at each call, since a model may change its batch."""
        bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
        numbers = [list(range(start, stop)) for start, stop in bounds]
        pieces = [[self.order[at] if self.order else at for at in piece] for piece in numbers]
        with borrowed_globals(self.device), _unchanged(self.reader.collate):
            if self.collate_is_random or self.reader.items_are_batches:
                whole = self.collated(self.examples)
                batches = [_rows(whole, rows, examples_in(whole)) for rows in pieces]
            else:
                chosen = ([self.examples[at] for at in rows] for rows in pieces)
                batches = [self.collated(each, first=piece[0]) for each, piece in zip(chosen, numbers, strict=True)]
        on_device = to_device(batches, self.device)
        return StepBatch(0, Position(), sum(sizes), batches, numbers, keys=numbers, on_device=on_device)

    def collated(self, examples: list[Any], attempt: int = 0, first: int = 0) -> Any:
        """`first` is the place of the first of `examples` in the sample."""
        seed_globals(self.reader.seed, "check", attempt)
        seed_held(self.reader.generators, self.reader.seed, "check", attempt)
        copies = internals.map_tensors(torch.clone, examples)
        keys = list(range(first, first + len(examples)))
        with keyed_collation(keys, self.reader.seed, attempt) if self.keys_collate else nullcontext():
            return patiently(lambda: self.reader.collate(copies[0] if self.reader.items_are_batches else copies))

    def extent(self, example: Any) -> list[int]:
        """The things that a loss is usually a mean over."""
        try:
            tensors = [tensor for _, tensor in tensors_in(self.collated([example])) if tensor.layout == torch.strided]
        except Outage:
            raise
        except Exception:  # some collate functions need two examples
            return []
        return [int(count) for each in tensors for count in _counts(each)]


@contextmanager
def _unchanged(*owners: Any) -> Iterator[None]:
    """A data set may count or log its reads. A stream keeps what it has read for the first epoch."""
    pending, states = [each for each in owners if not isinstance(each, IterableStream)], []
    while pending:
        if hasattr(owner := pending.pop(), "__dict__"):
            states.append(Attributes(owner))
            inner = [vars(owner).get("dataset"), *(owner.datasets if isinstance(owner, ConcatDataset) else ())]
            pending += [each for each in inner if each is not owner]
    try:
        yield
    finally:
        for state in states:
            state.restore()


def _counts(tensor: Tensor) -> list[Any]:
    is_real = tensor.is_floating_point()
    return [tensor.numel(), tensor.count_nonzero(), tensor.isnan().sum() if is_real else (tensor.long() < 0).sum()]


def _candidates(source: LoaderSpec, seed: int, count: int, number: int) -> list[Item]:
    count = 1 if source.items_are_batches else count
    if isinstance(source.dataset, IterableStream):
        return list(enumerate(source.dataset.peek(seed, (number + 1) * count)))[-count:]
    span = (number + 1) * count if source.is_stream else _SPAN
    step = next(source.steps(seed, span, Position(), training=False), None)
    items = step.items if step else []
    if number:
        return random.Random(number).sample(items, min(count, len(items)))
    return items[:: max(1, len(items) // count)][:count]


def _digest(batch: Any) -> str:
    return tensors_digest(tensor for _, tensor in tensors_in(batch))


def _rows(batch: Any, rows: list[int], size: int) -> Any:
    def sliced(tensor: Tensor) -> Tensor:
        if tensor.ndim and len(tensor) != size:
            raise ValueError("the batch's tensors do not all have a row for each example")
        return tensor[rows] if tensor.ndim else tensor

    return recursively_apply(sliced, batch)
