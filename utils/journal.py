"""The results so far of a long command that writes one file, so that it continues after a kill at any moment."""

import glob
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from samestep.utils.errors import RunError, UserError
from samestep.utils.files import checksum, sync, try_lock


class Journal:
    """A hidden file beside the output that is only appended to. Each line is an object with one of three keys.

    `settings` begins a new piece of work, `results` adds to it, and `wrote` is the checksum of a finished output.
    """

    def __init__(self, output: Path, file: IO[str]) -> None:
        self.output, self._file = output, file
        self.settings: dict[str, Any] = {}
        self.results: dict[str, Any] = {}
        self.is_finished = True
        self._written: set[str] = set()
        self._is_torn = False
        file.seek(0)
        for line in file:
            self._is_torn = not line.endswith("\n")
            try:
                self._apply(dict(json.loads(line)))
            except (ValueError, TypeError):  # cut short by a kill, so that work is done again
                continue

    def begin(self, settings: Mapping[str, Any]) -> list[str]:
        """Earlier results are kept if the settings are theirs. Returns how the settings of replaced results differ."""
        self._check_output()
        before, now = self.settings, json.loads(json.dumps(settings))
        changes = [_change(name, before.get(name), value) for name, value in now.items() if before.get(name) != value]
        if changes and not self.is_finished:
            raise UserError(
                f"{self.output} is unfinished, with {len(self.results):,} rows done, and {'; '.join(changes)}. "
                f"Put that back to continue, name another --out, or delete {self._file.name} to start again."
            )
        was_used = bool(self.results)
        if changes:
            self._append(settings=now)
        return changes if was_used else []

    def add(self, results: Mapping[str, Any]) -> None:
        if results:
            self._append(results=results)

    @contextmanager
    def finishing(self) -> Iterator[Path]:
        """Yield a name to write to. It is recorded before it becomes the output, so a kill never disowns that."""
        staged = self.output.with_name(f".{self.output.name}.new{self.output.suffix}")
        for leftover in self.output.parent.glob(f"..{glob.escape(self.output.name)}.new.*"):
            leftover.unlink()
        yield staged
        self._check_output()
        self._append(wrote=checksum(staged))
        staged.replace(self.output)
        sync(self.output.parent)

    def _check_output(self) -> None:
        if self.output.exists() and checksum(self.output) not in self._written:
            raise UserError(
                f"--out {self.output} has been edited, or was not written by this command, and would be replaced. "
                "Name another file, or move that away."
            )

    def _append(self, **entry: Any) -> None:
        try:
            self._file.write("\n" * self._is_torn + json.dumps(entry) + "\n")
            self._file.flush()
            os.fsync(self._file.fileno())
        except OSError as error:
            raise RunError(f"{self._file.name} cannot be written: {error.strerror}. Run again to continue.") from None
        self._is_torn = False
        self._apply(entry)

    def _apply(self, entry: dict[str, Any]) -> None:
        if "settings" in entry:
            self.settings, self.results, self.is_finished = dict(entry["settings"]), {}, True
        elif "results" in entry:
            self.results.update(entry["results"])
            self.is_finished = False
        elif "wrote" in entry:
            self._written.add(entry["wrote"])
            self.is_finished = True


@contextmanager
def open_journal(output: Path) -> Iterator[Journal]:
    path = output.with_name(f".{output.name}.progress")
    try:
        file = path.open("a+", encoding="ascii", errors="replace", newline="\n")
    except OSError as error:
        raise UserError(f"--out {output} cannot be written: {error.strerror}. Name another file.") from None
    with file:
        if not try_lock(file):
            raise UserError(f"Another command is writing {output}. Wait for it, or name another --out.")
        yield Journal(output, file)


def _change(name: str, before: Any, now: Any) -> str:
    """A setting that is no flag is a digest."""
    return f"{name} was {before!r} and is now {now!r}" if name.startswith("--") else f"{name} has changed"
