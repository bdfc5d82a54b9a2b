"""From a reader's examples to batches, and the check for texts that are too long."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image

from samestep.readers.image_text.examples import Examples
from samestep.readers.image_text.schema.chats import (
    REJECTED,
    Message,
    answer_places,
    count_images,
    system_of,
    text_message,
    text_of,
)
from samestep.readers.image_text.schema.rows import GROUNDED, Example
from samestep.readers.image_text.streaming.streams import Stream
from samestep.readers.images.checks import ImageFacts, check_images
from samestep.tasks.common.inference import batches
from samestep.tasks.common.towers.embedding_cache import EmbeddingCache
from samestep.tasks.vlm.data.batches import Batch, Prompt, answer_layout, pack, targets_of
from samestep.tasks.vlm.data.formats import NO_SYSTEM, Format, ImageInputs, UnfitChat, is_plain
from samestep.tasks.vlm.data.prompting import Prompting
from samestep.tasks.vlm.detection.boxes import box_problem
from samestep.tasks.vlm.detection.examples import BoxWriter, random_crop, true_boxes
from samestep.utils.errors import BadExample

_SAMPLE, _STREAM_SAMPLE = 50_000, 2000
Answered = tuple[Prompt, list[int]]  # with the last answer's tokens
Item = tuple[Any, list[Answered]]  # the example's index, and its sequences
Sizes = list[tuple[int, int]]  # for each answer of an example: the tokens of text before it, and its own


def sample(data: Examples | Stream | None, most: int | None = _SAMPLE) -> Iterator[Example]:
    """At most `most` examples, evenly spaced. Of a stream, always just a few."""
    if isinstance(data, Stream):
        yield from data.sample(_STREAM_SAMPLE)
    elif data is not None:
        yield from data if most is None else data.select(np.arange(0, len(data), -(-len(data) // most)))


def sequences(
    format: Format,
    messages: list[Message],
    preprocessed: Sequence[ImageInputs],
    causal_turns: bool,
    kept: Sequence[int] | None,
) -> list[Answered]:
    """The sequences that teach a chat's answers. `kept` says how many tokens of each answer are learned, if not all.

    Each answer is learned after exactly the tokens that would precede it in generation. Where those continue the tokens
    of the answer before it, as they do in most chat templates, the two share a sequence. A rejected answer is the
    `rival` of its prompt.
    """
    places = answer_places(messages)
    answers = [format.answer_after(messages[:place], answer) for place, answer in _answers(messages)]
    if kept is not None:
        answers = [answer[:length] for answer, length in zip(answers, kept, strict=True)]
    found: list[Answered] = []
    for place, answer in zip(places, answers, strict=False):
        if answer:
            prompt = format.ask(messages[:place], preprocessed[: count_images(messages[:place])], causal_turns)
            if found and _continues(prompt, *found[-1]):
                prompt.earlier = targets_of(*found.pop())
            found.append((prompt, answer))
    if REJECTED in messages[-1]:
        found[-1][0].rival = answers[-1]
    return found


def _answers(chat: list[Message]) -> list[tuple[int, Message]]:
    """Each answer to learn with its place, and last any rejected one."""
    rejected = [(len(chat) - 1, chat[-1][REJECTED])] if REJECTED in chat[-1] else []
    return [*((place, chat[place]) for place in answer_places(chat)), *rejected]


def _continues(prompt: Prompt, before: Prompt, answer: list[int]) -> bool:
    """The answer's last token is no input, so a template may end an earlier turn with another one."""
    inputs = before.ids + answer[:-1]
    return prompt.prefix == before.prefix and prompt.ids[: len(inputs)] == inputs


def _apart(prompt: Prompt, answer: list[int]) -> list[Answered]:
    return [(replace(prompt, rival=[]), each) for each in (answer, prompt.rival)]


