"""A frozen tower's outputs on disk, so that each distinct input is embedded once, across runs and restarts."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import xxhash
from accelerate import Accelerator
from torch import Tensor

from samestep.engine.distributed.collectives import on_all_ranks
from samestep.engine.distributed.launch import precision_in_use
from samestep.utils.files import cache_dir, replacing_file
from samestep.utils.logger import Logger

# Fixed, because a row's last bits depend on the batch that it was computed in.
_BATCH = 32


class EmbeddingCache:
    """Rows by content id, in memory-mapped chunks that each appear whole. `key` names the model and preprocessing."""

    def __init__(self, key: str) -> None:
        self.folder = cache_dir("embeddings") / xxhash.xxh3_128_hexdigest(key.encode())
        self.folder.mkdir(exist_ok=True)
        self._index()

    def _index(self) -> None:
        self._chunks: dict[int, np.ndarray] = {}
        self._paths: list[Path] = []
        ids = [np.empty(0, np.int64)]
        for path in sorted(self.folder.glob("[0-9a-f]*.npy")):
            try:
                ids.append(np.array(np.load(path, mmap_mode="r")["id"]))
                self._paths.append(path)
            except (OSError, ValueError, EOFError, IndexError):
                path.unlink(missing_ok=True)  # damaged: its rows are computed again
        self._starts = np.cumsum([len(each) for each in ids])
        self._ids, self._places = np.unique(np.concatenate(ids), return_index=True)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_chunks": {}}  # a worker maps the files again, and gets no copy of them

    def __getitem__(self, content_id: int) -> np.ndarray:
        found = self._ids.searchsorted(content_id)
        if found == len(self._ids) or self._ids[found] != content_id:
            raise KeyError(content_id)
        place = self._places[found]
        chunk = int(self._starts.searchsorted(place, side="right")) - 1
        if chunk not in self._chunks:
            if len(self._chunks) >= 512:  # each map holds a file open
                self._chunks.pop(next(iter(self._chunks)))
            self._chunks[chunk] = np.asarray(np.load(self._paths[chunk], mmap_mode="r")["row"])
        row: np.ndarray = self._chunks[chunk][place - self._starts[chunk]]
        return row

    def missing(self, ids: np.ndarray, size: int) -> list[np.ndarray]:
        """The index of each absent id's first appearance, in chunks."""
        distinct, first = np.unique(ids, return_index=True)
        absent = np.sort(first[~np.isin(distinct, self._ids)])
        return [absent[start : start + size] for start in range(0, len(absent), size)]

    def add(self, ids: np.ndarray, indices: np.ndarray, compute: Callable[[list[int]], Tensor]) -> None:
        with torch.no_grad():
            parts = [compute(indices[at : at + _BATCH].tolist()).cpu() for at in range(0, len(indices), _BATCH)]
        joined = torch.cat(parts)
        rows = (joined if joined.dtype == torch.float16 else joined.float()).numpy()
        chunk = np.empty(len(rows), [("id", np.int64), ("row", rows.dtype, rows.shape[1:])])
        chunk["id"], chunk["row"] = ids[indices], rows
        with replacing_file(self.folder / f"{xxhash.xxh3_64_hexdigest(ids[indices].tobytes())}.npy") as temporary:
            np.save(temporary, chunk)


def fill_cache(
    key: str,
    ids: np.ndarray,
    compute: Callable[[list[int]], Tensor],
    accelerator: Accelerator | None = None,
    logger: Logger | None = None,
    what: str = "inputs",
    rows_per_chunk: int = 1024,
) -> EmbeddingCache:
    """A cache that holds all of `ids`. `compute(indices)` embeds the inputs at those places in `ids`.

    All processes call this on_all_ranks, and those of one machine share the work. Rows are stored as float32, or as
    float16 if `compute` returns that.
    """
    cache = EmbeddingCache(f"{key} {precision_in_use(accelerator) if accelerator else 'no'}")
    chunks = cache.missing(ids, rows_per_chunk)
    if accelerator is None:
        for chunk in chunks:
            cache.add(ids, chunk, compute)
    else:
        _fill_together(cache, ids, chunks, compute, accelerator, logger, what)
    cache._index()
    return cache


def _fill_together(
    cache: EmbeddingCache,
    ids: np.ndarray,
    chunks: list[np.ndarray],
    compute: Callable[[list[int]], Tensor],
    accelerator: Accelerator,
    logger: Logger | None,
    what: str,
) -> None:
    # This is also the barrier that lets every process see what is missing before any of them adds to it.
    local_ranks = accelerator.gather(torch.tensor([accelerator.local_process_index], device=accelerator.device))
    mine = chunks[accelerator.local_process_index :: int(local_ranks.max()) + 1]
    total = sum(map(len, chunks))

    def work() -> None:
        shown = time.monotonic()
        for done, chunk in enumerate(mine, 1):
            with accelerator.autocast():
                cache.add(ids, chunk, compute)
            if logger and time.monotonic() > shown + 20:
                logger.log_messages(f"  {done / len(mine):.0%} of the {what}")
                shown = time.monotonic()

    if logger and total:
        logger.log_messages(f"Embedding {total:,} {what} once, into {cache.folder}.")
    elif logger:
        logger.log_messages(f"The embeddings of the {what} come from the cache.")
    on_all_ranks(accelerator, work, f"write to {cache.folder}")
