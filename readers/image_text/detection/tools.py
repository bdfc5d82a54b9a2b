"""The own formats of labelling tools: LabelMe, CVAT, Label Studio and Create ML. Each gives boxes in pixels."""

import base64
import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from samestep.readers.image_text.detection.files import folder_split, probes, without_suffix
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
from samestep.readers.image_text.formats.captions import image_folder
from samestep.readers.image_text.formats.signatures import CREATE_ML, CVAT, LABEL_STUDIO, LABELME, format_of
from samestep.readers.image_text.options import SourceOptions
from samestep.readers.image_text.schema.image_search import ImageSearch, is_drawn_on
from samestep.readers.image_text.schema.rows import Notes, Part, Row
from samestep.readers.images.files import ImageRef, is_image_name
from samestep.readers.io.paths import join_path, printable
from samestep.readers.splits.names import SPLITS, split_in, split_name
from samestep.readers.tables.json_files import read_json
from samestep.readers.tables.table import plain_name
from samestep.utils.errors import BadExample, UserError

_NO_AREA = "points, lines and other shapes without a box, which are left out"
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ElementTree.ParseError)


class _Image(NamedTuple):
    name: str  # as the file gives it
    size: tuple[float, float]
    boxes: list[Box]
    split: str | None = None
    data: str | None = None  # the image itself, in Base64


_Parser = Callable[[Any, Annotations], _Image | None]  # None for an image that was not labelled


def tool_parts(folder: Path, files: list[str], options: SourceOptions) -> list[Part]:
    """`files` are all those under the folder, or the one that was named."""
    names = [name for name in files if name.lower().endswith((".json", ".xml"))]
    tool = next(filter(_PARSERS.__contains__, (format_of(folder / name) for name in probes(names))), None)
    if tool is None:
        return []
    stems = {without_suffix(name) for name in files if is_image_name(name)}
    # A damaged file beside an image must be reported, and not passed over.
    is_beside = {name for name in names if tool == LABELME and name.endswith(".json") and without_suffix(name) in stems}
    own = [name for name in names if name in is_beside or format_of(folder / name) == tool]
    source = folder if files[1:] else folder / files[0]
    return [Part(str(source), partial(_rows, source, folder, tool, own, files, options))]


def _rows(
    source: Path, folder: Path, tool: str, names: list[str], files: list[str], options: SourceOptions, notes: Notes
) -> Iterator[Row]:
    annotations = Annotations(str(source), f"boxes in {tool}", (), notes)
    notes.files = [str(folder / name) for name in names]
    root = image_folder(folder / "-", options)
    searches = {split: ImageSearch(root, split) for split in (None, *SPLITS)}
    entries: list[tuple[str | None, Labelled | BadExample]] = []
    for name in names:
        path, split = folder / name, folder_split(name) or (None if tool == LABELME else split_in(name))
        for row, record in _records(path, tool, options.encoding):
            try:
                if isinstance(record, BadExample):
                    raise ValueError(record.reason)
                if found := _PARSERS[tool](record, annotations):
                    image = _find(found, path, tool, options, searches[found.split or split])
                    entries.append((found.split or split, Labelled(image, found.boxes, found.size, str(path), row)))
            except _MALFORMED as error:
                reason = str(error) if type(error) is ValueError else f"is not as {tool} is written ({error!r})"
                entries.append((split, BadExample(printable(path), reason[:300], row)))
    labelled = [each for _, each in entries if isinstance(each, Labelled)]
    if labelled and not any(each.boxes for each in labelled):
        raise UserError(f"{source} has {tool}, but no box or polygon. Other kinds of label are not read.")
    annotations.ask_for(box.label for each in labelled for box in each.boxes)
    if tool == LABELME:
        shown = {Path(each.image.path).name for each in labelled} | {Path(name).stem for name in names}
        for name in filter(is_image_name, files):
            if not {Path(name).name, Path(name).stem} & shown and not is_drawn_on(name):
                annotations.warn("images without a JSON file, which are not read", name)
    yield from annotations.rows(sorted(entries, key=lambda pair: SPLITS.index(pair[0] or "train")))


def _records(path: Path, tool: str, encoding: str) -> list[tuple[int | None, Any]]:
    if tool == LABELME:
        try:
            return [(None, read_json(path, None))]
        except UserError as error:
            return [(None, error if isinstance(error, BadExample) else BadExample(str(path), "is empty or unreadable"))]
    if tool != CVAT:
        document = read_json(path, encoding)
        return list(enumerate(document if isinstance(document, list) else [document], 1))
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, LookupError) as error:
        raise UserError(f"{path} is not valid XML ({error}). Export it again.") from None
    if root.find("track") is not None:
        raise UserError(f"{path} is CVAT's XML for video, which is not read. Export it as 'CVAT for images'.")
    return list(enumerate(root.iterfind("image"), 1))


def _find(found: _Image, file: Path, tool: str, options: SourceOptions, search: ImageSearch) -> ImageRef:
    """Where the annotation says; else inside it, under the annotation's own name, or anywhere by its name."""
    path = Path(join_path(str(image_folder(file, options)), found.name))
    if tool == LABELME and not path.is_file():
        if found.data:
            return ImageRef(printable(path.name), "", data=base64.b64decode(found.data))
        path = image_folder(file, options) / f"{file.stem}{path.suffix}"
    if path.is_file():
        name = path.relative_to(search.root).as_posix() if path.is_relative_to(search.root) else found.name
        return ImageRef(printable(name), str(path))
    if image := search.find(found.name):
        return image
    raise ValueError(f"{found.name} is missing (looked under {search.root})")


