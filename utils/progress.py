"""How far a long command has come: a bar on a terminal, and in a log a line now and then."""

import sys
import time
from types import TracebackType
from typing import Self

from tqdm import tqdm

from samestep.utils.text.terminal import say

_FIRST_LINE_SECONDS, _LINE_SECONDS = 5, 30


class Progress:
    def __init__(self, doing: str, total: int, unit: str) -> None:
        self._doing, self._total, self._unit = doing, total, unit
        self._bar = tqdm(None, doing, total, False, unit=f" {unit}", delay=2, disable=None)
        self._began = time.monotonic()
        self._next_line = self._began + _FIRST_LINE_SECONDS
        self.done = self.reused = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self._bar.close()

    def skip(self, count: int) -> None:
        """Work that an earlier run did, which says nothing of the speed."""
        self.reused += count
        self.done += count
        self._bar.n += count
        if not self._bar.disable:
            self._bar.last_print_n += count

    def advance(self, count: int) -> None:
        self.done += count
        self._bar.update(count)
        if self._bar.disable and count and (now := time.monotonic()) >= self._next_line:
            self._next_line = now + _LINE_SECONDS
            speed = (self.done - self.reused) / (now - self._began)
            left = tqdm.format_interval(max(0, self._total - self.done) / speed)
            share = f"{self.done:,} of {self._total:,} {self._unit} ({self.done / self._total:.0%})"
            say(f"{self._doing}: {share}, {speed:,.1f} a second, {left} left", file=sys.stderr, flush=True)
