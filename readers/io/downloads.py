"""Copies in the cache, of remote files that have to be read from a disk."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from samestep.readers.io.cache import cached, cached_each
from samestep.readers.io.urls import REQUESTS, RemoteFile, find_files
from samestep.utils.cores import map_ahead
from samestep.utils.errors import UserError


def download_each(files: Sequence[RemoteFile]) -> Iterator[Path]:
    """A file is fetched again when its server says that it has changed, or does not say."""
    folders = cached_each("downloads", ((_key([file]), partial(_save, [file])) for file in files))
    return (folder / file.below for file, folder in zip(files, folders, strict=True))


def local_copy(pattern: str) -> Path:
    """The one file that a URL names, or else a folder of all that it names."""
    files = find_files(pattern)
    if len({file.below for file in files}) < len(files):
        raise UserError(f"{files[0]} and the others have names in common. Name the folder above them.")
    folder = cached("downloads", _key(files), partial(_save, files))
    return folder / files[0].below if files[0].url == pattern else folder


def _key(files: Sequence[RemoteFile]) -> object:
    return [(file.below, file.stamp or file.url) for file in files]


def _save(files: Sequence[RemoteFile], folder: Path) -> bool:
    list(map_ahead(lambda file: file.save(folder / file.below), files, REQUESTS if files[1:] else 0, REQUESTS))
    return all(file.stamp for file in files)
