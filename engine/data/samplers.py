"""A user's sampler as a function of the seed and the epoch, for all processes together."""

import copy
import itertools
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import SeedableRandomSampler
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from samestep.engine.protocols import SetsEpoch, implements
from samestep.engine.randomness.seeding import borrowed_globals, derive_seed, seed_globals
from samestep.utils.errors import UserError

# A sampler without a length is taken to be endless after this many passes over the data.
_MOST_PASSES = 1000


class Order:
    """What the sampler yields in each epoch: keys, or lists of them."""

    def __init__(self, sampler: Any, dataset: Any, processes: int) -> None:
        self.sampler, self.dataset = _for_all_ranks(sampler, processes), dataset
        iterate = type(self.sampler).__iter__
        self.is_sequential = iterate is SequentialSampler.__iter__
        is_random = iterate in (RandomSampler.__iter__, SeedableRandomSampler.__iter__)
        self.is_permutation = is_random and not self.sampler.replacement and len(self.sampler) == len(dataset)
        self.is_custom = not (self.is_sequential or self.is_permutation)
        self.keeps_state = self.is_custom and self._keeps_state()

    def epochs(self, seed: int, start: int = 0) -> Iterator[Any]:
        """A sampler with a generator or a counter of its own is replayed from its first epoch."""
        sampler, first = (self._copy(), 0) if self.keeps_state else (self.sampler, start)
        drawn = (self._draw(sampler, seed, epoch) for epoch in itertools.count(first))
        return itertools.islice(drawn, start - first, None)

    def first_epoch(self, seed: int) -> Any:
        return next(self.epochs(seed))

    def _draw(self, sampler: Any, seed: int, epoch: int) -> Any:
        if self.is_sequential:
            return np.arange(len(sampler))
        if self.is_permutation:
            # NumPy has frozen RandomState's stream, so an upgrade cannot reorder a run that is under way.
            return np.random.RandomState(derive_seed(seed, "order", epoch) % 2**32).permutation(len(sampler))
        with borrowed_globals(torch.device("cpu")):
            seed_globals(seed, "order", epoch)
            for each in (sampler, getattr(sampler, "sampler", None)):
                if isinstance(generator := getattr(each, "generator", None), torch.Generator):
                    generator.manual_seed(derive_seed(seed, "order", epoch))
                if implements(each, SetsEpoch):
                    each.set_epoch(epoch)
            limit = None if isinstance(sampler, Sized) else _MOST_PASSES * len(self.dataset)
            keys = [_plain(key) for key in itertools.islice(sampler, limit)]
        if len(keys) == limit:
            raise UserError(f"{type(sampler).__name__} never ends. Make it yield one epoch; the engine repeats it.")
        return keys

    def _copy(self) -> Any:
        return copy.deepcopy(self.sampler, {id(self.dataset): self.dataset})

    def _keeps_state(self) -> bool:
        try:
            probe = self._copy()
        except (TypeError, RuntimeError):  # it holds a lock or a file
            return False
        return bool(self._draw(probe, 0, 0) != self._draw(probe, 0, 0))


def _plain(key: Any) -> Any:
    """Also a copy: a batch sampler may yield the same list again with other contents."""
    if isinstance(key, torch.Tensor | np.ndarray | np.generic):
        return key.tolist()
    return [_plain(each) for each in key] if isinstance(key, list | range) else key


def _for_all_ranks(sampler: Any, processes: int) -> Any:
    """The engine shards each step itself, so a DistributedSampler must give all of the data, unpadded."""
    inner = getattr(sampler, "sampler", None)
    if inner is not None and (unsharded := _for_all_ranks(inner, processes)) is not inner:
        sampler = copy.copy(sampler)
        sampler.sampler = unsharded
    elif type(sampler).__iter__ is DistributedSampler.__iter__ and sampler.num_replicas == processes > 1:
        sampler = copy.copy(sampler)
        sampler.num_replicas, sampler.rank = 1, 0
        sampler.num_samples = sampler.total_size = len(sampler.dataset)
    return sampler
