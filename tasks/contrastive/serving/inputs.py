"""From what a request holds to what the model takes, and from an index's images to what a browser shows."""

import asyncio
import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from samestep.readers.images.files import ImageRef, open_image, open_raw
from samestep.tasks.common.inference import clean_texts
from samestep.tasks.common.towers.pixels import Preprocessing
from samestep.utils.cores import usable_cores
from samestep.utils.errors import BadExample, UserError

T = TypeVar("T")
MOST_PIXELS = 64_000_000  # of an upload, as decoded. A small file can hold a huge image of one colour.
_MOST_LETTERS = 20_000  # far more than any text tower reads


def checked_text(text: str, name: str) -> str:
    (cleaned,) = clean_texts(text.lstrip()[:_MOST_LETTERS])
    if not cleaned:
        raise UserError(f"{name} is empty. Give a text.")
    return cleaned


class Decoder:
    """A few threads, which bounds the memory that images take however many requests there are."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        self._preprocessing = preprocessing
        self._pool = ThreadPoolExecutor(min(max(2, usable_cores()), 8))

    async def pixels(self, data: bytes, name: str) -> np.ndarray:
        return await self._run(lambda: self._pixels(ImageRef(name, "", data=data)))

    async def thumbnail(self, find: Callable[[], ImageRef | None], side: int) -> bytes | None:
        """A new JPEG. So no file is sent as it is: none that is no image, and no photo's EXIF with its location."""
        return await self._run(lambda: self._thumbnail(image, side) if (image := find()) else None)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    async def _run(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._pool.submit(work))

    def _pixels(self, image: ImageRef) -> np.ndarray:
        side = self._preprocessing.needed_side()
        with open_raw(image) as raw:
            raw.draft(None, (side, side))
            if raw.width * raw.height > MOST_PIXELS:
                raise BadExample(image.name, f"is over the limit of {MOST_PIXELS:,} pixels. Send a smaller copy")
        return self._preprocessing(open_image(image, side, self._preprocessing.white))

    def _thumbnail(self, image: ImageRef, side: int) -> bytes | None:
        try:
            picture = open_image(image, side, self._preprocessing.white)
        except (BadExample, OSError):
            return None
        picture.thumbnail((side, side))
        picture.save(encoded := io.BytesIO(), "JPEG", quality=85 if max(picture.size) > 200 else 95)
        return encoded.getvalue()
