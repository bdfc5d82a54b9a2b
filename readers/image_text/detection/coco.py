"""COCO's JSON: `images`, `categories`, and `annotations` with a box in pixels as left, top, width, height."""

import mmap
import os
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from samestep.readers.image_text.detection.records import Annotations, Box, bounds, class_name, numbers
from samestep.readers.image_text.formats.captions import image_folder, nearby_folders
from samestep.readers.image_text.options import SourceOptions
from samestep.readers.image_text.schema.rows import Notes, Part, Row
from samestep.readers.images.files import ImageRef
from samestep.readers.io.cache import file_stamp
from samestep.readers.io.paths import join_path, printable
from samestep.readers.tables.json_files import is_json_lines, read_json
from samestep.utils.errors import BadExample, UserError

_PROBES = 50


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
    annotations = Annotations(str(path), f"COCO boxes; images in {printable(folder)}", classes, notes)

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

    for row, entry in enumerate(images, 1):
        name = str(entry.get("file_name"))
        image = ImageRef(printable(name), join_path(str(folder), name))
        try:
            boxes = [_box(each, names, annotations, name) for each in by_image[_id(entry.get("id"))]]
            width, height = numbers(entry.get(side) or 0 for side in ("width", "height"))
            boxes = annotations.from_pixels(image, boxes, (width, height))
            yield None, annotations.example(image, boxes, str(path), row)
        except (ValueError, BadExample) as error:
            notes.reusable = False  # the fix may be in the image, which the stamp does not cover
            reason = error.reason if isinstance(error, BadExample) else error
            yield None, BadExample(str(path), f"{image.name} {reason}", row)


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
        folder = max([folder, *named, *nearby_folders(folder, path)], key=lambda each: len(found_in(each)))
    notes.witness = next(iter(found_in(folder)), "")
    return folder


def _box(entry: dict[str, Any], names: dict[str, str], annotations: Annotations, image: str) -> Box:
    """In pixels."""
    label = names.get(_id(entry.get("category_id")))
    if label is None:
        raise ValueError(f"has a box whose category_id {entry.get('category_id')} is not among the categories")
    mark = "crowd" if _id(entry.get("iscrowd")).lower() in ("1", "true") else ""
    box, polygons, attributes = entry.get("bbox"), entry.get("segmentation"), entry.get("attributes")
    if isinstance(attributes, dict) and attributes.get("rotation"):
        annotations.warn("rotated boxes, which are read without their rotation", image)
    if isinstance(box, list) and len(box) == 4:
        left, top, width, height = numbers(box)
        return Box(top, left, top + height, left + width, label, mark)
    if not box and isinstance(polygons, list) and polygons and all(isinstance(each, list) for each in polygons):
        annotations.note("polygons, which are read as the box around them")
        return Box(*bounds(numbers(chain(*polygons))), label, mark)
    raise ValueError("has an annotation with neither a bbox of four numbers nor a polygon")
