"""Pascal VOC: an XML file for each image, and lists of the splits in ImageSets/Main."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from xml.etree import ElementTree

from samestep.readers.image_text.detection.files import folder_split, probes, stamp_of_files, without_suffix
from samestep.readers.image_text.detection.records import Annotations, Box, bounds, class_name, numbers
from samestep.readers.image_text.schema.rows import Notes, Part, Row
from samestep.readers.images.files import ImageRef, is_image_name
from samestep.readers.io.paths import printable
from samestep.readers.splits.names import SPLITS, split_name
from samestep.utils.decoding import ascii_head, read_text
from samestep.utils.errors import BadExample

_OBJECT = re.compile(r"<annotation\b.*<object\b", re.DOTALL)


class _File(NamedTuple):
    image: str  # as the file names it
    size: tuple[float, float]
    boxes: list[Box]  # in pixels, as they are written
    polygons: int


def voc_parts(folder: Path, files: list[str], encoding: str, only_list: Path | None = None) -> list[Part]:
    """`files` are all those under the folder. `only_list` is a file that names the images to read."""
    names = [name for name in files if name.lower().endswith(".xml")]
    if not any(_OBJECT.search(ascii_head(folder / name)) for name in probes(names)):
        return []
    read = partial(_rows, folder, files, names, only_list, encoding)
    return [Part(str(only_list or folder), read, stamp=stamp_of_files(folder, files))]


def _rows(
    folder: Path, files: list[str], names: list[str], only_list: Path | None, encoding: str, notes: Notes
) -> Iterator[Row]:
    parsed = {name: _parse(folder / name) for name in names}
    boxes = [box for each in parsed.values() if isinstance(each, _File) for box in each.boxes]
    # VOC counts pixels from 1, but CVAT and many scripts write from 0.
    first = 0 if any(min(box.top, box.left) < 1 for box in boxes) else 1
    layout = f"Pascal VOC boxes, with pixels counted from {first}"
    annotations = Annotations(str(folder), layout, (box.label for box in boxes), notes)
    notes.ignored.append("image_root")

    images = _Images(files)
    for split, name in _listed(folder, files, names, only_list, encoding, annotations):
        file, found = printable(folder / name), parsed.get(name, "is listed in ImageSets, and has no XML file")
        try:
            if isinstance(found, str):
                raise ValueError(found)
            image_name = images.of(name, found.image)
            image = ImageRef(printable(image_name), str(folder.absolute() / image_name))
            for _ in range(found.polygons):
                annotations.note("polygons, which are read as the box around them")
            own = annotations.from_pixels(image, [_from_zero(box, first) for box in found.boxes], found.size)
            yield split, annotations.example(image, own, file)
        except ValueError as error:
            yield split, BadExample(file, str(error))
        except BadExample as bad:
            yield split, BadExample(file, f"{bad.file} {bad.reason}")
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
    return _File((root.findtext("filename") or "").strip(), (width, height), boxes, polygons)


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

    def __init__(self, files: list[str]) -> None:
        self._by_stem: dict[str, list[str]] = {}
        self._used: set[str] = set()
        for name in filter(is_image_name, files):
            if not any(part.lower().startswith("segmentation") for part in name.split("/")[:-1]):
                self._by_stem.setdefault(PurePosixPath(name).stem, []).append(name)

    def of(self, annotation: str, named: str) -> str:
        inside = PurePosixPath(named.replace("\\", "/"))
        found = self._by_stem.get(PurePosixPath(annotation).stem) or self._by_stem.get(inside.stem)
        if not found:
            raise ValueError(f"has no image of its own name, and none named {named or 'in it'}")
        self._used.add(PurePosixPath(found[0]).stem)
        folders = set(annotation.split("/")[:-1])
        return max(found, key=lambda name: (len(folders.intersection(name.split("/"))), name.endswith(inside.name)))

    def without_annotation(self, annotations: list[str]) -> list[str]:
        stems = self._used | {PurePosixPath(name).stem for name in annotations}
        return [name for stem, names in self._by_stem.items() if stem not in stems for name in names]
