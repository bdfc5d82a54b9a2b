"""Scores of boxes: the IoU of the best matching, and COCO's average precision from pycocotools."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.util import find_spec
from typing import Any

import numpy as np

from samestep.readers.image_text.detection.records import Box
from samestep.tasks.vlm.metrics.intervals import Draws
from samestep.utils.errors import require
from samestep.utils.uncertainty import SHARE

_PARTS = 20  # of the images, for the intervals. Each takes another pass over all boxes
MAX_BOXES = 100  # of one class in one image, as in COCO


def overlap(a: Box, b: Box) -> float:
    """Intersection over union."""
    shared = Box(max(a.top, b.top), max(a.left, b.left), min(a.bottom, b.bottom), min(a.right, b.right), "").area
    return shared / (a.area + b.area - shared) if shared else 0.0


def matched_iou(predicted: Sequence[Box], true: Sequence[Box]) -> float:
    """The mean IoU of the best one-to-one matching of boxes with equal labels. A missed or extra box counts as 0."""
    if not predicted or not true:
        return float(not predicted and not true)
    from scipy.optimize import linear_sum_assignment

    scores = [[overlap(a, b) * (a.label.casefold() == b.label.casefold()) for b in true] for a in predicted]
    rows, columns = linear_sum_assignment(scores, maximize=True)
    matched: float = sum(scores[row][column] for row, column in zip(rows, columns, strict=True))
    return matched / max(len(predicted), len(true))


def require_pycocotools() -> tuple[Any, Any]:
    coco, evaluation = (require(f"pycocotools.{name}", "pycocotools", "Scoring boxes") for name in ("coco", "cocoeval"))
    return coco.COCO, evaluation.COCOeval


def box_scores(
    predicted: Sequence[Sequence[Box]], true: Sequence[Sequence[Box]], draws: Draws | None = None
) -> dict[str, float]:
    """`iou`, and `average_precision` where pycocotools is installed. Both arguments have a list for each image."""
    draws = draws or Draws.unused(len(true))
    counted = [[box for box in boxes if not box.mark] for boxes in true]
    boxed = [index for index in range(len(true)) if predicted[index] or counted[index]]
    scores = draws.of(boxed).mean("iou", [matched_iou(predicted[index], counted[index]) for index in boxed])
    return scores | (average_precision(predicted, true, draws) if find_spec("pycocotools") else {})


def average_precision(
    predicted: Sequence[Sequence[Box]], true: Sequence[Sequence[Box]], draws: Draws | None = None
) -> dict[str, float]:
    """`map50`, `map`, and `ap50_CLASS` and `ap_CLASS` for each class with a true box.

    Edges stay fractions of the image, since IoU does not change with the scale of either axis.
    """
    classes = {box.label.casefold(): box.label for boxes in true for box in boxes if not box.mark}
    if not classes:
        return {"map50": 0.0, "map": 0.0}
    numbers = {name: number for number, name in enumerate(sorted(classes))}
    coco, coco_evaluation = require_pycocotools()

    def indexed(images: Sequence[Sequence[Box]]) -> Any:
        known = [(image, box) for image, boxes in enumerate(images) for box in boxes if box.label.casefold() in numbers]
        index = coco()
        index.dataset = {
            "images": [{"id": image} for image in range(len(images))],
            "categories": [{"id": number} for number in numbers.values()],
            "annotations": [
                {"id": id, "image_id": image, "category_id": numbers[box.label.casefold()], **_fields(box)}
                for id, (image, box) in enumerate(known, 1)
            ],
        }
        index.createIndex()
        return index

    with redirect_stdout(io.StringIO()):
        evaluation = coco_evaluation(indexed(true), indexed(predicted), "bbox")
        evaluation.params.areaRng, evaluation.params.maxDets = [[0, 2]], [MAX_BOXES]
        evaluation.evaluate()
    matches = evaluation.evalImgs  # [classes x images]

    def of_images(kept: np.ndarray) -> dict[str, float]:
        evaluation.evalImgs = [each if each and kept[each["image_id"]] else None for each in matches]
        with redirect_stdout(io.StringIO()):
            evaluation.accumulate()
        precision = evaluation.eval["precision"][..., 0, 0].mean(1)  # [IoU thresholds from 0.5 to 0.95, classes]
        present = precision[0] >= 0  # pycocotools gives -1 for a class without a true box
        scores = {"map50": precision[0, present].mean(), "map": precision[:, present].mean()} if present.any() else {}
        for name in (name for name, number in numbers.items() if present[number]):
            word, own = classes[name].replace("/", "_"), precision[:, numbers[name]]  # a slash would end a set's name
            scores |= {f"ap50_{word}": own[0], f"ap_{word}": own.mean()}
        return {name: float(value) for name, value in scores.items()}

    scores = of_images(np.ones(len(true), bool))
    if draws:
        draws.uncertainty.add_statistics(of_images, draws.groups, dict.fromkeys(scores, SHARE), _PARTS)
    return scores


def _fields(box: Box) -> dict[str, Any]:
    return {
        "bbox": [box.left, box.top, max(box.right - box.left, 0), max(box.bottom - box.top, 0)],
        # A true box outside the range of areas is ignored, which is Pascal VOC's rule for a difficult one.
        "area": -1 if box.mark == "difficult" else box.area,
        "iscrowd": int(box.mark == "crowd"),
        "score": box.confidence,
    }
