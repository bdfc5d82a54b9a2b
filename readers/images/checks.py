"""Decode each image once before training, and remember the good ones."""

import os
import sqlite3
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from importlib.util import find_spec
from itertools import islice
from typing import NamedTuple

import PIL
import xxhash

from samestep.readers.images.files import ImageRef, as_shown, open_raw, orientation
from samestep.utils.errors import BadExample
from samestep.utils.files import cache_dir

_CHUNK, _TASK = 4096, 16


class ImageFacts(NamedTuple):
    id: int  # the same for the same bytes, wherever they lie
    width: int  # upright
    height: int


def content_id(data: bytes) -> int:
    """A hash that fits int64."""
    return xxhash.xxh3_64_intdigest(data) >> 1


def check_image(image: ImageRef) -> ImageFacts | BadExample:
    try:
        data = image.read_bytes()
        with open_raw(replace(image, data=data)) as raw:
            size = raw.size
            # A JPEG at an eighth of its size is still read to its last byte.
            if not raw.draft(None, (1, 1)):
                return ImageFacts(content_id(data), *as_shown(raw).size)
            raw.load()
            return ImageFacts(content_id(data), *(size[::-1] if orientation(raw) in (5, 6, 7, 8) else size))
    except BadExample as bad:
        return BadExample(bad.file, bad.reason)  # A fresh one: the traceback would keep the image's bytes alive.


def check_images(images: Iterable[ImageRef], total: int | None = None) -> Iterator[ImageFacts | BadExample]:
    """Each image's facts or fault, in order. An image whose path, size and time are unchanged is not read again."""
    from tqdm import tqdm

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    decoders = f"{PIL.__version__} {find_spec('pillow_heif') is not None}"
    remaining = iter(images)
    progress = tqdm(desc="Checking images", total=total, unit=" images", delay=2, leave=False, disable=None)
    with closing(_open_memory()) as memory, ThreadPoolExecutor(min(cores, 16)) as pool, progress:
        while chunk := list(islice(remaining, _CHUNK)):
            keys = [_key(image, decoders) for image in chunk]
            known = _recall(memory, keys)
            new = [image for image, key in zip(chunk, keys, strict=True) if key not in known]
            tasks = [new[start : start + _TASK] for start in range(0, len(new), _TASK)]
            fresh = (each for done in pool.map(lambda task: list(map(check_image, task)), tasks) for each in done)
            results = [known[key] if key in known else next(fresh) for key in keys]
            # Faults are not kept, since their mend (a permission, a package) may leave the file untouched.
            good = [
                (key, *facts)
                for key, facts in zip(keys, results, strict=True)
                if key is not None and key not in known and isinstance(facts, ImageFacts)
            ]
            with suppress(sqlite3.Error), memory:
                memory.executemany("INSERT OR REPLACE INTO images VALUES (?, ?, ?, ?)", good)
            progress.update(len(chunk))
            yield from results


def _key(image: ImageRef, decoders: str) -> int | None:
    try:
        status = image.stat() if image.data is None else None
    except BadExample:
        return None
    if status is None:
        return None
    # The change time catches a file that was replaced by a copy with its old date.
    stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return content_id(os.fsencode(f"{image.path}\0{image.offset} {image.size} {stamp} {decoders}"))


def _recall(memory: sqlite3.Connection, keys: list[int | None]) -> dict[int | None, ImageFacts]:
    try:
        rows = memory.execute(f"SELECT * FROM images WHERE key IN ({','.join('?' * len(keys))})", keys)
        return {key: ImageFacts(*facts) for key, *facts in rows}
    except sqlite3.Error:
        return {}


def _open_memory() -> sqlite3.Connection:
    """A cache that is damaged, read-only or on a file system without locks costs time, never the run."""
    try:
        memory = sqlite3.connect(cache_dir("data") / "images-1.sqlite", timeout=10)
    except (sqlite3.Error, OSError):
        memory = sqlite3.connect(":memory:")
    with suppress(sqlite3.Error):
        memory.execute("CREATE TABLE IF NOT EXISTS images (key INTEGER PRIMARY KEY, id INT, width INT, height INT)")
    return memory
