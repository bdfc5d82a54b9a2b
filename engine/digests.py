"""Short digests of tensors and plain values, to tell whether they have changed."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
import xxhash

SAMPLED_ROWS = 4096
DEPTH = 6  # of nested containers


def tensors_digest(tensors: Iterable[torch.Tensor]) -> str:
    digest = xxhash.xxh3_128()
    for tensor in tensors:
        digest.update(_bytes(tensor))
    return digest.hexdigest()


def describe_values(values: Any) -> str:
    return short_digest(value_bytes(values, DEPTH))


def short_digest(parts: Iterable[Any]) -> str:
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:10]


def _bytes(tensor: torch.Tensor) -> Any:
    dense = tensor.detach().cpu() if tensor.layout == torch.strided else tensor.detach().cpu().to_dense()
    return dense.contiguous().reshape(-1).view(torch.uint8).numpy()


def sample_rows(rows: Any) -> Any:
    return rows[:: max(1, len(rows) // SAMPLED_ROWS)]


def value_bytes(held: Any, depth: int) -> Iterator[Any]:
    if isinstance(held, str | os.PathLike):
        # The folder may move, so an absolute path counts by its last two parts.
        text = str(held)
        yield repr(text.split(os.sep)[-2:] if text.startswith(os.sep) else text).encode()  # noqa: PTH206
    elif isinstance(held, bytes):
        yield held
    elif isinstance(held, int | float | np.generic | range):
        yield repr(held).encode()
    elif isinstance(held, torch.Tensor):
        yield _bytes(sample_rows(held) if held.ndim and held.layout == torch.strided else held)
    elif isinstance(held, np.ndarray) and held.dtype != object:
        yield (sample_rows(held) if held.ndim else held).tobytes()
    elif is_instance(held, "PIL.Image", "Image"):
        yield held.tobytes()
    elif depth and isinstance(held, list | tuple | np.ndarray | Mapping):
        for part in sample_rows(list(held.values()) if isinstance(held, Mapping) else held):
            yield from value_bytes(part, depth - 1)
    elif depth and is_dataclass(held):
        yield from value_bytes(getattr(held, "__dict__", {}), depth - 1)


def is_instance(value: Any, module: str, name: str) -> bool:
    """Without importing the library: one that is not loaded has no instances."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))
