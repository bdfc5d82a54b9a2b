"""From what the user typed to the tables, shards and folders that it means."""

import difflib
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from samestep.readers.image_text.accounting import IGNORED, annotation_files, nothing_to_read, refusing_guesses
from samestep.readers.image_text.class_names import with_class_names
from samestep.readers.image_text.detection.coco import is_coco
from samestep.readers.image_text.detection.files import folder_split
from samestep.readers.image_text.detection.layouts import box_file_parts, box_folder_parts, reads_boxes
from samestep.readers.image_text.formats.arrow_files import arrow_part, is_saved_dataset, parquet_part, saved_parts
from samestep.readers.image_text.formats.captions import image_search, open_captions, table_part
from samestep.readers.image_text.formats.folders import captioned_part, class_part, json_captioned_part
from samestep.readers.image_text.formats.hub import HUB_NAME, hub_parts
from samestep.readers.image_text.formats.remote import remote_parts
from samestep.readers.image_text.formats.signatures import BINARY_FORMATS, format_of
from samestep.readers.image_text.formats.webdataset import SHARD_SUFFIXES, shard_part
from samestep.readers.image_text.options import SourceOptions
from samestep.readers.image_text.schema.image_search import IMAGE_FOLDERS
from samestep.readers.image_text.schema.ratings import PreferenceData
from samestep.readers.image_text.schema.rows import Part
from samestep.readers.images.files import IMAGE_SUFFIXES, is_image_name
from samestep.readers.io.paths import expand_braces, list_folder, matching, walk
from samestep.readers.io.urls import is_url
from samestep.readers.splits.names import SPLITS, split_in, split_name
from samestep.readers.tables.table import METADATA_NAMES, PARQUET_SUFFIXES, TABLE_ENDINGS
from samestep.readers.tables.workbooks import OTHER_WORKBOOK_SUFFIXES
from samestep.utils.errors import Truncated, UserError
from samestep.utils.text.compression import without_packed_copies
from samestep.utils.text.decoding import Undecodable, ascii_head

_MAX_TABLES_TRIED = 100


def find_parts(source: str, options: SourceOptions, streaming: bool = False) -> list[Part]:
    if not source.strip():
        raise UserError("A data path is empty. Name a file, a folder or a Hub data set.")
    if _is_hub_name(source):
        return hub_parts(source, options, streaming)
    if source.startswith("pipe:"):
        raise UserError(f"{source} is a command, and none is run. Name the path or the URL that it reads.")
    parts = []
    for pattern in source.split("::"):
        if is_url(pattern := pattern.removeprefix("file://")):
            parts += remote_parts(pattern, options, streaming, _file_parts)
        else:
            for folder, paths in groupby(_matching(pattern), lambda path: path if path.is_dir() else path.parent):
                found = [part for path in paths for part in _local_parts(path, options)]
                parts += with_class_names(found, folder, options)
    return parts


def _local_parts(path: Path, options: SourceOptions) -> list[Part]:
    if not path.is_dir():
        return _file_parts(path, options)
    return refusing_guesses(path, _folder_parts(path, options), options)


def _is_hub_name(source: str) -> bool:
    """`data/flikr` is a mistyped path if there is a folder `data`, and the Hub is not asked about it."""
    looks_local = os.path.lexists(source.partition("/")[0]) or source.partition("@")[0].lower().endswith(
        (*TABLE_ENDINGS, *SHARD_SUFFIXES, ".txt", ".arrow")
    )
    return HUB_NAME.fullmatch(source) is not None and not looks_local


