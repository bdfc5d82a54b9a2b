"""The run folder: its claim, which checkpoint to go on from, and what is set aside or pruned. For the main process."""

import itertools
import os
import re
import shutil
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from samestep.engine.checkpoints.format import AVERAGE, EXTRA_STATE, MANIFEST, STATE, WEIGHTS, find_damage
from samestep.engine.checkpoints.identity import pretrained_path
from samestep.engine.checkpoints.migrations import read_state
from samestep.engine.checkpoints.shards import shards_of
from samestep.engine.checkpoints.state import State
from samestep.utils.errors import UserError
from samestep.utils.files import link_or_copy, read_json, recover_folder, replacing_folder, sync
from samestep.utils.logger import Logger
from samestep.utils.named_sets import without_names
from samestep.utils.options import TrainOptions
from samestep.utils.outputs import HELD_OUT, RUN_FILES, check_outputs, check_run_files, delete_run_file, free_place

SCORES, RESULTS, BEST_HISTORY = "scores.json", "results.json", "best_history"
_MODEL_FILES = (WEIGHTS, EXTRA_STATE, AVERAGE, *(shards_of(Path(name)).name for name in (WEIGHTS, AVERAGE)))
_locks: dict[Path, BaseFileLock] = {}
_LOCK_SECONDS = 1  # a killed run's loader workers may hold its lock for a moment


def claim(folder: Path, args: TrainOptions) -> bool:
    """Lock the folder, unless an input or a foreign file is in the way. Says if this call locked it."""
    scored = without_names(*args.val_data, *args.test_data)
    inputs: list[Any] = [*args.train_data, *scored, *filter(None, [pretrained_path(args)])]
    check_outputs("--checkpoint_dir", [path for pattern in RUN_FILES for path in folder.glob(pattern)], inputs)
    check_run_files(folder, RUN_FILES)
    return lock(folder)


def lock(folder: Path) -> bool:
    """The system lets go when the process dies, however it dies."""
    folder = folder.resolve()
    if folder in _locks:
        return False
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held = FileLock(folder / ".lock", thread_local=False)
        held.acquire(timeout=_LOCK_SECONDS)
    except Timeout:
        raise UserError(f"{folder} is in use by another run. Wait for it, or name another --checkpoint_dir.") from None
    except OSError as error:
        raise UserError(f"{folder} cannot be a run folder: {error.strerror}. Name another --checkpoint_dir.") from None
    _locks[folder] = held
    return True


def unlock(folder: Path) -> None:
    if held := _locks.pop(folder.resolve(), None):
        held.release()


def checkpoint_path(folder: Path, step: int, kind: str = "checkpoints") -> Path:
    return folder / kind / f"step-{step:08d}"


def list_checkpoints(folder: Path, kind: str = "checkpoints") -> dict[int, Path]:
    """By step, oldest first."""
    found = [path for path in folder.glob(f"{kind}/step-*") if re.fullmatch(r"step-\d+", path.name)]
    return dict(sorted((int(path.name[5:]), path) for path in found))


def model_step(model: Path) -> int | None:
    """The step that model/ or best/ is from."""
    return read_json(model / SCORES).get("step")


def stored_precision(folder: str) -> str | None:
    """The mixed precision that the folder's run has had. None without a checkpoint."""
    for path in reversed(list_checkpoints(Path(folder).expanduser()).values()):
        if identity := read_json(path / STATE).get("identity"):
            return str(identity.get("precision", "no"))
    return None


def stored_micro_batch(folder: Path) -> tuple[int, int] | None:
    """The micro-batch size and the number of processes of the newest checkpoint."""
    for path in reversed(list_checkpoints(folder).values()):
        if state := read_json(path / STATE):
            return state["micro_batch_size"], state["processes"]
    return None


def resume_point(logger: Logger, start_epoch: int | None) -> tuple[Path, State] | None:
    """The checkpoint to go on from, or None to start at the beginning."""
    path = choose_checkpoint(logger, start_epoch)
    return None if path is None else (path, read_state(path))


def before_decay(logger: Logger, checkpoint: Path, state: State, stable_until: int | None) -> tuple[Path, State]:
    """Where a run with --schedule wsd goes on from, if its decay has begun and is now to begin after `stable_until`."""
    before = state.stable_until
    if before is None or stable_until is None or before >= min(state.step, stable_until):
        return checkpoint, state
    path = checkpoint_path(logger.folder, before)
    if not before or find_damage(path):
        logger.warn(f"there is no intact checkpoint from before the decay, so the run goes on from step {state.step}.")
        return checkpoint, state
    logger.log_messages(f"The decay now begins later, so the run goes back to step {before}, the last before it began.")
    return path, read_state(path)


def choose_checkpoint(logger: Logger, start_epoch: int | None) -> Path | None:
    folder = logger.folder
    for name in ("best", "model"):
        recover_folder(folder / name)
    for leftover in [*folder.glob("checkpoints/.step-*"), *folder.glob(f"{BEST_HISTORY}/.step-*")]:
        recover_folder(leftover.with_name(leftover.stem[1:]))
    # That of step 0 only serves best/. To start again is the same as to resume from it.
    checkpoints = {step: path for step, path in list_checkpoints(folder).items() if step}
    if start_epoch is not None:
        return _after_epoch(checkpoints, start_epoch, folder) if start_epoch else None
    for path in reversed(checkpoints.values()):
        damage = find_damage(path)
        if damage is None:
            return path
        logger.warn(f"{path} is damaged ({damage}) and is skipped.")
    if checkpoints or (folder / "model").exists():
        raise UserError(
            f"{folder} holds a run, but no intact checkpoint to continue from. Restore one, name another "
            "--checkpoint_dir, or start again with --start_epoch 0, which sets the old files aside."
        )
    return None


