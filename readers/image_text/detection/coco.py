"""COCO's JSON: `images`, `categories`, and `annotations` with a box in pixels as left, top, width, height."""

import mmap
import os
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from samestep.readers.image_text.detection.records import (
    POLYGONS,
    Annotations,
    Box,
    Labelled,
    bounds,
    class_name,
    numbers,
    rotated,
)
from samestep.readers.image_text.formats.captions import image_folder, image_search, likeliest_folder, nearby_folders
from samestep.readers.image_text.options import SourceOptions
from samestep.readers.image_text.schema.rows import Notes, Part, Row
from samestep.readers.images.files import ImageRef
from samestep.readers.io.cache import file_stamp
from samestep.readers.io.paths import join_path, printable
from samestep.readers.tables.json_files import is_json_lines, read_json
from samestep.utils.errors import BadExample, UserError

_PROBES, _LEAST_OVERHANGS = 50, 3


def is_coco(path: Path) -> bool:
    """Without parsing it, which takes half a minute for COCO's own."""
    if path.suffix.lower() != ".json":
        return False
    # One that is empty or cut off must be refused, and not passed over.
    is_named_so = path.name.startswith("instances_") or path.name.endswith(".coco.json")
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            encoding = "utf-16-le" if b"\0" in content[:4] else "ascii"

            def has(key: str) -> bool:
                return content.find(f'"{key}'.encode(encoding)) >= 0

            is_object = content[:256].lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1] != b"["
            has_keys = all(map(has, ('images"', 'annotations"', 'categories"')))
            return is_object and (has_keys or is_named_so) and not has('caption"') and not is_json_lines(path)
    except (OSError, ValueError):  # an empty file cannot be mapped
        return is_named_so


def coco_part(path: Path, split: str | None, options: SourceOptions) -> Part:
    return Part(str(path), partial(_rows, path, options), split, file_stamp(path))


def _rows(path: Path, options: SourceOptions, notes: Notes) -> Iterator[Row]:
    document = read_json(path, options.encoding)
    images, objects, categories = (_objects(path, document, key) for key in ("images", "annotations", "categories"))
    names = {_id(each.get("id")): class_name(each.get("name") or each.get("id")) for each in categories}
    # Roboflow adds a category that is only the parent of the others.
    parents = {class_name(each.get("supercategory")) for each in categories}
    used = {_id(each.get("category_id")) for each in objects}
    classes = (name for number, name in names.items() if number in used or name not in parents)
    folder = _find_images(path, images, options, notes)
    search = None if notes.witness else image_search(path, options)
    notes.reusable = search is None
    place = f"found by their names under {printable(search.root)}" if search else f"in {printable(folder)}"
    annotations = Annotations(str(path), f"COCO boxes; images {place}", classes, notes)

    by_image: dict[str, list[dict[str, Any]]] = {_id(image.get("id")): [] for image in images}
    if len(by_image) < len(images):
        raise UserError(f"{path} gives two images the same id. Give each image an id of its own.")
    for each in objects:
        if (shown := by_image.get(_id(each.get("image_id")))) is not None:
            shown.append(each)
        else:
            annotations.warn("boxes whose image_id is not among the images, which are left out", f"id {each.get('id')}")
    if not objects:
        raise UserError(f"{path} lists images but no annotations. Export it with its boxes.")

    sizes = {_id(each.get("id")): (each.get("width"), each.get("height")) for each in images}
    if not options.literal_rows:
        _as_coco_counts([(each, sizes[key]) for key, own in by_image.items() for each in own], annotations)

    def labelled(row: int, entry: dict[str, Any]) -> Labelled | BadExample:
        name = str(entry.get("file_name"))
        try:
            image = ImageRef(printable(name), join_path(str(folder), name))
            image = (search.find(name) or image) if search and not Path(image.path).is_file() else image
            boxes = [_box(each, names, annotations) for each in by_image[_id(entry.get("id"))]]
            width, height = numbers(entry.get(side) or 0 for side in ("width", "height"))
        except ValueError as error:
            return BadExample(str(path), f"{printable(name)} {str(error).removeprefix(f'{name} ')}", row)
        return Labelled(image, boxes, (width, height), str(path), row)

    yield from annotations.rows([(None, labelled(row, entry)) for row, entry in enumerate(images, 1)])


