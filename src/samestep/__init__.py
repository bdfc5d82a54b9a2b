"""Accelerate training scripts whose optimizer step does not depend on micro-batches, processes or interruptions."""

from pathlib import Path
from collections.abc import Callable
import os
from typing import Any

__version__ = "0.3.0"
__all__ = ["fit", "load"]


def fit(task: str, **options: Any) -> dict[str, Any]:
    """Run `samestep train TASK` in this process, with its options as keywords, and return its results.json.

    Bad input raises `UserError`. As with the command, the same call again continues the run in `checkpoint_dir`.
    """
    from samestep.training import run_task

    return run_task(task, options)


def load(path: str | os.PathLike[str], load: Callable[[Path], Any] | None = None, device: Any = None, *, arch: str | None = None) -> Any:
    """Open a saved model (`model/`, `best/`, or the run folder that holds them) or one on the Hub, for evaluation.

    It is on the CPU, unless `device` names another, such as "cuda". For a task of your own, `load` makes the model
    from its folder, as for `do_test`. A card can only choose among the packages under tasks/, so opening a folder
    never runs code that the folder names.
    """
    from samestep.loading import load_any

    return load_any(path, load, device, arch)
