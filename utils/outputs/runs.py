"""A training run's files. A run refuses to start where a user's file has one of its names.

Once it has begun it never stops for one: a file that does not hold what the run wrote is moved to set_aside/.
"""

import glob
import json
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from itertools import count
from pathlib import Path

from samestep.utils.files import read_json, replacing_file, write_if_changed
from samestep.utils.outputs.commands import explaining_writes, would_replace
from samestep.utils.outputs.ledger import Ledger
from samestep.utils.text.terminal import say

# In a run folder: the patterns of the names that are the run's.
MARK = ".samestep.json"
RUN, SET_ASIDE, HELD_OUT = "train", "set_aside", "held_out.npz"
DATA_COUNTS, REFERENCE = "data_counts.json", "reference.json"
# What a training run replaces or deletes in its folder.
RUN_FILES = (
    *("best", "model", "checkpoints/step-[0-9]*", "config.yaml", "metrics.jsonl", "results.json", "test_only.json"),
    *("tests.jsonl", "best_history", "skipped.csv", "pictures/val_*.png", "pictures/test_*.png"),
    *("profile/process-*", HELD_OUT, DATA_COUNTS, REFERENCE),
)
# What it only adds to, so that these may exist beforehand.
RUN_LOGS = ("train.log", "tensorboard", SET_ASIDE, "wandb")
_FLAG = "--checkpoint_dir"


def check_run_files(folder: Path, patterns: Collection[str]) -> None:
    """Refuse a file from elsewhere whose name matches `patterns`. Pass a literal name through `glob.escape`."""
    # A run that was stopped has marked names that it never wrote, and these may since have been taken.
    looks_ours: dict[str, Callable[[Path], bool]] = {
        "best": _is_model,
        "model": _is_model,
        "config.yaml": lambda path: "max_nonfinite_steps:" in _head(path),
        "results.json": lambda path: '"step"' in _head(path) or not _head(path),
    }
    taken = [folder / name for name in looks_ours if name in patterns and (folder / name).exists()]
    foreign = [path for path in taken if not looks_ours[path.name](path)]
    own = marked_names(folder).get(RUN, [])
    if new := [pattern for pattern in patterns if pattern not in own]:
        foreign = foreign or sorted(matches(folder, new) - matches(folder, own))
    if foreign:
        raise would_replace(_FLAG, RUN, folder, foreign)


def claim_run_files(folder: Path, patterns: Collection[str]) -> None:
    """`check_run_files`, and mark the names as the run's. Call it only when they are about to be written."""
    check_run_files(folder, patterns)
    _mark(folder, patterns)


@contextmanager
def replacing_run_file(folder: Path, name: str) -> Iterator[Path]:
    """Yield a temporary name to write to. If the block ends well, that becomes the file `name` of the run folder."""
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing_file(path) as temporary:
        yield temporary
        _adopt(folder, name, temporary)
        _set_aside_unless_own(folder, path)  # after the record, so that an equal file is not kept twice


def write_run_file(folder: Path, name: str, content: str | bytes) -> None:
    """A file that already holds `content` is not touched."""
    path, data = folder / name, content.encode(errors="backslashreplace") if isinstance(content, str) else content
    if path.is_file() and path.read_bytes() == data:
        _adopt(folder, name, path)
        return
    with replacing_run_file(folder, name) as temporary:
        temporary.write_bytes(data)


def delete_run_file(folder: Path, name: str) -> None:
    _set_aside_unless_own(folder, folder / name)
    (folder / name).unlink(missing_ok=True)


def free_place(folder: Path, label: str) -> Path:
    """A folder under the run's set_aside/ that does not exist yet."""
    places = (folder / SET_ASIDE / f"{label}-{number}" for number in count(1))
    return next(place for place in places if not os.path.lexists(place))


def marked_names(folder: Path) -> dict[str, list[str]]:
    """For each command, the patterns of its names."""
    marks = {command: own for command, own in read_json(folder / MARK).items() if isinstance(own, list)}
    if RUN not in marks and _is_unmarked_run(folder):
        marks[RUN] = list(RUN_FILES)
    return marks


def matches(folder: Path, patterns: Iterable[str]) -> set[Path]:
    return {path for pattern in patterns for path in folder.glob(pattern)}


def _adopt(folder: Path, name: str, content: Path) -> None:
    if not any(fnmatchcase(name, pattern) for pattern in marked_names(folder).get(RUN, [])):
        _mark(folder, [glob.escape(name)])
    Ledger(folder).add(RUN, {folder / name: content})


def _mark(folder: Path, patterns: Collection[str]) -> None:
    marks = marked_names(folder)
    own = marks.get(RUN, [])
    if new := [pattern for pattern in patterns if pattern not in own]:
        with explaining_writes(_FLAG, folder):
            folder.mkdir(parents=True, exist_ok=True)
            write_if_changed(folder / MARK, json.dumps(marks | {RUN: [*own, *new]}) + "\n")


def _set_aside_unless_own(folder: Path, path: Path) -> None:
    if os.path.lexists(path) and not Ledger(folder).is_own(RUN, path):
        kept = free_place(folder, "edited") / path.relative_to(folder)
        kept.parent.mkdir(parents=True)
        path.rename(kept)
        say(f"{path} may hold changes of yours, so it was moved to {kept}.", file=sys.stderr)


def _is_unmarked_run(folder: Path) -> bool:
    """A copy of a run folder may lack the hidden mark, so a run is also known by what it wrote."""
    if any("xxh3_128" in _head(path) for path in folder.glob("checkpoints/step-*/manifest.json")):
        return True
    has_skipped = _head(folder / "skipped.csv").startswith("file,row,reason\n")
    return has_skipped and "max_nonfinite_steps:" in _head(folder / "config.yaml")


def _is_model(folder: Path) -> bool:
    return (folder / "scores.json").exists() or (folder.is_dir() and not any(folder.iterdir()))


def _head(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return file.read(1 << 14).decode(errors="replace")
    except OSError:
        return ""
