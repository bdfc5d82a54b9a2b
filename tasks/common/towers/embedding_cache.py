"""A frozen tower's outputs on disk, so that each distinct input is embedded once, across runs and restarts."""

import time
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from accelerate import Accelerator
from torch import Tensor

from samestep.engine.toolkit import all_gather_objects, on_all_ranks, precision_in_use
from samestep.readers.io.cache import cache_root, cached_each, chunks, free_bytes, is_cached
from samestep.readers.io.mapping import map_array
from samestep.tasks.common.inference import batches
from samestep.utils.cores import choose_workers, map_ahead
from samestep.utils.logger import Logger
from samestep.utils.outages import patiently

_BATCH = 32
_BOUNDS = "bounds.npy"
_MOST_OF_THE_DISK = 0.8  # of what is free, so that checkpoints still fit


class NoRoom(Exception):
    """On all processes together."""


class EmbeddingCache:
    """Rows by content id, in memory-mapped files. `ids` has those of each file's rows."""

    def __init__(self, files: list[Path], ids: list[np.ndarray]) -> None:
        self._files, self._starts = files, np.cumsum([0, *map(len, ids)])
        self._ids, self._places = np.unique(np.concatenate([np.empty(0, np.int64), *ids]), return_index=True)

    def __getitem__(self, content_id: int) -> np.ndarray:
        place = self._places[self._ids.searchsorted(content_id)]
        chunk = int(self._starts.searchsorted(place, side="right")) - 1
        rows, row = _mapped(self._files[chunk]), place - self._starts[chunk]
        bounds = _bounds(self._files[chunk])
        return np.asarray(rows[row] if bounds is None else rows[bounds[row] : bounds[row + 1]])


_mapped = lru_cache(maxsize=512)(map_array)  # each map holds a file open


@lru_cache(maxsize=4096)
def _bounds(rows: Path) -> np.ndarray | None:
    """Where embeddings of different lengths begin and end."""
    names = patiently(lambda: [each.name for each in rows.parent.iterdir()], rows.parent)
    return np.array(map_array(rows.with_name(_BOUNDS))) if _BOUNDS in names else None


def fill_cache(
    key: str,
    ids: np.ndarray,
    compute: Callable[[list[Any]], Tensor | list[Tensor]],
    accelerator: Accelerator,
    logger: Logger,
    what: str = "inputs",
    rows_per_chunk: int = 1024,
    read: Callable[[int], Any] = int,
    workers: int | None = 0,
    row_bytes: float | None = None,
    in_half: bool = False,
    results: str = "embeddings",
) -> EmbeddingCache:
    """A cache that holds all of `ids`. `compute` embeds a batch of what `read` gives for places in `ids`.

    `compute` gives a list where the embeddings differ in length.
    `workers` threads run `read` ahead of `compute`. None leaves their number to the cores and the device.
    `key` names the model and preprocessing. All processes call this together, and those with one cache share the work.
    A row's rounding depends on the batch that it was computed in, so a chunk is reused in full or not at all.
    With `row_bytes`, an estimate of a row's size, the cache's size is stated first, and `NoRoom` may be raised.
    With `in_half`, a chunk is stored as float16 if its values fit.
    `what` names the inputs in messages, and `results` what is computed of them.
    """
    distinct = np.sort(np.unique(ids, return_index=True)[1])
    groups = [distinct[chunk] for chunk in chunks(ids[distinct], rows_per_chunk)]
    files: dict[int, Path] = {}
    shown = 0.0
    key = xxhash.xxh3_128_hexdigest(f"{key} {arithmetic(accelerator.device)} {precision_in_use(accelerator)}".encode())

    if row_bytes is not None:
        missing = sum(len(group) for group in groups if not is_cached("embeddings", (key, ids[group].tolist())))
        _check_room(len(distinct) * row_bytes, missing * row_bytes, accelerator, logger, what)

    def embed(number: int, folder: Path) -> None:
        nonlocal shown
        if not shown or time.monotonic() > shown + 20:
            logger.log_messages(f"Caching the {results} for the {what}: {number / len(groups):.0%}")
            shown = time.monotonic()
        inputs = map_ahead(read, groups[number].tolist(), choose_workers(workers, accelerator.device.type), 2 * _BATCH)
        with torch.no_grad(), accelerator.autocast():
            parts = [_on_host(compute(batch)) for batch in batches(inputs, _BATCH)]
        ragged = [each for part in parts if isinstance(part, list) for each in part]
        rows = torch.cat(ragged or [part for part in parts if isinstance(part, Tensor)])
        if ragged:
            np.save(folder / _BOUNDS, np.cumsum([0, *map(len, ragged)]))
        if in_half and float(rows.abs().max()) <= torch.finfo(torch.float16).max:
            rows = rows.half()
        np.save(folder / "rows.npy", (rows if rows.dtype == torch.float16 else rows.float()).numpy())

    def fill(numbers: range) -> None:
        missing = sorted(set(numbers) - files.keys())
        jobs = (((key, ids[groups[number]].tolist()), partial(embed, number)) for number in missing)
        for number, folder in zip(missing, cached_each("embeddings", jobs), strict=True):
            files[number] = folder / "rows.npy"

    local_ranks = accelerator.gather(torch.tensor([accelerator.local_process_index], device=accelerator.device))
    own = range(accelerator.local_process_index, len(groups), int(local_ranks.max()) + 1)
    for numbers in (own, range(len(groups))):
        on_all_ranks(accelerator, partial(fill, numbers), f"embed the {what}")
    if not shown:
        logger.log_messages(f"The {results} for the {what} come from the cache.")
    return EmbeddingCache([files[number] for number in sorted(files)], [ids[group] for group in groups])


def _on_host(embedded: Tensor | list[Tensor]) -> Tensor | list[Tensor]:
    return embedded.cpu() if isinstance(embedded, Tensor) else [each.cpu() for each in embedded]


def _check_room(total: float, missing: float, accelerator: Accelerator, logger: Logger, what: str) -> None:
    free = min(all_gather_objects(accelerator, free_bytes()))
    size = f"The cache of the {what} takes {total / 1e6:,.0f} MB in {cache_root()}"
    if max(all_gather_objects(accelerator, missing)) > _MOST_OF_THE_DISK * free:
        raise NoRoom(f"{size}, which has {free / 1e6:,.0f} MB free")
    logger.log_messages(f"{size}.")


def arithmetic(device: torch.device) -> str:
    """What else decides the rounding."""
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)} {torch.get_float32_matmul_precision()}"
    return f"{device.type} {torch.backends.cpu.get_cpu_capability()} {torch.get_num_threads()}"
