"""The conventions in which models write boxes in an answer.

PaliGemma's, `loc`, is four tokens `<loc0000>` to `<loc1023>` (top, left, bottom, right), then a label.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from samestep.readers.image_text.detection.records import Box
from samestep.tasks.vlm.options import BoxFormat
from samestep.utils.errors import UserError

LAST_LOCATION = 1023
LOCATION_TOKENS = tuple(f"<loc{number:04d}>" for number in range(LAST_LOCATION + 1))
Size = tuple[int, int]  # width and height
_THOUSAND = (1000, 1000)

# Segmentation answers put their mask tokens between a box and its label.
_LOC = re.compile(r"<loc(\d{4})>\s*" * 4 + r"(?:<seg\d{3}>)*([^;<]*)")
# The markers are special tokens, which decoding may have dropped.
_POINT = r"\(\s*(\d{1,4})\s*,\s*(\d{1,4})\s*\)"
_QWEN2 = re.compile(rf"{_POINT}\s*,\s*{_POINT}")
_QWEN2_MARKER = re.compile(r"<\|\w+\|>")
# Each object by itself, so that an answer that is cut off keeps those that it finished.
_JSON_OBJECT = re.compile(r'\{(?:[^{}"]|"(?:[^"\\]|\\.)*+")*+\}')


def has_location_tokens(tokenizer: Any) -> bool:
    return bool(tokenizer.tokenize(LOCATION_TOKENS[0])[-1:] == [LOCATION_TOKENS[0]])


def resizing(format: BoxFormat, processor: Any) -> Callable[[Size], Size]:
    """From an image's size to the size that the numbers of its boxes are measured in."""
    if format != "json_pixels":
        return _thousand
    images: Any = getattr(processor, "image_processor", None)
    if getattr(images, "merge_size", None) is None:
        raise UserError("--box_format json_pixels is for Qwen's way of resizing images. Use json_1000.")
    limits = images.size["shortest_edge"], images.size["longest_edge"]
    return partial(_as_qwen_resizes, images.patch_size * images.merge_size, limits)


def write_boxes(boxes: Sequence[Box], format: BoxFormat, seen: Size = _THOUSAND) -> str:
    """`seen` is what `resizing` makes of the image's size."""
    if format == "loc":
        return " ; ".join(f"{''.join(map(_location, box[:4]))} {box.label}".rstrip() for box in boxes)
    corners = [(box.label, box.pixels(seen)) for box in boxes]
    if format == "qwen2_vl":
        return "".join(
            f"<|object_ref_start|>{label}<|object_ref_end|><|box_start|>({left},{top}),({right},{bottom})<|box_end|>"
            for label, (left, top, right, bottom) in corners
        )
    return json.dumps([{"bbox_2d": edges, "label": label} for label, edges in corners], ensure_ascii=False)


def rewrite_locations(text: str, format: BoxFormat, seen: Size = _THOUSAND) -> str:
    """Each box of four location tokens as that format writes one within a sentence, without a label."""

    def rewritten(match: re.Match[str]) -> str:
        left, top, right, bottom = edges = next(find_boxes(match[0], "loc"))[0].pixels(seen)
        return (
            f"<|box_start|>({left},{top}),({right},{bottom})<|box_end|>" if format == "qwen2_vl" else str(list(edges))
        )

    return text if format == "loc" else re.sub(r"(?:<loc\d{4}>){4}", rewritten, text)


def find_boxes(text: str, format: BoxFormat, seen: Size = _THOUSAND) -> Iterator[tuple[Box, int]]:
    """Each complete box of an answer, and the place in the text where it ends."""
    if format == "loc":
        for match in _LOC.finditer(text):
            top, left, bottom, right = (int(number) / LAST_LOCATION for number in match.groups()[:4])
            label = match[5].rstrip()
            yield Box(top, left, bottom, right, label.strip()).clipped(), match.start(5) + len(label)
    elif format == "qwen2_vl":
        start, label = 0, ""
        for match in _QWEN2.finditer(text):
            # Several boxes may follow one label.
            label = _QWEN2_MARKER.sub("", text[start : match.start()]).strip(" \n,;") or label
            yield _from_corners(match.groups(), label, seen), match.end()
            start = match.end()
    else:
        for match in _JSON_OBJECT.finditer(text):
            with suppress(ValueError, KeyError, TypeError, OverflowError, RecursionError):
                fields = json.loads(match[0], parse_constant=int)  # which refuses NaN
                yield _from_corners(fields["bbox_2d"], str(fields.get("label", "")), seen), match.end()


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


def without_locations(text: str) -> str:
    return " ".join(re.sub(r"<loc\d{4}>|<seg\d{3}>", "", text).split())


def _thousand(_: Size) -> Size:
    return _THOUSAND


def _as_qwen_resizes(multiple: int, pixels: tuple[int, int], size: Size) -> Size:
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    height, width = smart_resize(size[1], size[0], multiple, *pixels)
    return width, height


def _location(fraction: float) -> str:
    return f"<loc{round(fraction * LAST_LOCATION):04d}>"


def _from_corners(corners: Sequence[str | float], label: str, size: Size) -> Box:
    left, top, right, bottom = map(float, corners)
    width, height = size
    return Box(top / height, left / width, bottom / height, right / width, label.strip()).clipped()
