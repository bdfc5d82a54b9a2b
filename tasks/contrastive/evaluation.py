"""Retrieval at each Matryoshka width, zero-shot classification, each query's rank, and the worst mistakes."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import ImageOps
from PIL.Image import Image
from torch import Tensor
from torch.nn import functional

from samestep.engine import Evaluation
from samestep.readers.image_text.examples import Examples
from samestep.tasks.common.dual_encoder.data import Pairs
from samestep.tasks.common.dual_encoder.evaluation import (
    RECALLS,
    Ranking,
    distinct_rows,
    embed_split,
    ranked,
    show_queries,
)
from samestep.tasks.common.dual_encoder.model import DualEncoder
from samestep.tasks.common.dual_encoder.objectives import truncated
from samestep.utils.sheets import contact_sheet
from samestep.utils.uncertainty import SHARE

_AT_EACH_WIDTH = ("text_to_image_r1", "image_to_text_r1", "mean_recall")
_TOP = {"top1": 1, "top5": 5}
_MISTAKES = 12  # on a sheet


class Mistake(NamedTuple):
    """An image that is given a wrong text."""

    row: int
    ahead: int  # wrong texts before a right one
    found: str


def score_names(matryoshka_dims: Sequence[int]) -> list[str]:
    return [*RECALLS, *_TOP, *(f"{name}_dim{width}" for width in matryoshka_dims for name in _AT_EACH_WIDTH)]


def evaluate_retrieval(model: DualEncoder, evaluation: Evaluation) -> dict[str, float]:
    rows, loss = embed_split(model, evaluation)
    ranking = Ranking.of(**rows)
    scores = {"loss": loss, **ranking.recalls()}
    pairs, groups = evaluation.dataset, _interval_groups(rows, evaluation.dataset)
    ranking.add_intervals(evaluation.uncertainty, groups)
    for width in model.matryoshka_dims:
        narrow = Ranking.of(**truncated(rows, width))
        scores |= {f"{name}_dim{width}": value for name, value in narrow.recalls().items() if name in _AT_EACH_WIDTH}
        narrow.add_intervals(evaluation.uncertainty, groups, f"_dim{width}", _AT_EACH_WIDTH)
    if not isinstance(pairs, Pairs):
        return scores
    misclassified: list[Mistake] = []
    if pairs.examples.kinds == {"label"}:
        tops, misclassified = _zero_shot(model, rows, groups, evaluation)
        scores |= tops
    if evaluation.is_main and len(pairs) == len(rows["images"]):
        show_queries(rows, evaluation)
        evaluation.report(partial(_write_ranks, ranking, pairs.examples, evaluation))
        _show_mistakes(ranking, misclassified, pairs, evaluation)
    return scores


def _interval_groups(rows: dict[str, Tensor], pairs: Any) -> np.ndarray:
    """For each row: the rows of one image, product or person are one draw."""
    is_complete = isinstance(pairs, Pairs) and len(pairs) == len(rows["images"])
    found = pairs.examples.draws if is_complete else rows.get("group_ids", rows["image_ids"]).cpu()
    return np.asarray(found)


def _zero_shot(
    model: DualEncoder, rows: dict[str, Tensor], groups: np.ndarray, evaluation: Evaluation
) -> tuple[dict[str, float], list[Mistake]]:
    """Each distinct image is classified among the set's classes and the training data's. Any of its labels is right."""
    args, examples, others = evaluation.args, evaluation.dataset.examples, evaluation.dataset.other_classes
    (image_first, image_of), (class_first, class_of) = distinct_rows(rows["image_ids"]), distinct_rows(rows["text_ids"])
    caption_of = dict(zip(examples.text_ids.tolist(), examples.texts(), strict=True))
    captions = [*(caption_of[each] for each in rows["text_ids"][class_first].tolist()), *others]
    before, _, after = getattr(args, "class_template", "{}").partition("{}")
    names = [caption.removeprefix(before).removesuffix(after) for caption in captions]
    encode = partial(model.encode_texts, allow_unknown=True)
    classes = torch.cat([rows["texts"][class_first], *([encode(others)] if others else [])])
    for template in getattr(args, "zero_shot_templates", ()):
        classes = classes + encode([template.replace("{}", name) for name in names])
    found = ranked(rows["images"][image_first], functional.normalize(classes), torch.stack([image_of, class_of]))
    ahead, first = found.ahead.cpu().numpy(), image_first.cpu().numpy()
    for name, top in _TOP.items():
        chance = float(found.chances[:, top - 1].mean())
        evaluation.uncertainty.add_mean(name, ahead < top, groups=groups[first], limits=SHARE, chance=chance)
    chosen = zip(first.tolist(), ahead.tolist(), found.nearest_wrong.tolist(), strict=True)
    mistakes = [Mistake(row, rank, captions[wrong]) for row, rank, wrong in chosen if rank]
    return {name: int((ahead < top).sum()) / len(ahead) for name, top in _TOP.items()}, mistakes


def _write_ranks(ranking: Ranking, examples: Examples, evaluation: Evaluation) -> None:
    names = [example.image.name for example in examples]
    columns = (
        examples.texts(),
        names,
        (ranking.text_to_image + 1).tolist(),
        (ranking.image_to_text + 1).tolist(),
        [names[row] if row >= 0 else "" for row in ranking.nearest_wrong.tolist()],
    )
    header = ["text", "image", "text_to_image_rank", "image_to_text_rank", "nearest_wrong_image"]
    evaluation.logger.log_table(f"{evaluation.split}_ranks", header, zip(*columns, strict=True))


def _show_mistakes(ranking: Ranking, misclassified: list[Mistake], pairs: Pairs, evaluation: Evaluation) -> None:
    """The worst in both directions. What was found first is in red, and what is right in green."""
    ranks = ranking.text_to_image.cpu().numpy()
    rows = np.unique(pairs.examples.text_ids, return_index=True)[1]
    of_texts = [row for row in rows[np.argsort(-ranks[rows], kind="stable")][:_MISTAKES].tolist() if ranks[row]]
    of_images = sorted(misclassified, key=lambda each: -each.ahead)[:_MISTAKES] or _worst_images(ranking, pairs)
    of_texts = of_texts[: max(_MISTAKES // 2, _MISTAKES - len(of_images))]
    cells: list[Any] = []
    for row in of_texts:
        right, text = pairs.show(row)
        wrong = int(ranking.nearest_wrong[row])
        found = _framed(*pairs.show(wrong), "red") if wrong >= 0 else (None, "no finite score")
        cells += [(None, text), found, _framed(right, f"rank {ranks[row] + 1}", "green")]
    for row, ahead, wrong_text in of_images[: _MISTAKES - len(of_texts)]:
        image, text = pairs.show(row)
        cells += [_framed(image, "", "gainsboro"), (None, f"found: {wrong_text}"), (None, f"rank {ahead + 1}: {text}")]
    evaluation.log_image("mistakes", contact_sheet(cells or [(None, "No mistakes")], columns=9, size=128, max_lines=3))


def _worst_images(ranking: Ranking, pairs: Pairs) -> list[Mistake]:
    ranks, rows = ranking.image_to_text.cpu().numpy(), ranking.image_first.cpu().numpy()
    worst = [row for row in rows[np.argsort(-ranks[rows], kind="stable")][:_MISTAKES].tolist() if ranks[row]]
    return [Mistake(row, int(ranks[row]), pairs.examples[int(ranking.nearest_wrong_text[row])].text) for row in worst]


def _framed(image: Image, label: str, colour: str) -> tuple[Image, str]:
    return ImageOps.expand(ImageOps.contain(image, (120, 120)), 4, colour), label
