"""Examples with two answers each, and what the starting model made of them."""

import json
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from samestep.readers.image_text.examples import Examples
from samestep.readers.image_text.schema.rows import RATED
from samestep.readers.images.checks import content_id
from samestep.tasks.vlm.data.batches import Batch
from samestep.tasks.vlm.data.datasets import AnswerDataset, ChatEncoder, Item


class PreferenceDataset(AnswerDataset):
    """A pair's two answers are its own. A rated answer's second is its `partner`'s, for KTO's baseline."""

    def __init__(self, examples: Examples, encoder: ChatEncoder) -> None:
        super().__init__(examples, encoder)
        self.collate = self._collate
        self.is_rated = self.examples.kinds == {RATED}
        self.desirable = np.array([not each.is_bad for each in self.examples], np.float32)
        self.partners = np.arange(len(self))
        if self.is_rated:
            asked = (b"%a%b" % (self.examples.ids_of(at), each.context) for at, each in enumerate(self.examples))
            self.partners = partners(np.fromiter(map(content_id, asked), np.int64))
        self.lengths = self.lengths + self.answer_lengths[self.partners]
        # Under the model that the run began with: each example's two log-probabilities, and some answers.
        self.reference: NDArray[np.float32] | None = None
        self.answers_before: dict[int, str] = {}

    def __getitem__(self, index: int) -> Item:
        return self._with_partner(*super().__getitem__(index))

    def with_images(self, index: int, images: list[Any]) -> Item:
        """The same, from what `images` gave."""
        return self._with_partner(index, self.encoder.encode(self.examples[index], images, self.cut.get(index)))

    def _with_partner(self, index: int, sequences: list[Any]) -> Item:
        if self.is_rated:
            *before, answer = self.encoder.messages(self.examples[self.partners[index]])
            room = self.encoder.limit(self.examples[index]) - self.prompt_lengths[index]
            sequences[0][0].rival = self.encoder.format.answer_after(before, answer)[:room]
        return index, sequences

    def _collate(self, items: list[Item]) -> Batch:
        batch = self.encoder.collate(items)
        batch["desirable"] = torch.from_numpy(self.desirable[batch["index"]])
        if self.reference is not None:
            batch["reference"] = torch.from_numpy(self.reference[batch["index"]])
        return batch

    def content_ids(self) -> NDArray[np.int64]:
        """Equal for two examples that have the same images, prompt and both answers."""
        texts = self.examples.text_ids.tolist()
        contents = (
            [self.examples.ids_of(index), example.chat, texts[self.partners[index]]]
            for index, example in enumerate(self.examples)
        )
        return np.array([content_id(json.dumps(each).encode()) for each in contents], np.int64)

    @cached_property
    def by_answer(self) -> tuple[AnswerDataset, list[range]]:
        return self, [range(index, index + 1) for index in range(len(self))]

    def is_desirable(self, index: int) -> bool:
        return bool(self.desirable[index])


def partners(prompts: NDArray[np.int64]) -> NDArray[np.intp]:
    """For each example one with another prompt, wherever no prompt has over half of them. Each is a partner once.

    They never change, so that the reference's log-probabilities can be stored.
    """
    order = np.argsort(prompts, kind="stable")  # by a hash, which shuffles them
    commonest = int(np.unique(prompts, return_counts=True)[1].max(initial=0))
    found = np.empty_like(order)
    found[order] = np.roll(order, -min(commonest, max(len(order) // 2, 1)))
    return found
