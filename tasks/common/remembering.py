"""Keeping in memory what each epoch would decode or tokenize again."""

from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

from torch.utils.data import get_worker_info

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


class Remembered(Generic[T]):
    """The first values up to `room` bytes, and the latest. In shuffled epochs, evicting any would gain nothing.

    Loader workers keep only the latest: each would hold its own copy, and they are there to hide this work anyway.
    """

    def __init__(self, room: int, size: Callable[[T], int]) -> None:
        self.room, self.size = room, size
        self._values: dict[Hashable, T] = {}
        self._latest: dict[Hashable, T] = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        for values in (self._values, self._latest):
            if key in values:
                return values[key]
        self._keep({key: (value := make())})
        return value

    def get_all(self, keys: Sequence[K], make: Callable[[list[K]], Sequence[T]]) -> list[T]:
        """`make` is given all missing keys at once."""
        if missing := [key for key in keys if key not in self._values]:
            self._keep(dict(zip(missing, make(missing), strict=True)))
        return [self._values[key] if key in self._values else self._latest[key] for key in keys]

    def _keep(self, new: dict[Hashable, T]) -> None:
        self._latest = new
        if get_worker_info() is None:
            for key, value in new.items():
                if (size := self.size(value)) <= self.room:
                    self._values[key], self.room = value, self.room - size
