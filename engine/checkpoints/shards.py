"""The sharded tensors of a checkpoint's file, which lie in a folder beside it: optimizer.shards/ for optimizer.bin.

`torch.distributed.checkpoint` writes them as safetensors, each rank its own rows. They are read back as deferred
tensors of the unsharded shape, so a resumed run takes the rows that it needs, however many ranks it has.
"""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from samestep.engine import internals
from samestep.engine.distributed.backends import is_sharded_by_rows
from samestep.engine.weights.deferred import Deferred, Rows, deferred
from samestep.engine.weights.files import open_tensors

# The writer copies a file's contents in host memory, so files stay small.
FILE_BYTES = 1 << 26
_REFERENCE = "in the shards as"


def shards_of(path: Path) -> Path:
    return path.with_suffix(".shards")


def split_off_shards(content: Any) -> tuple[Any, dict[str, DTensor]]:
    """Nested dicts with a reference in place of each sharded tensor, and those tensors. All processes call this."""
    shards: dict[str, DTensor] = {}

    def split(value: Any, name: str) -> Any:
        if type(value) is dict:
            return {key: split(each, f"{name}/{key}".lstrip("/")) for key, each in value.items()}
        if not isinstance(value, DTensor):
            return value
        if not is_sharded_by_rows(value):
            return value.full_tensor().cpu()
        shards[name] = value
        return {_REFERENCE: name}

    return split(content, ""), shards


def join_shards(content: Any, shards: Mapping[str, Tensor]) -> Any:
    if type(content) is not dict:
        return content
    if _REFERENCE in content:
        return shards[content[_REFERENCE]]
    return {key: join_shards(each, shards) for key, each in content.items()}


def write_shards(shards: Mapping[str, DTensor], path: Path) -> None:
    """Beside `path`. All processes call this."""
    if not shards:
        return
    from torch.distributed import checkpoint as dcp  # slow to import, and only FSDP needs it

    files, number, size = {}, 1, 0
    for name, tensor in shards.items():
        number, size = (number + 1, 0) if size >= FILE_BYTES else (number, size)
        files[name] = number
        size += tensor.numel() * tensor.element_size() // tensor.device_mesh.size()
    writer = dcp.HuggingFaceStorageWriter(str(shards_of(path)), files, save_distributed=True)  # type: ignore[attr-defined]
    try:
        dcp.save(dict(shards), storage_writer=writer)  # type: ignore[attr-defined]
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        cause, _ = next(iter(error.failures.values()))
        raise cause from None


def read_shards(path: Path) -> dict[str, Deferred]:
    """Those beside `path`, if any."""
    pieces: dict[str, dict[int, Deferred]] = {}
    for file in shards_of(path).glob("*.safetensors"):
        tensors = open_tensors(file, stays_open=False)  # a large run has more files than a process may open
        for name, first_row in internals.first_rows_of_shards(file).items():
            if len(tensors[name]) or name not in pieces:
                pieces.setdefault(name, {})[first_row] = tensors[name]
    joined = {}
    for name, parts in pieces.items():
        first = next(iter(parts.values()))
        shape = (sum(map(len, parts.values())), *first.shape[1:])
        joined[name] = deferred(partial(_read_rows, dict(sorted(parts.items())), shape[0]), shape, first.dtype)
    return joined


def _read_rows(parts: Mapping[int, Deferred], count: int, rows: Rows) -> Tensor:
    start, stop = (0, count) if rows is ... else rows.indices(count)[:2]
    return torch.cat([part.read(slice(max(start - at, 0), max(stop - at, 0))) for at, part in parts.items()])
