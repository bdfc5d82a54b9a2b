"""Decode each image once before training, and remember the good ones."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from samestep.readers.images.copies import LOOK_BYTES, SIDE_FOR_LOOK, look_of
from samestep.readers.images.depth import peaks_of
from samestep.readers.images.files import ImageRef, as_shown, has_deep_colour, open_raw, orientation
from samestep.readers.io.cache import cached_each, chunks, file_stamp
from samestep.utils.cores import usable_cores
from samestep.utils.errors import BadExample

_CHUNK, _TASK = 1024, 16
_FACTS = np.dtype(f"i8, i8, i8, V{LOOK_BYTES}, f8, f8")
_NO_FACTS = (0, 0, 0, bytes(LOOK_BYTES), 0, 0)


class ImageFacts(NamedTuple):
    id: int  # the same for the same bytes, wherever they lie
    width: int  # upright
    height: int
    look: bytes = b""  # its perceptual hash
    integer_peak: float = 0.0  # the brightest pixel of an image of more than 8 bits
    float_peak: float = 0.0


def content_id(data: bytes) -> int:
    """A hash that fits int64."""
    return xxhash.xxh3_64_intdigest(data) >> 1


def check_image(image: ImageRef) -> ImageFacts | BadExample:
    try:
        data = image.read_bytes()
        with open_raw(replace(image, data=data)) as raw:
            size, is_deep_colour = raw.size, has_deep_colour(raw)
            # A JPEG at an eighth of its size is still read to its last byte.
            if not raw.draft(None, (SIDE_FOR_LOOK, SIDE_FOR_LOOK)):
                shown = as_shown(raw)
                return ImageFacts(content_id(data), *shown.size, look_of(shown), *peaks_of(raw, is_deep_colour))
            turn = orientation(raw)
            shown = raw if turn == 1 and raw.mode == "RGB" else as_shown(raw)
            return ImageFacts(content_id(data), *(size[::-1] if turn in (5, 6, 7, 8) else size), look_of(shown))
    except BadExample as bad:
        return BadExample(bad.file, bad.reason)  # A fresh one: the traceback would keep the image's bytes alive.


def check_images(images: Iterable[ImageRef], total: int | None = None) -> Iterator[ImageFacts | BadExample]:
    """Each image's facts or fault, in order. Images whose paths, sizes and times are unchanged are not read again."""
    from tqdm import tqdm

    remaining = iter(images)
    progress = tqdm(desc="Checking images", total=total, unit=" images", delay=2, leave=False, disable=None)
    with ThreadPoolExecutor(min(usable_cores(), 16)) as pool, progress:
        while block := list(islice(remaining, 64 * _CHUNK)):
            places = (f"{file_stamp(image.path)} {image.offset} {image.size} {image.data!r}" for image in block)
            keys = np.array([content_id(os.fsencode(place)) for place in places])
            groups = [(keys[chunk].tolist(), [block[position] for position in chunk]) for chunk in chunks(keys, _CHUNK)]
            folders = cached_each("images", ((key, partial(_write_facts, some, pool)) for key, some in groups))
            for (_, some), folder in zip(groups, folders, strict=True):
                # A fault is checked again, since its fix (a permission, a mount) may leave the file untouched.
                for image, facts in zip(some, np.load(folder / "facts.npy").tolist(), strict=True):
                    yield ImageFacts(*facts) if facts != _NO_FACTS else check_image(image)
                progress.update(len(some))


def _write_facts(images: list[ImageRef], pool: ThreadPoolExecutor, folder: Path) -> None:
    tasks = [images[start : start + _TASK] for start in range(0, len(images), _TASK)]
    results = chain.from_iterable(pool.map(lambda task: list(map(check_image, task)), tasks))
    rows = [tuple(each) if isinstance(each, ImageFacts) else _NO_FACTS for each in results]
    np.save(folder / "facts.npy", np.array(rows, _FACTS))
