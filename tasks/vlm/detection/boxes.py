"""How each family of models writes boxes in an answer."""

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
Size = tuple[int, int]  # width and height
_THOUSAND = (1000, 1000)
_FAMILIES: dict[str, BoxFormat] = {"qwen2_vl": "qwen2_vl", "qwen2_5_vl": "json_pixels"}

# Segmentation answers put their mask tokens between a box and its label.
_LOC = re.compile(r"<loc(\d{4})>\s*" * 4 + r"(?:<seg\d{3}>)*([^;<]*)")
# The markers are special tokens, which decoding may have dropped.
_POINT = r"\(\s*(\d{1,4})\s*,\s*(\d{1,4})\s*\)"
_QWEN2 = re.compile(rf"{_POINT}\s*,\s*{_POINT}")
_QWEN2_MARKER = re.compile(r"<\|\w+\|>")
# Each object by itself, so that an answer that is cut off keeps those that it finished.
_JSON_OBJECT = re.compile(r'\{(?:[^{}"]|"(?:[^"\\]|\\.)*+")*+\}')


def own_box_format(config: Any, tokenizer: Any) -> BoxFormat:
    """The convention of a model's pretraining. One that has none gets Qwen3-VL's."""
    if config.model_type == "paligemma" or tokenizer.tokenize(_location(0))[-1:] == [_location(0)]:
        return "loc"
    return _FAMILIES.get(config.model_type, "json_1000")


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