def _matching(pattern: str) -> list[Path]:
    pattern = os.path.expanduser(pattern)  # noqa: PTH111
    paths: list[Path] = []
    for name in [pattern] if os.path.lexists(pattern) else expand_braces(pattern):
        found = [Path(name)] if os.path.exists(name) else matching(name)  # noqa: PTH110
        if not found:
            close = []
            with suppress(OSError):
                close = difflib.get_close_matches(Path(name).name, os.listdir(Path(name).parent)[:5000], n=1)  # noqa: PTH208
            hint = f"Did you mean {Path(name).parent / close[0]}?" if close and name == pattern else "Check the path."
            hub = " A Hub data set is named OWNER/NAME." if not close and re.fullmatch(r"[\w-]+", name) else ""
            raise UserError(f"{name} does not exist. {hint}{hub}")
        paths += found
    return paths


def _file_parts(path: Path, options: SourceOptions) -> list[Part]:
    name = path.name.lower()
    if not path.is_file():
        raise UserError(f"{path} is not a regular file. Save its contents to one.")
    if is_image_name(name):
        raise UserError(f"{path} is one image. Name the folder that holds the images and their captions.")
    if name.endswith(SHARD_SUFFIXES):
        return [shard_part(path, options)]
    if name.endswith(PARQUET_SUFFIXES):
        return [parquet_part(path, options)]
    if boxes := box_file_parts(path, options):
        return boxes
    if path.suffix.lower() in (*BINARY_FORMATS, ".xml"):
        kind = format_of(path) or "XML"
        raise UserError(f"{path} is {kind}, which is not read here. Convert it to a table with file_name and text.")
    return [arrow_part(path, options) if name.endswith(".arrow") else table_part(path, options)]


def _folder_parts(folder: Path, options: SourceOptions, is_split: bool = False) -> list[Part]:
    files, folders = list_folder(folder)
    files = without_packed_copies(files)
    if is_saved_dataset(folder):
        return saved_parts(folder, options)
    splits = [] if is_split else _split_folders(folder, folders)
    if options.folder_classes:
        if splits and not _are_classes(folder, splits, folders) and list_folder(folder / splits[0])[1]:
            return _split_parts(folder, splits, options)
        if classes := class_part(folder, list(walk(folder)), options, one_class_will_do=is_split):
            return [classes]
    if metadata := [name for name in files if name.lower() in METADATA_NAMES]:
        _refuse_several(folder, metadata)
        if metadata[0].lower().endswith(PARQUET_SUFFIXES) and not splits:
            return _file_parts(folder / metadata[0], options)
        return [table_part(folder / metadata[0], options, split_by_path=bool(splits))]
    shards = [name for name in files if name.lower().endswith(SHARD_SUFFIXES)]
    # An archive that lies beside its unpacked images is not the data.
    if shards and not splits and not _has_images(folder):
        return _files_parts(folder, shards, options)

    faults: list[UserError] = []
    if splits and all(_has_metadata(folder / name) for name in splits):
        return _split_parts(folder, splits, options)
    if tables := _caption_tables(folder, files, options, faults):
        return [_with_fault(part, faults) for part in tables]
    if annotations := next((name for name in folders if name.lower() == "annotations"), None):
        names = list_folder(folder / annotations)[0]
        names = [name for name in names if "caption" in name.lower()] or names
        if tables := _caption_tables(folder / annotations, names, options, faults):
            return tables
    boxes = [] if is_split else box_folder_parts(folder, options)
    if boxes and not any(_has_captions(folder / name, options) for name in splits):
        return boxes
    below = list(walk(folder))
    is_captioned = _has_captions_below(below) or any(_has_captions(folder / name, options) for name in splits)
    if not is_captioned and (tables := _caption_tables(folder, files, options, faults, by_content=True)):
        return tables
    if splits and (faults or not _are_classes(folder, splits, folders)):
        return [
            _with_fault(part, faults) if part.is_guessed else part
            for part in _split_parts(folder, splits, options, faults)
        ]

    nested = [name for name in below if name.rpartition("/")[2].lower() in METADATA_NAMES]
    if not nested and not any(map(is_image_name, below)):
        for suffixes in (SHARD_SUFFIXES, (*PARQUET_SUFFIXES, ".arrow")):
            nested = nested or [name for name in below if name.lower().endswith(suffixes)]
    if nested:
        return _files_parts(folder, nested, options)
    if captioned := captioned_part(folder, below, options):
        return [_with_fault(captioned, faults)]
    later: list[UserError] = []
    if json_captioned := json_captioned_part(folder, below, options, later):
        return [_with_fault(json_captioned, faults)]
    if tables := _tables_below(folder, below, options, later):
        return tables
    if classes := class_part(folder, below, options, one_class_will_do=bool(split_name(folder.name)) and not faults):
        return [_with_fault(classes, [*faults, *later])]
    raise nothing_to_read(folder, below, options, [*faults, *later])


