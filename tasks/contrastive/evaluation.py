"""Retrieval at each Matryoshka width, zero-shot classification, each query's rank, and the worst mistakes."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import ImageOps
from PIL.Image import Image
from torch import Tensor

from samestep.engine import Evaluation
from samestep.readers.image_text.examples import Examples
from samestep.readers.image_text.schema.columns import class_in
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
from samestep.tasks.common.figures import MOST_NAMES, confusion_image
from samestep.tasks.contrastive.classes import Classes
from samestep.utils.sheets import contact_sheet
from samestep.utils.uncertainty import SHARE, Uncertainty

_AT_EACH_WIDTH = ("text_to_image_r1", "image_to_text_r1", "mean_recall")
_TOP = {"top1": 1, "top5": 5}
_MISTAKES = 12  # on a sheet


class Mistake(NamedTuple):
    """An image that is given a wrong text."""

    row: int
    ahead: int  # wrong texts before a right one
    found: str


class Classified(NamedTuple):
    """For each distinct image, with its classes as places in `names`."""

    names: Sequence[str]
    rows: np.ndarray
    ahead: np.ndarray  # wrong classes before a right one
    truth: np.ndarray  # of an image with several labels, the first
    nearest_wrong: np.ndarray


def score_names(matryoshka_dims: Sequence[int]) -> list[str]:
    return [*RECALLS, *_TOP, *(f"{name}_dim{width}" for width in matryoshka_dims for name in _AT_EACH_WIDTH)]


def evaluate_retrieval(model: DualEncoder, evaluation: Evaluation) -> dict[str, float]:
    rows, loss = embed_split(model, evaluation)
    pairs, groups = evaluation.dataset, _interval_groups(rows, evaluation.dataset)
    recalls, ranking = score_retrieval(rows, groups, evaluation.uncertainty, model.matryoshka_dims)
    scores = {"loss": loss, **recalls}
    if not isinstance(pairs, Pairs):
        return scores
    classified = None
    if pairs.examples.kinds == {"label"}:
        template = getattr(evaluation.args, "class_template", "{}")
        classes = Classes(tuple(pairs.known_classes), template, getattr(evaluation.args, "zero_shot_templates", ()))
        texts = dict(zip(pairs.examples.text_ids.tolist(), pairs.examples.texts(), strict=True))
        names = {text_id: class_in(text, template) for text_id, text in texts.items()}
        encode = partial(model.encode_texts, allow_unknown=True)
        tops, classified = score_classes(rows, groups, evaluation.uncertainty, names, classes, encode)
        scores |= tops
    if evaluation.is_main and len(pairs) == len(rows["images"]):
        show_queries(rows, evaluation)
        evaluation.report(partial(_write_ranks, ranking, pairs.examples, evaluation))
        _show_mistakes(ranking, classified, pairs, evaluation)
        if classified:
            evaluation.report(partial(_show_confusion, classified, evaluation))
    return scores


def _interval_groups(rows: dict[str, Tensor], pairs: Any) -> np.ndarray:
    """For each row: the rows of one image, product or person are one draw."""
    is_complete = isinstance(pairs, Pairs) and len(pairs) == len(rows["images"])
    found = pairs.examples.draws if is_complete else rows.get("group_ids", rows["image_ids"]).cpu()
    return np.asarray(found)


def score_retrieval(
    rows: dict[str, Tensor], groups: np.ndarray, uncertainty: Uncertainty, matryoshka_dims: Sequence[int]
) -> tuple[dict[str, float], Ranking]:
    """`rows` are the arguments of `Ranking.of`, and `groups` says which of them are one draw for an interval."""
    ranking = Ranking.of(**rows)
    scores = ranking.recalls()
    ranking.add_intervals(uncertainty, groups)
    for width in matryoshka_dims:
        narrow = Ranking.of(**truncated(rows, width))
        scores |= {f"{name}_dim{width}": value for name, value in narrow.recalls().items() if name in _AT_EACH_WIDTH}
        narrow.add_intervals(uncertainty, groups, f"_dim{width}", _AT_EACH_WIDTH)
    return scores, ranking


def score_classes(
    rows: dict[str, Tensor],
    groups: np.ndarray,
    uncertainty: Uncertainty,
    names: Mapping[int, str],
    known: Classes,
    encode: Callable[[list[str]], Tensor],
) -> tuple[dict[str, float], Classified]:
    """Each distinct image is classified among the rows' classes and those `known`. Any of its labels is right.

    `names` has the class of each text id.
    """
    (image_first, image_of), (class_first, class_of) = distinct_rows(rows["image_ids"]), distinct_rows(rows["text_ids"])
    classes = known.among(names[each] for each in rows["text_ids"][class_first].tolist())
    images = rows["images"][image_first]
    found = ranked(images, classes.vectors(encode).to(images.device), torch.stack([image_of, class_of]))
    first, ahead, truth, wrong = (
        each.cpu().numpy() for each in (image_first, found.ahead, class_of[image_first], found.nearest_wrong)
    )
    for name, top in _TOP.items():
        chance = float(found.chances[:, top - 1].mean())
        uncertainty.add_mean(name, ahead < top, groups=groups[first], limits=SHARE, chance=chance)
    scores = {name: int((ahead < top).sum()) / len(ahead) for name, top in _TOP.items()}
    return scores, Classified(classes.names, first, ahead, truth, wrong)


def _show_confusion(classified: Classified, evaluation: Evaluation) -> None:
    """Of more classes than can be named, those with the most mistakes."""
    names, truth, is_wrong = classified.names, classified.truth, classified.ahead > 0
    predicted = np.where(is_wrong, classified.nearest_wrong, truth)  # -1 without a finite score
    mistaken = np.concatenate([truth[is_wrong], predicted[is_wrong & (predicted >= 0)]])
    worst = np.argsort(-np.bincount(mistaken, minlength=len(names)), kind="stable")[:MOST_NAMES]
    shown = sorted(worst.tolist(), key=names.__getitem__)
    place, counted = np.zeros(len(names), int), np.isin(truth, shown) & np.isin(predicted, shown)
    place[shown] = np.arange(len(shown))
    title = "images" if len(shown) == len(names) else f"the {len(shown)} most confused of {len(names):,} classes"
    image = confusion_image({title: (place[truth[counted]], place[predicted[counted]])}, [names[at] for at in shown])
    evaluation.logger.log_image(f"{evaluation.split}_confusion", image)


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


def _show_mistakes(ranking: Ranking, classified: Classified | None, pairs: Pairs, evaluation: Evaluation) -> None:
    """The worst in both directions. What was found first is in red, and what is right in green."""
    ranks = ranking.text_to_image.cpu().numpy()
    rows = np.unique(pairs.examples.text_ids, return_index=True)[1]
    of_texts = [row for row in rows[np.argsort(-ranks[rows], kind="stable")][:_MISTAKES].tolist() if ranks[row]]
    of_images = (classified and _misclassified(classified)) or _worst_images(ranking, pairs)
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


def _misclassified(classified: Classified) -> list[Mistake]:
    names, rows, ahead, _, nearest_wrong = classified
    worst = [at for at in np.argsort(-ahead, kind="stable")[:_MISTAKES] if ahead[at]]
    return [Mistake(int(rows[at]), int(ahead[at]), names[nearest_wrong[at]]) for at in worst]


def _worst_images(ranking: Ranking, pairs: Pairs) -> list[Mistake]:
    ranks, rows = ranking.image_to_text.cpu().numpy(), ranking.image_first.cpu().numpy()
    worst = [row for row in rows[np.argsort(-ranks[rows], kind="stable")][:_MISTAKES].tolist() if ranks[row]]
    return [Mistake(row, int(ranks[row]), pairs.examples[int(ranking.nearest_wrong_text[row])].text) for row in worst]


def _framed(image: Image, label: str, colour: str) -> tuple[Image, str]:
    return ImageOps.expand(ImageOps.contain(image, (120, 120)), 4, colour), label
