"""Accelerate training scripts whose optimizer step does not depend on micro-batches, processes or interruptions."""

from pathlib import Path
from collections.abc import Callable
import os
from importlib import import_module
from typing import Any

__version__ = "0.2.0"
__all__ = ["fit", "load"]


def fit(task: str, **options: Any) -> dict[str, Any]:
    """Run `samestep train TASK` in this process, with its options as keywords, and return its results.json.

    Bad input raises `UserError`. As with the command, the same call again continues the run in `checkpoint_dir`.
    """
    from samestep.training import run_task

    return run_task(task, options)


def load(path: str | os.PathLike[str], load: Callable[[Path], Any] | None = None, *, arch: str | None = None) -> Any:
    """Open a saved model (`model/`, `best/`, or the run folder that holds them) on the CPU, in evaluation mode.

    For a task of your own, `load` makes the model from its folder, as for `do_test`. A card can only choose among
    the packages under tasks/, so opening a folder never runs code that the folder names.
    """
    from samestep import tasks
    from samestep.utils import UserError, saved

    if load is None and not saved.saved_model(path):
        from samestep.tasks.contrastive.open_clip.source import is_open_clip
        from samestep.tasks.contrastive.saving import open_model

        if is_open_clip(str(path), arch):
            return open_model(str(path), "cpu", arch=arch)
    folder = saved.any_model(path) or saved.find_model(path)
    if load is None:
        task = saved.read_model_config(folder)["task"]
        if task not in [each.parent.name for each in Path(tasks.__file__).parent.glob("*/model.py")]:
            raise UserError(
                f"{folder} holds a model of the task '{task}', which this samestep does not have. If the task is your "
                "own, open it with samestep.load(path, load=your_function). Otherwise upgrade samestep."
            )
        load = import_module(f"samestep.tasks.{task}.saving").load
    return load(folder).eval()