def _as_coco_counts(objects: list[tuple[dict[str, Any], tuple[Any, Any]]], annotations: Annotations) -> None:
    """Scripts write a bbox as two corners, or as fractions. Where all boxes show that, they are converted in place."""
    try:
        boxes = np.array([each["bbox"] for each, _ in objects], float).reshape(len(objects), 4)
        sizes = np.array([size for _, size in objects], float).reshape(len(objects), 2)
    except (KeyError, TypeError, ValueError, OverflowError):
        return
    if not len(boxes) or not (np.isfinite(boxes).all() and np.isfinite(sizes).all() and (sizes > 1).all()):
        return
    are_fractions = bool(0 < boxes.max() <= 1 and (boxes % 1).any())
    boxes = boxes * np.tile(sizes, 2) if are_fractions else boxes
    starts, ends = boxes[:, :2], boxes[:, 2:]
    overhangs = (starts + ends > 1.05 * sizes).any(1)
    are_corners = bool(overhangs.sum() >= _LEAST_OVERHANGS and (starts < ends).all() and (ends <= sizes + 1).all())
    if are_fractions or are_corners:
        written = " and ".join(["fractions of the image"] * are_fractions + ["two corners"] * are_corners)
        for (each, _), box in zip(objects, np.hstack([starts, ends - starts * are_corners]).tolist(), strict=True):
            each["bbox"] = box
            annotations.note(f"boxes that are written as {written}, and read so")


def _objects(path: Path, document: Any, key: str) -> list[dict[str, Any]]:
    found = document.get(key) if isinstance(document, dict) else None
    if not isinstance(found, list) or not all(isinstance(each, dict) for each in found):
        raise UserError(f"{path} is not in COCO's layout: '{key}' must be a list of objects. Export it again.")
    return found


def _id(value: Any) -> str:
    """Scripts write the same id as 1, 1.0 and "1"."""
    return str(value).strip().removesuffix(".0")


def _find_images(path: Path, images: list[dict[str, Any]], options: SourceOptions, notes: Notes) -> Path:
    names = [str(image.get("file_name")) for image in images[:_PROBES]]

    def found_in(folder: Path) -> list[str]:
        return list(filter(os.path.exists, (join_path(str(folder), name) for name in names)))

    folder = image_folder(path, options)
    if not options.image_root:
        # CVAT puts the images of annotations/instances_NAME.json in images/NAME, and COCO itself in NAME.
        subset = path.stem.partition("_")[2]
        named = [folder.parent / "images" / subset, folder.parent / subset] if subset else []
        folder = likeliest_folder([folder, *named, *nearby_folders(folder, path)], folder, found_in) or folder
    notes.witness = next(iter(found_in(folder)), "")
    return folder


def _box(entry: dict[str, Any], names: dict[str, str], annotations: Annotations) -> Box:
    """In pixels."""
    label = names.get(_id(entry.get("category_id")))
    if label is None:
        raise ValueError(f"has a box whose category_id {entry.get('category_id')} is not among the categories")
    mark = "crowd" if _id(entry.get("iscrowd")).lower() in ("1", "true") else ""
    mark = mark or ("difficult" if _id(entry.get("ignore")).lower() in ("1", "true") else "")
    box, polygons, attributes = entry.get("bbox"), entry.get("segmentation"), entry.get("attributes")
    degrees = numbers([attributes.get("rotation") or 0])[0] if isinstance(attributes, dict) else 0
    if isinstance(box, list) and len(box) == 4:
        left, top, width, height = numbers(box)
        if degrees:
            annotations.note("rotated boxes, which are read as the upright box around them")
        return rotated(Box(top, left, top + height, left + width, label, mark), degrees)
    if not box and isinstance(polygons, list) and polygons and all(isinstance(each, list) for each in polygons):
        annotations.note(POLYGONS)
        return Box(*bounds(numbers(chain(*polygons))), label, mark)
    raise ValueError("has an annotation with neither a bbox of four numbers nor a polygon")
