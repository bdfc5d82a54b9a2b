"""What the layouts share: a box, the example of one image, and the count of all that was not taken as it is."""

import cmath
import json
import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from samestep.readers.image_text.schema.rows import BOXES, Example, Notes, Row
from samestep.readers.images.files import ImageRef, stored_and_upright_size
from samestep.readers.io.paths import printable
from samestep.utils.errors import BadExample

POLYGONS = "polygons, which are read as the box around them"
_OVERHANG = 0.01  # of the image. Less is the exporter's rounding.
_FAR_OVERHANG = 0.05  # more than a careless hand draws
_ASPECT_TOLERANCE = 0.02
_PHOTOS_SURVEYED, _CLEAR_MAJORITY = 1000, 0.9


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


class Labelled(NamedTuple):
    """One image as its annotation gives it."""

    image: ImageRef
    boxes: Sequence[Box]  # in pixels
    stated: tuple[float, float]  # its width and height, or 0
    file: str
    row: int | None = None


def boxes_of(example: Example) -> list[Box]:
    """Of an example of the kind `BOXES`."""
    return [Box(*fields) for fields in json.loads(example.text)]


def class_name(name: object) -> str:
    """`;` and `<` end a label in PaliGemma's answers, so a name cannot hold them."""
    text = unicodedata.normalize("NFC", printable(str(name).replace("\0", "")))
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


def rotated(box: Box, degrees: float, pivot: tuple[float, float] | None = None) -> Box:
    """The upright box around one in pixels that is turned clockwise about `pivot`, or else about its centre."""
    if not degrees:
        return box
    centre = complex(*pivot) if pivot else complex(box.left + box.right, box.top + box.bottom) / 2
    turn = cmath.rect(1, math.radians(degrees))
    corners = [centre + turn * (complex(x, y) - centre) for x in (box.left, box.right) for y in (box.top, box.bottom)]
    return Box(*bounds([value for corner in corners for value in (corner.real, corner.imag)]), box.label, box.mark)


