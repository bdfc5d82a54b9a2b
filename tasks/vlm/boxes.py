"""PaliGemma's boxes: four tokens `<loc0000>` to `<loc1023>` (top, left, bottom, right), then a label."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from PIL import Image, ImageDraw

from samestep.readers.image_text.detection.records import Box as Box
from samestep.tasks.vlm.detection.boxes import find_boxes
from samestep.utils.sheets import label_font

LOCATION_TOKENS = tuple(f"<loc{number:04d}>" for number in range(1024))
_COLOURS = ("#e6194b", "#3cb44b", "#4363d8", "#f58231", "#911eb4", "#008080")


def parse_boxes(text: str) -> list[Box]:
    return [box for box, _ in find_boxes(text, "loc")]


def box_problem(text: str) -> str | None:
    """What is wrong with the boxes in an answer that people wrote, if anything."""
    boxes = parse_boxes(text)
    numbers = re.findall(r"<loc(\d+)>", text)
    if any(len(number) != 4 or int(number) > 1023 for number in numbers):
        return "a location is not between <loc0000> and <loc1023>, written with four digits"
    if len(numbers) != 4 * len(boxes):
        return "a box does not have four locations"
    if any(box.bottom < box.top or box.right < box.left for box in boxes):
        return "a box ends before it starts; the order is y_min, x_min, y_max, x_max"
    return None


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


def without_locations(text: str) -> str:
    return " ".join(re.sub(r"<loc\d{4}>|<seg\d{3}>", "", text).split())


def as_json(box: Box, size: tuple[int, int]) -> dict[str, Any]:
    """A model's box in an image of that size. The edges are not rounded to pixels, so that it scores the same."""
    width, height = size
    edges = (box.left * width, box.top * height, box.right * width, box.bottom * height)
    return {"label": box.label, "box": [round(edge, 3) for edge in edges], "confidence": box.confidence}


def count_labels(boxes: Sequence[Box]) -> str:
    counts = Counter(box.label for box in boxes)
    return ", ".join(f"{count} {label}" for label, count in sorted(counts.items())) or "nothing"


def draw_boxes(
    image: Image.Image, boxes: Sequence[Box], true: Sequence[Box] = (), classes: Sequence[str] = ()
) -> Image.Image:
    """A copy of `image` with each box and its label, in one colour a label. `true` boxes are black and white.

    `classes` keep their colours from one picture to the next.
    """
    picture = image.convert("RGB")
    draw = ImageDraw.Draw(picture)
    font = label_font(max(11, min(picture.size) // 30))
    width = max(2, min(picture.size) // 200)
    for box in true:
        draw.rectangle(_ordered(box, picture.size), outline="black", width=width)
        draw.rectangle(_ordered(box, picture.size), outline="grey" if box.mark else "white", width=width - 1)
    labels = [*classes, *sorted({box.label for box in boxes})]
    for box in boxes:
        colour = "grey" if box.mark else _COLOURS[labels.index(box.label) % len(_COLOURS)]
        left, top, *_ = edges = _ordered(box, picture.size)
        draw.rectangle(edges, outline=colour, width=width)
        if box.label:
            draw.rectangle(draw.textbbox((left + 2, top + 1), box.label, font), fill=colour)
            draw.text((left + 2, top + 1), box.label, "white", font)
    return picture


def _ordered(box: Box, size: tuple[int, int]) -> tuple[int, int, int, int]:
    """A model may write a box that ends before it starts."""
    x0, y0, x1, y1 = box.pixels(size)
    return min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)
