"""The results so far of a long command that writes one file, so that it continues after a kill at any moment."""

import glob
import json
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from samestep.utils.errors import RunError, UserError
from samestep.utils.outputs import explaining_writes, replacing_output

# The exclusive lock lasts until the connection is closed or its process dies.
_OPENING = """
PRAGMA locking_mode = EXCLUSIVE;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS entries (kind TEXT, key TEXT, value TEXT, PRIMARY KEY (kind, key));
COMMIT;
"""


class Journal:
    """A hidden SQLite file beside the output, with the settings of the work and its results."""

    def __init__(self, output: Path, path: Path, database: sqlite3.Connection) -> None:
        self.output, self.path, self._database = output, path, database
        self.results = self._read("result")

    def begin(self, settings: Mapping[str, Any]) -> list[str]:
        """Earlier results are kept if the settings are theirs. Returns how the settings of replaced results differ."""
        before, now = self._read("setting"), json.loads(json.dumps(settings))
        changes = [_change(name, before.get(name), value) for name, value in now.items() if before.get(name) != value]
        if changes and self._read("unfinished"):
            raise UserError(
                f"{self.output} is unfinished, with {len(self.results):,} rows done, and {'; '.join(changes)}. "
                f"Put that back to continue, name another --out, or delete {self.path} to start again."
            )
        was_used = bool(self.results)
        if changes:
            self._write(clear=("setting", "result"), setting=now)
            self.results = {}
        return changes if was_used else []

    def add(self, results: Mapping[str, Any]) -> None:
        if results:
            self._write(result=results, unfinished={"": True})
            self.results.update(results)

    @contextmanager
    def finishing(self, command: str) -> Iterator[Path]:
        """Yield a name to write the output to."""
        # Left by a kill. The lock says that nothing else is writing them.
        for leftover in self.output.parent.glob(f".{glob.escape(self.output.stem)}.*.tmp{self.output.suffix}"):
            if leftover.name.count(".") == self.output.name.count(".") + 3:
                leftover.unlink()
        with replacing_output("--out", command, self.output) as staged:
            yield staged
        self._write(clear=("unfinished",))

    def _read(self, kind: str) -> dict[str, Any]:
        rows = self._database.execute("SELECT key, value FROM entries WHERE kind = ?", [kind])
        return {key: json.loads(value) for key, value in rows}

    def _write(self, clear: tuple[str, ...] = (), **entries: Mapping[str, Any]) -> None:
        rows = [(kind, key, json.dumps(value)) for kind, values in entries.items() for key, value in values.items()]
        try:
            with self._database:
                self._database.executemany("DELETE FROM entries WHERE kind = ?", [[kind] for kind in clear])
                self._database.executemany("REPLACE INTO entries VALUES (?, ?, ?)", rows)
        except sqlite3.Error as error:
            raise RunError(f"{self.path} cannot be written: {error}. Run again to continue.") from None


@contextmanager
def open_journal(output: Path) -> Iterator[Journal]:
    path = output.with_name(f".{output.name}.progress.db")
    with explaining_writes("--out", output):
        output.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            database = stack.enter_context(closing(sqlite3.connect(path, timeout=0)))
            database.executescript(_OPENING)
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise UserError(f"Another command is writing {output}. Wait for it, or name another --out.") from None
            if error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                raise RunError(f"{path} cannot be written: {error}. Free some space, then run again.") from None
            raise UserError(f"--out {output} cannot be written: {path}: {error}. Name another file.") from None
        yield Journal(output, path, database)


def _change(name: str, before: Any, now: Any) -> str:
    """A setting that is no flag is a digest."""
    return f"{name} was {before!r} and is now {now!r}" if name.startswith("--") else f"{name} has changed"
