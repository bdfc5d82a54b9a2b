"""Placeholders for objects and their boxes, as ms-swift writes them: `<ref-object>`, `<bbox>` and a column `objects`.

Each function raises ValueError with the reason for skipped.csv.
"""

import json
import re
from typing import Any

from samestep.readers.image_text.schema.chats import text_of
from samestep.readers.image_text.schema.rows import BOXES, GROUNDED, Example
from samestep.readers.images.files import ImageRef, stored_and_upright_size
from samestep.readers.tables.json_files import parse_json
from samestep.utils.errors import BadExample

OBJECTS = "objects"
_REF, _BOX = "<ref-object>", "<bbox>"
_FILLED = re.compile(f"{_REF}|{_BOX}")
_OPEN = re.compile(r"<(ref-object|bbox|boxes|box|region)>")  # with a closing tag, these are text
_UNITS = {"norm1": 1, "norm100": 100, "norm1000": 1000}
_OVERHANG = 0.05
Edges = tuple[float, float, float, float]  # top, left, bottom and right, as fractions of the image


def grounded(example: Example, objects: Any, has_answer: bool = True) -> Example:
    """The example with its placeholders filled. Without its answer, it need not use all of the objects."""
    written = example.chat or f"{example.prompt} {example.text}"
    found = {f"<{name}>" for name in _OPEN.findall(written) if f"</{name}>" not in written} if "<" in written else set()
    if not found:
        return example
    if (others := found - {_REF, _BOX}) or not objects:
        raise ValueError(f"it has the placeholder {min(others or found)}, and no `{OBJECTS}` that fill it")
    names, boxes = _read_objects(objects, example)
    messages = example.messages
    parts = [part for message in messages for part in message["content"] if part["type"] == "text"]
    marks = [mark for part in parts for mark in _FILLED.findall(part["text"])]
    for mark, given in ((_REF, names), (_BOX, boxes)):
        if marks.count(mark) > len(given) or (has_answer and 0 < marks.count(mark) < len(given)):
            raise ValueError(f"its text has {marks.count(mark)} {mark}, and its `{OBJECTS}` have {len(given)}")

    answer = text_of(messages[-1]["content"])
    only_boxes = (
        len(messages) == 2 and answer.count(_BOX) == len(boxes) and not _FILLED.sub("", answer).strip(" \n,;:.")
    )
    labels = _labels(marks, names) if only_boxes and boxes else None
    fillings = {_REF: iter(names), _BOX: map(_locations, boxes)}
    for part in parts:
        part["text"] = _FILLED.sub(lambda mark: next(fillings[mark[0]]), part["text"])
    filled = example.with_chat(messages)
    if labels is None:
        return filled._replace(kind=GROUNDED) if _BOX in marks else filled
    listed = [[*edges, label, ""] for label, own in zip(labels, boxes, strict=True) for edges in own]
    return filled._replace(text=json.dumps(listed, ensure_ascii=False), kind=BOXES, chat="")


def _labels(marks: list[str], names: list[str]) -> list[str] | None:
    """For each box, the name that comes before it. None if that is not clear."""
    if marks.count(_BOX) == len(names):
        return names
    order = "".join("r" if mark == _REF else "b" for mark in marks)
    # A question may list the names that the answer repeats, but then each needs boxes of its own.
    labelled = {names[order.count("r", 0, each.end()) - 1] for each in re.finditer("rb", order)}
    if not order.startswith("r") or labelled != set(names):
        return None
    return [names[order.count("r", 0, place) - 1] for place, mark in enumerate(order) if mark == "b"]


def _locations(boxes: list[Edges]) -> str:
    return " ".join("".join(f"<loc{round(edge * 1023):04d}>" for edge in edges) for edges in boxes)


def _read_objects(cell: Any, example: Example) -> tuple[list[str], list[list[Edges]]]:
    """The names, and the boxes for each `<bbox>`. ms-swift 3 writes one object of lists, and 2 a list of objects."""
    try:
        cell = parse_json(cell, "") if isinstance(cell, str) else cell
        if isinstance(cell, dict):
            names, boxes = cell.get("ref") or [], [(box, cell.get("bbox_type")) for box in cell.get("bbox") or []]
        else:
            names = [each["caption"] for each in cell if each.get("caption")]
            boxes = [(each["bbox"], each.get("bbox_type")) for each in cell if each.get("bbox")]
        if boxes and len(example.images) != 1:
            raise ValueError(f"it has {_BOX} and {len(example.images)} images, and boxes are read for one")
        size = _size(example.image) if boxes else (0, 0)
        several = [(box if isinstance(box[0], list) else [box], unit) for box, unit in boxes]
        names = [names] if isinstance(names, str) else names
        return [" ".join(str(name).split()) for name in names], [
            [_edges(box, unit, size) for box in own] for own, unit in several
        ]
    except (BadExample, TypeError, AttributeError, LookupError, OverflowError):
        raise ValueError(f"its `{OBJECTS}` are not a list `ref` of names and a list `bbox` of boxes") from None


def _size(image: ImageRef) -> tuple[int, int]:
    try:
        return stored_and_upright_size(image)[1]
    except BadExample as bad:
        raise ValueError(f"{image.name} {bad.reason}") from None


def _edges(box: list[Any], unit: str | None, size: tuple[int, int]) -> Edges:
    scale = _UNITS.get(unit.replace("_", "")) if unit else None
    if not scale and unit not in (None, "", "real"):
        raise ValueError(f"its {_BOX} has the bbox_type {unit[:40]}, and not real, norm1 or norm1000")
    width, height = (scale, scale) if scale else size
    if len(box) != 4:
        raise ValueError(f"its {_BOX} has {len(box)} numbers, and not left, top, right and bottom")
    left, top, right, bottom = (edge / side for edge, side in zip(box, (width, height) * 2, strict=True))
    if not (-_OVERHANG <= left < right <= 1 + _OVERHANG and -_OVERHANG <= top < bottom <= 1 + _OVERHANG):
        raise ValueError(f"its {_BOX} {box} is not left, top, right and bottom within {width} x {height}")
    if not scale and max(box) <= 1:
        raise ValueError(f"its {_BOX} {box} is under a pixel; for fractions of the image, set bbox_type to norm1")
    return max(top, 0), max(left, 0), min(bottom, 1), min(right, 1)
