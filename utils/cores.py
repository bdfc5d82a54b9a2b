"""How many CPU cores there are for loading data, and a map that uses them."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
_MOST_WORKERS = 16
# On a CPU the model's own threads use every core, so only a large machine can spare some.
_CORES_FOR_A_CPU_WORKER = 8
_thread = threading.local()  # in those of `map_ahead`, `abandoned` is set once nobody wants their results


def usable_cores(physical: bool = False) -> int:
    """Those that a scheduler has bound this process to, within a container's quota."""
    from joblib import cpu_count

    return int(cpu_count(only_physical_cores=physical))


def cores_of_rank() -> int:
    return max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def choose_workers(asked: int | None, device_type: str, loads_slowly: bool = False) -> int:
    """What --num_workers means. Without it: beside an accelerator, all of this rank's cores but its own one."""
    if asked is not None:
        return asked
    cores = cores_of_rank()
    if device_type != "cpu":
        workers = cores - 1
    elif loads_slowly and cores > 1:
        workers = cores  # the model's threads sleep while they wait for these
    else:
        workers = cores // _CORES_FOR_A_CPU_WORKER
    return min(workers, _MOST_WORKERS)


def map_ahead(function: Callable[[T], R], items: Iterable[T], threads: int, ahead: int) -> Iterator[R]:
    """`map`, with threads that work up to `ahead` items ahead of the reader. Pillow and sockets release the GIL."""
    if not threads:
        yield from map(function, items)
        return
    abandoned, pending = threading.Event(), deque[Future[R]]()
    pool = ThreadPoolExecutor(threads, initializer=lambda: setattr(_thread, "abandoned", abandoned))
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > max(ahead, threads):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        abandoned.set()
        pool.shutdown(cancel_futures=True)


def pause(seconds: float) -> None:
    """`time.sleep`, which ends a thread of `map_ahead` at once after Ctrl-C or another item's error."""
    if getattr(_thread, "abandoned", threading.Event()).wait(seconds):
        raise CancelledError
