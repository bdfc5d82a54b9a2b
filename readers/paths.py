"""Paths as people write them in tables and on the command line."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from samestep.utils.errors import UserError

MAX_EXPANSION = 1_000_000
_BRACES = re.compile(r"\{(?:(\d{1,12})\.\.(\d{1,12})|([^{}]*,[^{}]*))\}")


def is_hidden(name: str) -> bool:
    """Also macOS's `._photo.jpg` and Synology's thumbnails, which look like images and are not."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def list_folder(folder: Path) -> tuple[list[str], list[str]]:
    """The sorted names of a folder's visible files and subfolders."""
    try:
        with os.scandir(folder) as scan:
            entries = sorted((entry.name, entry.is_dir()) for entry in scan if not is_hidden(entry.name))
    except OSError as error:
        raise UserError(f"{folder} cannot be read: {error.strerror}.") from None
    return [name for name, is_dir in entries if not is_dir], [name for name, is_dir in entries if is_dir]


def walk(folder: Path, _above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Each visible file under `folder`, relative to it. Links are followed, but not round in a circle."""
    if (real := folder.resolve()) not in _above:
        files, folders = list_folder(folder)
        yield from files
        for name in folders:
            yield from (f"{name}/{rest}" for rest in walk(folder / name, (*_above, real)))


def join_path(folder: str, cell: str) -> str:
    """`resolve_path` for millions of rows: strings only, and the disk is asked only about doubtful names."""
    cell = cell.strip().replace("\\", "/").removeprefix("file://")
    if cell.startswith("~/"):
        return f"{Path.home()}{cell[1:]}"
    path = cell if cell.startswith("/") or cell[1:3] == ":/" else f"{folder}/{cell}"
    if cell.isascii():
        return path
    # macOS and the tools that copy from it spell accents differently from most tables.
    spellings = (path, *(path.removesuffix(cell) + unicodedata.normalize(form, cell) for form in ("NFC", "NFD")))
    return next(filter(os.path.exists, spellings), path)


def resolve_path(folder: Path, cell: str) -> Path:
    """The file that a table in `folder` means by `cell`: absolute or relative, with either slash."""
    return Path(join_path(str(folder), cell))


def expand_braces(pattern: str) -> list[str]:
    """`a-{08..10}.tar` and `{a,b}.tar`, as a shell expands them."""
    names, start = [""], 0
    for match in _BRACES.finditer(pattern):
        first, last, words = match.groups()
        count = words.count(",") + 1 if words else int(last) - int(first) + 1
        if not 0 < count * len(names) <= MAX_EXPANSION:
            raise UserError(f"{pattern} must name from 1 to {MAX_EXPANSION:,} files. Check its range.")
        choices = words.split(",") if words else [str(int(first) + step).zfill(len(first)) for step in range(count)]
        names = [name + pattern[start : match.start()] + choice for name in names for choice in choices]
        start = match.end()
    return [name + pattern[start:] for name in names]
