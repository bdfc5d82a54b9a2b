"""How `samestep inspect vlm` shows examples with boxes."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from PIL.Image import Image

from samestep.readers.image_text.detection.records import BOXES, Box, boxes_of
from samestep.readers.image_text.examples import Examples
from samestep.readers.image_text.schema.rows import Example
from samestep.tasks.common.inspection import Cell, describe_texts, spread, text_cell
from samestep.tasks.vlm.boxes import as_json, count_labels, draw_boxes, parse_boxes
from samestep.tasks.vlm.detection.boxes import write_boxes

_CLASSES_SHOWN = 20


def box_fields(example: Example, width: int, height: int) -> dict[str, Any]:
    """The answer as PaliGemma would learn it, and each box in pixels as left, top, right and bottom."""
    if example.kind != BOXES:
        return {}
    boxes = boxes_of(example)

    def fields(box: Box) -> dict[str, Any]:
        return {"label": box.label, "box": as_json(box, (width, height))["box"]} | (
            {box.mark: True} if box.mark else {}
        )

    return {"suffix": write_boxes([box for box in boxes if not box.mark], "loc"), "boxes": list(map(fields, boxes))}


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


def cell(example: Example, picture: Image) -> Cell:
    if example.kind != BOXES:
        return text_cell(example, draw_boxes(picture, parse_boxes(example.text)))
    boxes = boxes_of(example)
    return draw_boxes(picture, boxes, classes=example.prompt.removeprefix("detect ").split(" ; ")), count_labels(boxes)
