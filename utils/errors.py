"""The errors that end a command with one message and no traceback."""

import errno
from importlib import import_module
from typing import Any

from samestep.utils.redaction import redacted

# As the system, torch.save, safetensors, tokenizers, SQLite, tempfile and NumPy say it.
_FULL_DISK = (
    *("No space left", "File too large", "quota exceeded", "file write failed", "unexpected pos", "iostream error"),
    *("disk is full", "No usable temporary directory", " requested and "),
)


class UserError(Exception):
    """Bad input or options. The message names the place, the cause and the fix."""

    status = 2


class RunError(Exception):
    """The run cannot go on for a known reason, such as a full disk. The last checkpoint is intact."""

    status = 1


class EmptyFile(UserError):
    """A table without a line."""


class Truncated(UserError):
    """A source has lost its end. Nobody knows how many examples that held, so it cannot count as a bad one."""


class BadExample(UserError):
    """One example cannot be used. Training leaves it out and lists it; a command given only that file stops."""

    def __init__(self, file: str, reason: str, row: int | None = None) -> None:
        file, reason = redacted(str(file)), redacted(reason)
        super().__init__(file, reason, row)
        self.file, self.reason, self.row = file, reason, row

    def __str__(self) -> str:
        return f"{self.file}{'' if self.row is None else f' (row {self.row})'}: {self.reason}"


def is_disk_full(error: BaseException) -> bool:
    """Or a quota or a limit on a file's size was reached. Libraries wrap the system's error in ones of their own."""
    if isinstance(error, UserError | RunError):
        return False
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return True
    first_line = str(error).partition("\n")[0]
    return any(sign in first_line for sign in _FULL_DISK)


def require(module: str, package: str, purpose: str) -> Any:
    """Import an optional dependency, or say what to install."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UserError(f"{purpose} needs the package {package} ({error}). Run: pip install {package}") from None
