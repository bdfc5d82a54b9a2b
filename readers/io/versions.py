"""Reading a local file only while it is the one that was listed, so that an outage is not taken for bad data."""

import errno
import os
from collections.abc import Callable
from typing import TypeVar

from samestep.utils.outages import Unavailable, patiently

T = TypeVar("T")
Name = str | bytes | os.PathLike[str]
# These speak of the disk, the network or this process, and not of the file.
_PASSING = {
    *(errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN),
    *(errno.ENETUNREACH, errno.ECONNABORTED, errno.ECONNRESET, errno.EAGAIN, errno.ENOMEM, errno.ENODEV),
    *(errno.ENFILE, errno.EMFILE),
}


def may_pass(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _PASSING


def version_of(path: Name) -> int:
    """It follows the size, the date and the permissions, and survives a rename. It is 0 without a file."""
    try:
        status = os.stat(path)  # noqa: PTH116 - a Path for each of millions of images triples the time
    except (OSError, ValueError):
        return 0
    return hash((status.st_size, status.st_mtime_ns, status.st_mode)) or 1


def check_version(path: Name, version: int) -> None:
    if version and (now := version_of(path)) != version:
        raise Unavailable(os.fsdecode(path), "it has changed since the command began" if now else "it has disappeared")


def read_version(path: Name, version: int, read: Callable[[], T]) -> T:
    """What `read` gives or raises at a time when the file has that version."""

    def attempt() -> T:
        check_version(path, version)
        try:
            return read()
        finally:
            check_version(path, version)

    return patiently(attempt, path)
