"""Finds the file that an annotation means by an id, by a URL, or by a path from another machine."""

import filecmp
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from samestep.readers.images.files import ImageRef, is_image_name
from samestep.readers.io.paths import printable, walk
from samestep.readers.splits.names import split_name
from samestep.utils.errors import UserError

IMAGE_FOLDERS = ("images", "image", "imgs", "img", "photos", "data")
_DRAWN_ON = r"segmentation.*|.*visuali[sz](ations?|ed)|(.*[-_ ])?(previews?|overlays?|vi[sz]|drawn|plotted)"
_DERIVED = r"masks?|labels?|annotations?|annotated|gt|ground_?truth|depths?|thumb(nail)?s?"
_DRAWN_FOLDER, _DERIVED_FOLDER = (re.compile(each, re.IGNORECASE) for each in (_DRAWN_ON, f"{_DRAWN_ON}|{_DERIVED}"))
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio's
_MOST_FILES = 5_000_000


def is_drawn_on(name: str) -> bool:
    """Whether a file lies in a folder of pictures that show the answer, such as AnnotationsVisualization."""
    return any(map(_DRAWN_FOLDER.fullmatch, name.split("/")[:-1]))


def is_derived(name: str) -> bool:
    """The same, or in one of masks or thumbnails. Those words may also name classes, so this only breaks ties."""
    return any(map(_DERIVED_FOLDER.fullmatch, name.split("/")[:-1]))


def best_image(root: Path, names: Sequence[str], fit: Callable[[str], Any]) -> str:
    """The one that fits best. A tie between different files is a ValueError."""
    most = max(map(fit, names))
    first, *others = (name for name in names if fit(name) == most)
    for other in others:
        if not filecmp.cmp(root / first, root / other, shallow=False):
            raise ValueError(f"could mean {first} or {other}; remove one, or name the right folder with --image_root")
    return first


class ImageSearch:
    """Among the images under `root`, which are listed when the first is asked for."""

    def __init__(self, root: Path, split: str | None = None) -> None:
        self.root, self._split = root.absolute(), split
        self._claimed: dict[str, list[str]] = {}  # for each image that was found, the path that meant it

    def has(self, cell: object) -> bool:
        """A sentence is no id, so a table of texts lists no folder."""
        is_name = isinstance(cell, str | int) and (len(str(cell).split()) == 1 or is_image_name(str(cell)))
        return is_name and bool(self._candidates(_path_parts(str(cell))))

    def find(self, cell: str) -> ImageRef | None:
        parts = _path_parts(cell)
        if not (names := self._candidates(parts)):
            return None

        def fit(name: str) -> tuple[int, ...]:
            *folders, file = name.split("/")
            pairs = zip(reversed(folders), reversed(parts[:-1]), strict=False)
            shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
            is_exact = parts[-1] in (file, file.rpartition(".")[0])
            return shared, is_exact, not is_derived(name), bool(self._split) and _split_of(folders) == self._split

        try:
            name = best_image(self.root, names, fit)
        except ValueError as error:
            raise ValueError(f"{cell[:200]} {error}") from None
        if (earlier := self._claimed.setdefault(name, parts)) != parts and len(earlier) == len(parts) > 1:
            raise UserError(
                f"{'/'.join(earlier)} and {'/'.join(parts)} do not exist, and {self.root / name} could be either. "
                "Put the images where the annotations say, or correct those paths."
            )
        return ImageRef(printable(name), f"{self.root}/{name}")

    def _candidates(self, parts: list[str]) -> list[str]:
        file = parts[-1]
        names = self._named(file) or self._named(_UPLOAD_PREFIX.sub("", file))
        # val/1.jpg is never train/1.jpg.
        split = _split_of(parts[:-1]) or (self._split if self._split != "val" or len(names) > 1 else None)
        return [name for name in names if not split or _split_of(name.split("/")[:-1]) in (None, split)]

    def _named(self, file: str) -> list[str]:
        if not is_image_name(file):
            return self._by_stem.get(_key(file), [])
        stem, _, suffix = file.rpartition(".")
        return [name for name in self._by_stem.get(_key(stem), []) if name.lower().endswith(f".{suffix.lower()}")]

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        with suppress(UserError):  # a folder that cannot be read
            for name in filter(is_image_name, islice(walk(self.root), _MOST_FILES)):
                found.setdefault(_key(name.rpartition("/")[2].rpartition(".")[0]), []).append(name)
        return found


def _path_parts(cell: str) -> list[str]:
    cell = cell.strip().replace("\\", "/")
    if "?d=" in cell:  # Label Studio's address of a local file
        cell = unquote(cell.partition("?d=")[2])
    elif "://" in cell:
        cell = unquote(re.split("[?#]", cell)[0])
    return cell.split("/")


def _key(stem: str) -> str:
    """Spreadsheets drop an id's leading zeros, and pandas writes it as 12.0 beside empty cells."""
    if number := re.fullmatch(r"(\d+)(?:\.0)?", stem):
        return number[1].lstrip("0") or "0"
    return unicodedata.normalize("NFC", stem).casefold()


def _split_of(folders: Iterable[str]) -> str | None:
    return next(filter(None, map(split_name, folders)), None)
