"""A student's examples: the inputs of the towers that learn, each with the teacher's embedding of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from samestep.tasks.common.dual_encoder.data import Collate, Pair
from samestep.tasks.common.towers.embedding_cache import EmbeddingCache
from samestep.tasks.common.towers.pixels import Preprocessing
from samestep.tasks.contrastive.distillation.inputs import TOWERS, Inputs

_NOTHING = np.zeros(1, np.float32)  # in the place of an input that no tower is given


class Lesson(NamedTuple):
    pair: Pair
    targets: dict[str, np.ndarray]  # by tower


class Lessons:
    """With `as_pairs`, the examples as they are. Otherwise each distinct input of the towers that learn.

    If both towers learn, an example then has an image and a text that need not match, and the fewer repeat.
    """

    preprocessing: Preprocessing  # the student's
    targets: dict[str, EmbeddingCache]
    fingerprint: str

    def __init__(self, inputs: Inputs, learning: Sequence[str], as_pairs: bool, groups_match: bool) -> None:
        self.inputs, self.as_pairs = inputs, as_pairs
        everything = np.arange(len(inputs.examples))
        rows = dict.fromkeys(TOWERS, everything) if as_pairs else {each: inputs.distinct(each) for each in learning}
        self.rows = {tower: own for tower, own in rows.items() if len(own)}
        self.learning = [tower for tower in learning if tower in self.rows]
        self.group_ids = inputs.examples.group_ids if groups_match and as_pairs else None
        has_texts = "text" in self.learning
        self.lengths = np.resize(inputs.lengths[self.rows["text"]], len(self)) if has_texts else None

    def __len__(self) -> int:
        return max(map(len, self.rows.values()), default=0)

    def __getitem__(self, index: int) -> Lesson:
        inputs, views = self.inputs, self.inputs.views
        rows = {tower: int(own[index % len(own)]) for tower, own in self.rows.items()}
        ids = {tower: int(inputs.ids(tower)[row]) for tower, row in rows.items()}
        pair = Pair(_NOTHING[None], _NOTHING, ids.get("image", 0), ids.get("text", 0), varies=views.count > 1)
        pair.group_id = None if self.group_ids is None else int(self.group_ids[index])
        view = int(np.random.randint(views.count))  # the engine seeds it by the example and the epoch
        if "image" in self.learning:
            pair.images = inputs.pixels(rows["image"], view, self.preprocessing)[None]
        if "text" in self.learning:
            pair.text = inputs.examples[rows["text"]].text
        keys = {tower: views.id_of(each, view) if tower == "image" else each for tower, each in ids.items()}
        return Lesson(pair, {tower: self.targets[tower][key] for tower, key in keys.items()})


@dataclass
class CollateLessons:
    collate: Collate

    def __call__(self, lessons: Sequence[Lesson]) -> dict[str, Any]:
        targets = {tower: np.stack([each.targets[tower] for each in lessons]) for tower in lessons[0].targets}
        named = {f"teacher_{tower}s": torch.from_numpy(each) for tower, each in targets.items()}
        return self.collate([each.pair for each in lessons]) | named
