"""Paths as people write them in tables and on the command line."""

import glob
import os
import re
import unicodedata
from collections.abc import Iterator, Set
from functools import cache
from itertools import chain, islice, takewhile
from pathlib import Path

from braceexpand import braceexpand

from samestep.utils.errors import UserError
from samestep.utils.outputs import own_paths

MAX_EXPANSION = 1_000_000
CACHE_SUFFIX = ".samestep"  # of the cache's entries
_RANGE = re.compile(r"\{(-?\d{1,99})\.\.(-?\d{1,99})")


def is_hidden(name: str) -> bool:
    """Also macOS's `._photo.jpg` and Synology's thumbnails, which look like images and are not."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir") or name.endswith(CACHE_SUFFIX)


def list_folder(folder: Path, outputs: Set[Path] | None = None) -> tuple[list[str], list[str]]:
    """The sorted names of a folder's files and subfolders, without hidden ones and those that samestep wrote."""
    outputs = _outputs(folder) if outputs is None else outputs
    files, folders = _visible(folder)
    # A folder of nothing else, such as that of `samestep sample`, is read if it is the one that was named.
    if outputs and folder not in outputs:
        files = [name for name in files if folder / name not in outputs]
        folders = [name for name in folders if folder / name not in outputs]
    return files, [name for name in folders if folder / name not in _outputs(folder / name)]


def walk(folder: Path, _above: tuple[Path, ...] = (), _known: Set[Path] = frozenset()) -> Iterator[str]:
    """Each file that `list_folder` finds under `folder`, relative to it. Links are followed, but not in a circle."""
    if (real := folder.resolve()) not in _above:
        outputs = _known | own if (own := _outputs(folder)) else _known
        files, folders = list_folder(folder, outputs)
        yield from files
        for name in folders:
            yield from (f"{name}/{rest}" for rest in walk(folder / name, (*_above, real), outputs))


def matching(pattern: str) -> list[Path]:
    """What a glob pattern matches, sorted, without what samestep wrote in the folders that the pattern searches."""
    outputs = cache(_outputs)
    paths = map(Path, sorted(glob.glob(pattern, recursive=True)))  # noqa: PTH207
    named = Path(*takewhile(lambda part: not glob.has_magic(part), Path(pattern).parts))

    def is_output(path: Path) -> bool:
        searched = [each for each in path.parents if each.is_relative_to(named)]
        own = [outputs(each) for each in searched if each != named or named not in outputs(named)]
        return any(is_hidden(each.name) or any(each in paths for paths in own) for each in (path, *searched[:-1]))

    return [path for path in paths if not is_output(path)]


def _visible(folder: Path) -> tuple[list[str], list[str]]:
    try:
        with os.scandir(folder) as scan:
            entries = sorted((entry.name, entry.is_dir()) for entry in scan if not is_hidden(entry.name))
    except OSError as error:
        raise UserError(f"{folder} cannot be read: {error.strerror}.") from None
    return [name for name, is_dir in entries if not is_dir], [name for name, is_dir in entries if is_dir]


def _outputs(folder: Path) -> set[Path]:
    """What samestep wrote in `folder`, and the folders that hold nothing else, which may include `folder` itself."""
    own = own_paths(folder)
    for parent in sorted({path.parent for path in own}, reverse=True):
        if all(parent / name in own for name in chain(*_visible(parent))):
            own.add(parent)
    return own


def ends_a_line(path: Path) -> bool:
    """In any encoding, and with the Ctrl-Z that DOS tools add. An empty file does too."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 8))
        return file.read().rstrip(b"\0\x1a")[-1:] in (b"\n", b"\r", b"")


def printable(name: str | os.PathLike[str]) -> str:
    """File names and JSON may hold what UTF-8 cannot."""
    text = os.fspath(name)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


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
    return next(filter(os.path.exists, map(_encodable, spellings)), _encodable(path))


def _encodable(path: str) -> str:
    """In an ASCII locale, a file's name is most likely UTF-8."""
    try:
        os.fsencode(path)
    except UnicodeEncodeError:
        return os.fsdecode(path.encode(errors="surrogateescape"))
    return path


def resolve_path(folder: Path, cell: str) -> Path:
    """The file that a table in `folder` means by `cell`: absolute or relative, with either slash."""
    return Path(join_path(str(folder), cell))


def expand_braces(pattern: str) -> list[str]:
    """`a-{08..10}.tar` and `{a,b}.tar`, as a shell expands them."""
    # braceexpand lists each range in full before it gives the first name.
    has_long_range = any(abs(int(last) - int(first)) >= MAX_EXPANSION for first, last in _RANGE.findall(pattern))
    try:
        names = [] if has_long_range else list(islice(braceexpand(pattern, escape=False), MAX_EXPANSION + 1))
    except ValueError:  # A brace without its partner is part of the name.
        return [pattern]
    if not 0 < len(names) <= MAX_EXPANSION:
        raise UserError(f"{pattern} must name from 1 to {MAX_EXPANSION:,} files. Check its range.")
    return names
