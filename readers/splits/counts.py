"""How many examples a run could read when it began, so that a resume does not take an outage for bad data."""

import json
from collections.abc import Sequence
from pathlib import Path

import xxhash

from samestep.utils.files import read_json
from samestep.utils.outputs import DATA_COUNTS, claim_run_files, write_run_file


class StoredCounts:
    def __init__(self, run_folder: Path, resumes: bool) -> None:
        self._path = run_folder / DATA_COUNTS
        self._before = read_json(self._path) if resumes else {}
        self._now: dict[str, dict[str, object]] = {}

    def loss(self, split: str, sources: Sequence[str], usable: int, bad: int) -> str | None:
        """Notes the counts, and says so if usable examples have turned bad. Removing some is an edit, and no loss."""
        named = xxhash.xxh3_64_hexdigest(ascii(sources).encode())  # a URL may hold a password
        self._now[split] = {"sources": named, "usable": usable, "bad": bad}
        match self._before.get(split):
            case {"sources": str(was_named), "usable": int(were_usable), "bad": int(were_bad)}:
                if was_named == named and usable < were_usable and bad > were_bad:
                    return f"{were_usable:,} were usable when the run began, and {usable:,} are now"
        return None

    def save(self) -> None:
        """For the main process, once the run has been accepted as the folder's own."""
        claim_run_files(self._path.parent, [DATA_COUNTS])
        write_run_file(self._path.parent, DATA_COUNTS, f"{json.dumps(self._now, indent=1)}\n".encode())
