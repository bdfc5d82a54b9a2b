"""Reading a state dict that another project has saved, without running any code from it."""

import argparse
import pickle
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from samestep.utils.errors import UserError
from samestep.utils.memory import is_out_of_memory
from samestep.utils.saved import WEIGHT_FILES, no_model

# Plain containers that training scripts save beside the weights. Building them runs nothing from the file.
_NUMPY_SCALAR = np.float64(0).__reduce__()[0]
_HARMLESS: list[Any] = [argparse.Namespace, np.dtype, _NUMPY_SCALAR, (_NUMPY_SCALAR, "numpy.core.multiarray.scalar")]
_HARMLESS += [type(np.dtype(kind)) for kind in ("f4", "f8", "i4", "i8")]


def read_foreign_weights(path: Path) -> tuple[Path, dict[str, Tensor]]:
    """A checkpoint file, or the one in a folder, and its state dict. Only tensors and plain values are unpickled."""
    file = next(filter(Path.is_file, (path, *(path / name for name in WEIGHT_FILES))), None)
    if file is None:
        raise no_model(path)
    with reading_foreign_weights(file):
        saved = load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True)
    state = saved.get("model", saved) if isinstance(saved, dict) else None
    if not isinstance(state, dict):
        raise _no_checkpoint(file)
    if not any(isinstance(each, Tensor) for each in state.values()):
        raise UserError(
            f"{file} holds no tensors by name. Name a file of weights: torch.save(model.state_dict(), FILE)."
        )
    # DistributedDataParallel adds `module.` to each name.
    return file, {re.sub(r"^(module\.)+", "", str(k)): v for k, v in state.items() if isinstance(v, Tensor)}


@contextmanager
def reading_foreign_weights(file: Path) -> Iterator[None]:
    """Around whatever loads `file` with `weights_only`: allows the harmless containers, and explains a failure."""
    try:
        with torch.serialization.safe_globals(_HARMLESS), warnings.catch_warnings(action="ignore"):
            yield
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror or error}. It may be cut off.") from None
    except Exception as error:  # A file that is cut off, or of another kind, raises nearly anything.
        if is_out_of_memory(error):
            raise
        if isinstance(error, pickle.UnpicklingError) and (named := re.search(r"GLOBAL (\S+)", str(error))):
            raise UserError(
                f"{file} is not a file of plain tensors: it asks to run Python code ({named[1]}) as it loads. "
                "Have its maker save the weights alone: torch.save(model.state_dict(), FILE)."
            ) from None
        raise _no_checkpoint(file) from None


def _no_checkpoint(file: Path) -> UserError:
    return UserError(f"{file} is cut off, or no PyTorch checkpoint. Download it again, or name a run folder.")
