"""Small questions about the files of a folder with one annotation file for each image."""

from collections.abc import Iterable
from pathlib import Path

import xxhash

from samestep.readers.io.cache import file_stamp
from samestep.readers.splits.names import split_name

_PROBES = 100


def probes(names: list[str]) -> list[str]:
    """A few from all over, since the first may all be images without objects."""
    return names[:: max(1, len(names) // _PROBES)]


def without_suffix(name: str) -> str:
    return name.rpartition(".")[0] or name


def folder_split(name: str) -> str | None:
    """The split that one of a file's folders names. Darknet's are called obj_train_data and the like."""
    folders = (folder.removeprefix("obj_") for folder in name.split("/")[:-1])
    return next(filter(None, map(split_name, folders)), None)


def stamp_of_files(folder: Path, names: Iterable[str]) -> str:
    digest = xxhash.xxh3_128()
    for name in names:
        digest.update(file_stamp(f"{folder}/{name}").encode(errors="backslashreplace"))
    return digest.hexdigest()
