"""Fingerprints of data sets, from what they hold. No example is read for them."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import ConcatDataset, Subset

from samestep.engine.data.order import IterableStream, Source
from samestep.engine.protocols import HasFingerprint, implements

_SAMPLED_ROWS = 4096
_DEPTH = 6
_MOST_COLUMNS = 100


def tensors_digest(tensors: Iterable[torch.Tensor]) -> str:
    digest = xxhash.xxh3_128()
    for tensor in tensors:
        digest.update(_bytes(tensor))
    return digest.hexdigest()


def describe_data(source: Source) -> str:
    """The size, and the data set's own fingerprint or else its arrays'. Released runs hold this, so it is fixed."""
    dataset = source.dataset
    size = "a stream" if source.is_stream else f"{len(dataset):,} examples"
    fingerprint = dataset.fingerprint if implements(dataset, HasFingerprint) else None
    return f"{size} (fingerprint {_short([str(fingerprint or tensors_digest(_arrays(dataset))).encode()])})"


def describe_examples(source: Source, seed: int) -> dict[str, str]:
    """What `describe_data` cannot see, part by part: lists, subsets, joined data sets, and a sampler's choice."""
    parts = dict(_parts("dataset", source.dataset, _DEPTH))
    if source.order is not None and source.order.is_custom:
        parts["sampler"] = repr(source.order.first_epoch(seed)).encode()
    contents = {name: list(_value(part, _DEPTH)) for name, part in parts.items()}
    return {name: _short(content) for name, content in contents.items() if content}


def describe_values(values: Any) -> str:
    return _short(_value(values, _DEPTH))


def _short(parts: Iterable[Any]) -> str:
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:10]


def _bytes(tensor: torch.Tensor) -> Any:
    dense = tensor.detach().cpu() if tensor.layout == torch.strided else tensor.detach().cpu().to_dense()
    return dense.contiguous().reshape(-1).view(torch.uint8).numpy()


def _sample(rows: Any) -> Any:
    return rows[:: max(1, len(rows) // _SAMPLED_ROWS)]


def _arrays(held: Any, depth: int = 0) -> list[torch.Tensor]:
    if isinstance(held, torch.Tensor | np.ndarray):
        if held.ndim == 0 or (isinstance(held, np.ndarray) and held.dtype.kind not in "biuf"):
            return []
        return [_sample(held) if isinstance(held, torch.Tensor) else torch.from_numpy(np.array(_sample(held)))]
    if depth == 4:
        return []
    if isinstance(held, list | tuple):
        parts = list(_sample(held))
    elif isinstance(held, dict):
        parts = list(held.values())[:_SAMPLED_ROWS]
    else:
        attributes = getattr(held, "__dict__", {}) if depth == 0 or hasattr(held, "__getitem__") else {}
        parts = [each for each in attributes.values() if not isinstance(each, list | dict)]
    return [array for part in parts for array in _arrays(part, depth + 1)]


def _parts(name: str, held: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if implements(held, HasFingerprint):
        yield name, str(held.fingerprint)
    elif isinstance(held, Subset):
        yield f"{name}.indices", np.asarray(held.indices).tobytes()
        yield from _parts(f"{name}.dataset", held.dataset, depth)
    elif isinstance(held, ConcatDataset):
        yield f"{name}.cumulative_sizes", held.cumulative_sizes
        for index, part in enumerate(held.datasets):
            yield from _parts(f"{name}.datasets[{index}]", part, depth)
    elif isinstance(held, IterableStream):
        yield from _parts(name, held.dataset, depth)
    elif isinstance(held, list | tuple | range | Mapping | torch.Tensor | np.ndarray):
        yield name, held
    elif _is_instance(held, "datasets", "Dataset"):
        rows = range(0, len(held), max(1, len(held) // 256))
        yield name, held.with_format("arrow")[list(rows)].to_pylist()  # as stored, so that no image is decoded
    elif _is_instance(held, "pandas", "DataFrame") or _is_instance(held, "pandas", "Series"):
        yield name, _sample(held).to_numpy()
    elif depth and isinstance(held, Sized):
        yield from _columns(name, getattr(held, "__dict__", {}), len(held), depth - 1)


def _columns(owner: str, attributes: Mapping[Any, Any], count: int, depth: int) -> Iterator[tuple[str, Any]]:
    """Those with an entry for each example, and the data sets inside. Any other list may be a log or a cache."""
    for name, held in attributes.items():
        is_scalar = isinstance(held, str | bytes) or getattr(held, "ndim", None) == 0
        if is_scalar or not isinstance(held, Sized):
            continue
        if isinstance(held, torch.utils.data.Dataset) or len(held) == count:
            yield from _parts(f"{owner}.{name}", held, depth)
        elif isinstance(held, Mapping | tuple) and depth and len(held) < _MOST_COLUMNS:
            columns = held if isinstance(held, Mapping) else dict(enumerate(held))
            yield from _columns(f"{owner}.{name}", columns, count, depth - 1)


def _value(held: Any, depth: int) -> Iterator[Any]:
    if isinstance(held, str | os.PathLike):
        # The folder may move, so an absolute path counts by its last two parts.
        text = str(held)
        yield repr(text.split(os.sep)[-2:] if text.startswith(os.sep) else text).encode()  # noqa: PTH206
    elif isinstance(held, bytes):
        yield held
    elif isinstance(held, int | float | np.generic | range):
        yield repr(held).encode()
    elif isinstance(held, torch.Tensor):
        yield _bytes(_sample(held) if held.ndim and held.layout == torch.strided else held)
    elif isinstance(held, np.ndarray) and held.dtype != object:
        yield (_sample(held) if held.ndim else held).tobytes()
    elif _is_instance(held, "PIL.Image", "Image"):
        yield held.tobytes()
    elif depth and isinstance(held, list | tuple | np.ndarray | Mapping):
        for part in _sample(list(held.values()) if isinstance(held, Mapping) else held):
            yield from _value(part, depth - 1)
    elif depth and is_dataclass(held):
        yield from _value(getattr(held, "__dict__", {}), depth - 1)


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Without importing the library: one that is not loaded has no instances."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))
