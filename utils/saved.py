"""Finding a saved model, and its card: `samestep.json`, which says what the model is and how to build it."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from samestep.utils.errors import UserError
from samestep.utils.memory import is_out_of_memory
from samestep.utils.options import CheckpointOptions

MODEL_CONFIG = "samestep.json"
MODEL_FORMAT = 1
WEIGHTS = "model.safetensors"
WEIGHT_FILES = (WEIGHTS, "pytorch_model.bin", "checkpoint.pth")
# The engine writes scores.json beside whatever a model's own `export` wrote.
_SIGNS_OF_A_MODEL = (*WEIGHT_FILES, f"{WEIGHTS}.index.json", "adapter_config.json", "scores.json")


def write_model_config(folder: Path, task: str, **settings: Any) -> None:
    card = {"format": MODEL_FORMAT, "task": task, **settings}
    (folder / MODEL_CONFIG).write_text(json.dumps(card, indent=2) + "\n", encoding="utf-8")


def read_model_config(folder: Path, *tasks: str) -> dict[str, Any]:
    """The card of the model in `folder`, which must be of one of `tasks` if any are named."""
    if not (folder / MODEL_CONFIG).exists():
        raise no_model(folder)
    with reading_model(folder / MODEL_CONFIG):
        card: dict[str, Any] = json.loads((folder / MODEL_CONFIG).read_bytes())
        version, task = int(card["format"]), card["task"]
    if version > MODEL_FORMAT:
        raise UserError(f"{folder} was saved by a newer samestep (format {version}). Upgrade samestep.")
    if tasks and task not in tasks:
        raise UserError(f"{folder} holds a model of the {task} task, and this command needs: {' or '.join(tasks)}.")
    return card


def saved_model(path: str | os.PathLike[str]) -> Path | None:
    """The folder with a card that `path` means. This is the one test of whether a model is ours or foreign."""
    return _first_folder_with([MODEL_CONFIG], path)


def resumed_model(args: CheckpointOptions) -> Path | None:
    """The model that a run has exported, if it goes on. That has what the run derived from its data as it began."""
    return saved_model(args.checkpoint_dir) if args.resumes else None


def find_model(path: str | os.PathLike[str]) -> Path:
    folder = saved_model(path)
    if folder is None:
        raise no_model(path)
    return folder


def any_model(path: str | os.PathLike[str]) -> Path | None:
    """As `saved_model` or, failing that, a file or folder of weights without a card, which a task may know."""
    root = Path(path).expanduser()
    return root if root.is_file() else saved_model(root) or _first_folder_with(_SIGNS_OF_A_MODEL, root)


def no_model(path: str | os.PathLike[str]) -> UserError:
    if weights := _first_folder_with(_SIGNS_OF_A_MODEL, path):
        return UserError(
            f"{weights} has no {MODEL_CONFIG} to say which model its weights belong to. If they are a state dict of "
            "your own model, open them with samestep.load(path, load=your_function). Otherwise name a "
            "samestep run folder."
        )
    cause = f"holds no samestep model (no {MODEL_CONFIG})" if Path(path).expanduser().exists() else "does not exist"
    return UserError(f"{path} {cause}. Name a run folder, or its model/ or best/ folder.")


@contextmanager
def reading_model(path: Path) -> Iterator[None]:
    """Turns whatever a damaged or incomplete model raises into one message."""
    try:
        yield
    except (OSError, KeyError, TypeError, ValueError, RuntimeError, SafetensorError) as error:
        if is_out_of_memory(error):
            raise
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"{path} is damaged or incomplete ({cause}). Copy the model again.") from None


def _first_folder_with(names: Sequence[str], path: str | os.PathLike[str]) -> Path | None:
    """The folder itself or, in a run folder, `best/` and failing that `model/`."""
    root = Path(path).expanduser()
    folders = (root, root / "best", root / "model")
    return next((folder for folder in folders if any((folder / name).is_file() for name in names)), None)
