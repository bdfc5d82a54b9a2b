"""The one cache, for rows, image checks, recordings, meshes, embeddings and the demos' data.

An entry is a folder of files. It is used only if the same code and libraries made it from the same key and every byte
is as it was written, so the cache changes how long a run takes and never its result.
"""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import metadata
from multiprocessing.util import Finalize  # unlike atexit, it also runs in a process that torch.multiprocessing began
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from samestep.readers.paths import CACHE_SUFFIX, walk
from samestep.utils.errors import UserError
from samestep.utils.files import checksum, read_json

_CHECKSUMS = ".checksums.json"  # written last, so it marks a complete entry
_LIBRARIES = "numpy pillow pillow-heif pyarrow scipy trimesh edfio matplotlib torch torchvision transformers timm"


def cache_root() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("SAMESTEP_CACHE") or home / "samestep").expanduser().absolute()


def cached(kind: str, key: object, make: Callable[[Path], bool | None]) -> Path:
    """The folder that `make` filled for `key`, whose `repr` must say all that the files depend on.

    If `make` returns False, its files serve this process only. Where the cache cannot be written, all entries do.
    """
    try:
        return _entry(cache_root(), kind, key, make)
    except OSError as error:
        fix = "set SAMESTEP_CACHE to a writable folder with free space."
        try:
            folder = _entry(_temporary_root(), kind, key, make)
        except OSError as again:
            raise UserError(f"Preparing the {kind} failed: {again}. If that is the cache, {fix}") from None
        _warn_once(f"The cache {cache_root()} cannot be written ({error.strerror}). To keep its work, {fix}")
        return folder


def file_stamp(path: str | Path) -> str:
    """A file's part of a key. The change time catches a file that was replaced by a copy with its old date."""
    try:
        status = os.stat(path)  # noqa: PTH116 - a Path for each of millions of images triples the time
    except (OSError, ValueError):
        return f"{path} cannot be read"
    return f"{os.path.abspath(path)} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"  # noqa: PTH100


def chunks(hashes: NDArray[np.integer], size: int) -> list[NDArray[np.intp]]:
    """Positions in runs of at most `size`, an entry for each. The hashes decide the cuts, so an edit changes few."""
    runs = np.split(np.arange(len(hashes)), np.flatnonzero(hashes % size == 0))
    return [run[start : start + size] for run in runs for start in range(0, len(run), size)]


def _entry(root: Path, kind: str, key: object, make: Callable[[Path], bool | None]) -> Path:
    # The root is part of the key because an entry may hold the paths of its own files.
    name = xxhash.xxh3_128_hexdigest(ascii((_version(), root, key)).encode())
    copies = root / kind / f"{name}{CACHE_SUFFIX}"
    for listing in sorted(copies.glob(f"*/{_CHECKSUMS}")):
        with suppress(OSError, UserError):
            if read_json(listing) == _checksums(listing.parent):
                return listing.parent
            listing.unlink()
    # Each writer has a folder of its own, so that writers need no lock and no running job's files are replaced.
    folder = copies / os.urandom(4).hex()
    folder.mkdir(parents=True)
    try:
        if make(folder) is False:
            Finalize(None, _remove, (folder,), exitpriority=0)
        else:
            (folder / _CHECKSUMS).write_text(json.dumps(_checksums(folder)))
    except BaseException:
        _remove(folder)
        raise
    return folder


def _checksums(folder: Path) -> dict[str, object]:
    return {"files": {name: checksum(folder / name) for name in walk(folder)}}


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        folder.parent.rmdir()


@cache
def _version() -> str:
    """Other code may give other results, in a checkout as much as after an upgrade."""
    package = Path(__file__).parents[1]
    sources = sorted(path for name in ("readers", "tasks", "utils") for path in (package / name).rglob("*.py"))
    libraries = [each.version for name in _LIBRARIES.split() for each in metadata.distributions(name=name)]
    return xxhash.xxh3_128_hexdigest(f"{list(map(checksum, sources))} {libraries}".encode())


@cache
def _temporary_root() -> Path:
    folder = tempfile.mkdtemp(prefix="samestep-")
    Finalize(None, shutil.rmtree, (folder,), {"ignore_errors": True}, exitpriority=0)
    return Path(folder)


@cache
def _warn_once(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)
