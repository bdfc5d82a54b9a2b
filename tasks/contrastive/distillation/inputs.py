"""The distinct images and texts of a split, and the fixed views in which teacher and student both see an image."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from samestep.engine.toolkit import derive_seed
from samestep.readers.image_text.examples import Examples
from samestep.readers.images.files import open_image
from samestep.tasks.common.towers.pixels import Preprocessing

TOWERS = ("image", "text")


@dataclass(frozen=True)
class Views:
    """View 0 is the image as it is. The others are crops and mirror images that depend on its content alone."""

    count: int = 1
    min_area: float = 1.0
    flip: bool = False

    def id_of(self, image_id: int, view: int) -> int:
        return derive_seed(image_id, view, repr(self.min_area), self.flip) if view else image_id

    def of(self, picture: Image.Image, image_id: int, view: int) -> Image.Image:
        if not view:
            return picture
        area, left, top, mirror = np.random.RandomState(self.id_of(image_id, view) % 2**32).random(4).tolist()
        side = math.sqrt(self.min_area + (1 - self.min_area) * area)
        width, height = (max(1, round(side * each)) for each in picture.size)
        left, top = round(left * (picture.width - width)), round(top * (picture.height - height))
        cropped = picture.crop((left, top, left + width, top + height))
        is_mirrored = self.flip and (mirror < 0.5 if self.min_area < 1 else True)
        return cropped.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if is_mirrored else cropped


@dataclass
class Inputs:
    examples: Examples
    views: Views = Views()

    @cached_property
    def _has(self) -> dict[str, NDArray[np.bool_]]:
        return {"image": self.examples.widths > 0, "text": self.lengths > 0}

    @cached_property
    def lengths(self) -> NDArray[np.int32]:
        """Of each example's text, in characters."""
        return np.fromiter(map(len, self.examples.texts()), np.int32, len(self.examples))

    @cached_property
    def are_pairs(self) -> bool:
        return all(each.all() for each in self._has.values())

    def ids(self, tower: str) -> NDArray[np.int64]:
        return self.examples.image_ids if tower == "image" else self.examples.text_ids

    def distinct(self, tower: str) -> NDArray[np.intp]:
        """The first example with each distinct image, or with each distinct text."""
        rows = np.flatnonzero(self._has[tower])
        return np.sort(rows[np.unique(self.ids(tower)[rows], return_index=True)[1]])

    def pixels(self, row: int, view: int, preprocessing: Preprocessing) -> NDArray[np.uint8]:
        side = preprocessing.needed_side(self.views.min_area if view else 1.0)
        picture = open_image(self.examples[row].image, side, preprocessing.white)
        return preprocessing(self.views.of(picture, int(self.examples.image_ids[row]), view))
