"""Pascal VOC: an XML file for each image, and lists of the splits in ImageSets/Main."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from xml.etree import ElementTree

from samestep.readers.image_text.detection.files import folder_split, probes, stamp_of_files, without_suffix
from samestep.readers.image_text.detection.records import (
    POLYGONS,
    Annotations,
    Box,
    Labelled,
    bounds,
    class_name,
    numbers,
)
from samestep.readers.image_text.formats.captions import image_folder
from samestep.readers.image_text.options import SourceOptions
from samestep.readers.image_text.schema.image_search import IMAGE_FOLDERS, best_image, is_derived, is_drawn_on
from samestep.readers.image_text.schema.rows import Notes, Part, Row
from samestep.readers.images.files import ImageRef, is_image_name
from samestep.readers.io.paths import printable, walk
from samestep.readers.splits.names import SPLITS, split_name
from samestep.utils.errors import BadExample
from samestep.utils.text.decoding import ascii_head, read_text

_OBJECT = re.compile(r"<annotation\b.*<object\b", re.DOTALL)


class _File(NamedTuple):
    image: str  # as the file names it
    size: tuple[float, float]
    boxes: list[Box]  # in pixels, as they are written
    polygons: int
    folders: set[str]  # in which it says that the image lies


def voc_parts(folder: Path, files: list[str], options: SourceOptions, only_list: Path | None = None) -> list[Part]:
    """`files` are all those under the folder. `only_list` is a file that names the images to read."""
    names = [name for name in files if name.lower().endswith(".xml")]
    if not any(_OBJECT.search(ascii_head(folder / name)) for name in probes(names)):
        return []
    read = partial(_rows, folder, files, names, only_list, options)
    return [Part(str(only_list or folder), read, stamp=None if options.image_root else stamp_of_files(folder, files))]


def _rows(
    folder: Path, files: list[str], names: list[str], only_list: Path | None, options: SourceOptions, notes: Notes
) -> Iterator[Row]:
    parsed = {name: _parse(folder / name) for name in names}
    boxes = [box for each in parsed.values() if isinstance(each, _File) for box in each.boxes]
    # VOC counts pixels from 1, but CVAT and many scripts write from 0.
    first = 0 if any(min(box.top, box.left) < 1 for box in boxes) else 1
    layout = f"Pascal VOC boxes, with pixels counted from {first}"
    annotations = Annotations(str(folder), layout, (box.label for box in boxes), notes)
    notes.files = [str(folder / name) for name in files if name in parsed or "imagesets/" in name.lower()]

    root = image_folder(folder / "-", options)
    images = _Images(root, list(walk(root)) if options.image_root else files)

    def labelled(name: str) -> Labelled | BadExample:
        file, found = printable(folder / name), parsed.get(name, "is listed in ImageSets, and has no XML file")
        try:
            if isinstance(found, str):
                raise ValueError(found)
            image_name = images.of(name, found)
        except ValueError as error:
            return BadExample(file, str(error))
        for _ in range(found.polygons):
            annotations.note(POLYGONS)
        image = ImageRef(printable(image_name), str(root / image_name))
        return Labelled(image, [_from_zero(box, first) for box in found.boxes], found.size, file)

    listed = _listed(folder, files, names, only_list, options.encoding, annotations)
    yield from annotations.rows([(split, labelled(name)) for split, name in listed])
    for image_name in images.without_annotation(names):
        annotations.warn("images without an XML file, which are not read", image_name)


def _from_zero(box: Box, first: int) -> Box:
    """A box that ends where it starts is a stray click, and does not become one pixel."""
    return box._replace(top=box.top - first, left=box.left - first) if box.area else box


def _parse(path: Path) -> _File | str:
    """Or the reason why it cannot be used. XML states its own encoding, so --encoding does not apply."""
    try:
        root = ElementTree.fromstring(path.read_bytes().lstrip())
        boxes, polygons = [], 0
        for each in root.iterfind("object"):
            label = class_name(each.findtext("name") or "")
            if not label:
                raise ValueError("has an object without a name")
            mark = "difficult" if (each.findtext("difficult") or "").strip().lower() in ("1", "true") else ""
            if (box := each.find("bndbox")) is not None:
                top, left, bottom, right = numbers(map(box.findtext, ("ymin", "xmin", "ymax", "xmax")))
            elif (polygon := each.find("polygon")) is not None:
                top, left, bottom, right = bounds(
                    numbers(point.text for point in polygon.iter() if point.tag[0] in "xy")
                )
                polygons += 1
            else:
                raise ValueError("has an object with neither a bndbox nor a polygon")
            boxes.append(Box(top, left, bottom, right, label, mark))
        width, height = numbers((root.findtext(f"size/{side}") or "").strip() or 0 for side in ("width", "height"))
    except (ElementTree.ParseError, LookupError) as error:
        return f"is not valid XML in UTF-8 or in the encoding that it declares ({error})"
    except OSError as error:
        return f"cannot be read: {error.strerror}"
    except ValueError as error:
        return str(error)
    image, folder, place = ((root.findtext(tag) or "").strip() for tag in ("filename", "folder", "path"))
    folders = {folder, *(part for each in (image, place) for part in re.split(r"[\\/]", each)[-2:-1])}
    return _File(image, (width, height), boxes, polygons, folders)


def _listed(
    folder: Path, files: list[str], names: list[str], only_list: Path | None, encoding: str, annotations: Annotations
) -> list[tuple[str | None, str]]:
    """Each XML file with its split, the training split's first."""
    lists = [name for name in files if PurePosixPath(name.lower()).match("imagesets/main/*.txt")]
    members: dict[str | None, dict[str, None]] = {}
    for path in [only_list] if only_list else [folder / name for name in lists]:
        split = None if only_list else "trainval" if path.stem.lower() == "trainval" else split_name(path.stem)
        if split or only_list:
            root = "" if only_list else path.relative_to(folder).parents[2].as_posix().removesuffix(".")
            members.setdefault(split, {}).update(dict.fromkeys(_members(path, root, names, encoding)))
    if (both := members.pop("trainval", None)) and not members.get("train"):
        members["train"] = {name: None for name in both if name not in members.get("val", ())}

    listed = [(split, name) for split, own in members.items() for name in own]
    taken = {name for _, name in listed}
    others = [] if only_list else [name for name in names if name not in taken]
    if members.get("train"):
        for name in others:
            annotations.warn("XML files in no list of ImageSets/Main, which are not read", name)
    else:
        listed += [(folder_split(name), name) for name in others]
    return sorted(listed, key=lambda pair: SPLITS.index(pair[0] or "train"))


