"""Reading and writing safetensors files with one tensor in memory at a time."""

import json
import math
import threading
import weakref
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from samestep.engine import internals
from samestep.engine.weights.deferred import Deferred, Rows, deferred, values_of
from samestep.utils.errors import RunError

_ALIGNMENT = 8


def open_tensors(path: str | Path, stays_open: bool = True) -> dict[str, Deferred]:
    """If the file `stays_open`, which is while any of them lives, it may be renamed or deleted.

    The library reads rows only from a memory map, of which a process keeps every page that it has touched.
    """
    with safe_open(path, "pt"):  # checks the header against the file
        file = _File(Path(path), stays_open)
    length = int.from_bytes(file.read(0, 8).numpy().tobytes(), "little")
    header = json.loads(file.read(8, length).numpy().tobytes())
    header.pop("__metadata__", None)

    def one(entry: dict[str, Any]) -> Deferred:
        shape, dtype = entry["shape"], internals.SAFETENSORS_DTYPES[entry["dtype"]]
        start, row_bytes = 8 + length + entry["data_offsets"][0], math.prod(shape[1:]) * dtype.itemsize

        def read(rows: Rows) -> Tensor:
            wanted = range(shape[0] if shape else 1)[slice(None) if rows is ... else rows]
            data = file.read(start + wanted.start * row_bytes, len(wanted) * row_bytes)
            size = (len(wanted), *shape[1:]) if shape else ()
            return data.view(dtype).view(size) if len(data) else torch.empty(size, dtype=dtype)

        return deferred(read, shape, dtype)

    return {name: one(entry) for name, entry in header.items()}


class _File:
    def __init__(self, path: Path, stays_open: bool) -> None:
        self.path, self.lock = path, threading.Lock()  # transformers loads on several threads
        self.opened = path.open("rb") if stays_open else None
        if self.opened is not None:
            weakref.finalize(self, self.opened.close)

    def read(self, start: int, size: int) -> Tensor:
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        with self.lock, self.path.open("rb") if self.opened is None else nullcontext(self.opened) as file:
            file.seek(start)
            if file.readinto(data.numpy().data) != size:
                raise RunError(f"{self.path} was cut short while this run was using it. Restore it, and run again.")
        return data


def write_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    """The library's own writer needs all of them in host memory at once.

    The format is the header's length, a JSON header, and the tensors' bytes. The widest go first, for alignment.
    """
    codes = {dtype: code for code, dtype in internals.SAFETENSORS_DTYPES.items()}
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.numel() * tensor.element_size()
        header[name] = {"dtype": codes[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            if tensors[name].numel():
                file.write(values_of(tensors[name]).cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
