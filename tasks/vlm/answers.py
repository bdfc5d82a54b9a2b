"""From a reader's examples to batches, and the check for texts that are too long."""

import random
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image

from samestep.readers.image_text.examples import Examples
from samestep.readers.image_text.rows import Example
from samestep.tasks.common.embedding_cache import EmbeddingCache
from samestep.tasks.common.inference import batches
from samestep.tasks.vlm.boxes import box_problem
from samestep.tasks.vlm.formats import Format, History, Prompting, Question, pack
from samestep.utils.errors import BadExample

Item = tuple[Any, Question, list[int]]  # the example's index, what is asked, and the answer's tokens


def history(example: Example) -> History:
    """The turns of a chat before its last question."""
    if example.kind != "chat":
        return ()
    return tuple(
        (turn["role"], "\n".join(part["text"] for part in turn["content"] if part["type"] == "text"))
        for turn in example.messages[:-2]
    )


class _Encoder:
    def __init__(self, format: Format, prompting: Prompting, max_length: int, min_crop: float) -> None:
        self.format, self.prompting, self.max_length, self.min_crop = format, prompting, max_length, min_crop

    def collate(self, items: list[Item]) -> dict[str, Any]:
        indices, questions, answers = zip(*items, strict=True)
        return {**pack(questions, answers, self.format.pad), "index": list(indices)}

    def _prompt(self, example: Example) -> tuple[str, History]:
        return self.prompting(example.prompt), history(example)

    def _augmented(self, example: Example) -> Image.Image:
        size = self.format.image_size
        # A crop would move the boxes. There is no flip either, which would make "left" wrong.
        if self.min_crop == 1 or "<loc" in example.text or "<loc" in example.prompt:
            return example.open(size)
        side = random.uniform(self.min_crop, 1) ** 0.5
        picture = example.open(size and round(size / side))
        width, height = (max(1, round(each * side)) for each in picture.size)
        left, top = random.randint(0, picture.width - width), random.randint(0, picture.height - height)
        return picture.crop((left, top, left + width, top + height))

    def _problem(self, example: Example, prompt_tokens: int) -> BadExample | None:
        reason = box_problem(example.text)
        if prompt_tokens >= self.max_length:
            reason = f"its prompt of {prompt_tokens} tokens leaves no room to answer in --max_length {self.max_length}"
        return BadExample(example.file, reason, example.row) if reason else None


class AnswerDataset(_Encoder):
    """`max_length` counts the text's tokens alone, so the image's are never cut.

    An example whose prompt fills it is left out and put in `bad`. One whose answer runs over it loses the answer's end,
    with the token that says "stop", and is put in `cut`.
    """

    def __init__(
        self, examples: Examples, format: Format, prompting: Prompting, max_length: int, min_crop: float = 1.0
    ) -> None:
        super().__init__(format, prompting, max_length, min_crop)
        self.bad: list[BadExample] = []
        self.cut: list[int] = []
        self.cache: EmbeddingCache | None = None  # of the image side's output
        sizes = np.zeros((len(examples), 2), np.int32)
        for index, (example, prompt, answer) in enumerate(self._measure(examples)):
            if problem := self._problem(example, prompt):
                self.bad.append(problem)
            else:
                sizes[index] = prompt, min(answer, max_length - prompt)
                if prompt + answer > max_length:
                    self.cut.append(index - len(self.bad))
        usable = np.flatnonzero(sizes[:, 1])
        self.examples = examples.select(usable) if self.bad else examples
        self.prompt_lengths, self.answer_lengths = sizes[usable].T
        self.lengths = self.prompt_lengths + self.answer_lengths
        self.fingerprint = self.examples.fingerprint

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Item:
        example = self.examples[index]
        image = self._augmented(example) if self.cache is None else self._features(self.cache, index)
        answer = self.format.answer_ids([example.text])[0][: self.answer_lengths[index]]
        return index, self.format.question(image, *self._prompt(example)), answer

    def question(self, index: int, image_of: int) -> Question:
        """The prompt of one example, about the image of that or another one."""
        prompt = self._prompt(self.examples[index])
        if self.cache is not None:
            return self.format.question(self._features(self.cache, image_of), *prompt)
        return self.format.question(self.examples[image_of].open(self.format.image_size), *prompt)

    def _features(self, cache: EmbeddingCache, index: int) -> torch.Tensor:
        return torch.from_numpy(cache[int(self.examples.image_ids[index])].copy())

    @cached_property
    def groups(self) -> list[list[int]]:
        """The examples that ask the same of the same image. Their texts are the references for one answer."""
        groups: dict[Any, list[int]] = {}
        for index, (image, example) in enumerate(zip(self.examples.image_ids.tolist(), self.examples, strict=True)):
            groups.setdefault((image, self._prompt(example)), []).append(index)
        return list(groups.values())

    def _measure(self, examples: Examples) -> Iterator[tuple[Example, int, int]]:
        for some in batches(examples, 1000):
            prompts = [self._prompt(example) for example in some]
            distinct = list(set(prompts))
            tokens = dict(zip(distinct, map(len, self.format.prompt_ids(distinct)), strict=True))
            answers = self.format.answer_ids([example.text for example in some])
            yield from zip(some, (tokens[prompt] for prompt in prompts), map(len, answers), strict=True)


class AnswerStream(_Encoder):
    """Lengths are not known beforehand, so an over-long example is left out and listed where it is met."""

    def __init__(self, stream: Any, format: Format, prompting: Prompting, max_length: int, min_crop: float) -> None:
        super().__init__(format, prompting, max_length, min_crop)
        self.stream, self.records, self.fetch_ahead = stream, stream.records, stream.fetch_ahead
        self.count, self.fingerprint = stream.count, stream.fingerprint

    def __getitem__(self, record: Any) -> Item:
        example = self.stream[record]
        prompt: Sequence[int] = self.format.prompt_ids([self._prompt(example)])[0]
        answer = self.format.answer_ids([example.text])[0]
        if problem := self._problem(example, len(prompt)):
            raise problem
        if (tokens := len(prompt) + len(answer)) > self.max_length:
            raise BadExample(example.file, f"its {tokens} tokens are over --max_length {self.max_length}", example.row)
        return None, self.format.question(self._augmented(example), *self._prompt(example)), answer
