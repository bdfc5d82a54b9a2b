"""Training pairs with the hard negatives that their rows name."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samestep.readers.image_text.examples import Examples
from samestep.tasks.common.dual_encoder.data import Pair, Pairs

_NO_IMAGES = np.empty(0, np.uint8)


class PairsWithNegatives(Pairs):
    def __init__(self, examples: Examples, negatives: Examples, groups: NDArray[np.int64], *settings: Any) -> None:
        super().__init__(examples, *settings)
        self.negatives, self.group_ids = negatives, groups
        by_row = defaultdict(list)
        for position, place in enumerate(negatives.places()):
            by_row[place].append(position)
        own = [by_row.get(place, []) for place in examples.places()]
        self._starts = np.cumsum([0, *map(len, own)])
        self._positions = np.array([position for positions in own for position in positions], np.int64)
        self._is_image = negatives.widths > 0
        used = negatives.select(self._positions)
        self.fingerprint += f" {used.fingerprint} {int(self._starts.sum())}"
        # A negative that is also a training row's image or text is a positive wherever that row would be one.
        of_images = _first_row_with(negatives.image_ids, examples.image_ids)
        self._owners = np.where(self._is_image, of_images, _first_row_with(negatives.text_ids, examples.text_ids))
        self._with_images = examples.joined(used.select(used.widths > 0))
        self._with_texts = examples.joined(used.select(used.widths == 0))

    @property
    def with_images(self) -> Examples:
        return self._with_images

    @property
    def with_texts(self) -> Examples:
        return self._with_texts

    def __getitem__(self, index: int) -> Pair:
        pair = super().__getitem__(index)
        positions = self._positions[self._starts[index] : self._starts[index + 1]].tolist()
        images = [self._image(each) for each in positions if self._is_image[each]]
        texts = [self._text(each) for each in positions if not self._is_image[each]]
        return replace(pair, negative_images=images, negative_texts=texts)

    def _image(self, position: int) -> Pair:
        _, text_id, group_id = self._ids_of_owner(position)
        image_id = int(self.negatives.image_ids[position])
        return Pair(self.image_of(self.negatives, position), "", image_id, text_id, self.varies, None, group_id)

    def _text(self, position: int) -> Pair:
        image_id, _, group_id = self._ids_of_owner(position)
        text, states = self.text_of(self.negatives, position)
        return Pair(_NO_IMAGES, text, image_id, int(self.negatives.text_ids[position]), False, states, group_id)

    def _ids_of_owner(self, position: int) -> tuple[int, int, int]:
        if (row := self._owners[position]) < 0 or self.group_ids is None:
            return 0, 0, 0
        return int(self.examples.image_ids[row]), int(self.examples.text_ids[row]), int(self.group_ids[row])


def without_scored(negatives: Examples, train: Examples, scored: list[Examples]) -> Examples:
    """Training on an image or text of a validation or test set, even as a negative, would change its scores."""
    leaks = np.zeros(len(negatives), bool)
    for each in scored:
        leaks |= (negatives.widths > 0) & np.isin(negatives.image_ids, np.setdiff1d(each.image_ids, train.image_ids))
        leaks |= (negatives.widths == 0) & np.isin(negatives.text_ids, np.setdiff1d(each.text_ids, train.text_ids))
    return negatives.select(~leaks)


def _first_row_with(ids: NDArray[np.int64], among: NDArray[np.int64]) -> NDArray[np.int64]:
    """-1 where there is none."""
    distinct, first = np.unique(among, return_index=True)
    places = distinct.searchsorted(ids).clip(max=len(distinct) - 1)
    return np.where(distinct[places] == ids, first[places], -1)