def _with_fault(part: Part, faults: Sequence[UserError]) -> Part:
    return replace(part, warning=f"{IGNORED} {faults[0]}") if faults and not part.warning else part


def _has_captions_below(below: list[str]) -> bool:
    """In metadata tables, or in files beside the images."""
    stems = {name.rpartition(".")[0] for name in below if is_image_name(name)}
    is_beside = any(name.endswith((".txt", ".caption")) and name.rpartition(".")[0] in stems for name in below)
    return is_beside or any(name.rpartition("/")[2].lower() in METADATA_NAMES for name in below)


def _tables_below(folder: Path, below: list[str], options: SourceOptions, faults: list[UserError]) -> list[Part]:
    """A list of captions in each subfolder."""
    stems = {Path(name).stem for name in below if is_image_name(name)}
    lists = [name for name in annotation_files(folder, below) if "/" in name and Path(name).stem not in stems]
    parts: list[Part] = []
    for tried, inner in enumerate(dict.fromkeys(name.rpartition("/")[0] for name in lists)):
        if tried == _MAX_TABLES_TRIED and not parts:
            break
        files = without_packed_copies(list_folder(folder / inner)[0])
        found = _caption_tables(folder / inner, files, options, faults)
        found = found or _caption_tables(folder / inner, files, options, faults, by_content=True)
        parts += [replace(part, split=part.split or folder_split(f"{inner}/")) for part in found]
    return [_with_fault(part, faults) for part in parts]


def _are_classes(folder: Path, splits: list[str], folders: list[str]) -> bool:
    """`train` and `test` may be classes too, where they hold bare images as the folders beside them do."""
    others = (name for name in folders if name not in splits)
    bare = all(is_image_name(each) and "/" not in each for name in splits for each in walk(folder / name))
    return bare and any(_has_images(folder / name) for name in others)


def _has_images(folder: Path) -> bool:
    return any(map(is_image_name, walk(folder)))


def _has_metadata(folder: Path) -> bool:
    return any((folder / name).exists() for name in METADATA_NAMES)


def _has_captions(folder: Path, options: SourceOptions) -> bool:
    try:
        return bool(_caption_tables(folder, list_folder(folder)[0], options, []))
    except Undecodable:  # reading it as a split reports that
        return True


def _split_folders(folder: Path, folders: list[str]) -> list[str]:
    splits = sorted(filter(split_name, folders), key=lambda name: SPLITS.index(split_name(name) or ""))
    if len(splits) == 1 and len(folders) > 1:
        # Among `car` and `plane`, a folder `train` of bare images is a class.
        files, inner = list_folder(folder / splits[0])
        return splits if inner or not all(map(is_image_name, files)) else []
    return splits


def _split_parts(
    folder: Path, splits: list[str], options: SourceOptions, faults: Iterable[UserError] = ()
) -> list[Part]:
    parts: list[Part] = []
    others = (name for name in list_folder(folder)[1] if name not in splits and name.lower() not in IMAGE_FOLDERS)
    unread = [f"{folder / name} is not named as a split" for name in others if _has_images(folder / name)]
    for name in splits:
        try:
            found = _folder_parts(folder / name, options, is_split=True)
        except UserError as error:
            # Competitions ship their test images without captions.
            if split_name(name) == "test" and parts and all(map(is_image_name, walk(folder / name))):
                unread.append(f"{folder / name} has no captions")
                continue
            raise next(iter(faults), error) from None
        parts += [replace(part, split=split_name(name)) for part in found]
    if parts and unread:
        parts[0] = replace(parts[0], warning=f"{unread[0]}, and is not read as data.")
    return parts


