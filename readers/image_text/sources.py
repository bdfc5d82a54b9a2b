"""From what the user typed to the tables, shards and folders that it means."""

import difflib
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from samestep.readers.image_text.detection.coco import is_coco
from samestep.readers.image_text.detection.layouts import box_file_parts, box_folder_parts, reads_boxes
from samestep.readers.image_text.formats.arrow_files import arrow_part, is_saved_dataset, parquet_part, saved_parts
from samestep.readers.image_text.formats.captions import open_captions, table_part
from samestep.readers.image_text.formats.folders import IMAGE_FOLDERS, loose_part
from samestep.readers.image_text.formats.hub import HUB_NAME, hub_parts
from samestep.readers.image_text.formats.remote import remote_parts
from samestep.readers.image_text.formats.webdataset import SHARD_SUFFIXES, shard_part
from samestep.readers.image_text.options import SourceOptions
from samestep.readers.image_text.schema.rows import Part
from samestep.readers.images.files import IMAGE_SUFFIXES, is_image_name
from samestep.readers.io.paths import expand_braces, list_folder, matching, walk
from samestep.readers.io.urls import is_url
from samestep.readers.splits.names import SPLITS, split_in, split_name
from samestep.readers.tables.table import METADATA_NAMES, PARQUET_SUFFIXES, TABLE_ENDINGS
from samestep.utils.compression import without_packed_copies
from samestep.utils.decoding import Undecodable, ascii_head
from samestep.utils.errors import Truncated, UserError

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
            paths = _matching(pattern)
            parts += [
                part for path in paths for part in (_folder_parts if path.is_dir() else _file_parts)(path, options)
            ]
    return parts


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
    return [arrow_part(path, options) if name.endswith(".arrow") else table_part(path, options)]


def _folder_parts(folder: Path, options: SourceOptions, is_split: bool = False) -> list[Part]:
    files, folders = list_folder(folder)
    files = without_packed_copies(files)
    if is_saved_dataset(folder):
        return saved_parts(folder, options)
    splits = [] if is_split else _split_folders(folder, folders)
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
        return [replace(each, warning=f"A table is ignored: {faults[0]}") if faults else each for each in tables]
    if annotations := next((name for name in folders if name.lower() == "annotations"), None):
        names = list_folder(folder / annotations)[0]
        names = [name for name in names if "caption" in name.lower()] or names
        if tables := _caption_tables(folder / annotations, names, options, faults):
            return tables
    boxes = [] if is_split else box_folder_parts(folder, options)
    if boxes and not any(_has_captions(folder / name, options) for name in splits):
        return boxes
    if splits and (faults or not _are_classes(folder, splits, folders)):
        return _split_parts(folder, splits, options, faults)

    below = list(walk(folder))
    nested = [name for name in below if name.rpartition("/")[2].lower() in METADATA_NAMES]
    if not nested and not any(map(is_image_name, below)):
        for suffixes in (SHARD_SUFFIXES, (*PARQUET_SUFFIXES, ".arrow")):
            nested = nested or [name for name in below if name.lower().endswith(suffixes)]
    if nested:
        return _files_parts(folder, nested, options)
    if loose := loose_part(folder, below, options, one_class_will_do=bool(split_name(folder.name)) and not faults):
        return [replace(loose, warning=f"A table is ignored: {faults[0]}" if faults else "")]
    if faults:
        raise faults[0]
    if images := sum(map(is_image_name, below)):
        raise UserError(
            f"{folder} has {images:,} images but no captions. Add a metadata.csv with the columns file_name and text, "
            "or a .txt file beside each image, or put each class in a subfolder."
        )
    raise UserError(f"{folder} holds no images, tables or shards. Check the path.")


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


def _caption_tables(folder: Path, files: list[str], options: SourceOptions, faults: list[UserError]) -> list[Part]:
    """The folder's tables that have an image and a text column. Why the others are none goes to `faults`."""
    if columnar := [name for name in files if name.lower().endswith((*PARQUET_SUFFIXES, ".arrow"))]:
        try:
            _file_parts(folder / columnar[0], options)
        except Truncated:
            raise
        except UserError as error:
            faults.append(error)
        else:
            return _files_parts(folder, columnar, options)
    images = {stem for name in files if is_image_name(name) for stem in (name, name.rpartition(".")[0])}
    names = [name for name in files if name.lower().endswith((*TABLE_ENDINGS, ".txt")) and name not in columnar]
    names = [name for name in names if name.rpartition(".")[0] not in images]
    if reads_boxes(options) and len(names) <= _MAX_TABLES_TRIED:
        names = [name for name in names if not is_coco(folder / name)]
    usable, undecodable = [], []
    for name in names if len(names) <= _MAX_TABLES_TRIED else []:
        try:
            open_captions(folder / name, options)
            usable.append(name)
        except UserError as error:
            if isinstance(error, Truncated) and split_in(name):
                raise
            if isinstance(error, Truncated) or (isinstance(error, Undecodable) and _names_images(folder / name)):
                undecodable.append(error)
            elif not name.lower().endswith(".txt"):
                faults.append(error)
    if undecodable and not usable:  # or the folder's images would be read without their captions
        raise undecodable[0]
    faults += undecodable
    if by_split := [name for name in usable if split_in(name)]:
        for name in names:
            # A faulty val.csv beside a good train.csv is reported, and not ignored.
            if split_in(name) == "val" and not name.lower().endswith(".txt") and "val" not in map(split_in, by_split):
                open_captions(folder / name, options)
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
