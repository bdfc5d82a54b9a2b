"""Scoring: the loss of every example, and one generated answer for each image and prompt against all its references."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from samestep.engine.distributed.collectives import all_gather_objects, wide_float
from samestep.tasks.vlm.answers import AnswerDataset
from samestep.tasks.vlm.batches import Question
from samestep.tasks.vlm.boxes import draw_boxes, parse_boxes, without_locations
from samestep.tasks.vlm.json_scores import json_scores
from samestep.tasks.vlm.metrics import score
from samestep.utils.files import write_if_changed
from samestep.utils.sheets import contact_sheet

_PICTURES = 12


def evaluate(
    evaluation: Any, forward: Callable[..., Any], answer_all: Callable[[Iterable[Question], int], Iterable[str]]
) -> dict[str, float]:
    dataset, answers_of = evaluation.dataset.by_answer
    args, testing = evaluation.args, evaluation.split.startswith("test")
    total, tokens, seen, batch_size = 0.0, 0, list[int](), 1
    wide = wide_float(evaluation.accelerator.device)
    for batch in evaluation:
        total = total + forward(batch)["loss"].to(wide) * len(batch["answer_ids"])
        tokens += len(batch["answer_ids"])
        seen += [answer for index in batch["index"] for answer in answers_of[index]]
        batch_size = max(batch_size, len(batch["index"]))
    total, all_tokens = evaluation.sum([total, tokens])
    scores = {"loss": total / all_tokens, "perplexity": math.exp(min(total / all_tokens, 700))}

    groups = _spread(dataset.groups, None if testing else getattr(args, "val_answers", None))
    readable = set(_gather(evaluation, seen))  # the engine lists an image that has gone since the run began
    groups = [group for group in groups if group[0] in readable]
    if not groups:
        return scores
    references = [[dataset.examples[index].text for index in group] for group in groups]
    has_boxes = any("<loc" in text for texts in references for text in texts)
    asked = [group[0] for group in groups]
    # Each process answers those that it saw. Prompts of like length share a batch.
    mine = sorted(set(asked).intersection(seen), key=lambda index: (dataset.prompt_lengths[index], index))

    def answer(images: Sequence[int]) -> list[str]:
        questions = (dataset.question(index, image_of=images[index]) for index in mine)
        written = dict(zip(mine, answer_all(questions, batch_size), strict=True))
        everyones = dict(_gather(evaluation, list(written.items())))
        return [everyones[index] for index in asked]

    answers = answer(range(len(dataset)))
    scores |= score(answers, references, has_boxes) | json_scores(answers, references)
    if testing and getattr(args, "shuffled_images", False):
        guesses = answer(other_images(dataset.examples.image_ids, dataset.examples.widths > 0))
        blind = score(guesses, references, has_boxes) | json_scores(guesses, references)
        scores |= {f"shuffled_{name}": value for name, value in blind.items()}
    if evaluation.is_main:
        rows = list(zip(asked, answers, references, strict=True))
        evaluation.picture(
            "answers", contact_sheet([_cell(dataset, *row) for row in _spread(rows, _PICTURES)], 4, 224, 6)
        )
        if testing:
            _write_answers(Path(args.checkpoint_dir).expanduser() / "test_answers.jsonl", dataset, rows)
    return scores


def _gather(evaluation: Any, records: list[Any]) -> list[Any]:
    evaluation.wait()
    return [record for part in all_gather_objects(evaluation.accelerator, records) for record in part]


def other_images(image_ids: Any, has_image: Any = True) -> list[int]:
    """For each example with an image, one that shows another image. The images change places in one fixed cycle."""
    others = np.arange(len(image_ids))
    pictured = others[np.broadcast_to(has_image, len(others))]
    _, first, which = np.unique(np.asarray(image_ids)[pictured], return_index=True, return_inverse=True)
    cycle = np.random.default_rng(0).permutation(len(first))
    following = np.roll(cycle, -1)[np.argsort(cycle)]
    others[pictured] = pictured[first[following[which]]]
    return list(others.tolist())


def _spread(items: Sequence[Any], limit: int | None) -> list[Any]:
    """At most `limit` items, evenly spaced: data is often sorted."""
    count = len(items) if limit is None else min(limit, len(items))
    return [items[number * len(items) // count] for number in range(count)]


def _cell(dataset: AnswerDataset, index: int, answer: str, references: list[str]) -> tuple[Any, str]:
    example = dataset.examples[index]
    picture = example.preview(224)
    picture = picture.resize([max(1, round(side * 224 / max(picture.size))) for side in picture.size])
    lines = [example.prompt[:100], f"model: {without_locations(answer)}", f"true: {without_locations(references[0])}"]
    return draw_boxes(picture, parse_boxes(answer)), "\n".join(filter(None, lines))


def _write_answers(path: Path, dataset: AnswerDataset, rows: list[tuple[int, str, list[str]]]) -> None:
    lines = []
    for index, answer, references in rows:
        example = dataset.examples[index]
        line = {"image": example.image.name, "prompt": example.prompt, "answer": answer, "references": references}
        if len(example.images) != 1:
            line |= {"images": [image.name for image in example.images]}
        lines.append(json.dumps(line, ensure_ascii=False) + "\n")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_if_changed(path, "".join(lines))
