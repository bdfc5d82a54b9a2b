"""From an image's boxes to the answer that a model learns, with the crops and flips that move them."""

import json
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from PIL import Image

from samestep.readers.image_text.detection.records import Box, boxes_of
from samestep.readers.image_text.schema.rows import BOXES, GROUNDED, Example
from samestep.tasks.vlm.detection.boxes import Size, box_problem, parse_boxes, resizing, rewrite_locations, write_boxes
from samestep.tasks.vlm.options import BoxFormat, Flips

_LEAST_VISIBLE = 0.4  # of a box's area, for it to stay in a crop's answer
_USUAL_SIZE = (640, 480)  # for counting an answer's tokens before its image is opened
_WRITTEN = "written boxes"


def true_boxes(example: Example) -> list[Box] | None:
    """None unless the example asks for boxes and for nothing else."""
    if example.kind == BOXES:
        return boxes_of(example)
    # "the cat on the left" would be wrong after a flip, but PaliGemma's `detect` names classes.
    is_plain = not example.chat and len(example.images) == 1 and "<loc" not in example.prompt
    if not is_plain or example.kind == _WRITTEN or not example.prompt.startswith("detect") or box_problem(example.text):
        return None
    boxes = parse_boxes(example.text)
    return boxes if boxes and write_boxes(boxes, "loc").split() == example.text.split() else None


@dataclass
class BoxWriter:
    """Its randomness is `random`'s, which the engine seeds for each example."""

    format: BoxFormat = "loc"
    resized: Callable[[Size], Size] = field(default_factory=lambda: resizing("loc", None))
    prompt: str = ""  # stands in for a detection data set's own
    flips: Flips = "none"
    shuffles: bool = False

    def written(self, example: Example, size: Size = _USUAL_SIZE) -> Example:
        """With the answer for an image of that size. Any other example, or one that is written, stays as it is."""
        if example.kind == GROUNDED:
            chat = rewrite_locations(example.chat, self.format, self.resized(size))
            return example.with_chat(json.loads(chat))._replace(kind=_WRITTEN)
        boxes = None if example.kind != BOXES and self.format == "loc" else true_boxes(example)
        return example if boxes is None else self._answered(example, boxes, size)

    def unmoved(self, example: Example, size: Size) -> Example:
        """For training on an image whose features are cached."""
        boxes = true_boxes(example) if self.shuffles else None
        return self.written(example, size) if boxes is None else self._answered(example, boxes, size, shuffle=True)

    def moved(self, example: Example, image: Image.Image, side: float) -> tuple[Example, Image.Image]:
        """For training: cropped at random to this fraction of each side, and flipped."""
        boxes = true_boxes(example) or []
        if side < 1:
            image, window = random_crop(image, side)
            boxes = _cropped(boxes, window)
        if self.flips != "none" and random.random() < 0.5:
            image, boxes = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), [box.mirrored() for box in boxes]
        if self.flips == "both" and random.random() < 0.5:
            image, boxes = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM), [box.upside_down() for box in boxes]
        return self._answered(example, boxes, image.size, self.shuffles), image

    def _answered(self, example: Example, boxes: Sequence[Box], size: Size, shuffle: bool = False) -> Example:
        boxes = [box for box in boxes if not box.mark]
        if shuffle:
            random.shuffle(boxes)
        elif example.kind == BOXES:  # from top to bottom, which a model can learn; a written answer keeps its order
            boxes.sort()
        prompt = self.prompt if example.kind == BOXES and self.prompt else example.prompt
        return example._replace(text=write_boxes(boxes, self.format, self.resized(size)), prompt=prompt, kind=_WRITTEN)


def random_crop(image: Image.Image, side: float) -> tuple[Image.Image, Box]:
    """The crop, and where it lay."""
    width, height = (max(1, round(each * side)) for each in image.size)
    left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
    bottom, right = top + height, left + width
    window = Box(top / image.height, left / image.width, bottom / image.height, right / image.width, "")
    return image.crop((left, top, right, bottom)), window


def _cropped(boxes: Sequence[Box], window: Box) -> list[Box]:
    height, width = window.bottom - window.top, window.right - window.left
    moved = (
        box._replace(
            top=(box.top - window.top) / height,
            left=(box.left - window.left) / width,
            bottom=(box.bottom - window.top) / height,
            right=(box.right - window.left) / width,
        )
        for box in boxes
    )
    # A box that fills much of the crop stays, however much of it lies outside.
    return [box.clipped() for box in moved if box.clipped().area > _LEAST_VISIBLE * min(box.area, 1)]
