"""Memory maps of files that were intact when the command began. A worker may be the first to open one, much later."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from samestep.utils.outages import patiently


def map_table(path: Path) -> pa.Table:
    def attempt() -> pa.Table:
        with pa.memory_map(str(path)) as file:
            return pa.ipc.open_file(file).read_all()

    return patiently(attempt, path, (OSError, pa.ArrowInvalid))


def map_array(path: Path) -> NDArray[Any]:
    return patiently(lambda: np.asarray(np.load(path, mmap_mode="r")), path, (OSError, ValueError, EOFError))
