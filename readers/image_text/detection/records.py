"""What the three layouts share: a box, the example of one image, and the count of all that was not taken as it is."""

import json
import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from samestep.readers.image_text.schema.rows import Example, Notes
from samestep.readers.images.files import ImageRef, open_raw, orientation
from samestep.readers.io.paths import printable

BOXES = "boxes"  # the kind of an example whose text is its boxes as JSON
_OVERHANG = 0.01  # of the image. Less is the exporter's rounding.
_ASPECT_TOLERANCE = 0.02


class Box(NamedTuple):
    """Edges as fractions of the upright image's height and width."""

    top: float
    left: float
    bottom: float
    right: float
    label: str
    mark: str = ""  # "crowd" or "difficult": such a box is not trained on, and finding it is neither right nor wrong
    confidence: float = 1.0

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

    def clipped(self) -> "Box":
        top, left, bottom, right = (min(max(edge, 0.0), 1.0) for edge in self[:4])
        return self._replace(top=top, left=left, bottom=bottom, right=right)

    def mirrored(self) -> "Box":
        return self._replace(left=1 - self.right, right=1 - self.left)

    def upside_down(self) -> "Box":
        return self._replace(top=1 - self.bottom, bottom=1 - self.top)

    def transposed(self) -> "Box":
        return self._replace(top=self.left, left=self.top, bottom=self.right, right=self.bottom)


def boxes_of(example: Example) -> list[Box]:
    """Of an example of the kind `BOXES`."""
    return [Box(*fields) for fields in json.loads(example.text)]


def class_name(name: object) -> str:
    """`;` and `<` end a label in PaliGemma's answers, so a name cannot hold them."""
    text = unicodedata.normalize("NFC", printable(str(name)))
    return " ".join(text.replace(";", ",").replace("<", "\u2039").split())


def numbers(values: Iterable[Any]) -> list[float]:
    found = []
    for value in values:
        try:
            found.append(float(value))
        except (TypeError, ValueError, OverflowError):
            found.append(math.nan)
        if not math.isfinite(found[-1]):
            raise ValueError(f"has a box with {str(value)[:20]!r} where a number belongs")
    return found


def bounds(points: Sequence[float]) -> tuple[float, float, float, float]:
    """Top, left, bottom and right of a polygon that is given as x, y, x, y and so on."""
    if len(points) < 6 or len(points) % 2:
        raise ValueError("has a polygon that is not three or more pairs of numbers")
    xs, ys = points[::2], points[1::2]
    return min(ys), min(xs), max(ys), max(xs)


class Annotations:
    """Makes a part's examples, and keeps count of what had to be changed or left out."""

    def __init__(self, source: str, layout: str, classes: Iterable[str], notes: Notes) -> None:
        self.source, self.layout, self.notes = printable(source), layout, notes
        self.prompt = f"detect {' ; '.join(sorted(set(classes)))}".strip()
        self._counts: Counter[str] = Counter()
        self._first_fault: dict[str, str] = {}
        notes.ignored = ["image_column", "prompt_column", "split_column", "class_template", "whole_txt"]
        self._write_notes()

    def note(self, what: str) -> None:
        self._counts[what] += 1
        self._write_notes()

    def warn(self, what: str, place: str) -> None:
        self._first_fault.setdefault(what, printable(place))
        self.note(what)

    def from_pixels(self, image: ImageRef, boxes: Sequence[Box], stated: tuple[float, float]) -> list[Box]:
        """`boxes` are in pixels of an image whose width and height the annotation gives as `stated`, or as 0."""
        with open_raw(image) as raw:
            turn, size = orientation(raw), raw.size
            if raw.format == "TIFF":  # Pillow gives its size as it is shown
                size = size[::-1] if turn >= 5 else size
        upright = size[::-1] if turn >= 5 else size
        width, height = stated if min(stated) > 0 else upright
        found = [
            Box(box.top / height, box.left / width, box.bottom / height, box.right / width, box.label, box.mark)
            for box in boxes
        ]
        if _has_shape(upright, width / height):
            if upright != (width, height):
                self.warn("images of another size than their annotation states, whose boxes are scaled", image.name)
            if turn != 1 and (turn < 5 or width == height or min(stated) <= 0):
                self.warn("photos with an EXIF rotation, whose boxes are taken to be on the upright photo", image.name)
            return found
        if _has_shape(size, width / height):
            self.note("photos annotated without their EXIF rotation, whose boxes are turned with them")
            return [_turned(box, turn) for box in found]
        raise ValueError(f"is annotated as {width:g} x {height:g} pixels, and has {upright[0]} x {upright[1]}")

    def example(self, image: ImageRef, boxes: Sequence[Box], file: str, row: int | None = None) -> Example:
        kept = []
        for box in boxes:
            inside = box.clipped()
            if not inside.area:
                self.warn("boxes with no area inside their image, which are left out", image.name)
                continue
            if min(box[:4]) < -_OVERHANG or max(box[:4]) > 1 + _OVERHANG:
                self.warn("boxes that reach beyond their image, which are clipped", image.name)
            if box.mark:
                self.note(f"{box.mark} boxes, which are neither trained on nor counted")
            kept.append(inside[:6])
        if not kept:
            self.note("images without objects")
        return Example(image, json.dumps(kept, ensure_ascii=False), self.prompt, BOXES, printable(file), row)

    def _write_notes(self) -> None:
        """At every change, since a reader with a limit is never run to its end."""
        faults = self._first_fault
        plain = (f"{what}: {count:,}" for what, count in self._counts.items() if what not in faults)
        self.notes.layout = "; ".join([self.layout, *plain])
        listed = "; ".join(f"{what}: {self._counts[what]:,} (the first: {first})" for what, first in faults.items())
        self.notes.warning = listed and f"{self.source}: {listed}."


def _has_shape(size: tuple[int, ...], aspect: float) -> bool:
    return math.isclose(size[0] / size[1], aspect, rel_tol=_ASPECT_TOLERANCE)


def _turned(box: Box, turn: int) -> Box:
    """From the stored pixels to the upright photo, for the EXIF orientations that swap the sides: 5 to 8."""
    box = box.transposed()
    box = box.mirrored() if turn in (6, 7) else box
    return box.upside_down() if turn in (7, 8) else box
