"""A tower's embeddings of a split's inputs, computed once into the cache."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from numpy.typing import NDArray
from torch import Tensor, nn

from samestep.engine.toolkit import place, to_device
from samestep.tasks.common.dual_encoder.model import DualEncoder
from samestep.tasks.common.dual_encoder.objectives import unit
from samestep.tasks.common.towers.embedding_cache import EmbeddingCache, fill_cache
from samestep.tasks.contrastive.distillation.inputs import Inputs
from samestep.utils.logger import Logger

_ROWS_IN_A_CHUNK = 256  # an interruption costs one chunk


@dataclass
class Storing:
    """With `embeds`, the model's unit vectors. Without, what its towers give before their heads."""

    model: DualEncoder
    accelerator: Accelerator
    logger: Logger
    workers: int | None
    embeds: bool = True

    def __post_init__(self) -> None:
        self._keys: dict[str, str] = {}

    def of(self, inputs: Inputs, tower: str, rows: NDArray[np.intp], what: str, views: int = 1) -> EmbeddingCache:
        """By the ids of those rows' texts, or of their images' first `views`."""
        model, device = self.model, self.accelerator.device
        head: nn.Module = getattr(model, f"{tower}_head")
        body: nn.Module = getattr(model, f"{tower}_tower")
        for part in (body, head):
            place(part.eval(), self.accelerator)
        if tower not in self._keys:  # which reads all of the weights
            own = model.image_key() if tower == "image" else model.text_key()
            self._keys[tower] = f"{own} {self.embeds} {model.speedups}"
        if tower == "text":
            rows, views = rows[np.argsort(inputs.lengths[rows], kind="stable")], 1
        ids = [inputs.views.id_of(each, view) for each in inputs.ids(tower)[rows].tolist() for view in range(views)]

        def read(at: int) -> NDArray[np.uint8] | str:
            row = int(rows[at // views])
            return inputs.examples[row].text if tower == "text" else inputs.pixels(row, at % views, model.preprocessing)

        def compute(some: list[Any]) -> Tensor:
            batch = model.text_tower.tokenizing(some) if tower == "text" else torch.from_numpy(np.stack(some))
            features: Tensor = body(to_device(batch, device))
            return unit(head(features)) if self.embeds else features

        workers = self.workers if tower == "image" else 0
        key, wanted = self._keys[tower], np.array(ids, np.int64)
        return fill_cache(key, wanted, compute, self.accelerator, self.logger, what, _ROWS_IN_A_CHUNK, read, workers)


def stacked(cache: EmbeddingCache, ids: NDArray[np.int64]) -> Tensor:
    return torch.from_numpy(np.stack([cache[each] for each in ids.tolist()])).float()
