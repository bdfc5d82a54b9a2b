"""SIGTERM, Ctrl-C and data that cannot be read become a request to stop at the next step."""

import os
import re
import shlex
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NoReturn, TypeVar

from samestep.engine.distributed.collectives import all_gather_objects
from samestep.engine.distributed.launch import launcher_command
from samestep.utils.errors import RunError
from samestep.utils.logger import Logger

T = TypeVar("T")


class Interrupted(RunError):
    """Cuts an evaluation short, or the loading of a step. The run does that again when it continues."""


class _CutShort(BaseException):
    """Raised into whatever is loading. Like KeyboardInterrupt, it passes the handlers that make bad examples."""


@dataclass
class StopRequest:
    processes: int = 1
    signal: int = 0
    since: float = 0.0
    failure: Exception | None = None  # of this process's loading of the next step
    loading: int | None = None  # this process's id while it waits for data. A worker forked meanwhile has another
    is_announced: bool = False

    @property
    def is_made(self) -> bool:
        return bool(self.signal or self.failure)

    def note(self, number: int, frame: object) -> None:
        # A launcher repeats the terminal's signal at once; a second Ctrl-C after a pause is the user insisting.
        if self.signal and number == signal.SIGINT and time.monotonic() > self.since + 2:
            raise KeyboardInterrupt
        if not self.signal:
            self.signal, self.since = number, time.monotonic()
        if self.loading == os.getpid():
            self.loading = None
            raise _CutShort

    def check(self) -> None:
        """Only a lone process can drop an evaluation without asking the others."""
        if self.signal and self.processes == 1:
            raise Interrupted

    def say_how_to_continue(self, logger: Logger, step: int) -> None:
        if not self.is_announced:
            self.is_announced = True
            logger.log_messages(f"Stopped at step {step} and saved. To continue, run:\n  {command_to_continue()}")

    def leave(self, logger: Logger, step: int) -> NoReturn:
        self.say_how_to_continue(logger, step)
        for failure in filter(None, all_gather_objects(logger.accelerator, self.failure)):
            if not isinstance(failure, Interrupted):
                raise failure
        raise SystemExit(128 + max(all_gather_objects(logger.accelerator, self.signal)))


_request: ContextVar[StopRequest | None] = ContextVar("request", default=None)


@contextmanager
def catching_signals(processes: int = 1) -> Iterator[StopRequest]:
    request = StopRequest(processes)
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, request.note) for number in numbers}
    token = _request.set(request)
    try:
        yield request
    finally:
        _request.reset(token)
        for number, handler in before.items():
            signal.signal(number, handler)


def unless_stopped(load: Callable[[], T]) -> T | Interrupted:
    """Data that never comes must not keep a run from stopping. Nothing that `load` was using can go on afterwards."""
    request = _request.get()
    if request is None:
        return load()
    with suppress(_CutShort):
        try:
            request.loading = os.getpid()
            if not request.signal:
                loaded = load()
                if not request.signal:  # or a data set may have caught the exception, and gone on with something else
                    return loaded
        finally:
            request.loading = None
    return Interrupted("Interrupted.")


def command_to_continue() -> str:
    """The command that started this run, less a `--start_epoch` that would rewind it again."""
    return re.sub(r" --start[_-]epoch[ =]\d+", "", shlex.join(launcher_command() or sys.orig_argv))
