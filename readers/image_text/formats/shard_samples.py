"""Gathers a shard's members into samples. They are adjacent by the format's rule, which plain `tar` breaks."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from samestep.readers.images.files import ImageRef
from samestep.utils.errors import UserError

IMAGE = "image"
_MAX_WAITING_BYTES = 1 << 30
_PROOF_OF_ORDER = 16  # samples in a row whose members are adjacent, which does not happen by chance

# The members of one sample by field: "image" is an ImageRef, a text is its bytes, and a fault is its reason.
Sample = dict[str, Any]


class SampleGatherer:
    """In a sorted shard, a sample waits for a few more. In any other it may get members up to the end, and waits."""

    def __init__(self, shard: object) -> None:
        self.last: str | None = None  # the key of the latest member
        self._shard, self._held, self._is_sorted = shard, 0, True
        self._halves: dict[str, Sample] = {}
        self._whole: dict[str, Sample] = {}  # with an image and something else
        self._queue: deque[tuple[str, Sample]] = deque()  # the same in their order, where a key may come again

    def add(self, key: str, field: str, value: Any) -> Iterator[tuple[str, Sample]]:
        if key != self.last:
            self._close_last()
            if field in self._whole.get(key, ()):  # shards that were joined may use a key twice
                del self._whole[key]
            self._is_sorted &= key not in self._halves and key not in self._whole
        sample, self.last = self._whole.get(key) or self._halves.setdefault(key, {}), key
        self._held -= _bytes_held(sample)
        sample[field] = f"has more than one {field}" if field in sample else value
        self._held += _bytes_held(sample)
        while self._queue and (
            self._held > _MAX_WAITING_BYTES or (self._is_sorted and len(self._queue) > _PROOF_OF_ORDER)
        ):
            first, whole = self._queue.popleft()
            if self._whole.get(first) is whole:
                del self._whole[first]
            self._held -= _bytes_held(whole)
            yield first, whole
        if self._held > _MAX_WAITING_BYTES:
            raise UserError(f"{self._shard} keeps images far from their captions. Pack it with: tar --sort=name")

    def rest(self) -> list[tuple[str, Sample]]:
        return [*self._queue, *self._halves.items()]

    def _close_last(self) -> None:
        if self.last is not None and IMAGE in (sample := self._halves.get(self.last, {})) and len(sample) > 1:
            self._whole[self.last] = self._halves.pop(self.last)
            self._queue.append((self.last, sample))


def _bytes_held(sample: Sample) -> int:
    values = (value.data if isinstance(value, ImageRef) else value for value in sample.values())
    return sum(len(value) for value in values if value)
