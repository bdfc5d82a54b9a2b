"""The guard of every command that writes: it may replace only what it wrote, and never what it reads."""

import json
import os
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from samestep.utils.errors import UserError
from samestep.utils.files import read_json, write_if_changed

# In a folder that commands write to: for each command, the patterns of the names that are its own.
MARK = ".samestep.json"
HELD_OUT = "held_out.npz"
# What a training run replaces or deletes in its folder.
RUN_FILES = (
    *("best", "model", "checkpoints/step-[0-9]*", "config.yaml", "metrics.jsonl", "results.json", "test_only.json"),
    *("tests.jsonl", "best_history", "skipped.csv", "pictures/val_*.png", "pictures/test_*.png"),
    *("profile/process-*", HELD_OUT),
)
# What it only adds to, so that these may exist beforehand.
_RUN_LOGS = ("train.log", "tensorboard", "set_aside", "wandb")

AnyPath = str | os.PathLike[str]


def check_outputs(flag: str, outputs: Iterable[AnyPath], inputs: Iterable[AnyPath]) -> None:
    """Refuse an output that is one of the inputs, under any name, or a folder that holds one."""
    written = {_file_identity(path): path for path in outputs if _file_identity(path)}
    for source in filter(_file_identity, inputs) if written else ():
        real = Path(source).expanduser().resolve()
        for place in (real, *real.parents):
            if target := written.get(_file_identity(place)):
                raise UserError(f"{flag} would replace {target}, and {source} is an input. Name another place.")


def claim_folder(flag: str, folder: Path, command: str, patterns: Collection[str], adopt: bool = False) -> None:
    """Mark the names that match `patterns` as `command`'s own, unless a file from elsewhere has one of them.

    Pass a literal name through `glob.escape`. `adopt` says that release 0.1, which left no mark, wrote these files.
    """
    marks = _marks(folder)
    own = dict.fromkeys(marks.get(command, ()))
    new = [pattern for pattern in patterns if pattern not in own]
    if not new:
        return
    foreign = sorted(_matches(folder, new) - _matches(folder, own))
    if foreign and not adopt:
        raise _would_replace(flag, folder, command, foreign)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_if_changed(folder / MARK, json.dumps(marks | {command: [*own, *new]}) + "\n")
    except OSError as error:
        raise UserError(f"{flag} {folder} cannot be written to: {error.strerror}. Name another folder.") from None


def claim_run_files(folder: Path, patterns: Collection[str]) -> None:
    """`claim_folder` for some of RUN_FILES. A name that was claimed and never written may since have been taken."""
    looks_ours: dict[str, Callable[[Path], bool]] = {
        "best": _is_model,
        "model": _is_model,
        "config.yaml": lambda path: "max_nonfinite_steps:" in _head(path),
        "results.json": lambda path: '"step"' in _head(path) or not _head(path),
    }
    taken = [folder / name for name in looks_ours if name in patterns and (folder / name).exists()]
    if foreign := [path for path in taken if not looks_ours[path.name](path)]:
        raise _would_replace("--checkpoint_dir", folder, "train", foreign)
    claim_folder("--checkpoint_dir", folder, "train", patterns)


def own_paths(folder: Path) -> set[Path]:
    """The files and folders that commands wrote under `folder`'s mark. They are never data."""
    marks = _marks(folder)
    patterns = [pattern for own in marks.values() for pattern in own]
    return _matches(folder, [*patterns, *_RUN_LOGS] if "train" in marks else patterns)


def starts_with(path: Path, text: str) -> bool:
    return _head(path).startswith(text)


def _marks(folder: Path) -> dict[str, list[str]]:
    marks = {command: own for command, own in read_json(folder / MARK).items() if isinstance(own, list)}
    return {"train": list(RUN_FILES)} | marks if _is_unmarked_run(folder) else marks


def _is_unmarked_run(folder: Path) -> bool:
    """A copy of a run folder may lack the hidden mark, so a run is also known by what it wrote."""
    if any("xxh3_128" in _head(path) for path in folder.glob("checkpoints/step-*/manifest.json")):
        return True
    return _has_skipped(folder) and "max_nonfinite_steps:" in _head(folder / "config.yaml")


def _has_skipped(folder: Path) -> bool:
    return _head(folder / "skipped.csv").startswith("file,row,reason\n")


def _is_model(folder: Path) -> bool:
    return (folder / "scores.json").exists() or (folder.is_dir() and not any(folder.iterdir()))


def _would_replace(flag: str, folder: Path, command: str, foreign: list[Path]) -> UserError:
    more = f" and {len(foreign) - 1:,} more" if len(foreign) > 1 else ""
    return UserError(
        f"{flag} {folder} holds {foreign[0].relative_to(folder)}{more}, which `samestep {command}` did not write "
        "and would replace. Name another folder, or move that away."
    )


def _head(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return file.read(1 << 14).decode(errors="replace")
    except OSError:
        return ""


def _matches(folder: Path, patterns: Iterable[str]) -> set[Path]:
    return {path for pattern in patterns for path in folder.glob(pattern)}


def _file_identity(path: AnyPath) -> tuple[int, int] | None:
    try:
        status = Path(path).expanduser().stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino
