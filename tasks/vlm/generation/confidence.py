"""The boxes in a model's answers, each with the probability of its tokens as its confidence."""

import math
from collections.abc import Iterable, Iterator
from itertools import pairwise
from statistics import fmean

import torch

from samestep.readers.image_text.detection.records import Box
from samestep.tasks.common.inference import batches
from samestep.tasks.vlm.data.batches import Prompt, pack
from samestep.tasks.vlm.detection.boxes import Size, find_boxes, resizing
from samestep.tasks.vlm.generation.decoding import Generates


def confident_boxes(
    model: Generates, answered: Iterable[tuple[Prompt, str, Size]], batch_size: int
) -> Iterator[list[Box]]:
    """The boxes of each prompt's answer, which is about an image of the size beside it.

    A box's tokens run from the end of the box before it, so they include the choice to go on. Its confidence is the
    geometric mean of their probabilities. They come from one more forward pass, whatever way the answer was decoded.
    """
    format = model.prompting.box_format
    resized = resizing(format, model.processor)
    for group in batches(answered, batch_size):
        found = [list(find_boxes(answer, format, resized(size))) for _, answer, size in group]
        prompts, answers, ends = [], [], []
        for (prompt, answer, _), boxes in zip(group, found, strict=True):
            if boxes:
                ids, *starts = model.format.answer_ids([answer, *(answer[:end] for _, end in boxes)])
                prompts.append(prompt)
                answers.append(ids[: model.max_positions - len(prompt.ids)])
                ends.append([0, *(len(start) - 1 for start in starts)])  # less the token that ends an answer
        scored = zip(_log_probabilities(model, prompts, answers), ends, strict=True)
        for boxes in found:
            values, own_ends = next(scored) if boxes else ([], [])
            means = (fmean(values[start:end] or [-math.inf]) for start, end in pairwise(own_ends))
            yield [box._replace(confidence=math.exp(mean)) for (box, _), mean in zip(boxes, means, strict=True)]


@torch.no_grad()
def _log_probabilities(model: Generates, prompts: list[Prompt], answers: list[list[int]]) -> list[list[float]]:
    if not prompts:
        return []
    batch = model.on_device(pack(prompts, answers, model.format.pad))
    values = model.outputs(batch).log_probabilities()
    return [each.tolist() for each in values.cpu().split(list(map(len, answers)))]