def _after_epoch(checkpoints: dict[int, Path], epoch: int, folder: Path) -> Path:
    positions = {path: read_json(path / STATE).get("position", {}) for path in checkpoints.values()}
    by_epoch = {position["epoch"]: path for path, position in positions.items() if position.get("step") == 0}
    others = ", ".join(f"{each} ({path.name})" for each, path in by_epoch.items() if each != epoch)
    choices = f"There are checkpoints after these epochs: {others}." if others else "It has no other to offer."
    if epoch not in by_epoch:
        raise UserError(f"--start_epoch {epoch}: {folder} has no checkpoint made after {epoch} epochs. {choices}")
    if damage := find_damage(by_epoch[epoch]):
        raise UserError(f"--start_epoch {epoch}: {by_epoch[epoch]} is damaged ({damage}). {choices}")
    return by_epoch[epoch]


def set_aside(logger: Logger, step: int, models: bool = True) -> None:
    """Move away the checkpoints and models from after `step`. Nothing is deleted."""
    folder = logger.folder
    later = [path for each, path in list_checkpoints(folder).items() if step == 0 or each > step]
    exported = [folder / name for name in ("model", "best") if models and (folder / name).exists()]
    later += [path for path in exported if step == 0 or model_step(path) not in range(step + 1)]
    if later or (step == 0 and (folder / RESULTS).exists()):
        aside = next(path for n in itertools.count(1) if not (path := folder / "set_aside" / str(n)).exists())
        aside.mkdir(parents=True)
        for name in ("metrics.jsonl", "config.yaml", RESULTS, HELD_OUT):
            if (folder / name).exists():
                shutil.copy(folder / name, aside)
        for path in reversed(later):
            path.rename(aside / path.name)
        sync(aside)
        logger.log_messages(f"Set aside in {aside}: {', '.join(path.name for path in later) or RESULTS}.")


def rewind(logger: Logger, state: State, is_asked: bool) -> None:
    """Make the folder what it was at `state`. Unasked, a later best/ stays if the one before it cannot be restored."""
    folder = logger.folder
    has_later_best = (model_step(folder / "best") or 0) > state.step
    keeps_best = has_later_best and not is_asked and state.best_step and not best_weights(folder, state.best_step)
    set_aside(logger, state.step, models=not keeps_best)
    delete_run_file(folder, RESULTS)
    metrics = logger.folder / "metrics.jsonl"
    if metrics.exists() and metrics.stat().st_size > state.log_bytes:
        os.truncate(metrics, state.log_bytes)


def keep_best_weights(folder: Path, step: int) -> None:
    """A rewind may need best/ back after a later model has replaced it. Hard links to the checkpoint cost nothing."""
    checkpoint = checkpoint_path(folder, step)
    with replacing_folder(checkpoint_path(folder, step, BEST_HISTORY)) as kept:
        for path in filter(Path.exists, (checkpoint / name for name in (*_MODEL_FILES, MANIFEST))):
            if path.is_dir():
                shutil.copytree(path, kept / path.name, copy_function=link_or_copy)
            else:
                link_or_copy(path, kept / path.name)


def best_weights(folder: Path, step: int) -> Path | None:
    places = (checkpoint_path(folder, step, kind) for kind in (BEST_HISTORY, "checkpoints"))
    return next((path for path in places if find_damage(path, only=_MODEL_FILES) is None), None)


def prune(folder: Path, keep: int, state: State) -> bool:
    """The newest checkpoint that is known to be sound always stays. Says whether it stayed for that reason alone."""
    checkpoints = list_checkpoints(folder)
    states = {step: read_json(path / STATE) for step, path in checkpoints.items()}
    regular = [step for step in checkpoints if not states[step].get("provisional")]
    wanted = {*regular[-keep:], *list(checkpoints)[-1:], *(step for step in regular if step == state.stable_until)}
    sound = [step for step in checkpoints if step <= state.sound_step][-1:]
    bests = {state.best_step, *(states[step].get("best_step") for step in (*wanted, *sound))}
    unwanted = [path for step, path in checkpoints.items() if step not in (*wanted, *sound)]
    unwanted += [path for step, path in list_checkpoints(folder, BEST_HISTORY).items() if step not in bests]
    for path in unwanted:
        _set_aside_additions(folder, path)
        # Renamed first, so that a kill cannot leave half a checkpoint under an intact one's name.
        shutil.rmtree(path.rename(path.with_name(f".{path.name}.tmp")))
    return not wanted.issuperset(sound)


def _set_aside_additions(folder: Path, checkpoint: Path) -> None:
    """What a user has put in a checkpoint outlives it."""
    sealed = {name.partition("/")[0] for name in read_json(checkpoint / MANIFEST).get("files", ())}
    if added := [path for path in checkpoint.iterdir() if sealed and path.name not in (*sealed, MANIFEST)]:
        aside = free_place(folder, checkpoint.name)
        aside.mkdir(parents=True)
        for path in added:
            path.rename(aside / path.name)
