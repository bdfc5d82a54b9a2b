"""Resized and re-saved copies of an image.

The opening check gives each image a perceptual hash of 24 bytes, its *look*. Only images with nearly the same look are
opened again and compared in detail, which tells a copy from a glyph with another accent or a shoe of another colour.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray
from PIL import Image

from samestep.readers.images.files import ImageRef, as_shown, open_raw
from samestep.readers.io.cache import cached_each
from samestep.utils.errors import BadExample

LOOK_BYTES = 24
SIDE_FOR_LOOK = 32  # a JPEG need not be decoded any larger
_NEAR = 5  # levels, in each byte of a look
_NEIGHBOURS, _PAIRS_IN_A_CHUNK = 6, 4096
_MOST_SIDE = 64
# In levels of 255, between thumbnails: just above what JPEG does to one at a quality of 50.
_MOST_BRIGHTNESS, _MOST_COLOUR = 16, 6
_MOST_CONTRAST = 0.15  # the difference as a share of the image's own contrast, so that two blank walls stay apart

Pairs = NDArray[np.intp]  # [pairs, 2]


def look_of(image: Image.Image) -> bytes:
    """Of an upright RGB image: its brightness in 4 x 4 cells, and its colour in 2 x 2."""
    cells = image.resize((4, 4), Image.Resampling.BILINEAR, reducing_gap=8).convert("YCbCr")
    colours = cells.reduce(2).tobytes()
    return cells.tobytes()[::3] + colours[1::3] + colours[2::3]


def find_copies(
    ids: NDArray[np.int64], looks: NDArray[np.uint8], image: Callable[[int], ImageRef], scored_from: int = 0
) -> Pairs:
    """Pairs of places among distinct images. With `scored_from`, only of one before that place and one from it on."""
    from scipy.sparse import coo_array, csgraph

    pairs = _similar(looks, scored_from)
    if not len(pairs):
        return pairs
    # Pairs that share images come together, so that few images are opened twice.
    graph = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(len(ids),) * 2).tocsr()
    places = np.argsort(csgraph.reverse_cuthill_mckee(graph))
    pairs = pairs[np.argsort(places[pairs].max(1), kind="stable")]
    thumbnail = lru_cache(_PAIRS_IN_A_CHUNK)(lambda place: _Thumbnail.of(image(place)))

    def compare(some: Pairs, folder: Path) -> bool:
        verdicts = list(_verdicts(some, thumbnail))
        np.save(folder / "copies.npy", np.array(verdicts, bool))
        return None not in verdicts

    chunks = np.array_split(pairs, -(-len(pairs) // _PAIRS_IN_A_CHUNK))
    jobs = ((xxhash.xxh3_128_hexdigest(ids[some].tobytes()), partial(compare, some)) for some in chunks)
    are_copies = np.concatenate([np.load(folder / "copies.npy") for folder in cached_each("copies", jobs)])
    return np.asarray(pairs[are_copies])


def _similar(looks: NDArray[np.uint8], scored_from: int) -> Pairs:
    from scipy.spatial import KDTree

    known, asked = looks[: scored_from or None], looks[scored_from:]
    if not (len(known) and len(asked)):
        return np.empty((0, 2), np.intp)
    tree = KDTree(known)
    order = np.arange(len(asked)) if scored_from else tree.indices  # neighbours in turn are twice as fast
    nearest = tree.query(asked[order], _NEIGHBOURS + 1, p=np.inf, distance_upper_bound=_NEAR + 0.5)[1]
    rows, columns = np.nonzero(nearest < len(known))
    pairs = np.sort(np.stack([nearest[rows, columns], scored_from + order[rows]], 1))
    return np.unique(pairs[pairs[:, 0] != pairs[:, 1]], axis=0)


class _Thumbnail(NamedTuple):
    pixels: Image.Image
    size: tuple[int, int]  # of the image, upright
    is_lossless: bool

    @classmethod
    def of(cls, image: ImageRef) -> "_Thumbnail":
        with open_raw(image) as raw:
            sides, is_lossless = sorted(raw.size), raw.format in ("PNG", "BMP", "PPM") and raw.mode != "P"
            raw.draft(None, (4 * _MOST_SIDE,) * 2)
            shown = as_shown(raw)
        width, height = sides if shown.width < shown.height else sides[::-1]
        pixels = shown.resize((_MOST_SIDE,) * 2, Image.Resampling.BILINEAR, reducing_gap=4)
        return cls(pixels.convert("YCbCr"), (width, height), is_lossless)

    def at(self, side: int) -> NDArray[np.float32]:
        return np.asarray(self.pixels.resize((side, side), Image.Resampling.BILINEAR), np.float32)


def _verdicts(pairs: Pairs, thumbnail: Callable[[int], _Thumbnail]) -> Iterator[bool | None]:
    for one, other in pairs.tolist():
        try:
            yield _are_copies(thumbnail(one), thumbnail(other))
        except BadExample:  # It was read a moment ago. Training meets the fault too, and reports it.
            yield None


def _are_copies(one: _Thumbnail, other: _Thumbnail) -> bool:
    if one.is_lossless and other.is_lossless and one.size == other.size:
        return one.pixels.tobytes() == other.pixels.tobytes()  # nothing can have blurred a difference
    # Half of the smaller one's pixels, where the filter that resized it no longer shows.
    side = max(4, min(_MOST_SIDE, min(*one.size, *other.size) // 2))
    first, second = one.at(side)[..., 0], other.at(side)[..., 0]
    change = np.abs(first - second)
    if change.max() > _MOST_BRIGHTNESS or np.sqrt(np.square(change).mean()) > _MOST_CONTRAST * first.std():
        return False
    coarse = max(2, side // 4)  # JPEG keeps little detail in colour
    return bool(np.abs(one.at(coarse) - other.at(coarse))[..., 1:].max() <= _MOST_COLOUR)
