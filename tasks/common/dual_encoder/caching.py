"""Doing once for each input what frozen towers, or their frozen blocks, would do at every step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from samestep.engine.toolkit import place, precision_in_use, to_device
from samestep.readers.splits.names import split_word
from samestep.tasks.common.dual_encoder.data import Pairs
from samestep.tasks.common.dual_encoder.model import DualEncoder
from samestep.tasks.common.towers.embedding_cache import EmbeddingCache, NoRoom, fill_cache
from samestep.tasks.common.towers.image import ImageTower
from samestep.tasks.common.towers.text import TextTower
from samestep.utils.logger import Logger
from samestep.utils.named_sets import role_of

_STATES_IN_A_CHUNK = 128  # a ViT-B's are 0.6 MB each in float32


@dataclass
class Caching:
    """Both methods give `pairs` a cache where one can serve. They return after how many blocks it is, or 0."""

    pairs: Pairs
    split: str
    model: DualEncoder
    accelerator: Accelerator
    logger: Logger
    workers: int | None

    def of_images(self) -> int:
        pairs, examples, tower = self.pairs, self.pairs.with_images, self.model.image_tower
        if pairs.varies or not self._serves(tower):
            return 0

        def read(index: int) -> np.ndarray:
            return pairs.pixels(examples[index].image)

        def on_device(pixels: list[np.ndarray]) -> Tensor:
            return torch.from_numpy(np.stack(pixels)).to(self.accelerator.device)

        place(tower.eval(), self.accelerator)
        key, what = f"{tower.cache_key()} {self.model.speedups}", f"{split_word(self.split)} images"
        fill = partial(self._fill, ids=examples.image_ids, read=read, workers=self.workers)
        if _is_frozen(tower):
            pairs.image_cache = fill(key, compute=lambda some: tower(on_device(some)), what=what)
            return 0
        pairs.image_cache = self._of_blocks(tower, key, what, fill, on_device, [read(0)])
        return tower.frozen_blocks or 0 if pairs.image_cache else 0

    def of_texts(self) -> int:
        pairs, examples, tower = self.pairs, self.pairs.with_texts, self.model.text_tower
        if not self._serves(tower):
            return 0
        by_length = np.argsort(np.fromiter(map(len, examples.texts()), np.int32, len(examples)), kind="stable")

        def on_device(places: list[int]) -> Any:
            tokens = tower.tokenizing([examples[int(by_length[at])].text for at in places])
            return to_device(tokens, self.accelerator.device)

        place(tower.eval(), self.accelerator)
        key, what = f"{tower.cache_key()} {self.model.speedups}", f"{split_word(self.split)} captions"
        fill = partial(self._fill, ids=examples.text_ids[by_length])
        if _is_frozen(tower):
            pairs.text_cache = fill(key, compute=lambda some: tower(on_device(some)), what=what)
            return 0
        pairs.text_states = self._of_blocks(tower, key, what, fill, on_device, [len(by_length) // 2])
        return tower.frozen_blocks or 0 if pairs.text_states else 0

    def _serves(self, tower: ImageTower | TextTower) -> bool:
        """Test data is read once, and its states are not worth their space, unless the start is scored on it too."""
        is_read_again = role_of(self.split) != "test" or getattr(self.model, "starts_trained", False)
        return _is_frozen(tower) or (bool(tower.frozen_blocks) and self.model.speedups and is_read_again)

    def _fill(self, key: str, **settings: Any) -> EmbeddingCache:
        return fill_cache(key, accelerator=self.accelerator, logger=self.logger, **settings)

    def _of_blocks(
        self,
        tower: ImageTower | TextTower,
        key: str,
        what: str,
        fill: Callable[..., EmbeddingCache],
        on_device: Callable[[list[Any]], Any],
        sample: list[Any],
    ) -> EmbeddingCache | None:
        def compute(inputs: list[Any]) -> Any:
            return tower.frozen_states(on_device(inputs))

        with self.accelerator.autocast():
            states = compute(sample)[0]
        # Some models pass more than one tensor between blocks, or share a trained layer, such as a position bias.
        reason = f"{type(tower.model).__name__}'s blocks cannot be run apart"
        if isinstance(states, Tensor) and not states.requires_grad:
            depth, in_half = tower.frozen_blocks, precision_in_use(self.accelerator) != "no"
            row_bytes = (2 if in_half else 4) * states.numel()
            sizes = {"rows_per_chunk": _STATES_IN_A_CHUNK, "row_bytes": row_bytes, "in_half": in_half}
            try:
                return fill(f"{key} {depth}", compute=compute, what=f"{what} after {depth} frozen blocks", **sizes)
            except NoRoom as error:
                reason = f"{error}. SAMESTEP_CACHE moves it"
        self.logger.warn(f"The frozen blocks run on the {what} at every step: {reason}.")
        return None


def _is_frozen(tower: nn.Module) -> bool:
    return not any(each.requires_grad for each in tower.parameters())