class Annotations:
    """Makes a part's examples, and keeps count of what had to be changed or left out."""

    def __init__(self, source: str, layout: str, classes: Iterable[str], notes: Notes) -> None:
        self.source, self.layout, self.notes = printable(source), layout, notes
        self.ask_for(classes)
        self._labelled: list[Labelled] = []
        self._counts: Counter[str] = Counter()
        self._first_fault: dict[str, str] = {}
        notes.ignored = ["image_column", "prompt_column", "split_column", "class_template", "whole_txt"]
        self._write_notes()

    def ask_for(self, classes: Iterable[str]) -> None:
        self.prompt = f"detect {' ; '.join(sorted(set(classes)))}".strip()

    def note(self, what: str) -> None:
        self._counts[what] += 1
        self._write_notes()

    def warn(self, what: str, place: str) -> None:
        self._first_fault.setdefault(what, printable(place))
        self.note(what)

    def rows(self, entries: Sequence[tuple[str | None, Labelled | BadExample]]) -> Iterator[Row]:
        """Of all of a part's images, each with its split."""
        self._labelled = [entry for _, entry in entries if isinstance(entry, Labelled)]
        for split, entry in entries:
            if isinstance(entry, BadExample):
                yield split, entry
                continue
            try:
                yield split, self.example(entry.image, self._as_fractions(entry), entry.file, entry.row)
            except (ValueError, BadExample) as error:
                self.notes.reusable = False  # the fix may be in the image, which the stamp does not cover
                reason = error.reason if isinstance(error, BadExample) else error
                yield split, BadExample(printable(entry.file), f"{entry.image.name} {reason}", entry.row)

    def _as_fractions(self, entry: Labelled) -> list[Box]:
        name, is_stated = entry.image.name, min(entry.stated) > 0
        stored, upright, turn = stored_and_upright_size(entry.image)
        width, height = entry.stated if is_stated else upright
        states_upright = _has_shape(upright, width / height)
        if not states_upright and not _has_shape(stored, width / height):
            raise ValueError(f"is annotated as {width:g} x {height:g} pixels, and has {upright[0]} x {upright[1]}")
        if (width, height) not in (stored, upright):
            self.warn("images of another size than their annotation states, whose boxes are scaled", name)
        is_upright = states_upright
        if stored != upright and entry.boxes:
            evidence = _lies_upright(entry, (width, height), states_upright)
            evidence = self._usual_side(states_upright) if evidence is None else evidence
            is_upright = states_upright if evidence is None else evidence
            if evidence is None and not (is_stated and states_upright):
                side = "upright photo" if is_upright else "stored pixels, as the stated size says"
                self.warn(
                    f"photos with an EXIF rotation, whose boxes fit both ways and are taken to be on the {side}", name
                )
        elif turn != 1 and entry.boxes:
            self.warn("photos with an EXIF rotation, whose boxes are taken to be on the upright photo", name)
        if is_upright != states_upright:
            width, height = height, width
            self.note(f"rotated photos whose boxes fit only the {'upright photo' if is_upright else 'stored pixels'}")
        found = [
            Box(box.top / height, box.left / width, box.bottom / height, box.right / width, box.label, box.mark)
            for box in entry.boxes
        ]
        if is_upright or not found:
            return found
        self.note("photos annotated without their EXIF rotation, whose boxes are turned with them")
        return [_turned(box, turn) for box in found]

    def _usual_side(self, states_upright: bool) -> bool | None:
        """Whether one tool drew on the upright photo, from the other photos whose boxes fit only one way."""
        votes = [is_upright for stated, is_upright in self._evidence if stated == states_upright]
        if not votes:
            return None
        if 1 - _CLEAR_MAJORITY < sum(votes) / len(votes) < _CLEAR_MAJORITY:
            raise ValueError(
                "has an EXIF rotation, and boxes that fit both ways; other photos have theirs on the upright photo "
                "and on the stored pixels. Save the photos upright, and check their boxes"
            )
        return sum(votes) > len(votes) / 2

    @cached_property
    def _evidence(self) -> list[tuple[bool, bool]]:
        """For rotated photos: whether the stated size is the upright one, and whether the boxes lie on that."""
        found = []
        # Boxes beyond the stated size are the likeliest to tell.
        telling = sorted(self._labelled, key=lambda entry: _fit(entry.boxes, entry.stated, _FAR_OVERHANG))
        for entry in telling[:_PHOTOS_SURVEYED]:
            with suppress(BadExample):
                stored, upright, _ = stored_and_upright_size(entry.image)
                size = entry.stated if min(entry.stated) > 0 else upright
                states_upright = _has_shape(upright, size[0] / size[1])
                if stored != upright and (is_upright := _lies_upright(entry, size, states_upright)) is not None:
                    found.append((states_upright, is_upright))
        return found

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


def _lies_upright(entry: Labelled, size: tuple[float, float], states_upright: bool) -> bool | None:
    """None if the boxes fit a rotated photo both ways, or neither."""
    for is_upright, own in ((states_upright, size), (not states_upright, size[::-1])):
        if _fit(entry.boxes, own, _OVERHANG) and not _fit(entry.boxes, own[::-1], _FAR_OVERHANG):
            return is_upright
    return None


def _fit(boxes: Sequence[Box], size: tuple[float, ...], overhang: float) -> bool:
    width, height = (side * (1 + overhang) for side in size)
    return all(box.right <= width and box.bottom <= height for box in boxes)


def _has_shape(size: tuple[int, ...], aspect: float) -> bool:
    return math.isclose(size[0] / size[1], aspect, rel_tol=_ASPECT_TOLERANCE)


def _turned(box: Box, turn: int) -> Box:
    """From the stored pixels to the upright photo, for the EXIF orientations that swap the sides: 5 to 8."""
    box = box.transposed()
    box = box.mirrored() if turn in (6, 7) else box
    return box.upside_down() if turn in (7, 8) else box
