"""An input that should be readable and is not: it is waited for, and then stops the command.

It never becomes a BadExample. The data is not at fault, and leaving it out would change the run.
"""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar

from samestep.utils.cores import pause
from samestep.utils.errors import RunError, UserError
from samestep.utils.text.terminal import say

T = TypeVar("T")
_RETRY_SECONDS, _FIRST_PAUSE, _LONGEST_PAUSE = 30.0, 0.25, 4.0
_QUIET_SECONDS = 3.0  # most faults pass sooner, and are not worth a line
_END: Any = object()
_quiet_until = 0.0


class Unavailable(Exception):
    """One attempt has failed, and another may not."""

    def __init__(self, what: str, cause: str) -> None:
        super().__init__(what, cause)
        self.what, self.cause = what, cause


class Outage(RunError):
    """All attempts have failed."""


def retry_seconds() -> float:
    seconds = os.environ.get("SAMESTEP_RETRY_SECONDS") or str(_RETRY_SECONDS)
    if not re.fullmatch(r"\d+(\.\d*)?", seconds):
        raise UserError(f"SAMESTEP_RETRY_SECONDS must be a number of seconds, not '{seconds}'.")
    return float(seconds)


def patiently(
    action: Callable[[], T], what: object = "The data", passing: tuple[type[Exception], ...] = (OSError,)
) -> T:
    """Tries `action` again while it raises `Unavailable` or one of the `passing` errors."""
    start, passing = time.monotonic(), (Unavailable, *passing)
    try:
        return action()  # outside tenacity, which would take longer than reading a small example
    except passing as error:
        failure = _described(error, what)
    return _again(action, what, passing, failure, start)


def _again(
    action: Callable[[], T], what: object, passing: tuple[type[Exception], ...], failure: Unavailable, start: float
) -> T:
    from tenacity import RetryError, Retrying, retry_if_exception_type, wait_exponential

    patience = retry_seconds()
    growing = wait_exponential(_FIRST_PAUSE, max=_LONGEST_PAUSE)

    def left() -> float:
        return max(0, start + patience - time.monotonic())

    def attempt() -> T:
        nonlocal failure
        _say_why(failure, patience - left(), patience)
        try:
            return action()
        except passing as error:
            failure = _described(error, what)
        raise failure

    retrying = Retrying(
        retry=retry_if_exception_type(Unavailable),
        stop=lambda state: not left(),
        wait=lambda state: min(growing(state), left()),
        sleep=pause,
    )
    # A download that has used up the time before it failed still deserves another attempt.
    with suppress(RetryError):
        if patience:
            return retrying(attempt)
    raise Outage(
        f"{failure.what} could not be read in {patience:g} seconds of retries ({failure.cause}). Run the same command "
        "again when it is back as it was; SAMESTEP_RETRY_SECONDS sets how long to keep trying."
    ) from None


def patient_items(begin: Callable[[], Iterator[T]], what: object = "The data") -> Iterator[T]:
    """`patiently` for an iterator. After a failure it is begun again, and what it has already given is passed over."""
    items: Iterator[T] | None = None
    taken = 0

    def advance() -> T:
        nonlocal items
        current, items = items, None
        if current is None:
            current = begin()
            if taken and next(islice(current, taken - 1, None), _END) is _END:
                raise Unavailable(str(what), f"it now ends before the {taken:,} examples that it gave")
        item, items = next(current, _END), current
        return item

    while (item := patiently(advance, what)) is not _END:
        taken += 1
        yield item


def _described(error: Exception, what: object) -> Unavailable:
    if isinstance(error, Unavailable):
        return error
    return Unavailable(str(what), f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")


def _say_why(failure: Unavailable, waited: float, patience: float) -> None:
    """Once, however many threads are waiting."""
    global _quiet_until
    if _QUIET_SECONDS < waited < patience - _QUIET_SECONDS and time.monotonic() > _quiet_until:
        _quiet_until = time.monotonic() + patience
        problem = f"{failure.what} cannot be read now ({failure.cause})"
        say(f"warning: {problem}. Trying for up to {patience:g} seconds.", file=sys.stderr)
