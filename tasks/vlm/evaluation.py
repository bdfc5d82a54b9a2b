"""Scoring: the loss of every example, and one generated answer for each image and prompt against all its references."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from PIL import Image
from torch import Tensor

from samestep.engine.toolkit import all_gather_objects, wide_float
from samestep.readers.image_text.detection.records import Box
from samestep.readers.image_text.schema.rows import BOXES, Example
from samestep.tasks.common.inference import batches
from samestep.tasks.common.likelihood import add_token_loss
from samestep.tasks.vlm.data.batches import Batch
from samestep.tasks.vlm.data.datasets import AnswerDataset
from samestep.tasks.vlm.data.preferences import PreferenceDataset
from samestep.tasks.vlm.detection.boxes import Size, parse_boxes, without_locations
from samestep.tasks.vlm.detection.display import as_json, count_labels, draw_boxes
from samestep.tasks.vlm.detection.examples import true_boxes
from samestep.tasks.vlm.generation.confidence import confident_boxes
from samestep.tasks.vlm.generation.decoding import Generates, generate_answers
from samestep.tasks.vlm.metrics.boxes import box_scores
from samestep.tasks.vlm.metrics.intervals import Draws
from samestep.tasks.vlm.metrics.json_answers import json_scores
from samestep.tasks.vlm.metrics.preferences import compare_answers, preference_scores, rated_answers
from samestep.tasks.vlm.metrics.text import score
from samestep.tasks.vlm.objectives.outputs import VlmObjective
from samestep.tasks.vlm.objectives.preference import Preference
from samestep.tasks.vlm.options import VlmOptions
from samestep.utils.logger import Logger
from samestep.utils.named_sets import by_name
from samestep.utils.outputs import check_run_files
from samestep.utils.saved import saved_model
from samestep.utils.sheets import contact_sheet

_ANSWERS, _PREFERENCES = "_answers.jsonl", "_preferences.jsonl"
_IMAGES_ON_SHEET = 12
_SIDE, _SIDE_WITH_BOXES = 224, 384
_SIDE_OF_TEXT, _LETTERS_A_PIXEL = 300, 0.55  # the second keeps each of a cell's texts to a fifth of it


class Scored(NamedTuple):
    examples: list[Example]  # they ask the same of the same images, and each has a reference
    size: Size  # of the first image
    answer: str
    boxes: list[Box] | None  # of the answer, where boxes are all that is asked for
    before: str | None = None  # in preference tuning, the starting model's answer


class _Model(Generates, Protocol):
    objective: VlmObjective

    def __call__(self, batch: Batch, by_token: bool = False, by_answer: bool = False) -> dict[str, Tensor]: ...


def evaluate(evaluation: Any, model: _Model) -> dict[str, float]:
    dataset, answers_of = evaluation.dataset.by_answer
    args, testing = evaluation.args, evaluation.split.startswith("test")
    is_preference = isinstance(dataset, PreferenceDataset)
    scores, batch_indices = (_preferences if is_preference else _losses)(evaluation, model)
    before = dataset.answers_before if is_preference else {}
    seen = [answer for indices in batch_indices for index in indices for answer in answers_of[index]]
    batch_size = max(map(len, batch_indices), default=1)

    groups = _spread(dataset.groups, None if testing else getattr(args, "val_answers", None))
    readable = set(_gather(evaluation, seen))  # the engine lists an image that has gone since the run began
    groups = [group for group in groups if group[0] in readable]
    if not groups:
        return scores
    asked = [group[0] for group in groups]
    # Each process answers those that it saw. Prompts of like length share a batch.
    mine = sorted(set(asked).intersection(seen), key=lambda index: (dataset.prompt_lengths[index], index))
    detections = {index for index in mine if true_boxes(dataset.examples[index]) is not None}

    def answer(images: Sequence[int]) -> list[Scored]:
        written: dict[int, tuple[str, list[Box] | None]] = {}
        for some in batches(mine, batch_size):
            prompts = {index: dataset.prompt(index, image_of=images[index]) for index in some}
            texts = dict(zip(some, generate_answers(model, prompts.values(), batch_size), strict=True))
            with_boxes = [index for index in some if index in detections]
            answered = ((prompts[index], texts[index], dataset.size(images[index])) for index in with_boxes)
            boxes = dict(zip(with_boxes, confident_boxes(model, answered, batch_size), strict=True))
            written |= {index: (texts[index], boxes.get(index)) for index in some}
        everyones = dict(_gather(evaluation, list(written.items())))
        return [
            Scored([dataset.examples[index] for index in group], dataset.size(at), text, boxes, before.get(at))
            for group, at, (text, boxes) in zip(groups, asked, map(everyones.__getitem__, asked), strict=True)
        ]

    rows = answer(range(len(dataset)))
    scores |= _scores(rows, dataset, Draws(evaluation.uncertainty, dataset.examples.draws[asked]))
    if testing and getattr(args, "shuffled_images", False):
        guesses = answer(other_images(dataset.examples.image_ids, dataset.examples.widths > 0))
        shuffled = _scores(guesses, dataset, Draws.unused(len(guesses)))
        scores |= {f"shuffled_{name}": value for name, value in shuffled.items()}
    if evaluation.is_main:
        evaluation.log_image("answers", _sheet(_spread(rows, _IMAGES_ON_SHEET), dataset))
        if testing:
            evaluation.logger.log_file(f"{evaluation.split}{_ANSWERS}", _answer_lines(dataset, rows))
    return scores


def shown_groups(dataset: AnswerDataset, answered: int | None) -> list[list[int]]:
    """Those on the sheet of an evaluation that generates this many answers."""
    return _spread(_spread(dataset.groups, answered), _IMAGES_ON_SHEET)


def _preferences(evaluation: Any, model: _Model) -> tuple[dict[str, float], list[list[int]]]:
    assert isinstance(model.objective, Preference)
    indices, compared, batch_indices = compare_answers(evaluation, model)
    scored = model.objective, evaluation.dataset, indices, compared
    if evaluation.is_main and evaluation.split.startswith("test"):
        lines = (json.dumps(line, ensure_ascii=False) + "\n" for line in rated_answers(*scored))
        evaluation.logger.log_file(f"{evaluation.split}{_PREFERENCES}", "".join(lines))
    return preference_scores(*scored, evaluation.uncertainty), batch_indices


def _losses(evaluation: Any, model: _Model) -> tuple[dict[str, float], list[list[int]]]:
    """The objective over all the data, and the examples in each of this process's micro-batches."""
    wide = wide_float(evaluation.accelerator.device)
    sums: dict[str, Any] = defaultdict(float)
    counts: dict[str, float] = defaultdict(float)
    batch_indices, by_token = [], []
    for batch in evaluation:
        terms = model(batch, by_token=evaluation.args.intervals)
        by_token += [(_answer_examples(batch), terms["by_token"])] if "by_token" in terms else []
        for name, count in model.objective.count(batch).items():
            sums[name] += terms[name].to(wide) * count
            counts[name] += count
        batch_indices.append(batch["index"])
    # A process without a micro-batch does not know the terms' names, so they cannot be all-reduced.
    parts = _gather(evaluation, [(name, float(sums[name]), counts[name]) for name in sums])
    sums, counts = defaultdict(float), defaultdict(float)
    for name, total, count in parts:
        sums[name] += total
        counts[name] += count
    means = {name: sums[name] / counts[name] for name in sums if counts[name]}
    losses = {"loss": sum(means.values()) if means else math.nan, **means}
    if evaluation.args.intervals:
        _add_loss_interval(evaluation, losses["loss"], by_token)
    return losses | model.objective.scores(losses), batch_indices