@dataclass
class ChatEncoder:
    """`max_length` counts the text's tokens alone, so an image's are never cut."""

    format: Format
    prompting: Prompting
    max_length: int
    positions: int = 1 << 30  # the model's, for text and images
    min_crop: float = 1.0
    shares_rows: bool = False
    dummy_image: ImageInputs | None = None  # for a micro-batch that has none, where every rank must run the image side
    boxes: BoxWriter = field(default_factory=BoxWriter)
    shares_prompt: bool = False  # whether two answers follow one prompt in one sequence

    def collate(self, items: list[Item]) -> Batch:
        sizes = [(len(answer), len(prompt.rival)) for _, own in items for prompt, answer in own if prompt.rival]
        if sizes and not self.shares_prompt:
            items = [(index, _apart(*sequence)) for index, (sequence,) in items]
        answered = [sequence for _, own in items for sequence in own]
        examples = [[example, number] for example, (_, own) in enumerate(items) for number in range(len(own))]
        has_dummy_image = False
        if self.dummy_image is not None and not any(prompt.images for prompt, _ in answered):
            answered.append((self.format.ask([text_message("user", "", images=1)], [self.dummy_image]), []))
            examples.append([0, len(examples)])
            has_dummy_image = True
        prompts, answers = zip(*answered, strict=True)
        batch = pack(prompts, answers, self.format.pad, self.shares_rows)
        return batch | {
            "index": [index for index, _ in items],
            "examples": examples,
            "has_dummy_image": has_dummy_image,
            **(answer_layout(sizes) if sizes else {}),
        }

    def messages(self, example: Example) -> list[Message]:
        return self.prompting.applied(self.boxes.written(example).messages)

    def encode(self, example: Example, images: Sequence[Any], kept: Sequence[int] | None = None) -> list[Answered]:
        inputs = list(map(self.format.preprocess, images))
        return sequences(self.format, self.messages(example), inputs, self.prompting.causal_turns, kept)

    def measure(self, examples: Sequence[Example]) -> list[Sizes | BadExample]:
        """Answers are tokenized together, and a prompt that examples share only once."""
        chats = list(map(self.messages, examples))
        texts = [[text_of(answer["content"]) for _, answer in _answers(chat)] for chat in chats]
        answers = iter(self.format.answer_ids([text for own in texts for text in own]))
        known: dict[Any, list[int]] = {}
        found: list[Sizes | BadExample] = []
        for example, chat, own in zip(examples, chats, texts, strict=True):
            lengths = [len(ids) for ids in islice(answers, len(own))]
            key = example.context, len(example.images)
            try:
                known[key] = known.get(key) or self._prompt_lengths(chat)
                for number, (place, answer) in enumerate(_answers(chat)):
                    if not is_plain(answer):
                        lengths[number] = len(self.format.answer_after(chat[:place], answer))
                reason = self._lack_of_room(example, known[key][0]) or next(filter(None, map(box_problem, own)), None)
            except UnfitChat as error:
                reason = str(error)
            bad = BadExample(example.file, reason, example.row) if reason else None
            found.append(bad or list(zip(known[key], lengths, strict=True)))
        return found

    def limit(self, example: Example) -> int:
        return min(self.max_length, self.positions - len(example.images) * self.format.image_tokens)

    def kept(self, example: Example, sizes: Sizes) -> list[int]:
        """How many tokens of each answer are within the limit."""
        return [max(min(answer, self.limit(example) - prompt), 0) for prompt, answer in sizes]

    def augmented(self, example: Example) -> tuple[Example, list[Image.Image]]:
        """The example with its boxes where they now are, and its images."""
        if true_boxes(example) is not None:
            example, image = self.boxes.moved(example, *self._opened_to_crop(example, 0))
            return example, [image]
        # A crop would move the locations. There is no flip either, which would make "left" wrong.
        if self.min_crop == 1 or "<loc" in example.text + example.prompt + example.chat:
            images = self.format.open_images(example, self.prompting.white)
            return self.boxes.written(example, images[0].size) if example.kind == GROUNDED else example, images
        return example, [
            random_crop(*self._opened_to_crop(example, number))[0] for number in range(len(example.images))
        ]

    def _opened_to_crop(self, example: Example, number: int) -> tuple[Image.Image, float]:
        """An image, and the fraction of each side that its crop keeps."""
        size = self.format.image_size
        side = random.uniform(self.min_crop, 1) ** 0.5 if self.min_crop < 1 else 1.0
        return example.open(size and round(size / side), number, self.prompting.white), side

    def _prompt_lengths(self, chat: list[Message]) -> list[int]:
        if system_of(chat) and not self.format.has_system:
            raise UnfitChat(NO_SYSTEM)
        prompts = [chat[:place] for place, _ in _answers(chat)]
        return self.format.prompt_lengths(prompts, self.prompting.causal_turns)

    def _lack_of_room(self, example: Example, prompt: int) -> str | None:
        if prompt >= self.max_length:
            return f"its prompt of {prompt} tokens leaves no room to answer in --max_length {self.max_length}"
        if prompt >= self.limit(example):
            return f"its prompt and images leave no room to answer in the model's {self.positions} positions"
        return None


