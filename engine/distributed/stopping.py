"""SIGTERM, Ctrl-C and data that cannot be read become a request to stop at the next step."""

import re
import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

from samestep.engine.distributed.collectives import all_gather_objects
from samestep.engine.distributed.launch import launcher_command
from samestep.utils.logger import Logger


class Interrupted(Exception):
    """Cuts an evaluation short. The run does it again when it continues."""


@dataclass
class StopRequest:
    processes: int = 1
    signal: int = 0
    since: float = 0.0
    failure: Exception | None = None  # of this process's loading of the next step

    @property
    def is_made(self) -> bool:
        return bool(self.signal or self.failure)

    def note(self, number: int, frame: object) -> None:
        # A launcher repeats the terminal's signal at once; a second Ctrl-C after a pause is the user insisting.
        if self.signal and number == signal.SIGINT and time.monotonic() > self.since + 2:
            raise KeyboardInterrupt
        if not self.signal:
            self.signal, self.since = number, time.monotonic()

    def check(self) -> None:
        """Only a lone process can drop an evaluation without asking the others."""
        if self.signal and self.processes == 1:
            raise Interrupted

    def leave(self, logger: Logger, step: int) -> NoReturn:
        logger.log_messages(f"Stopped at step {step} and saved. To continue, run:\n  {command_to_continue()}")
        for failure in filter(None, all_gather_objects(logger.accelerator, self.failure)):
            raise failure
        raise SystemExit(128 + max(all_gather_objects(logger.accelerator, self.signal)))


@contextmanager
def catching_signals(processes: int = 1) -> Iterator[StopRequest]:
    request = StopRequest(processes)
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, request.note) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def command_to_continue() -> str:
    """The command that started this run, less a `--start_epoch` that would rewind it again."""
    return re.sub(r" --start[_-]epoch[ =]\d+", "", shlex.join(launcher_command() or sys.orig_argv))