def _class(label: Any) -> str:
    if label is None or not (name := class_name(label)):
        raise ValueError("has a shape without a label")
    return name


def _box(left: Any, top: Any, right: Any, bottom: Any, label: Any) -> Box:
    left, top, right, bottom = numbers((left, top, right, bottom))
    return Box(min(top, bottom), min(left, right), max(top, bottom), max(left, right), _class(label))


def _around(points: Any, label: Any, annotations: Annotations) -> Box:
    annotations.note(POLYGONS)
    return Box(*bounds(numbers(chain(*points))), _class(label))


def _labelme(record: Any, annotations: Annotations) -> _Image:
    boxes: dict[object, Box] = {}
    for position, shape in enumerate(record["shapes"]):
        kind, points, label = plain_name(shape.get("shape_type") or "polygon"), shape["points"], shape.get("label")
        if kind in ("rectangle", "mask"):  # two corners, or all four
            xs, ys = (numbers(each) for each in zip(*points, strict=True))
            box = _box(min(xs), min(ys), max(xs), max(ys), label)
        elif kind == "circle":
            (x, y), radius = points[0], math.dist(*points)
            box = _box(x - radius, y - radius, x + radius, y + radius, label)
        elif kind in ("polygon", "rotation", "orientedrectangle"):
            box = _around(points, label, annotations)
        else:
            annotations.warn(_NO_AREA, str(record["imagePath"]))
            continue
        if label == "__ignore__":
            annotations.note("shapes labelled __ignore__, which are left out")
            continue
        if shape.get("difficult") or (shape.get("flags") or {}).get("difficult"):
            box = box._replace(mark="difficult")
        # The pieces of an object that something hides in part share a group.
        key = position if shape.get("group_id") is None or kind != "polygon" else (label, shape["group_id"])
        other = boxes.get(key, box)
        corners = [edge for each in (box, other) for edge in (each.left, each.top, each.right, each.bottom)]
        boxes[key] = Box(*bounds(corners), box.label, box.mark)
    width, height = numbers(record.get(side) or 0 for side in ("imageWidth", "imageHeight"))
    return _Image(record["imagePath"], (width, height), list(boxes.values()), data=record.get("imageData"))


def _cvat(record: ElementTree.Element, annotations: Annotations) -> _Image:
    boxes = []
    for shape in record:
        get, label = shape.attrib.__getitem__, shape.get("label")
        if shape.tag == "polygon":
            boxes.append(_around((each.split(",") for each in get("points").split(";")), label, annotations))
            continue
        if shape.tag == "box":
            box = _box(get("xtl"), get("ytl"), get("xbr"), get("ybr"), label)
        elif shape.tag == "ellipse":
            x, y, across, down = numbers(map(get, ("cx", "cy", "rx", "ry")))
            box = _box(x - across, y - down, x + across, y + down, label)
        elif shape.tag == "mask":
            left, top, width, height = numbers(map(get, ("left", "top", "width", "height")))
            box = _box(left, top, left + width, top + height, label)
        else:
            annotations.warn(_NO_AREA, record.attrib["name"])
            continue
        boxes.append(rotated(box, numbers([shape.get("rotation", 0)])[0]))
    width, height = numbers(record.get(side, 0) for side in ("width", "height"))
    return _Image(record.attrib["name"], (width, height), boxes, split_name(record.get("subset", "")))


def _label_studio(record: Any, annotations: Annotations) -> _Image | None:
    """Its numbers are percentages of the image."""
    data = record["data"]
    name = data.get("image") or next((each for each in data.values() if is_image_name(str(each))), "")
    done = [
        each for each in record.get("annotations") or record.get("completions") or [] if not each.get("was_cancelled")
    ]
    if not done:
        annotations.warn("tasks that were skipped or not labelled, which are not read", name)
        return None
    if done[1:]:
        annotations.note("tasks with several annotations, of which the ground truth or else the last is read")
    boxes, width, height = [], 0.0, 0.0
    for result in next((each for each in done if each.get("ground_truth")), done[-1])["result"]:
        if (kind := result.get("type")) not in ("rectanglelabels", "polygonlabels"):
            annotations.warn(_NO_AREA, name)
            continue
        value = result["value"]
        width, height = numbers((result["original_width"], result["original_height"]))
        across, down = width / 100, height / 100
        for label in value[kind]:
            if kind == "polygonlabels":
                boxes.append(_around(((x * across, y * down) for x, y in value["points"]), label, annotations))
            else:
                left, top = value["x"] * across, value["y"] * down
                box = _box(left, top, left + value["width"] * across, top + value["height"] * down, label)
                boxes.append(rotated(box, value.get("rotation") or 0, (left, top)))
    return _Image(name, (width, height), boxes)


def _create_ml(record: Any, annotations: Annotations) -> _Image:
    boxes = []
    for each in record["annotations"]:
        x, y, width, height = numbers(each["coordinates"][key] for key in ("x", "y", "width", "height"))
        boxes.append(_box(x - width / 2, y - height / 2, x + width / 2, y + height / 2, each["label"]))
    return _Image(record.get("image") or record["imagefilename"], (0, 0), boxes)


_PARSERS: dict[str | None, _Parser] = {
    LABELME: _labelme,
    CVAT: _cvat,
    LABEL_STUDIO: _label_studio,
    CREATE_ML: _create_ml,
}
