"""Fingerprints of data sets, from what they hold. No example is read for them."""

from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from samestep.engine.data.order import IterableStream, LoaderSpec
from samestep.engine.digests import (
    DEPTH,
    SAMPLED_ROWS,
    is_instance,
    sample_rows,
    short_digest,
    tensors_digest,
    value_bytes,
)
from samestep.engine.protocols import HasFingerprint, implements

_MOST_COLUMNS = 100


def describe_data(source: LoaderSpec) -> str:
    """The size, and the data set's own fingerprint or else its arrays'. Released runs hold this, so it is fixed."""
    dataset = source.dataset
    size = "a stream" if source.is_stream else f"{len(dataset):,} examples"
    fingerprint = dataset.fingerprint if implements(dataset, HasFingerprint) else None
    return f"{size} (fingerprint {short_digest([str(fingerprint or tensors_digest(_arrays(dataset))).encode()])})"


def describe_examples(source: LoaderSpec, seed: int) -> dict[str, str]:
    """What `describe_data` cannot see, part by part: lists, subsets, joined data sets, and a sampler's choice."""
    parts = dict(_parts("dataset", source.dataset, DEPTH))
    if source.order is not None and source.order.is_custom:
        parts["sampler"] = repr(source.order.first_epoch(seed)).encode()
    contents = {name: list(value_bytes(part, DEPTH)) for name, part in parts.items()}
    return {name: short_digest(content) for name, content in contents.items() if content}


def _arrays(held: Any, depth: int = 0) -> list[torch.Tensor]:
    if isinstance(held, torch.Tensor | np.ndarray):
        if held.ndim == 0 or (isinstance(held, np.ndarray) and held.dtype.kind not in "biuf"):
            return []
        return [sample_rows(held) if isinstance(held, torch.Tensor) else torch.from_numpy(np.array(sample_rows(held)))]
    if depth == 4:
        return []
    if isinstance(held, list | tuple):
        parts = list(sample_rows(held))
    elif isinstance(held, dict):
        parts = list(held.values())[:SAMPLED_ROWS]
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
    elif is_instance(held, "datasets", "Dataset"):
        rows = range(0, len(held), max(1, len(held) // 256))
        yield name, held.with_format("arrow")[list(rows)].to_pylist()  # as stored, so that no image is decoded
    elif is_instance(held, "pandas", "DataFrame") or is_instance(held, "pandas", "Series"):
        yield name, sample_rows(held).to_numpy()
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
