"""From token sequences and their images to one batch, in which short sequences may share a row."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.tasks.common.towers.padding import best_fit

Batch = dict[str, Any]
_ATTENTION_SPAN = 4096  # about the row length at which attention costs as much as the rest of a layer
_LEAST_SAVING = 0.1  # to be worth a mask, which rules out attention's fastest kernel
_WIDTHS_TRIED = 9  # from the longest sequence's length to twice that


@dataclass
class Question:
    """A chat up to where an answer begins, as a model takes it."""

    ids: list[int]  # with the places of the images' tokens
    images: list[dict[str, Tensor]] = field(default_factory=list)  # joined along their first dimension in a batch
    per_token: dict[str, list[int]] = field(default_factory=dict)  # other inputs that run along `ids`
    prefix: int = 0  # in a prefix-LM, how many tokens see each other in both directions
    image_places: list[int] = field(default_factory=list)  # in `ids`, of the tokens that the images' features replace
    earlier: list[tuple[int, int]] = field(default_factory=list)  # of answers inside `ids`: a place, and its target
    number: int = 0  # with the seed, it decides a sampled answer
    image_grids: list[tuple[int, ...]] = field(default_factory=list)  # see `Shown.grid`


def pack(
    questions: Sequence[Question], answers: Sequence[list[int]] | None, pad: int, share_rows: bool = False
) -> Batch:
    """One batch. With answers it is padded on the right, for the loss; without, on the left, for generation.

    Where sequences share rows it has `positions` and `owners`, both [rows, tokens]: each token's place in its own
    sequence, and that sequence's number among `questions`, or -1 for padding. `segments` then has the length of each
    sequence and each stretch of padding, row after row. Images come in the order of their tokens, and `image_sources`
    has each one's sequence and its number there.
    """
    tails = [[] for _ in questions] if answers is None else answers
    # An answer's last token is only predicted, so it is not an input.
    sequences = [question.ids + tail[:-1] for question, tail in zip(questions, tails, strict=True)]
    lengths = list(map(len, sequences))
    rows, width, starts = _layout(lengths, on_left=answers is None, share_rows=share_rows)
    names = ("attention_mask", "positions", *{name for question in questions for name in question.per_token})
    arrays = {name: np.zeros(rows * width, int) for name in names}
    arrays |= {"input_ids": np.full(rows * width, pad), "owners": np.full(rows * width, -1)}
    arrays["in_prompt"] = np.zeros(rows * width, bool)
    targets: list[tuple[int, int]] = []
    for number, (question, sequence, tail, start) in enumerate(zip(questions, sequences, tails, starts, strict=True)):
        own = slice(start, start + len(sequence))
        arrays["input_ids"][own], arrays["attention_mask"][own] = sequence, 1
        arrays["positions"][own], arrays["owners"][own] = range(len(sequence)), number
        arrays["in_prompt"][start : start + question.prefix] = True
        for name, values in question.per_token.items():
            arrays[name][own] = values + values[-1:] * (len(sequence) - len(values))  # an answer goes on as text
        targets += [(start + place, token) for place, token in targets_of(question, tail)]
    layout = {"segments": [len(list(same)) for _, same in groupby(arrays["owners"].tolist())]}
    if rows == len(questions):
        del arrays["positions"], arrays["owners"], layout["segments"]

    order = np.argsort(starts).tolist()
    images = [image for number in order for image in questions[number].images]
    image_positions = [starts[number] + place for number in order for place in questions[number].image_places]
    return {
        **{name: torch.from_numpy(array).view(rows, width) for name, array in arrays.items()},
        **{name: _join([image[name] for image in images]) for name in (images[0] if images else ())},
        **layout,
        "image_grids": [grid for number in order for grid in questions[number].image_grids],
        "image_sources": [[number, each] for number in order for each in range(len(questions[number].images))],
        "image_positions": torch.tensor(image_positions, dtype=torch.long),  # into [rows * tokens]
        "answer_positions": torch.tensor([place for place, _ in targets], dtype=torch.long),  # likewise
        "answer_ids": torch.tensor([token for _, token in targets], dtype=torch.long),
    }


def with_images(states: Tensor, features: Tensor, batch: Batch) -> Tensor:
    """`states` [rows, tokens, width] with `features` [..., width] at the batch's image positions."""
    tokens = features.flatten(0, -2).to(states.dtype)
    return states.flatten(0, 1).index_copy(0, batch["image_positions"], tokens).view_as(states)


def targets_of(question: Question, answer: list[int]) -> list[tuple[int, int]]:
    """Each place that predicts a token of an answer, with that token. A prompt's last place predicts the first."""
    return [*question.earlier, *enumerate(answer, len(question.ids) - 1)]


def _layout(lengths: list[int], on_left: bool, share_rows: bool) -> tuple[int, int, list[int]]:
    """The rows, their width, and where in [rows * width] each sequence starts."""
    longest = max(lengths)
    starts = [row * longest + (longest - length) * on_left for row, length in enumerate(lengths)]
    if not share_rows or sum(lengths) > (1 - _LEAST_SAVING) * len(lengths) * longest:
        return len(lengths), longest, starts

    def cost(rows: int, width: int) -> float:
        return rows * width * (1 + width / _ATTENTION_SPAN)

    order = np.argsort(lengths, kind="stable")[::-1]
    falling = [lengths[number] for number in order]
    widths = np.linspace(longest, min(2 * longest, sum(lengths)), _WIDTHS_TRIED, dtype=int).tolist()
    layouts = {width: best_fit(falling, width) for width in widths}
    width = min(layouts, key=lambda width: cost(layouts[width][0], width))
    rows, packed = layouts[width]
    if cost(rows, width) > (1 - _LEAST_SAVING) * cost(len(lengths), longest):
        return len(lengths), longest, starts
    return rows, width, [packed[rank] for rank in np.argsort(order)]


def _join(tensors: list[Tensor]) -> Tensor:
    """Images with fewer tiles are filled with zeros, as the processors do."""
    if len({tensor.shape[1:] for tensor in tensors}) == 1:
        return torch.cat(tensors)
    shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    filled = []
    for tensor in tensors:
        missing = [n for have, want in zip(tensor.shape[:0:-1], shape[::-1], strict=True) for n in (0, want - have)]
        filled.append(torch.nn.functional.pad(tensor, missing) if any(missing) else tensor)
    return torch.cat(filled)
