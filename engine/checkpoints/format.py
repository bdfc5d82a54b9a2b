"""A checkpoint's files. Reading them runs no code."""

import io
import json
import pickle
from collections import deque
from collections.abc import Collection
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from samestep.engine.checkpoints.shards import join_shards, read_shards
from samestep.engine.checkpoints.state import State
from samestep.utils.errors import UserError
from samestep.utils.files import checksum
from samestep.utils.text.yaml_files import load_yaml

FORMAT = 3
CONFIG = "config.yaml"
MANIFEST, STATE, WEIGHTS, OPTIMIZER = "manifest.json", "state.json", "model.safetensors", "optimizer.bin"
EXTRA_STATE, AVERAGE = "extra_state.bin", "ema.bin"
# Data only, like the types that `weights_only` allows by itself.
_PLAIN_TYPES: list[Any] = [
    *(deque, np.dtype, np.ndarray, np.float64(0).__reduce__()[0], np.zeros(1).__reduce__()[0]),
    *{type(np.dtype(code)) for code in "?bBhHiIlLefd"},
]


def numbered(kind: str, index: int) -> str:
    """Accelerate's name for the file of an optimizer or a scheduler."""
    return f"{kind}_{index}.bin" if index else f"{kind}.bin"


def stored_options(run_folder: Path) -> dict[str, Any]:
    """What config.yaml holds, or nothing if it has been deleted."""
    path = run_folder / CONFIG
    try:
        return dict(load_yaml(path.read_bytes(), path)) if path.exists() else {}
    except (yaml.YAMLError, TypeError, ValueError):
        raise UserError(f"{path} is damaged. Restore it, or delete it and give all of the run's options.") from None


def seal(folder: Path, state: State) -> None:
    """Add the state, and a manifest with every file's checksum."""
    (folder / STATE).write_text(json.dumps(asdict(replace(state, migrated_options=None)), indent=1))
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    files = {
        path.relative_to(folder).as_posix(): {"bytes": path.stat().st_size, "xxh3_128": checksum(path)}
        for path in paths
    }
    (folder / MANIFEST).write_text(json.dumps({"format": FORMAT, "step": state.step, "files": files}, indent=1))


def find_damage(folder: Path, only: Collection[str] | None = None) -> str | None:
    """What is wrong with a checkpoint, or with `only` those of its files. None if it is intact."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise UserError(f"{folder} has format {manifest['format']}, from a newer samestep. Upgrade samestep.")
        for name in dict.fromkeys([STATE, WEIGHTS, OPTIMIZER, *manifest["files"]]):
            if only is not None and name.partition("/")[0] not in only:
                continue
            path, entry = folder / name, manifest["files"][name]
            if not path.is_file():
                return f"{name} is missing"
            if path.stat().st_size != entry["bytes"] or checksum(path) != entry["xxh3_128"]:
                return f"{name} does not match its checksum"
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return f"{MANIFEST} is missing or unreadable"
    return None


def load_data(path: Path, mapped: bool = False) -> Any:
    """The tensors of a `mapped` file are read as they are used, and so are sharded ones."""
    try:
        content = _load(path, mapped)
        return join_shards(content, shards) if (shards := read_shards(path)) else content
    except FileNotFoundError:
        raise UserError(f"{path} is missing: the run was saved without that registered object.") from None
    except pickle.UnpicklingError:
        raise UserError(f"{path} holds more than tensors and plain values, and loading it could run code.") from None


def check_loadable(what: str, state: Any) -> None:
    """Refuse at the start what would otherwise fail at the first resume."""
    saved = io.BytesIO()
    try:
        torch.save(state, saved)
        _load(io.BytesIO(saved.getvalue()))
    except (pickle.PickleError, AttributeError, TypeError):
        raise UserError(
            f"{what} holds more than tensors and plain values, so a checkpoint could not be loaded without running "
            "code. Return numbers, strings, lists and dicts, or allow the class: torch.serialization.add_safe_globals."
        ) from None


def _load(file: Path | io.BytesIO, mapped: bool = False) -> Any:
    allowed = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([each for each in _PLAIN_TYPES if each not in allowed]):
        return torch.load(file, map_location="cpu", weights_only=True, mmap=mapped)
