"""What the commands need of a model that embeds images and texts, whichever library runs it."""

from collections.abc import Generator, Iterable
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Image
from torch import Tensor

from samestep.readers.images.files import ImageRef
from samestep.tasks.common.inference import Picture, batches, decoded, undecoded
from samestep.tasks.common.towers.pixels import Preprocessing
from samestep.utils.cores import choose_workers, map_ahead


class Encoder(Protocol):
    """A `DualEncoder` is one. All vectors are float32, of unit length, and on `device`."""

    matryoshka_dims: tuple[int, ...]  # the narrower widths to which its vectors may be cut

    @property
    def width(self) -> int: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def preprocessing(self) -> Preprocessing: ...

    @property
    def tokenizer(self) -> Any:
        """One of transformers. It is only asked which texts it cannot read, and how many tokens they have."""

    def space_id(self) -> str:
        """What an index records. Models with the same one can search each other's indexes."""

    def image_key(self) -> str:
        """For the cache: all that its vectors of images depend on, but the hardware."""

    def text_key(self) -> str: ...

    def encode_pixels(self, pixels: NDArray[np.uint8]) -> Tensor:
        """From a stack of what `preprocessing` gives, [pictures, 3, height, width]."""

    def encode_images(
        self, pictures: Picture | Iterable[Picture], batch_size: int = 32, num_workers: int | None = None
    ) -> Tensor:
        """`encode_pictures` does this for any model."""

    def encode_texts(self, texts: str | Iterable[str], batch_size: int = 256, allow_unknown: bool = False) -> Tensor:
        """A text that the tokenizer cannot read is refused, unless `allow_unknown` is set."""


def encode_pictures(
    model: Encoder, pictures: Picture | Iterable[Picture], batch_size: int = 32, num_workers: int | None = None
) -> Tensor:
    """[pictures, width]"""
    pixels = pixels_ahead(model, pictures, choose_workers(num_workers, model.device.type), 2 * batch_size)
    parts = [model.encode_pixels(np.stack(batch)) for batch in batches(pixels, batch_size)]
    return torch.cat(parts) if parts else torch.empty(0, model.width, device=model.device)


def pixels_ahead(
    model: Encoder, pictures: Picture | Iterable[Picture], threads: int, ahead: int
) -> Generator[NDArray[np.uint8]]:
    """Each picture as the model takes it. The threads decode up to `ahead` of them while the caller computes."""
    preprocessing = model.preprocessing

    def read(picture: Image | ImageRef) -> NDArray[np.uint8]:
        return preprocessing(decoded(picture, preprocessing.needed_side(), preprocessing.white))

    yield from map_ahead(read, undecoded(pictures, preprocessing.white), threads, ahead)