def _files_parts(folder: Path, names: list[str], options: SourceOptions) -> list[Part]:
    return [replace(part, split=split_in(name)) for name in names for part in _file_parts(folder / name, options)]


def _caption_tables(
    folder: Path, files: list[str], options: SourceOptions, faults: list[UserError], by_content: bool = False
) -> list[Part]:
    """The folder's tables that have an image and a text column. Why the others are none goes to `faults`.

    `by_content` is for a second look, which takes tables without a header and image columns of any name.
    """
    columnar = [name for name in files if name.lower().endswith((*PARQUET_SUFFIXES, ".arrow"))]
    if columnar and not by_content:
        try:
            _file_parts(folder / columnar[0], options)
        except Truncated:
            raise
        except UserError as error:
            faults.append(error)
        else:
            return _files_parts(folder, columnar, options)
    images = {stem for name in files if is_image_name(name) for stem in (name, name.rpartition(".")[0])}
    names = [
        name
        for name in files
        if name.lower().endswith((*TABLE_ENDINGS, *OTHER_WORKBOOK_SUFFIXES, ".txt")) and name not in columnar
    ]
    names = [name for name in names if not name.startswith("~$")]  # Excel's mark of a workbook that is open
    names = annotation_files(folder, names) if by_content else names
    search = image_search(folder / "-", options) if by_content and names else None
    beside = {name for name in names if name.rpartition(".")[0] in images}
    # One table may share its name with a picture by chance, as products.csv does with products.png.
    if len(beside) > 1 or any(name.lower().endswith((".txt", ".json")) for name in beside):
        names = [name for name in names if name not in beside]
    if reads_boxes(options) and len(names) <= _MAX_TABLES_TRIED:
        names = [name for name in names if not is_coco(folder / name)]
    usable, refused = [], []
    for name in names if len(names) <= _MAX_TABLES_TRIED else []:
        try:
            open_captions(folder / name, options, search)
            usable.append(name)
        except UserError as error:
            if isinstance(error, Truncated | PreferenceData) and split_in(name):
                raise
            is_garbled = isinstance(error, Undecodable) and _names_images(folder / name)
            if is_garbled or isinstance(error, Truncated | PreferenceData):
                refused.append(error)
            elif not name.lower().endswith(".txt") or (by_content and _names_images(folder / name)):
                faults.insert(0 if by_content else len(faults), error)  # the second look knows more
    if refused and not usable:  # or the folder's images would be read without their captions
        raise refused[0]
    faults += refused
    if by_split := [name for name in usable if split_in(name)]:
        for name in names:
            # A faulty train.csv or val.csv beside a good one is reported, and not ignored.
            is_lacking = split_in(name) in {"train", "val"} - set(map(split_in, usable))
            if is_lacking and not name.lower().endswith(".txt"):
                open_captions(folder / name, options, image_search(folder / name, options))
                by_split.append(name)
        for split in SPLITS:
            same = [name for name in by_split if split_in(name) == split]
            _refuse_several(folder, same if len({Path(name).suffix for name in same}) > 1 else [])
        return _files_parts(folder, by_split, options)
    _refuse_several(folder, usable)
    return _files_parts(folder, usable, options)


def _names_images(path: Path) -> bool:
    head = ascii_head(path).lower()
    return any(suffix in head for suffix in IMAGE_SUFFIXES)


def _refuse_several(folder: Path, tables: list[str]) -> None:
    if len(tables) > 1:
        listed = ", ".join(tables[:5])
        raise UserError(f"{folder} has several tables ({listed}). Name those to read, such as {folder / tables[0]}.")
