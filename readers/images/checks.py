"""Decode each image once before training, and remember the good ones."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from samestep.readers.images.copies import LOOK_BYTES, SIDE_FOR_LOOK, look_of
from samestep.readers.images.depth import peaks_of
from samestep.readers.images.files import ImageRef, as_shown, has_deep_colour, open_raw, orientation
from samestep.readers.images.files import content_id as content_id
from samestep.readers.io.cache import cached_each, chunks, file_stamp
from samestep.readers.io.urls import is_url
from samestep.utils.cores import map_ahead, usable_cores
from samestep.utils.errors import BadExample
from samestep.utils.outages import patiently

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
    witness = None  # a good image from nearby
    with progress:
        while block := list(islice(remaining, 64 * _CHUNK)):
            places = (f"{file_stamp(image.path)} {image.offset} {image.size} {image.data!r}" for image in block)
            keys = np.array([content_id(os.fsencode(place)) for place in places])
            groups = [(keys[chunk].tolist(), [block[position] for position in chunk]) for chunk in chunks(keys, _CHUNK)]
            folders = cached_each("images", ((key, partial(_write_facts, some)) for key, some in groups))
            for (_, some), folder in zip(groups, folders, strict=True):
                found = np.load(folder / "facts.npy").tolist()
                witness = next((image for image, facts in zip(some, found, strict=True) if facts != _NO_FACTS), witness)
                for image, facts in zip(some, found, strict=True):
                    yield ImageFacts(*facts) if facts != _NO_FACTS else _check_again(image, witness)
                progress.update(len(some))


def _check_again(image: ImageRef, witness: ImageRef | None) -> ImageFacts | BadExample:
    """A fault is never remembered, since its fix (a permission, a mount) may leave the file untouched.

    It counts only at a time when a good image is there, or else the whole folder has gone for the moment.
    """
    if witness is None or witness.data is not None or is_url(witness.path):
        return check_image(image)

    def attempt() -> ImageFacts | BadExample:
        Path(witness.path).stat()
        result = check_image(image)
        Path(witness.path).stat()
        return result

    return patiently(attempt, witness.path)


def _write_facts(images: list[ImageRef], folder: Path) -> None:
    tasks = [images[start : start + _TASK] for start in range(0, len(images), _TASK)]
    checked = map_ahead(lambda task: list(map(check_image, task)), tasks, min(usable_cores(), 16), len(tasks))
    results = chain.from_iterable(checked)
    rows = [tuple(each) if isinstance(each, ImageFacts) else _NO_FACTS for each in results]
    np.save(folder / "facts.npy", np.array(rows, _FACTS))
