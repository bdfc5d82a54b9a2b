"""The run folder: its lock, which checkpoint to go on from, and what is set aside or pruned. For the main process."""

import errno
import fcntl
import itertools
import json
import os
import re
import shutil
from pathlib import Path
from typing import IO, Any

from samestep.engine.checkpoints.format import State, find_damage, read_state
from samestep.utils.errors import UserError
from samestep.utils.files import recover_folder, sync
from samestep.utils.logger import Logger

SCORES, RESULTS = "scores.json", "results.json"
_locks: dict[Path, IO[str]] = {}


def lock(folder: Path) -> bool:
    """Claim the folder, and say whether this call did. The system lets go when the process dies, however it dies."""
    folder = folder.resolve()
    if folder in _locks:
        return False
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".lock").open("a")
    except OSError as error:
        raise UserError(f"{folder} cannot be a run folder: {error.strerror}. Name another --checkpoint_dir.") from None
    try:
        # Unlike flock, this lock is not inherited by loader workers, which may outlive a killed run for a moment.
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):  # any other error: this file system has no locks
            file.close()
            raise UserError(
                f"{folder} is in use by another run. Wait for it, or name another --checkpoint_dir."
            ) from None
    _locks[folder] = file
    return True


def unlock(folder: Path) -> None:
    if file := _locks.pop(folder.resolve(), None):
        file.close()


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / "checkpoints" / f"step-{step:08d}"


def list_checkpoints(folder: Path) -> dict[int, Path]:
    """By step, oldest first."""
    found = [path for path in folder.glob("checkpoints/step-*") if re.fullmatch(r"step-\d+", path.name)]
    return dict(sorted((int(path.name[5:]), path) for path in found))


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def choose_checkpoint(logger: Logger, start_epoch: int | None) -> Path | None:
    """The checkpoint to go on from, or None to start at the beginning."""
    folder = logger.folder
    for leftover in [*folder.glob(".*.old"), *folder.glob("checkpoints/.step-*")]:
        recover_folder(leftover.with_name(leftover.stem[1:]))
    checkpoints = list_checkpoints(folder)
    if start_epoch is not None:
        return _after_epoch(checkpoints, start_epoch, folder) if start_epoch else None
    for path in reversed(checkpoints.values()):
        damage = find_damage(path)
        if damage is None:
            return path
        logger.warn(f"{path} is damaged ({damage}) and is passed over.")
    if checkpoints or (folder / "model").exists():
        raise UserError(
            f"{folder} holds a run, but no whole checkpoint to continue from. Restore one, name another "
            "--checkpoint_dir, or start again with --start_epoch 0, which sets the old files aside."
        )
    return None


def _after_epoch(checkpoints: dict[int, Path], epoch: int, folder: Path) -> Path:
    positions = {path: read_json(path / "state.json").get("position", {}) for path in checkpoints.values()}
    by_epoch = {position["epoch"]: path for path, position in positions.items() if position.get("step") == 0}
    others = ", ".join(f"{each} ({path.name})" for each, path in by_epoch.items() if each != epoch)
    choices = f"There are checkpoints after these epochs: {others}." if others else "It has no other to offer."
    if epoch not in by_epoch:
        raise UserError(f"--start_epoch {epoch}: {folder} has no checkpoint made after {epoch} epochs. {choices}")
    if damage := find_damage(by_epoch[epoch]):
        raise UserError(f"--start_epoch {epoch}: {by_epoch[epoch]} is damaged ({damage}). {choices}")
    return by_epoch[epoch]


def rewind(logger: Logger, state: State, deliberate: bool) -> None:
    """Make the folder what it was at `state`. Later checkpoints, and on a deliberate rewind later models, are kept."""
    folder = logger.folder
    metrics = folder / "metrics.jsonl"
    later = [path for step, path in list_checkpoints(folder).items() if step > state.step]
    if deliberate:
        models = [folder / name for name in ("model", "best") if (folder / name).exists()]
        later += [path for path in models if read_json(path / SCORES).get("step", state.step + 1) > state.step]
    if later:
        aside = next(path for n in itertools.count(1) if not (path := folder / "set_aside" / str(n)).exists())
        aside.mkdir(parents=True)
        for name in ("metrics.jsonl", "config.yaml", RESULTS):
            if (folder / name).exists():
                shutil.copy(folder / name, aside)
        for path in reversed(later):
            path.rename(aside / path.name)
        sync(aside)
        logger.log_messages(f"Set aside in {aside}: {', '.join(path.name for path in later)}.")
    (folder / RESULTS).unlink(missing_ok=True)
    if metrics.exists() and metrics.stat().st_size > state.log_bytes:
        os.truncate(metrics, state.log_bytes)


def prune(folder: Path, keep: int) -> None:
    for path in list(list_checkpoints(folder).values())[:-keep] if keep else []:
        # Renamed first, so that a kill cannot leave half a checkpoint under a whole one's name.
        shutil.rmtree(path.rename(path.with_name(f".{path.name}.tmp")))


def resume_point(logger: Logger, start_epoch: int | None) -> tuple[Path, State] | None:
    path = choose_checkpoint(logger, start_epoch)
    return None if path is None else (path, read_state(path))
