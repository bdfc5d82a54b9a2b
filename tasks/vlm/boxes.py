"""PaliGemma's boxes: four tokens `<loc0000>` to `<loc1023>` (top, left, bottom, right), then a label."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw

from samestep.utils.sheets import label_font

LOCATION_TOKENS = tuple(f"<loc{number:04d}>" for number in range(1024))
# Segmentation answers put their mask tokens between a box and its label.
_BOX = re.compile(r"<loc(\d{4})>\s*" * 4 + r"(?:<seg\d{3}>)*([^;<]*)")
_COLOURS = ("#e6194b", "#3cb44b", "#4363d8", "#f58231", "#911eb4", "#008080")


class Box(NamedTuple):
    """Edges as fractions of the image's height and width."""

    top: float
    left: float
    bottom: float
    right: float
    label: str

    @property
    def area(self) -> float:
        return max(self.bottom - self.top, 0) * max(self.right - self.left, 0)

    def pixels(self, size: tuple[int, int]) -> tuple[int, int, int, int]:
        """Left, top, right and bottom in an image of `size` (width, height)."""
        width, height = size
        return (
            round(self.left * width),
            round(self.top * height),
            round(self.right * width),
            round(self.bottom * height),
        )


def parse_boxes(text: str) -> list[Box]:
    boxes = []
    for *numbers, label in _BOX.findall(text):
        top, left, bottom, right = (min(int(number), 1023) / 1023 for number in numbers)
        boxes.append(Box(top, left, bottom, right, label.strip()))
    return boxes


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


def draw_boxes(image: Image.Image, boxes: Sequence[Box]) -> Image.Image:
    """A copy of `image` with each box and its label, in one colour a label."""
    picture = image.convert("RGB")
    draw = ImageDraw.Draw(picture)
    font = label_font(max(11, min(picture.size) // 30))
    labels = sorted({box.label for box in boxes})
    for box in boxes:
        colour = _COLOURS[labels.index(box.label) % len(_COLOURS)]
        x0, y0, x1, y1 = box.pixels(picture.size)
        (left, right), (top, bottom) = sorted((x0, x1)), sorted((y0, y1))
        draw.rectangle((left, top, right, bottom), outline=colour, width=max(2, min(picture.size) // 200))
        if box.label:
            draw.rectangle(draw.textbbox((left + 2, top + 1), box.label, font), fill=colour)
            draw.text((left + 2, top + 1), box.label, "white", font)
    return picture
