"""Examples to batches, in which each distinct image and text appears once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from samestep.engine.data.seeding import content_keys
from samestep.readers.images.files import open_image
from samestep.tasks.common.embedding_cache import EmbeddingCache
from samestep.tasks.common.pixels import Preprocessing
from samestep.tasks.common.text_tower import Tokenizing


@dataclass
class Pair:
    """One example: a text, and one or more views of an image."""

    images: np.ndarray  # uint8 [views, 3, height, width], or cached features [views, width]
    text: str | np.ndarray  # or cached features [width]
    image_id: int
    text_id: int
    varies: bool = False  # whether two examples with one image_id can differ in their views


@dataclass
class Collate:
    tokenizing: Tokenizing

    def __call__(self, pairs: Sequence[Pair]) -> dict[str, Any]:
        first_row: dict[object, int] = {}
        text_row: dict[int, int] = {}
        images: list[np.ndarray] = []
        texts: list[Any] = []
        rows = []
        for index, pair in enumerate(pairs):
            key = (index,) if pair.varies else pair.image_id
            if key not in first_row:
                first_row[key] = len(images)
                images.extend(pair.images)
            if pair.text_id not in text_row:
                text_row[pair.text_id] = len(texts)
                texts.append(pair.text)
            views = range(first_row[key], first_row[key] + len(pair.images))
            rows += [(view, text_row[pair.text_id], pair.image_id, pair.text_id) for view in views]
        columns = torch.tensor(rows).T.contiguous()
        batch: dict[str, Any] = dict(zip(("image_rows", "text_rows", "image_ids", "text_ids"), columns, strict=True))
        batch["pixels" if images[0].dtype == np.uint8 else "image_features"] = torch.from_numpy(np.stack(images))
        batch["image_keys"] = content_keys(images)
        if isinstance(texts[0], str):
            batch["tokens"] = self.tokenizing(texts)
        else:
            batch["text_features"] = torch.from_numpy(np.stack(texts))
        return batch | {"views": [len(pair.images) for pair in pairs]}


class Pairs:
    """A split's examples as the model takes them. Inputs that have a cache are never opened."""

    def __init__(self, examples: Any, preprocessing: Preprocessing, min_area: float = 1.0, flip: bool = False) -> None:
        self.examples, self.preprocessing, self.min_area, self.flip = examples, preprocessing, min_area, flip
        self.fingerprint: str = examples.fingerprint
        self.varies = min_area < 1 or flip
        self.lengths: np.ndarray | None = None
        self.image_cache: EmbeddingCache | None = None
        self.text_cache: EmbeddingCache | None = None
        self._last: tuple[int, np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Pair:
        image_id, text_id = int(self.examples.image_ids[index]), int(self.examples.text_ids[index])
        text = self.examples[index].text if self.text_cache is None else self.text_cache[text_id]
        if self.image_cache is not None:
            image = self.image_cache[image_id]
        elif self._last is not None and self._last[0] == image_id and not self.varies:
            image = self._last[1]  # an image's captions follow each other in evaluation
        else:
            image = self.pixels(self.examples[index].image)
            self._last = (image_id, image)
        return Pair(image[None], text, image_id, text_id, self.varies)

    def pixels(self, image: Any) -> np.ndarray:
        picture = open_image(image, self.preprocessing.needed_side(self.min_area))
        return self.preprocessing.augmented(picture, self.min_area, self.flip)

    def show(self, index: int) -> tuple[Image, str]:
        example = self.examples[index]
        return open_image(example.image, 160), example.text
