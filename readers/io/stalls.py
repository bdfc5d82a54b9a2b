"""A limit on waiting for a request, whatever the library behind it does with its own timeouts and retries."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from samestep.utils.cores import pause
from samestep.utils.outages import retry_seconds

T = TypeVar("T")
_LEAST_SECONDS, _GLANCE = 2.0, 0.1
# A library shows progress only a chunk at a time, so a request for many bytes may be silent for longer.
_LARGEST_CHUNK, _SLOWEST_BYTES_A_SECOND = 8 << 20, 256 << 10


def silent_seconds() -> float:
    """How long a server may send nothing. Half of the time, so that one lost connection is tried again."""
    return max(retry_seconds() / 2, _LEAST_SECONDS)


def unless_stalled(request: Callable[[], T], size: int = 0, progress: Callable[[], int] = int) -> T:
    """Raises TimeoutError if a request for `size` bytes neither ends nor makes `progress`.

    It runs in a thread that nothing waits for, so neither it nor Ctrl-C depends on the server.
    """
    outcome = Future[T]()

    def run() -> None:
        try:
            outcome.set_result(request())
        except BaseException as error:
            outcome.set_exception(error)

    allowed = silent_seconds() + min(size, _LARGEST_CHUNK) / _SLOWEST_BYTES_A_SECOND
    done, deadline = progress(), time.monotonic() + allowed
    threading.Thread(target=run, daemon=True).start()
    while not wait([outcome], _GLANCE).done:
        pause(0)
        if (now := progress()) != done:
            done, deadline = now, time.monotonic() + allowed
        elif time.monotonic() > deadline:
            raise TimeoutError
    return outcome.result()
