"""An export is kept only if, run by its own library, it gives the model's vectors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from samestep.tasks.contrastive.model import ContrastiveModel
from samestep.utils.errors import UserError

# From a list of images or of texts to their unit vectors.
Encode = Callable[[list[Any]], np.ndarray]
# Libraries round differently when they resize.
_TOLERANCE = 1e-3
# An export in int8 is judged by its score on real data. These inputs, which are unlike any, only show a broken graph.
_ROUNDED_TOLERANCE = 0.25
_TEXTS = ["a", "A Red Shoe, size 42 (used).", "two dogs run along the beach at dusk", "far too many words " * 200]


def encoder_of(model: ContrastiveModel) -> Encode:
    return lambda inputs: (model.encode_texts if isinstance(inputs[0], str) else model.encode_images)(inputs).numpy()


@dataclass
class Expected:
    """Images of several shapes and texts of several lengths, with their vectors from before the export."""

    inputs: dict[str, list[Any]]
    vectors: dict[str, np.ndarray]

    @classmethod
    def of(cls, model: ContrastiveModel) -> "Expected":
        random, sizes = np.random.default_rng(0), [(320, 240), (150, 400), (64, 64)]
        images = [Image.fromarray(random.integers(256, size=(5, 5, 3), dtype=np.uint8)).resize(size) for size in sizes]
        inputs: dict[str, list[Any]] = {"images": images, "texts": _TEXTS}
        return cls(inputs, {kind: encoder_of(model)(each) for kind, each in inputs.items()})

    def least_cosine(self, encode: Encode, name: str, is_rounded: bool = False) -> float:
        """In one batch, and alone, since padding differs."""
        cosines = []
        for kind, inputs in self.inputs.items():
            found = np.concatenate([encode(inputs), encode(inputs[1:2])])
            cosines.append(float((found * self.vectors[kind][[*range(len(inputs)), 1]]).sum(1).min()))
            if not abs(cosines[-1] - 1) <= (_ROUNDED_TOLERANCE if is_rounded else _TOLERANCE):
                raise UserError(
                    f"In {name}, this model's vectors of {kind} have a cosine of {cosines[-1]:.3f} with its own, so "
                    "nothing was written. Try another --format."
                )
        return min(cosines)
