"""The errors that end a command with one message and no traceback."""

from importlib import import_module
from typing import Any


class UserError(Exception):
    """Bad input or options. The message names the place, the cause and the fix."""

    status = 2


class RunError(Exception):
    """The run cannot go on for a known reason, such as a full disk. The last checkpoint is intact."""

    status = 1


class EmptyFile(UserError):
    """A table without a line."""


class BadExample(UserError):
    """One example cannot be used. Training leaves it out and lists it; a command given only that file stops."""

    def __init__(self, file: str, reason: str, row: int | None = None) -> None:
        super().__init__(file, reason, row)
        self.file, self.reason, self.row = file, reason, row

    def __str__(self) -> str:
        return f"{self.file}{'' if self.row is None else f' (row {self.row})'}: {self.reason}"


def require(module: str, package: str, purpose: str) -> Any:
    """Import an optional dependency, or say what to install."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UserError(f"{purpose} needs the package {package} ({error}). Run: pip install {package}") from None