def _members(path: Path, root: str, names: list[str], encoding: str) -> Iterator[str]:
    """The XML files that a list names. `root` is the folder that holds its ImageSets."""
    within = [name for name in names if name.startswith(f"{root}/" if root else "")]
    by_id = {without_suffix(name).removeprefix(f"{root}/").split("/", 1)[-1]: name for name in within}
    for line in filter(None, map(str.strip, read_text(path, encoding).splitlines())):
        plain = line.replace("\\", "/").strip('"')
        spellings = (plain, without_suffix(plain), PurePosixPath(plain).stem)
        yield next((by_id[each] for each in spellings if each in by_id), line)


class _Images:
    """An XML file's own name is trusted before the one inside it, which is often that of before a renaming."""

    def __init__(self, root: Path, files: list[str]) -> None:
        self._root = root
        self._by_stem: dict[str, list[str]] = {}
        self._used: set[str] = set()
        for name in filter(is_image_name, files):
            if not is_drawn_on(name):
                self._by_stem.setdefault(PurePosixPath(name).stem, []).append(name)

    def of(self, annotation: str, content: _File) -> str:
        inside = PurePosixPath(content.image.replace("\\", "/"))
        found = self._by_stem.get(PurePosixPath(annotation).stem) or self._by_stem.get(inside.stem)
        if not found:
            raise ValueError(f"has no image of its own name, and none named {content.image or 'in it'}")
        self._used.add(PurePosixPath(found[0]).stem)
        own_folders = set(annotation.split("/")[:-1])

        def fit(name: str) -> tuple[int, ...]:
            *folders, file = name.split("/")
            is_usual = any(each.lower() in ("jpegimages", *IMAGE_FOLDERS) for each in folders)
            shared = len(own_folders.intersection(each for each in folders if not is_derived(f"{each}/")))
            is_said = len(content.folders.intersection(folders))
            return shared, not is_derived(name), file == inside.name, is_said, is_usual

        return best_image(self._root, found, fit)

    def without_annotation(self, annotations: list[str]) -> list[str]:
        stems = self._used | {PurePosixPath(name).stem for name in annotations}
        return [name for stem, names in self._by_stem.items() if stem not in stems for name in names]
