"""What the opening check has seen of a data set's images: which are copies of each other, and how bright they get."""

from array import array
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from samestep.readers.images.checks import ImageFacts
from samestep.readers.images.copies import LOOK_BYTES, find_copies
from samestep.readers.images.depth import Levels
from samestep.readers.images.files import ImageRef

Ids = NDArray[np.int64]


class SeenImages:
    """Flat arrays, since there may be many millions."""

    def __init__(self, facts: Iterable[ImageFacts] = ()) -> None:
        self._ids, self._looks = array("q"), bytearray()
        self.peaks = Levels()
        for each in facts:
            self.add(each)

    def add(self, facts: ImageFacts) -> None:
        self._ids.append(facts.id)
        self._looks += facts.look
        if facts.integer_peak or facts.float_peak:
            self.peaks = Levels.highest([self.peaks, (facts.integer_peak, facts.float_peak)])

    def originals(self, ids: Ids, image: Callable[[int], ImageRef], scored_from: int = 0) -> Ids:
        """`ids` with one id for all copies of an image. `image` gives the file of a place among them.

        With `scored_from`, only copies on both sides of that place are looked for.
        """
        from scipy.sparse import coo_array, csgraph

        before = np.unique(ids[:scored_from], return_index=True)[1]
        places = np.concatenate([before, scored_from + np.unique(ids[scored_from:], return_index=True)[1]])
        pairs = find_copies(ids[places], self._looks_of(ids[places]), lambda at: image(int(places[at])), len(before))
        if not len(pairs):
            return ids
        distinct, which = np.unique(ids, return_inverse=True)
        links = coo_array((np.ones(len(pairs), bool), tuple(which[places[pairs]].T)), shape=(len(distinct),) * 2)
        family = csgraph.connected_components(links, directed=False)[1]
        return np.asarray(distinct[np.unique(family, return_index=True)[1]][family[which]])

    def _looks_of(self, ids: Ids) -> NDArray[np.uint8]:
        known, first = np.unique(np.array(self._ids, np.int64), return_index=True)
        return np.frombuffer(self._looks, np.uint8).reshape(-1, LOOK_BYTES)[first[known.searchsorted(ids)]]


def copies_note(count: int) -> str:
    return (
        f"{count:,} images are resized or re-saved copies of others, and stay on their side of the hold-out. "
        "--near_copies ignore turns that off."
    )