class AnswerDataset:
    """An example whose first prompt fills the limit is left out and put in `bad`.

    One that runs over it loses its end, with the token that says "stop" and any later turns, and is put in `cut`.
    """

    def __init__(self, examples: Examples, encoder: ChatEncoder, cache: EmbeddingCache | None = None) -> None:
        self.encoder, self.collate = encoder, encoder.collate
        self.cache = cache  # of the image side's output
        self.bad: list[BadExample] = []
        self.cut: dict[int, list[int]] = {}  # the tokens that are kept of each answer
        lengths = np.zeros((len(examples), 5), np.int32)
        for index, (example, sizes) in enumerate(_measured(examples, encoder)):
            if isinstance(sizes, BadExample):
                self.bad.append(sizes)
                continue
            kept = encoder.kept(example, sizes)
            if kept != [answer for _, answer in sizes]:
                self.cut[index - len(self.bad)] = kept
            prompt, answer = max((prompt, answer) for (prompt, _), answer in zip(sizes, kept, strict=True) if answer)
            lengths[index] = prompt, max(kept), prompt + answer, len(kept), len(example.images)
        usable = np.flatnonzero(lengths[:, 1])
        self.examples = examples.select(usable) if self.bad else examples
        # Of a chat: the longest of its prompts, and of its answers.
        self.prompt_lengths, self.answer_lengths, of_text, self._answer_counts, image_counts = lengths[usable].T
        self.lengths = of_text + _image_tokens(self.examples, image_counts, encoder.format)
        self.fingerprint = self.examples.fingerprint

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Item:
        example = self.examples[index]
        if self.cache is None:
            example, images = self.encoder.augmented(example)
        else:
            example, images = self.encoder.boxes.unmoved(example, self.size(index)), self.images(index)
        return index, self.encoder.encode(example, images, self.cut.get(index))

    def size(self, index: int) -> tuple[int, int]:
        """Of an example's first image."""
        return int(self.examples.widths[index]), int(self.examples.heights[index])

    def images(self, index: int) -> list[Any]:
        """An example's images without augmentation, or their cached features."""
        if self.cache is not None:
            return [torch.from_numpy(self.cache[each].copy()) for each in self.examples.ids_of(index)]
        return self.encoder.format.open_images(self.examples[index], self.encoder.prompting.white)

    def prompt(self, index: int, image_of: int) -> Prompt:
        """What comes before one example's last answer, with the images of that or another example."""
        example = self.examples[index]
        example = self.encoder.boxes.written(example, self.size(index)) if example.kind == GROUNDED else example
        messages, format = self.encoder.messages(example)[:-1], self.encoder.format
        count = count_images(messages)
        images = self.images(image_of) if count else []
        preprocessed = [format.preprocess(images[number % len(images)]) for number in range(count)]
        return format.ask(messages, preprocessed, self.encoder.prompting.causal_turns)

    @cached_property
    def by_answer(self) -> tuple["AnswerDataset", list[range]]:
        """For scoring: each answer as an example, after the true turns before it; and which those are of each chat."""
        if self._answer_counts.max() == 1:
            return self, [range(index, index + 1) for index in range(len(self))]
        positions: list[int] = []
        places: list[int] = []
        ranges = []
        for index, example in enumerate(self.examples):
            own = answer_places(example.messages)
            own = [place for place, kept in zip(own, self.cut.get(index, own), strict=True) if kept]
            ranges.append(range(len(places), len(places) + len(own)))
            positions += [index] * len(own)
            places += own
        return AnswerDataset(self.examples.answers(positions, places), self.encoder, self.cache), ranges

    @cached_property
    def groups(self) -> list[list[int]]:
        """The examples that ask the same of the same images. Their texts are the references for one answer."""
        groups: dict[Any, list[int]] = {}
        for index, example in enumerate(self.examples):
            images = tuple(self.examples.ids_of(index)[: len(example.images)])
            if self.is_desirable(index):
                groups.setdefault((images, repr(self.encoder.messages(example)[:-1])), []).append(index)
        return list(groups.values())

    def is_desirable(self, index: int) -> bool:
        """Whether the example's answer is one to give."""
        return True

    def answer_text(self, example: Example) -> str:
        """An example's last answer as the model would write it, with any calls and reasoning."""
        *before, answer = self.encoder.messages(example)
        format = self.encoder.format
        return example.text if is_plain(answer) else format.decode(format.answer_after(before, answer))


class AnswerStream:
    """Lengths are not known beforehand, so an over-long example is left out and listed where it is met."""

    def __init__(self, stream: Any, encoder: ChatEncoder) -> None:
        self.encoder, self.collate = encoder, encoder.collate
        self.stream, self.records, self.fetch_ahead = stream, stream.records, stream.fetch_ahead
        self.count, self.fingerprint = stream.count, stream.fingerprint

    def __getitem__(self, record: Any) -> Item:
        example = self.stream[record]
        (sizes,) = self.encoder.measure([example])
        if isinstance(sizes, BadExample):
            raise sizes
        if (tokens := max(map(sum, sizes))) > (limit := self.encoder.limit(example)):
            raise BadExample(example.file, f"its {tokens} tokens are over --max_length {limit}", example.row)
        return None, self.encoder.encode(*self.encoder.augmented(example))


def _image_tokens(examples: Examples, counts: np.ndarray, format: Format) -> np.ndarray:
    """Of each example's `counts` images, from their sizes. The reader knows only the size of the first."""
    if format.image_tokens:
        return np.asarray(counts * format.image_tokens)
    tokens_of = cache(format.tokens_of)
    sizes = zip(examples.widths.tolist(), examples.heights.tolist(), counts.tolist(), strict=True)
    tokens = np.array([tokens_of(width, height) if count else 0 for width, height, count in sizes], int)
    with_more = np.flatnonzero(counts > 1)
    later = (image for index in with_more.tolist() for image in examples[index].images[1:])
    for index, facts in zip(np.repeat(with_more, counts[with_more] - 1), check_images(later), strict=True):
        if isinstance(facts, ImageFacts):
            tokens[index] += tokens_of(facts.width, facts.height)
    return tokens


def _measured(examples: Examples, encoder: ChatEncoder) -> Iterator[tuple[Example, Sizes | BadExample]]:
    for some in batches(examples, 1000):
        yield from zip(some, encoder.measure(some), strict=True)
