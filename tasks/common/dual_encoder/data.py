"""Examples to batches, in which each distinct image and text appears once."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from samestep.engine.toolkit import content_keys
from samestep.readers.images.files import open_image
from samestep.tasks.common.remembering import Remembered
from samestep.tasks.common.towers.embedding_cache import EmbeddingCache
from samestep.tasks.common.towers.pixels import Preprocessing
from samestep.tasks.common.towers.text import Tokenizing

REMEMBERED_BYTES = 256 << 20  # for each split


@dataclass
class Pair:
    """One example: a text, and one or more views of an image."""

    images: np.ndarray  # uint8 [views, 3, height, width], or what a cache has of each view
    text: str | np.ndarray  # or cached features [width]
    image_id: int
    text_id: int
    varies: bool = False  # whether two examples with one image_id can differ in their views
    text_states: np.ndarray | None = None  # cached output of the text tower's frozen blocks [tokens, width]
    group_id: int | None = None  # examples with the same one are positives
    # Of these pairs, only the image or only the text counts. None where the data has no such column.
    negative_images: "Sequence[Pair] | None" = None
    negative_texts: "Sequence[Pair] | None" = None


@dataclass
class Collate:
    tokenizing: Tokenizing
    # How many of each tower's blocks the cached states have been through.
    image_depth: int = 0
    text_depth: int = 0
    # Key an image's dropout by its file and not by its pixels, which a cache does not have.
    keys_by_id: bool = False

    def __call__(self, pairs: Sequence[Pair]) -> dict[str, Any]:
        first_row: dict[object, int] = {}
        text_row: dict[int, int] = {}
        images: list[np.ndarray] = []
        image_ids: list[int] = []
        texts: list[Pair] = []

        def rows_of_images(pair: Pair) -> range:
            key = (len(images),) if pair.varies else pair.image_id
            if key not in first_row:
                first_row[key] = len(images)
                images.extend(pair.images)
                image_ids.extend([pair.image_id] * len(pair.images))
            return range(first_row[key], first_row[key] + len(pair.images))

        def row_of_text(pair: Pair) -> int:
            if pair.text_id not in text_row:
                text_row[pair.text_id] = len(texts)
                texts.append(pair)
            return text_row[pair.text_id]

        rows = [(view, row_of_text(pair), *_ids(pair)) for pair in pairs for view in rows_of_images(pair)]
        names = ("image_rows", "text_rows", "image_ids", "text_ids", "group_ids")
        batch: dict[str, Any] = dict(zip(names, torch.tensor(rows).T.contiguous(), strict=True))
        if pairs[0].group_id is None:
            del batch["group_ids"]
        if pairs[0].negative_texts is not None:
            wrong_images = [each for pair in pairs for each in pair.negative_images or ()]
            wrong_texts = [each for pair in pairs for each in pair.negative_texts or ()]
            batch |= _of_negatives("image", wrong_images, [rows_of_images(each)[0] for each in wrong_images])
            batch |= _of_negatives("text", wrong_texts, [row_of_text(each) for each in wrong_texts])
        batch["image_keys"] = torch.tensor(image_ids) if self.keys_by_id else content_keys(images)
        return batch | self._of_images(images) | self._of_texts(texts) | {"views": [len(pair.images) for pair in pairs]}

    def _of_images(self, images: list[np.ndarray]) -> dict[str, Any]:
        stacked = torch.from_numpy(np.stack(images))
        if self.image_depth:
            return {"image_states": stacked.float(), "image_depth": self.image_depth}
        return {"pixels" if stacked.dtype == torch.uint8 else "image_features": stacked}

    def _of_texts(self, pairs: list[Pair]) -> dict[str, Any]:
        texts: list[Any] = [pair.text for pair in pairs]
        if not isinstance(texts[0], str):
            return {"text_features": torch.from_numpy(np.stack(texts))}
        states = [pair.text_states for pair in pairs if pair.text_states is not None]
        return {"tokens": self.tokenizing(texts, states, self.text_depth)}


def decoded_bytes(pixels: int) -> int:
    return 4 * pixels + 1000


def _bytes_of(picture: Image) -> int:
    return decoded_bytes(picture.width * picture.height)


def _ids(pair: Pair) -> tuple[int, int, int]:
    return pair.image_id, pair.text_id, pair.group_id or 0


def _of_negatives(kind: str, negatives: list[Pair], rows: list[int]) -> dict[str, Any]:
    ids = torch.tensor([_ids(each) for each in negatives], dtype=torch.int64).view(-1, 3)
    return {f"negative_{kind}_rows": torch.tensor(rows, dtype=torch.int64), f"negative_{kind}_ids": ids}


class Pairs:
    """A split's examples as the model takes them. Inputs that have a cache are never opened."""

    def __init__(self, examples: Any, preprocessing: Preprocessing, min_area: float = 1.0, flip: bool = False) -> None:
        self.examples, self.preprocessing, self.min_area, self.flip = examples, preprocessing, min_area, flip
        self.fingerprint: str = examples.fingerprint
        self.varies = min_area < 1 or flip
        self.lengths: np.ndarray | None = None
        self.group_ids: np.ndarray | None = None
        self.known_classes: Sequence[str] = ()  # the training data's, which compete with those of the examples
        self.image_cache: EmbeddingCache | None = None
        self.text_cache: EmbeddingCache | None = None
        self.text_states: EmbeddingCache | None = None
        self._texts = Remembered[str](REMEMBERED_BYTES // 8, sys.getsizeof)
        self._views = Remembered[np.ndarray](REMEMBERED_BYTES, attrgetter("nbytes"))
        self._pictures = Remembered[Image](REMEMBERED_BYTES, _bytes_of)

    @property
    def with_images(self) -> Any:
        """The examples whose images the tower will be given."""
        return self.examples

    @property
    def with_texts(self) -> Any:
        return self.examples

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Pair:
        image_id, text_id = int(self.examples.image_ids[index]), int(self.examples.text_ids[index])
        text, states = self.text_of(self.examples, index)
        group_id = None if self.group_ids is None else int(self.group_ids[index])
        return Pair(self.image_of(self.examples, index), text, image_id, text_id, self.varies, states, group_id)

    def text_of(self, examples: Any, index: int) -> tuple[str | np.ndarray, np.ndarray | None]:
        text_id = int(examples.text_ids[index])
        if self.text_cache is not None:
            return self.text_cache[text_id], None
        text = self._texts.get(text_id, lambda: examples[index].text)
        return text, None if self.text_states is None else self.text_states[text_id]

    def image_of(self, examples: Any, index: int) -> np.ndarray:
        """As one view."""
        image_id = int(examples.image_ids[index])
        if self.image_cache is not None:
            return self.image_cache[image_id][None]
        if not self.varies:
            return self._views.get(image_id, lambda: self.pixels(examples[index].image))[None]
        picture = self._pictures.get(image_id, lambda: self._decoded(examples[index].image))
        return self.preprocessing.augmented(picture, self.min_area, self.flip)[None]

    def pixels(self, image: Any) -> np.ndarray:
        return self.preprocessing.augmented(self._decoded(image), self.min_area, self.flip)

    def _decoded(self, image: Any) -> Image:
        return open_image(image, self.preprocessing.needed_side(self.min_area), self.preprocessing.white)

    def show(self, index: int) -> tuple[Image, str]:
        example = self.examples[index]
        return open_image(example.image, 160, self.preprocessing.white), example.text
