"""YOLO: a text file for each image, with a line for each object: its class, centre and size as fractions."""

import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from samestep.readers.image_text.detection.files import folder_split, probes, without_suffix
from samestep.readers.image_text.detection.records import POLYGONS, Annotations, Box, bounds, class_name, numbers
from samestep.readers.image_text.options import SourceOptions
from samestep.readers.image_text.schema.image_search import is_drawn_on
from samestep.readers.image_text.schema.rows import Notes, Part, Row
from samestep.readers.images.files import ImageRef, is_image_name
from samestep.readers.io.paths import list_folder, printable, resolve_path, walk
from samestep.readers.splits.names import SPLITS, split_name
from samestep.utils.errors import BadExample, UserError
from samestep.utils.text.decoding import ascii_head, read_text
from samestep.utils.text.yaml_files import load_yaml

YAML_SUFFIXES = (".yaml", ".yml")
_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels", "class_names.txt", "classnames.txt")
_LINE = re.compile(r"^\s*\d+(\.0*)?([ \t]+-?(\d+\.?\d*|\.\d+)(e-?\d+)?){4,}\s*$", re.MULTILINE | re.IGNORECASE)
_NAMES_KEY = re.compile(r"""\bnames["']?\s*:""")
_LEVELS_UP = 2  # from images/train to the folder of data.yaml
_LARGEST_FRACTION = 1.5  # a box may reach over the edge, but a larger number is in pixels

Listing = dict[str | None, list[Path]]  # each split's images


def read_config(path: Path) -> dict[str, Any] | None:
    """Ultralytics' data.yaml, or None for another kind of YAML file. All values are text, so a class `no` stays one."""
    if not path.name.lower().endswith(YAML_SUFFIXES) or not _NAMES_KEY.search(ascii_head(path, -1)):
        return None
    try:
        config = load_yaml(path.read_bytes(), path, yaml.BaseLoader)  # YAML is Unicode, whatever --encoding says
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML ({' '.join(str(error).split())}). Fix that line.") from None
    return config if isinstance(config, dict) and "names" in config else None


def config_part(path: Path, config: dict[str, Any], options: SourceOptions) -> Part:
    list_images = partial(_configured, path, config, options.encoding)
    return Part(str(path), partial(_rows, path, list_images, path, config, options))


def yolo_parts(folder: Path, files: list[str], options: SourceOptions) -> list[Part]:
    """`files` are all those under the folder."""
    configs = {name: config for name in files if "/" not in name and (config := read_config(folder / name))}
    if len(configs) > 1:
        raise UserError(f"{folder} has several YOLO data sets ({', '.join(configs)}). Name the YAML file to read.")
    for name, config in configs.items():
        if any(map(split_name, config)):
            return [config_part(folder / name, config, options)]
    images = list(filter(is_image_name, files))
    if not any(_LINE.match(ascii_head(_label_file(folder.absolute() / name))) for name in probes(images)):
        return []
    list_images = partial(_found, folder, files, options.encoding)
    names_file, config = _find_names(folder, files, options.encoding)
    return [Part(str(folder), partial(_rows, folder, list_images, names_file, config, options))]


def _rows(
    source: Path,
    list_images: Callable[[Annotations], Listing],
    names_file: Path | None,
    config: dict[str, Any],
    options: SourceOptions,
    notes: Notes,
) -> Iterator[Row]:
    listed = config.get("names")
    pairs = listed.items() if isinstance(listed, dict) else enumerate(listed if isinstance(listed, list) else [])
    names = {str(number): class_name(name) or str(number) for number, name in pairs}
    layout = f"YOLO boxes, with the classes of {printable(names_file)}" if names_file and names else "YOLO boxes"
    annotations = Annotations(str(source), layout, names.values(), notes)
    notes.ignored.append("image_root")
    notes.files += [str(names_file)] if names_file else []
    if not names and not options.bare_labels:
        raise UserError(
            f"{source} has YOLO's labels, whose classes are bare numbers. Put a classes.txt beside them, with a name "
            "on each line from class 0 on, or add --bare_labels to learn the numbers."
        )
    listing = list_images(annotations)
    for split in sorted(listing, key=lambda split: SPLITS.index(split or "train")):
        labels = [_label_file(path) for path in listing[split]]
        notes.files += map(str, labels)
        if labels and not any(map(os.path.exists, labels)):
            if split == "train":
                raise UserError(f"{source}: no training image has a label file. Looked for {labels[0]}.")
            annotations.warn("splits without any label file, which are not read", str(listing[split][0].parent))
            continue
        for path, label in zip(listing[split], labels, strict=True):
            name = os.path.relpath(path, source if source.is_dir() else source.parent)
            try:
                boxes = _boxes(label, options.encoding, names, "kpt_shape" in config, annotations)
                yield split, annotations.example(ImageRef(printable(name), str(path)), boxes, str(path))
            except BadExample as bad:
                yield split, bad


def _label_file(image: Path) -> Path:
    """As Ultralytics finds it, in `labels` for the last `images` of the path; or else beside the image."""
    beside = image.with_suffix(".txt")
    places = [place for place, name in enumerate(beside.parts) if name.lower() in ("images", "jpegimages")]
    if not places:
        return beside
    parts = list(beside.parts)
    parts[places[-1]] = "Labels" if parts[places[-1]] == "Images" else "labels"
    return beside if not Path(*parts).exists() and beside.exists() else Path(*parts)