def _answer_examples(batch: Batch) -> tuple[Tensor, list[int]]:
    """Each answer token's sequence, and each sequence's example in the data set."""
    places = batch["answer_positions"]
    sequences = batch["owners"].flatten()[places] if "owners" in batch else places // batch["input_ids"].shape[1]
    return sequences, [batch["index"][example] for example, _ in batch["examples"]]


def _add_loss_interval(evaluation: Any, loss: float, by_token: list[tuple[tuple[Tensor, list[int]], Tensor]]) -> None:
    examples = evaluation.dataset.examples
    sums = np.zeros((2, len(examples)))
    for (sequences, indices), losses in by_token:
        owners = np.array(indices)[sequences.cpu().numpy()]
        np.add.at(sums[0], owners, losses.cpu().double().numpy())
        np.add.at(sums[1], owners, 1)
    nats, tokens = np.sum(_gather(evaluation, [sums]), axis=0)
    if math.isclose(nats.sum(), loss * tokens.sum(), rel_tol=0.01):  # another objective's loss is no mean of these
        add_token_loss(evaluation.uncertainty, nats, tokens, examples.draws)


def _references(row: Scored, dataset: AnswerDataset) -> list[str]:
    return [dataset.answer_text(dataset.encoder.boxes.written(example, row.size)) for example in row.examples]


