"""Which examples a run held out, kept in its folder, so that it resumes with them however they would be chosen now."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samestep.utils.outputs import HELD_OUT, claim_run_files, delete_run_file, write_run_file

Mask = NDArray[np.bool_]


class StoredHoldOuts:
    """The file has an array for each hold-out, with a 64-bit id for each of its examples."""

    def __init__(self, run_folder: Path, resumes: bool) -> None:
        self._path = run_folder / HELD_OUT
        self._stored = _read(self._path) if resumes else {}
        self._chosen: dict[str, Any] = {}

    def choose(self, name: str, content_ids: NDArray[Any], choose_anew: Callable[[], Mask]) -> Mask:
        """Which of these examples the run held out under `name`, or else what `choose_anew` says.

        `name` includes the option that sets the size. With another value the examples are chosen anew, so that their
        fingerprint shows the engine a different run.
        """
        ids = _told_apart(content_ids)
        held = self._recall(name, ids)
        if held is None:
            held = choose_anew()
        self._chosen[name] = np.sort(ids[held])
        return held

    def save(self) -> None:
        """For the main process, once the run has been accepted as the folder's own."""
        claim_run_files(self._path.parent, [HELD_OUT])
        if not self._chosen:
            delete_run_file(self._path.parent, HELD_OUT)
            return
        content = io.BytesIO()
        np.savez(content, **self._chosen)
        write_run_file(self._path.parent, HELD_OUT, content.getvalue())

    def _recall(self, name: str, ids: NDArray[np.uint64]) -> Mask | None:
        if name not in self._stored:
            return None
        held = np.isin(ids, self._stored[name])
        is_other_data = len(self._stored[name]) and (held.all() or not held.any())
        return None if is_other_data else held


def held_out_by(run_folder: Path, content_ids: NDArray[Any]) -> Mask | None:
    """Which of these examples a run held out. None unless they are its data: they have most of what it held out."""
    for stored in _read(run_folder / HELD_OUT).values():
        held = np.isin(content_ids.astype(np.uint64), stored)
        if len(stored) < 2 * np.count_nonzero(held) and not held.all():
            return held
    return None


def _told_apart(content_ids: NDArray[Any]) -> NDArray[np.uint64]:
    """Examples with one content may be on different sides, so each repeat of an id counts up from it."""
    ids = content_ids.astype(np.uint64)
    order = np.argsort(ids, kind="stable")
    ordered = ids[order]
    ids[order] += (np.arange(len(ids)) - ordered.searchsorted(ordered)).astype(np.uint64)
    return ids


def _read(path: Path) -> dict[str, NDArray[np.uint64]]:
    """Nothing for a file that is missing or damaged. The checkpoint's fingerprints then judge what is chosen anew."""
    try:
        with path.open("rb") as file:
            return dict(np.load(file))
    except Exception:  # The errors of a damaged archive share no base class.
        return {}