def _boxes(
    path: Path, encoding: str, names: dict[str, str], has_keypoints: bool, annotations: Annotations
) -> list[Box]:
    if not path.is_file():
        annotations.note("images without a label file, which are taken to have no objects")
        return []
    boxes = []
    for row, line in enumerate(read_text(path, encoding).splitlines(), 1):
        try:
            if line.strip() and not line.lstrip().startswith("#"):
                boxes.append(_box(numbers(line.split()), names, has_keypoints, annotations))
        except ValueError as error:
            raise BadExample(printable(path), str(error), row) from None
    return boxes


def _box(values: list[float], names: dict[str, str], has_keypoints: bool, annotations: Annotations) -> Box:
    number, values = f"{values[0]:g}", values[1:]
    if not number.isdigit() or (names and number not in names):
        raise ValueError(f"has the class {number}, which is not among the {len(names)} names (counted from 0)")
    if len(values) < 4:
        raise ValueError("has a line that is not a class, x, y, width and height")
    # A fifth number is a confidence or a track's id.
    is_polygon = len(values) > 5 and not has_keypoints
    values = values if is_polygon else values[:4]
    if max(values) > _LARGEST_FRACTION:
        raise ValueError(f"has {max(values):g} where a fraction of the image, from 0 to 1, belongs")
    if is_polygon:
        annotations.note(POLYGONS)
        return Box(*bounds(values), names.get(number, number))
    x, y, width, height = values
    return Box(y - height / 2, x - width / 2, y + height / 2, x + width / 2, names.get(number, number))


def _configured(path: Path, config: dict[str, Any], encoding: str, annotations: Annotations) -> Listing:
    folder = path.absolute().parent
    roots = [resolve_path(folder, str(config.get("path") or ".")), folder]
    listing: Listing = {}
    for key, entries in config.items():
        split = split_name(key)
        for entry in [] if split is None else entries if isinstance(entries, list) else [entries]:
            if entry in ("", "null", "~"):
                continue
            if found := _locate(str(entry), roots):
                annotations.notes.files.append(str(found))
                listing.setdefault(split, []).extend(_images_in(found, folder, encoding))
            elif split == "test":
                annotations.warn("test folders that do not exist", str(entry))
            else:
                raise UserError(f"{path} names {entry} under '{key}', which does not exist. Fix that path.")
    return listing


def _found(folder: Path, files: list[str], encoding: str, annotations: Annotations) -> Listing:
    """Without a data.yaml, the splits are Darknet's lists, such as train.txt, or else the names of folders."""
    root = folder.absolute()
    lists = [name for name in files if name.lower().endswith(".txt") and split_name(without_suffix(name))]
    lists = [name for name in lists if is_image_name(ascii_head(root / name).strip().partition("\n")[0].strip())]
    annotations.notes.files += [str(root / name) for name in lists]
    if lists:
        return {split_name(without_suffix(name)): _images_in(root / name, root, encoding) for name in lists}
    listing: Listing = {}
    images = list(filter(is_image_name, files))
    labelled = {name for name in images if _label_file(root / name).is_file()}
    folders, stems = {Path(name).parent for name in labelled}, {Path(name).stem for name in labelled}
    for name in images:
        # A preview or a mask has no label file, and would teach that its objects are none.
        is_copy = is_drawn_on(name) or (Path(name).stem in stems and not folder_split(name))
        if Path(name).parent in folders or not is_copy:
            listing.setdefault(folder_split(name), []).append(root / name)
    return listing


def _locate(entry: str, roots: list[Path]) -> Path | None:
    """Exports keep the paths of where they were made: Roboflow's start with `../`, and CVAT's with `data/`."""
    parts = entry.strip().replace("\\", "/").rstrip("/").split("/")
    endings = ["/".join(parts[start:]) for start in range(1, len(parts))]
    # Beside the export may lie another data set, so `../train` is first looked for inside it.
    spellings = [*endings[:1], entry, *endings] if parts[0] == ".." else [entry, *endings]
    # What is left of `valid/images` in the end would be the folder of every split.
    spellings = [each for each in spellings if each == entry or each.lower() != "images"]
    return next(filter(os.path.exists, (resolve_path(root, each) for each in spellings for root in roots)), None)


def _images_in(path: Path, root: Path, encoding: str) -> list[Path]:
    """Those under a folder, or those that a text file lists."""
    if path.is_dir():
        return [path / name for name in walk(path) if is_image_name(name)]
    lines = filter(None, map(str.strip, read_text(path, encoding).splitlines()))
    return [_locate(line, [path.parent, root]) or resolve_path(path.parent, line) for line in lines]


def _find_names(folder: Path, files: list[str], encoding: str) -> tuple[Path | None, dict[str, Any]]:
    """The file with the class names, in the folder or a little above it, and its content as that of a data.yaml."""
    nearby = [folder / name for name in files]
    for parent in folder.resolve().parents[:_LEVELS_UP]:
        nearby += [parent / name for name in list_folder(parent)[0]] if os.access(parent, os.R_OK) else []
    for path in nearby:
        if config := read_config(path):
            return path, config
        if path.name.lower() in _NAME_FILES:
            return path, {"names": read_text(path, encoding).rstrip().splitlines()}
    return None, {}