def _scores(rows: list[Scored], dataset: AnswerDataset, draws: Draws) -> dict[str, float]:
    scores: dict[str, float] = {}
    pairs = [(at, row.boxes, true_boxes(example)) for at, row in enumerate(rows) for example in row.examples]
    if found := [(at, ours, true) for at, ours, true in pairs if ours is not None and true is not None]:
        places, predicted, wanted = zip(*found, strict=True)
        scores |= box_scores(predicted, wanted, draws.of(places))
    if texts := [at for at, row in enumerate(rows) if row.examples[0].kind != BOXES]:
        answers, references = [rows[at].answer for at in texts], [_references(rows[at], dataset) for at in texts]
        has_boxes = any("<loc" in text for own in references for text in own)
        scores |= score(answers, references, has_boxes, draws.of(texts))
        scores |= json_scores(answers, references, draws.of(texts))
    return scores


def _gather(evaluation: Any, records: list[Any]) -> list[Any]:
    evaluation.wait()
    return [record for part in all_gather_objects(evaluation.accelerator, records) for record in part]


def other_images(image_ids: Any, has_image: Any = True) -> list[int]:
    """For each example with an image, one that shows another image. The images change places in one fixed cycle."""
    others = np.arange(len(image_ids))
    with_image = others[np.broadcast_to(has_image, len(others))]
    _, first, which = np.unique(np.asarray(image_ids)[with_image], return_index=True, return_inverse=True)
    cycle = np.random.default_rng(0).permutation(len(first))
    following = np.roll(cycle, -1)[np.argsort(cycle)]
    others[with_image] = with_image[first[following[which]]]
    return list(others.tolist())


def _spread(items: Sequence[Any], limit: int | None) -> list[Any]:
    """At most `limit` items, evenly spaced: data is often sorted."""
    count = len(items) if limit is None else min(limit, len(items))
    return [items[number * len(items) // count] for number in range(count)]


def _sheet(rows: list[Scored], dataset: AnswerDataset) -> Image.Image:
    side = _SIDE if all(row.boxes is None for row in rows) else _SIDE_WITH_BOXES
    side = side if any(row.examples[0].images for row in rows) else _SIDE_OF_TEXT
    classes = sorted({box.label for row in rows for box in true_boxes(row.examples[0]) or ()})
    cells: list[tuple[Image.Image | None, str]] = []
    for row in rows:
        example = row.examples[0]
        if not example.images:
            cells.append((None, "\n".join(_labels(row, round(_LETTERS_A_PIXEL * side)))))
            continue
        image = example.preview(side)
        image = image.resize([max(1, round(each * side / max(image.size))) for each in image.size])
        if row.boxes is None:
            image = draw_boxes(image, parse_boxes(row.answer), parse_boxes(example.text))
            lines = _labels(row, 100 if row.before is None else 65)
        else:
            true = true_boxes(example) or []
            image = draw_boxes(image, row.boxes, true, classes)
            counts = [f"model: {count_labels(row.boxes)}", f"true, in black and white: {count_labels(true)}"]
            lines = [example.prompt[:100], *counts]
        cells.append((image, "\n".join(filter(None, lines))))
    return contact_sheet(cells, 4, side, 6 if rows[0].before is None else 12)


def _labels(row: Scored, letters: int) -> list[str]:
    """The prompt and the answers, each cut to so many letters."""
    example = row.examples[0]
    texts = {"model: ": row.answer, "true: ": example.text}
    if row.before is not None:
        texts = {"before: ": row.before, "after: ": row.answer, "chosen: ": example.text}
        texts |= {"rejected: ": example.rejected_text} if example.rejected_text else {}
    lines = [label + " ".join(without_locations(text).split()) for label, text in {"": example.prompt, **texts}.items()]
    return [line if len(line) <= letters else f"{line[: letters - 1]}…" for line in lines]


def check_answer_files(args: VlmOptions, logger: Logger) -> None:
    """A user's file where a test's answers will go stops a new run at its start."""
    splits = [f"test_{name}" if name else "test" for name in by_name(args.test_data)] or ["test"]
    endings = [_ANSWERS] if args.objective == "sft" else [_ANSWERS, _PREFERENCES]
    if not (args.resumes or saved_model(logger.folder)):
        check_run_files(logger.folder, [split + ending for split in splits for ending in endings])


def _answer_lines(dataset: AnswerDataset, rows: list[Scored]) -> str:
    lines = []
    for row in rows:
        example = dataset.encoder.boxes.written(row.examples[0])
        line: dict[str, Any] = {"image": example.image.name, "prompt": example.prompt, "answer": row.answer}
        line["references"] = _references(row, dataset)
        if len(example.images) != 1:
            line["images"] = [image.name for image in example.images]
        if row.boxes is not None:
            line["boxes"] = [as_json(box, row.size) for box in row.boxes]
        lines.append(json.dumps(line, ensure_ascii=False) + "\n")
    return "".join(lines)
