"""Accelerate training scripts whose step is the same however the batch is split and wherever the run was stopped."""

import os
from importlib import import_module
from typing import Any

from samestep import moved

__version__ = "0.1.0"
__all__ = ["load"]

moved.install()


def load(path: str | os.PathLike[str]) -> Any:
    """Open a saved model (`model/`, `best/`, or the run folder that holds them) on the CPU, in evaluation mode."""
    from samestep.utils.saved import find_model, read_card

    folder = find_model(path)
    task = read_card(folder)["task"]
    return import_module(f"samestep.tasks.{task}.saving").load(folder).eval()
