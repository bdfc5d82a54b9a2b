"""The one cache, for rows, shard indices, downloads, image checks, recordings, meshes, embeddings and demo data.

An entry is a folder of files. It is used only if the same code and libraries made it from the same key and every byte
is as it was written, so the cache changes how long a run takes and never its result.
"""

import json
import os
import shutil
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import cache
from importlib import metadata
from multiprocessing.util import Finalize  # unlike atexit, it also runs in a process that torch.multiprocessing began
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from samestep.readers.io.paths import CACHE_SUFFIX, walk
from samestep.utils.errors import UserError
from samestep.utils.files import checksum, read_json
from samestep.utils.text.terminal import say

Make = Callable[[Path], bool | None]

_MOST_AHEAD = 1024  # entries, and so the most processes that can share one list of them
_QUIET_SECONDS = 60
_CHECKSUMS = ".checksums.json"  # written last, so it marks a complete entry
_LIBRARIES = (
    "numpy pillow pillow-heif pyarrow openpyxl scipy trimesh edfio mne matplotlib torch torchvision transformers timm"
)


def cache_root() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("SAMESTEP_CACHE") or home / "samestep").expanduser().absolute()


def cached(kind: str, key: object, make: Make) -> Path:
    """The folder that `make` filled for `key`, whose `repr` must say all that the files depend on.

    If `make` returns False, its files serve this process only. Where the cache cannot be written, all entries do.
    If another process is making the entry, this one waits for it.
    """
    return next(cached_each(kind, [(key, make)]))


def cached_each(kind: str, jobs: Iterable[tuple[object, Make]]) -> Iterator[Path]:
    """`cached` for each key, lazily. Processes that share a cache and ask for the same keys share the work.

    While another is making the entry that is due, this one makes a later entry instead of waiting.
    """
    remaining = iter(jobs)
    taken: deque[tuple[object, Make, Path | None]] = deque()  # early, with their folders if they were to be had
    while due := taken.popleft() if taken else next(((*job, None) for job in remaining), None):
        key, make, folder = due
        while not (folder := folder or _attempt(kind, key, make, wait=False)):
            later = next(remaining, None) if len(taken) < _MOST_AHEAD else None
            if later is None:
                folder = _attempt(kind, key, make, wait=True)
                continue
            try:
                taken.append((*later, _attempt(kind, *later, wait=False)))
            except UserError:  # It comes again in its turn, where every process meets it.
                taken.append((*later, None))
        yield folder


def _attempt(kind: str, key: object, make: Make, wait: bool) -> Path | None:
    try:
        return _entry(cache_root(), kind, key, make, wait)
    except OSError as error:
        fix = "set SAMESTEP_CACHE to a writable folder with free space."
        try:
            folder = _entry(_temporary_root(), kind, key, make, wait)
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


def is_cached(kind: str, key: object) -> bool:
    """For an estimate: the entry's files are not checked."""
    return any((cache_root() / kind / f"{_name(cache_root(), key)}{CACHE_SUFFIX}").glob(f"*/{_CHECKSUMS}"))


def free_bytes() -> int:
    """On the cache's disk."""
    return shutil.disk_usage(next(each for each in (cache_root(), *cache_root().parents) if each.exists())).free


def _name(root: Path, key: object) -> str:
    """The root is part of the key because an entry may hold the paths of its own files."""
    return xxhash.xxh3_128_hexdigest(ascii((_version(), root, key)).encode())


def _entry(root: Path, kind: str, key: object, make: Make, wait: bool) -> Path | None:
    """None if another process is making it and `wait` is not set."""
    name = _name(root, key)
    copies, lock = root / kind / f"{name}{CACHE_SUFFIX}", root / kind / f"{name}.lock{CACHE_SUFFIX}"
    if folder := _intact(copies):
        return folder
    with ExitStack() as stack:
        if not _try_lock(lock, 0, stack):
            if not wait:
                return None
            while not _try_lock(lock, _QUIET_SECONDS, stack):
                if os.environ.get("LOCAL_RANK", "0") == "0":
                    _warn_once(f"Waiting for another process, which is preparing the {kind} in {cache_root()}.")
            # If the other process kept its files to itself, all who waited make their own side by side.
            stack.close()
        return _intact(copies) or _fill(copies, make)


def _try_lock(path: Path, seconds: float, stack: ExitStack) -> bool:
    """False if another process holds the lock for so long. It is held until `stack` closes."""
    from filelock import FileLock, Timeout

    try:
        stack.enter_context(FileLock(path, timeout=seconds, poll_interval=0.02, fallback_to_soft=False))
    except OSError as error:  # A lock only saves work, so a file system that has none is no obstacle.
        return not isinstance(error, Timeout)
    stack.callback(_remove_lock, path)
    return True


def _remove_lock(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _intact(copies: Path) -> Path | None:
    for listing in sorted(copies.glob(f"*/{_CHECKSUMS}")):
        with suppress(OSError, UserError):
            if read_json(listing) == _checksums(listing.parent):
                return listing.parent
            listing.unlink()
    return None


def _fill(copies: Path, make: Make) -> Path:
    # Each writer has a folder of its own, so no running job's files are replaced, and a lock only saves work.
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
    package = Path(__file__).parents[2]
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
    say(f"warning: {message}", file=sys.stderr)
