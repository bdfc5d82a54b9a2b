"""`--data_weights`: epochs that draw from several sources in given proportions."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Sampler


class Mixture(Sampler[int]):
    """An epoch has as many examples as the sources together. None comes again before all of its source have come."""

    def __init__(self, sources: NDArray[np.integer], weights: Sequence[float]) -> None:
        """`sources` has each example's number among the `weights`."""
        self.members = [np.flatnonzero(sources == number) for number in range(len(weights))]
        ends = np.round(np.cumsum(weights) / np.sum(weights) * len(sources)).astype(int)
        self.counts: list[int] = np.diff(ends, prepend=0).tolist()

    def __len__(self) -> int:
        return sum(self.counts)

    def __iter__(self) -> Iterator[int]:
        """The engine seeds NumPy's generator by the epoch."""
        drawn = [
            np.resize(np.random.permutation(own), count) for own, count in zip(self.members, self.counts, strict=True)
        ]
        return map(int, np.random.permutation(np.concatenate(drawn)))
