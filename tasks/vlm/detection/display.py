"""Boxes for people: in pixels, drawn on their image, and as `samestep inspect vlm` lists them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from PIL import ImageDraw
from PIL.Image import Image

from samestep.readers.image_text.detection.records import Box, boxes_of
from samestep.readers.image_text.examples import Examples
from samestep.readers.image_text.schema.rows import BOXES, PAIR, RATED, Example
from samestep.tasks.common.inspection import Cell, describe_texts, spread, text_cell
from samestep.tasks.vlm.detection.boxes import parse_boxes, write_boxes
from samestep.utils.text.fonts import draw_line, is_right_to_left, text_width

_CLASSES_SHOWN = 20
_COLOURS = ("#e6194b", "#3cb44b", "#4363d8", "#f58231", "#911eb4", "#008080")


def as_json(box: Box, size: tuple[int, int]) -> dict[str, Any]:
    """A model's box in an image of that size. The edges are not rounded to pixels, so that it scores the same."""
    width, height = size
    edges = (box.left * width, box.top * height, box.right * width, box.bottom * height)
    return {"label": box.label, "box": [round(edge, 3) for edge in edges], "confidence": box.confidence}


def count_labels(boxes: Sequence[Box]) -> str:
    counts = Counter(box.label for box in boxes)
    return ", ".join(f"{count} {label}" for label, count in sorted(counts.items())) or "nothing"


def draw_boxes(image: Image, boxes: Sequence[Box], true: Sequence[Box] = (), classes: Sequence[str] = ()) -> Image:
    """A copy of `image` with each box and its label, in one colour a label. `true` boxes are black and white.

    `classes` keep their colours from one image to the next.
    """
    image = image.convert("RGB")
    draw = ImageDraw.Draw(image)
    size = max(11, min(image.size) // 30)
    width = max(2, min(image.size) // 200)
    for box in true:
        draw.rectangle(_ordered(box, image.size), outline="black", width=width)
        draw.rectangle(_ordered(box, image.size), outline="grey" if box.mark else "white", width=width - 1)
    labels = [*classes, *sorted({box.label for box in boxes})]
    for box in boxes:
        colour = "grey" if box.mark else _COLOURS[labels.index(box.label) % len(_COLOURS)]
        left, top, *_ = edges = _ordered(box, image.size)
        draw.rectangle(edges, outline=colour, width=width)
        if box.label:
            label = " ".join(box.label.split())
            draw.rectangle((left, top, left + text_width(label, size) + 3, top + 1.2 * size + 1), fill=colour)
            draw_line(draw, (left + 2, top + 1), label, "white", size, is_right_to_left(label))
    return image


def _ordered(box: Box, size: tuple[int, int]) -> tuple[int, int, int, int]:
    """A model may write a box that ends before it starts."""
    x0, y0, x1, y1 = box.pixels(size)
    return min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)


def inspected_fields(example: Example, width: int, height: int) -> dict[str, Any]:
    """A line of `inspect --jsonl`. Boxes are written as PaliGemma would learn them, and in pixels."""
    line: dict[str, Any] = {"image": example.image.name or None, "prefix": example.prompt, "suffix": example.text}
    if len(example.images) != 1:
        line["images"] = [image.name for image in example.images]
    if example.kind in (PAIR, RATED):
        line |= {"rejected": example.rejected_text} if example.kind == PAIR else {"label": not example.is_bad}
    if example.kind == BOXES:
        boxes = boxes_of(example)
        line["suffix"] = write_boxes([box for box in boxes if not box.mark], "loc")
        line["boxes"] = [
            {"label": box.label, "box": as_json(box, (width, height))["box"], **({box.mark: True} if box.mark else {})}
            for box in boxes
        ]
    return line | {"width": width, "height": height} | ({"messages": example.messages} if example.chat else {})


def describe(examples: Examples) -> Iterator[str]:
    images = [boxes_of(example) for example in examples if example.kind == BOXES]
    if len(images) < len(examples):
        yield from describe_texts(examples)
    else:
        yield f"image width: {spread(examples.widths)}; height: {spread(examples.heights)}"
    if counts := Counter(box.label for boxes in images for box in boxes):
        listed = ", ".join(f"{label} ({count:,})" for label, count in counts.most_common(_CLASSES_SHOWN))
        more = f" and {len(counts) - _CLASSES_SHOWN:,} more" if len(counts) > _CLASSES_SHOWN else ""
        yield f"boxes in an image: {spread(map(len, images))}"
        yield f"classes: {listed}{more}"


def cell(example: Example, image: Image) -> Cell:
    if example.kind == PAIR:
        example = example._replace(text=f"{example.text[:40]}\nrejected: {example.rejected_text}")
    elif example.is_bad:
        example = example._replace(text=f"bad: {example.text}")
    if example.kind != BOXES:
        return text_cell(example, draw_boxes(image, parse_boxes(example.text)))
    boxes = boxes_of(example)
    return draw_boxes(image, boxes, classes=example.prompt.removeprefix("detect ").split(" ; ")), count_labels(boxes)
