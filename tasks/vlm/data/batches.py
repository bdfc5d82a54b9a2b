"""From token sequences and their images to one batch, in which short sequences may share a row."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.engine import dropout_keys
from samestep.engine.toolkit import derive_seed, example_keys
from samestep.tasks.common.towers.padding import best_fit

Batch = dict[str, Any]
_ATTENTION_SPAN = 4096  # about the row length at which attention costs as much as the rest of a layer
_LEAST_SAVING = 0.1  # to be worth a mask, which rules out attention's fastest kernel
_WIDTHS_TRIED = 9  # from the longest sequence's length to twice that
# The keys of a batch that no transformers model takes.
_OURS = (
    *("in_prompt", "positions", "owners", "segments", "features", "image_sources", "image_positions", "image_grids"),
    *("answer_positions", "answer_ids", "index", "examples", "has_dummy_image"),
    *("branches", "read_positions", "answer_slots", "answer_sizes", "longest_answer", "reference", "desirable"),
)


@dataclass
class Prompt:
    """A chat up to where an answer begins, as a model takes it."""

    ids: list[int]  # with the places of the images' tokens
    images: list[dict[str, Tensor]] = field(default_factory=list)  # joined along their first dimension in a batch
    per_token: dict[str, list[int]] = field(default_factory=dict)  # other inputs that run along `ids`
    prefix: int = 0  # in a prefix-LM, how many tokens see each other in both directions
    image_places: list[int] = field(default_factory=list)  # in `ids`, of the tokens that the images' features replace
    earlier: list[tuple[int, int]] = field(default_factory=list)  # of answers inside `ids`: a place, and its target
    number: int = 0  # with the seed, it decides a sampled answer
    image_grids: list[tuple[int, ...]] = field(default_factory=list)  # see `ImageInputs.grid`
    rival: list[int] = field(default_factory=list)  # a second answer, which follows the first and does not see it


def pack(prompts: Sequence[Prompt], answers: Sequence[list[int]] | None, pad: int, share_rows: bool = False) -> Batch:
    """One batch. With answers it is padded on the right, for the loss; without, on the left, for generation.

    Where sequences share rows it has `positions` and `owners`, both [rows, tokens]: each token's place in its own
    sequence, and that sequence's number among `prompts`, or -1 for padding. `segments` then has the length of each
    sequence and each stretch of padding, row after row. Images come in the order of their tokens, and `image_sources`
    has each one's sequence and its number there.

    Where a prompt has a rival answer, the batch has those too, and `branches`, [rows, tokens]: 1 in the first answer,
    2 in the rival, and 0 elsewhere. Both answers' positions go on from the prompt's end.
    """
    tails = [[] for _ in prompts] if answers is None else answers
    # An answer's last token is only predicted, so it is not an input.
    sequences = [prompt.ids + tail[:-1] + prompt.rival[:-1] for prompt, tail in zip(prompts, tails, strict=True)]
    lengths = list(map(len, sequences))
    rows, width, starts = _layout(lengths, on_left=answers is None, share_rows=share_rows)
    has_rivals = any(prompt.rival for prompt in prompts)
    names = (
        "attention_mask",
        "positions",
        *["branches"] * has_rivals,
        *{name for prompt in prompts for name in prompt.per_token},
    )
    arrays = {name: np.zeros(rows * width, int) for name in names}
    arrays |= {"input_ids": np.full(rows * width, pad), "owners": np.full(rows * width, -1)}
    arrays["in_prompt"] = np.zeros(rows * width, bool)
    targets: list[tuple[int, int]] = []
    for number, (prompt, sequence, tail, start) in enumerate(zip(prompts, sequences, tails, starts, strict=True)):
        own = slice(start, start + len(sequence))
        arrays["input_ids"][own], arrays["attention_mask"][own] = sequence, 1
        arrays["positions"][own], arrays["owners"][own] = range(len(sequence)), number
        arrays["in_prompt"][start : start + prompt.prefix] = True
        for name, values in prompt.per_token.items():
            arrays[name][own] = values + values[-1:] * (len(sequence) - len(values))  # an answer goes on as text
        targets += [(start + place, token) for place, token in targets_of(prompt, tail)]
        if prompt.rival:
            fork = start + len(prompt.ids)
            second = fork + len(tail) - 1
            arrays["branches"][fork:second], arrays["branches"][second : own.stop] = 1, 2
            arrays["positions"][second : own.stop] -= second - fork
            targets += zip([fork - 1, *range(second, own.stop)], prompt.rival, strict=True)
    layout: Batch = {"segments": [len(list(same)) for _, same in groupby(arrays["owners"].tolist())]}
    if has_rivals:  # a prompt's last place predicts two tokens, and is here once
        layout["read_positions"] = torch.tensor(sorted({place for place, _ in targets}))
    elif rows == len(prompts):
        del arrays["positions"], arrays["owners"], layout["segments"]

    order = np.argsort(starts).tolist()
    images = [image for number in order for image in prompts[number].images]
    image_positions = [starts[number] + place for number in order for place in prompts[number].image_places]
    return {
        **{name: torch.from_numpy(array).view(rows, width) for name, array in arrays.items()},
        **{name: _join([image[name] for image in images]) for name in (images[0] if images else ())},
        **layout,
        "image_grids": [grid for number in order for grid in prompts[number].image_grids],
        "image_sources": [[number, each] for number in order for each in range(len(prompts[number].images))],
        "image_positions": torch.tensor(image_positions, dtype=torch.long),  # into [rows * tokens]
        "answer_positions": torch.tensor([place for place, _ in targets], dtype=torch.long),  # likewise
        "answer_ids": torch.tensor([token for _, token in targets], dtype=torch.long),
    }


def answer_layout(sizes: Sequence[tuple[int, int]]) -> Batch:
    """For summing by answer, from the tokens of each example's two. The slots are into [examples, 2, longest]."""
    flat = [size for pair in sizes for size in pair]
    longest = max(flat)
    slots = [number * longest + place for number, size in enumerate(flat) for place in range(size)]
    return {"answer_sizes": torch.tensor(sizes), "answer_slots": torch.tensor(slots), "longest_answer": longest}


