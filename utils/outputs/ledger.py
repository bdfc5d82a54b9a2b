"""What samestep has written in a folder. A file is ours only while it holds a content that is on record for its name.

A content is recorded before it takes its name, and records are only ever added. So a kill at any moment disowns
nothing, and since a record is of a content, one whose file never appeared claims nothing that a user puts there.
"""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from samestep.utils.files import checksum

LEDGER = ".samestep.jsonl"


class Record(NamedTuple):
    command: str
    name: str  # relative to the ledger's folder
    size: int
    digest: str


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self._lines = (folder / LEDGER).read_bytes()
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            self._lines = b""

    def is_own(self, command: str, path: Path) -> bool:
        """Whether `path` holds what `command` wrote there."""
        if not (self.has_written(command, path) and path.is_file()):
            return False
        return self._line(command, path, path) in self._lines

    def has_written(self, command: str, path: Path) -> bool:
        return json.dumps([command, self._name(path)]).removesuffix("]").encode() in self._lines

    def add(self, command: str, staged: Mapping[Path, Path]) -> None:
        """`staged` has, for each path, the file that is about to become it."""
        lines = (self._line(command, path, content) for path, content in staged.items())
        # Each record starts a line, so that one which a full disk has cut short spoils no other.
        if new := b"".join(b"\n" + line for line in lines if line not in self._lines):
            with (self.folder / LEDGER).open("ab") as file:
                file.write(new)
                file.flush()
                os.fsync(file.fileno())
            self._lines += new

    def records(self) -> list[Record]:
        found = []
        for line in self._lines.splitlines():
            with suppress(ValueError, TypeError):
                found.append(Record(*json.loads(line)))
        return found

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def _line(self, command: str, path: Path, content: Path) -> bytes:
        return json.dumps(Record(command, self._name(path), content.stat().st_size, checksum(content))).encode()
