"""Retrieval at each Matryoshka width, zero-shot classification, each query's rank, and the worst mistakes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import ImageOps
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
    first_hits,
    recalls,
    show_queries,
)
from samestep.tasks.common.dual_encoder.model import DualEncoder
from samestep.tasks.common.dual_encoder.objectives import truncated
from samestep.utils.sheets import contact_sheet

_AT_EACH_WIDTH = ("text_to_image_r1", "image_to_text_r1", "mean_recall")
_TOP = {"top1": 1, "top5": 5}


def score_names(matryoshka_dims: Sequence[int]) -> list[str]:
    return [*RECALLS, *_TOP, *(f"{name}_dim{width}" for width in matryoshka_dims for name in _AT_EACH_WIDTH)]


def evaluate_retrieval(model: DualEncoder, evaluation: Evaluation) -> dict[str, float]:
    rows, loss = embed_split(model, evaluation)
    ranking = Ranking.of(**rows)
    scores = {"loss": loss, **ranking.recalls()}
    for width in model.matryoshka_dims:
        narrow = recalls(**truncated(rows, width))
        scores |= {f"{name}_dim{width}": narrow[name] for name in _AT_EACH_WIDTH}
    pairs = evaluation.dataset
    if not isinstance(pairs, Pairs):
        return scores
    if pairs.examples.kinds == {"label"}:
        scores |= _zero_shot(model, rows, pairs.examples, evaluation.args)
    if evaluation.is_main and len(pairs) == len(rows["images"]):
        show_queries(rows, evaluation)
        _write_ranks(ranking, pairs.examples, evaluation)
        _show_mistakes(ranking, pairs, evaluation)
    return scores


def _zero_shot(model: DualEncoder, rows: dict[str, Tensor], examples: Examples, args: Any) -> dict[str, float]:
    """Each distinct image is classified among the set's own classes. Any of its labels is right."""
    (image_first, image_of), (class_first, class_of) = distinct_rows(rows["image_ids"]), distinct_rows(rows["text_ids"])
    before, _, after = getattr(args, "class_template", "{}").partition("{}")
    caption_of = dict(zip(examples.text_ids.tolist(), examples.texts(), strict=True))
    names = [
        caption_of[each].removeprefix(before).removesuffix(after) for each in rows["text_ids"][class_first].tolist()
    ]
    classes = rows["texts"][class_first]
    for template in getattr(args, "zero_shot_templates", ()):
        classes = classes + model.encode_texts([template.replace("{}", name) for name in names], allow_unknown=True)
    ahead = first_hits(rows["images"][image_first], functional.normalize(classes), torch.stack([image_of, class_of]))
    return {name: int((ahead < top).sum()) / len(ahead) for name, top in _TOP.items()}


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


def _show_mistakes(ranking: Ranking, pairs: Pairs, evaluation: Evaluation, count: int = 12) -> None:
    """The texts whose images rank worst: each with what was found first, in red, and the right image, in green."""
    ranks = ranking.text_to_image.cpu().numpy()
    rows = np.unique(pairs.examples.text_ids, return_index=True)[1]
    cells: list[Any] = []
    for row in rows[np.argsort(-ranks[rows], kind="stable")][:count].tolist():
        if ranks[row] and (wrong := int(ranking.nearest_wrong[row])) >= 0:
            (right, text), (found, its_text) = pairs.show(row), pairs.show(wrong)
            cells.append((None, text))
            for picture, colour, label in ((found, "red", its_text), (right, "green", f"rank {ranks[row] + 1}")):
                cells.append((ImageOps.expand(ImageOps.contain(picture, (120, 120)), 4, colour), label))
    evaluation.log_image("mistakes", contact_sheet(cells or [(None, "No mistakes")], columns=9, size=128, max_lines=3))
