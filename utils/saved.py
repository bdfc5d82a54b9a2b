"""`samestep.json`, the card that says what a saved model is and how to rebuild it."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from samestep.utils.errors import UserError

CARD = "samestep.json"
MODEL_FORMAT = 1
KINDS = ("contrastive", "exif", "vlm", "series", "mesh")


def write_card(folder: Path, task: str, **settings: Any) -> None:
    """`task` names the folder under tasks/ whose `saving.load(folder)` opens the model."""
    card = {"format": MODEL_FORMAT, "task": task, **settings}
    (folder / CARD).write_text(json.dumps(card, indent=2) + "\n", encoding="utf-8")


def read_card(folder: Path, *tasks: str) -> dict[str, Any]:
    """The card of the model in `folder`, which must be of one of `tasks` if any are named."""
    path = folder / CARD
    try:
        card: dict[str, Any] = json.loads(path.read_bytes())
        version, task = int(card["format"]), card["task"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is missing or damaged ({error}). Name a run's model/ or best/ folder.") from None
    if version > MODEL_FORMAT or task not in KINDS:
        raise UserError(f"{folder} was saved by a newer samestep (format {version}, task {task}). Upgrade samestep.")
    if tasks and task not in tasks:
        raise UserError(f"{folder} holds a model of the {task} task, and this command needs: {' or '.join(tasks)}.")
    return card


def saved_model(path: str | os.PathLike[str]) -> Path | None:
    """The model that `path` means: the folder itself or, in a run folder, `best/` and failing that `model/`."""
    root = Path(path).expanduser()
    return next((folder for folder in (root, root / "best", root / "model") if (folder / CARD).is_file()), None)


def find_model(path: str | os.PathLike[str]) -> Path:
    folder = saved_model(path)
    if folder is None:
        cause = f"holds no samestep model (no {CARD})" if Path(path).exists() else "does not exist"
        raise UserError(f"{path} {cause}. Name a run folder, or its model/ or best/ folder.")
    return folder


@contextmanager
def reading_model(folder: Path) -> Iterator[None]:
    """Turns whatever a damaged or incomplete folder raises into one message."""
    try:
        yield
    except (OSError, KeyError, TypeError, ValueError, RuntimeError, SafetensorError) as error:
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"{folder} is damaged or incomplete ({cause}). Copy the whole folder again.") from None
