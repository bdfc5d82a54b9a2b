"""Loader workers that may be killed. A step is a function of its examples, so new workers can load it again."""

import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from itertools import islice
from multiprocessing.connection import wait
from typing import Any

from torch.utils.data import DataLoader, Sampler

from samestep.engine import internals
from samestep.utils.errors import RunError
from samestep.utils.text.terminal import say

_PREFETCHED = 2  # steps for each worker, as in torch
_MOST_DEATHS = 3  # without a step in between


class Feed(Sampler[Any]):
    def __init__(self, steps: Iterator[Any]) -> None:
        self.steps = steps

    def __iter__(self) -> Iterator[Any]:
        return self.steps


class _Died(BaseException):
    """Raised from a signal handler, so no handler for ordinary errors may catch it."""


class _Pool:
    def __init__(self, make_loader: Callable[[Feed], "DataLoader[Any]"], steps: deque[Any]) -> None:
        self.unsent = steps.copy()
        self.iterator, self.workers = internals.start_workers(make_loader(Feed(self._sent())))
        self._is_waiting = False

    def take(self) -> Any:
        """A worker may die halfway through a message, and only a signal ends the wait for the rest."""
        hears_signals = hasattr(signal, "SIGCHLD") and threading.current_thread() is threading.main_thread()
        before = signal.signal(signal.SIGCHLD, self._check) if hears_signals else None
        try:
            self._is_waiting = True
            self._check()
            return next(self.iterator)
        except (RuntimeError, OSError, EOFError):  # torch's, at the pipe or the shared memory of one that is dying
            self._is_waiting = False
            if wait([each.sentinel for each in self.workers], timeout=1):
                raise _Died from None
            raise
        finally:
            self._is_waiting = False
            if hears_signals:
                signal.signal(signal.SIGCHLD, before)

    def close(self, is_idle: bool) -> None:
        is_sound = all(each.is_alive() for each in self.workers)
        (internals.shut_down_workers if is_idle and is_sound else internals.kill_workers)(self.iterator)

    def cause_of_death(self) -> str:
        dead = next(each for each in self.workers if wait([each.sentinel], timeout=0) or not each.is_alive())
        dead.join()
        code = dead.exitcode or 0
        return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with status {code}"

    def _check(self, *_: object) -> None:
        if self._is_waiting and any(each.exitcode is not None for each in self.workers):
            self._is_waiting = False
            raise _Died

    def _sent(self) -> Iterator[Any]:
        while self.unsent:
            yield self.unsent.popleft()


def in_workers(
    make_loader: Callable[[int, Feed], "DataLoader[Any]"], steps: Iterator[Any], workers: int
) -> Generator[Any, None, None]:
    """Each step's result in order, or a RunError in its place if its workers keep dying."""
    # Steps are drawn here and not inside the DataLoader, where a worker's death could break into a stream.
    pending = deque(islice(steps, _PREFETCHED * workers + 1))
    workers = min(workers, len(pending))  # so that a short evaluation starts none that would have nothing to do
    pool, deaths = None, 0
    try:
        while pending:
            pool = pool or _Pool(lambda feed: make_loader(workers, feed), pending)
            try:
                result = pool.take()
            except _Died:
                cause, deaths = pool.cause_of_death(), deaths + 1
                pool.close(is_idle=False)
                pool = None
                if deaths == _MOST_DEATHS:
                    yield RunError(
                        f"A loader worker {cause}, {deaths} times in a row. If memory has run out, lower "
                        "--num_workers; with --num_workers 0 a crash shows itself. The same command then continues."
                    )
                    return
                if deaths == 1:
                    say(f"warning: a loader worker {cause}. New ones load its steps again.", file=sys.stderr)
                continue
            deaths = 0
            pending.popleft()
            yield result
            for step in islice(steps, 1):
                pending.append(step)
                pool.unsent.append(step)
    finally:
        if pool is not None:
            pool.close(is_idle=not pending)