def network_inputs(batch: Batch) -> Batch:
    return {name: value for name, value in batch.items() if name not in _OURS}


def with_images(states: Tensor, features: Tensor, batch: Batch) -> Tensor:
    """`states` [rows, tokens, width] with `features` [..., width] at the batch's image positions."""
    tokens = features.flatten(0, -2).to(states.dtype)
    return states.flatten(0, 1).index_copy(0, batch["image_positions"], tokens).view_as(states)


def targets_of(prompt: Prompt, answer: list[int]) -> list[tuple[int, int]]:
    """Each place that predicts a token of an answer, with that token. A prompt's last place predicts the first."""
    return [*prompt.earlier, *enumerate(answer, len(prompt.ids) - 1)]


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


def text_dropout(batch: Batch) -> AbstractContextManager[None]:
    """Around the decoder, whose rows are not the examples."""
    return dropout_keys("text", _sequence_keys(batch), batch.get("positions"), batch.get("owners"))


def image_keys(batch: Batch) -> Tensor | None:
    """For the image side's dropout, one for each image. None where dropout is not keyed."""
    if (keys := _sequence_keys(batch)) is None:
        return None
    return torch.tensor([derive_seed(int(keys[sequence]), number) for sequence, number in batch["image_sources"]])


def _sequence_keys(batch: Batch) -> Tensor | None:
    """`examples` has each sequence's example in the micro-batch, and its number among that example's sequences."""
    if (keys := example_keys()) is None or "examples" not in batch:
        return keys
    return torch.tensor([derive_seed(int(keys[example]), number) for example, number in batch["examples"]])
