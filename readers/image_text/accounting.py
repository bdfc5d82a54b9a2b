"""The one account of the files and columns that the reader was given and did not use."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow.compute as pc

from samestep.readers.image_text.arrow_cache import BAD, CachedRows, further_images, map_rows
from samestep.readers.image_text.class_names import is_names_file
from samestep.readers.image_text.detection.files import folder_split
from samestep.readers.image_text.detection.layouts import reads_boxes
from samestep.readers.image_text.formats.signatures import BINARY_FORMATS, READ_BY_VLM, format_of
from samestep.readers.image_text.options import SourceOptions
from samestep.readers.image_text.schema.image_search import is_derived
from samestep.readers.image_text.schema.rows import Part
from samestep.readers.images.files import is_image_name
from samestep.readers.io.leftovers import by_kind, is_paperwork
from samestep.readers.io.paths import walk
from samestep.readers.splits.names import split_in
from samestep.readers.tables.table import TABLE_ENDINGS, plain_name
from samestep.readers.tables.workbooks import OTHER_WORKBOOK_SUFFIXES
from samestep.utils.errors import UserError
from samestep.utils.text.compression import without_packed_copies

IGNORED = "A table is ignored:"
_FILES_IDENTIFIED = 20
_ANNOTATIONS = (
    *(*TABLE_ENDINGS, *OTHER_WORKBOOK_SUFFIXES, *BINARY_FORMATS, ".arrow", ".feather", ".geojson", ".xml", ".xmp"),
    *(".txt", ".text", ".caption", ".captions", ".cap", ".tags", ".token", ".lst", ".ann", ".cls", ".yaml", ".yml"),
)
# Columns that only number, measure or credit a row.
_BOOKKEEPING = re.compile(
    r"|(image|img|sent|question|sample|row|caption)?(ids?|idx|index)|key|uid|uuid|column1|unnamed0|tokens|status"
    r"|(original)?(width|height)|(coco|flickr)?url|licen[cs]e|datecaptured|sha256|md5|errormessage"
)


def annotation_files(folder: Path, names: Iterable[str]) -> list[str]:
    """Those that may say something about the images."""
    likely = (name for name in names if name.lower().endswith(_ANNOTATIONS) and not is_paperwork(name))
    return [name for name in likely if not is_names_file(folder / name)]


def refusing_guesses(path: Path, parts: list[Part], options: SourceOptions) -> list[Part]:
    """A folder's parts. The names of its subfolders are the texts only if nothing else in it may be."""
    if options.folder_classes or not any(part.is_guessed for part in parts):
        return parts
    read = {Path(part.name) for part in parts if not part.is_guessed}
    unread = [
        name for name in annotation_files(path, walk(path)) if read.isdisjoint([path / name, *(path / name).parents])
    ]
    if not unread:
        return parts
    faults = (part.warning.removeprefix(f"{IGNORED} ") for part in parts if part.warning.startswith(IGNORED))
    refusal = (
        f"{path} has files that may hold its annotations, and are not read: "
        f"{_with_format(path, unread, options)}. "
        f"{next(faults, 'For captions, add a metadata.csv with the columns file_name and text.')} "
        "If the names of the subfolders are the texts, add --folder_classes."
    )
    return [replace(part, refusal=refusal) if part.is_guessed else part for part in parts]


def nothing_to_read(folder: Path, below: list[str], options: SourceOptions, faults: list[UserError]) -> UserError:
    images = sum(map(is_image_name, below))
    others = annotation_files(folder, below) or [
        name for name in below if not (is_image_name(name) or is_paperwork(name))
    ]
    if faults and not any(format_of(folder / name) for name in others[:_FILES_IDENTIFIED]):
        return faults[0]
    unread = f" These files are not read: {_with_format(folder, others, options)}." if others else ""
    if not images:
        return UserError(f"{folder} holds no images, tables or shards.{unread or ' Check the path.'}")
    return UserError(
        f"{folder} has {images:,} images but no captions.{unread} Add a metadata.csv with the columns file_name and "
        "text, or a .txt file beside each image, or put each class in a subfolder."
    )


def _with_format(folder: Path, names: Sequence[str], options: SourceOptions) -> str:
    """For a refusal: these files, with their format where it is known."""
    kind = next(
        filter(None, (format_of(folder / name) for name in names[:: max(1, len(names) // _FILES_IDENTIFIED)])), None
    )
    is_for_vlm = kind in READ_BY_VLM and not reads_boxes(options)
    return by_kind(names) + (f" ({kind}{', whose boxes `train vlm` reads' * is_for_vlm})" if kind else "")


@dataclass
class Account:
    """Sources may share a folder, so it is settled when all of them are read."""

    _folders: dict[Path, set[str]] = field(default_factory=dict)  # each with its splits that were not asked for
    _parts: list[Part] = field(default_factory=list)
    _cached: list[CachedRows] = field(default_factory=list)

    def add(self, source: str, parts: list[Part], cached: list[CachedRows], set_aside: set[str]) -> None:
        self._parts += parts
        self._cached += cached
        if (folder := Path(source).expanduser()).is_dir():
            self._folders[folder] = self._folders.get(folder, set_aside) & set_aside

    def unused_columns(self) -> list[str]:
        names = dict.fromkeys(name for each in self._cached for name in each.notes.unused_columns)
        return [name for name in names if not _BOOKKEEPING.fullmatch(plain_name(name))]

    def unused_files(self) -> Iterator[tuple[Path, list[str], bool]]:
        """Each folder that has some, their names, and whether they look like a data set's images and annotations."""
        used = self._used() if self._folders else set()
        # The image of a row that is left out is among them, and skipped.csv has it already.
        bad = sum(pc.sum(pc.equal(map_rows([each.path])["kind"], BAD)).as_py() or 0 for each in self._cached)
        for folder, set_aside in self._folders.items():
            root = os.path.abspath(folder)  # noqa: PTH100
            left = [name for name in without_packed_copies(list(walk(folder))) if hash(f"{root}/{name}") not in used]
            left = [name for name in left if not is_paperwork(name) and not is_names_file(folder / name)]
            left = [name for name in left if (folder_split(name) or split_in(name)) not in set_aside]
            images = list(filter(is_image_name, left))
            if len(images) <= bad or set_aside:
                left, images = [name for name in left if not is_image_name(name)], []
            photos = [name for name in images if not is_derived(name) and folder_split(name) != "test"]
            if left:
                yield folder, left, bool(photos and annotation_files(folder, left))

    def _used(self) -> set[int]:
        """Hashes of paths, which take a fraction of their memory."""
        used = _hashes(part.name for part in self._parts)
        for each in self._cached:
            table = map_rows([each.path])
            more = (image.path for cell in table["more_images"].unique() for image in further_images(cell.as_py()))
            used |= _hashes([*each.notes.files, *more])
            used |= _hashes(os.fsdecode(path.as_py()) for name in ("path", "file") for path in table[name].unique())
        return used


def _hashes(paths: Iterable[str]) -> set[int]:
    return {hash(os.path.abspath(path)) for path in paths}  # noqa: PTH100
