"""Writing files and folders so that a kill at any moment leaves the old one or the new one, intact."""

import ctypes
import hashlib
import json
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_WINDOWS = sys.platform == "win32"


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def read_json(path: Path) -> dict[str, Any]:
    """A JSON file's object, or an empty one if the file is missing or damaged."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError):
        return {}


def sync(path: Path) -> None:
    """Push a file, or a folder's list of names, to the disk."""
    # Windows opens no folder, and flushes only a file that is open for writing.
    if _WINDOWS and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if _WINDOWS else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """A hard link where the file system has them. A symbolic link stays one."""
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target, follow_symlinks=False)
    except (OSError, NotImplementedError):
        shutil.copy(source, target, follow_symlinks=False)


def sync_tree(folder: Path) -> None:
    for path in [*folder.rglob("*"), folder]:
        if not path.is_symlink():  # which may lead nowhere
            sync(path)


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yield a temporary name to write to. It becomes `path` if the block ends well. Safe with several writers."""
    temporary = path.with_name(f".{path.stem}.{uuid.uuid4().hex[:12]}.tmp{path.suffix}")
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_if_changed(path: Path, text: str) -> None:
    data = text.encode(errors="backslashreplace")
    if not path.exists() or path.read_bytes() != data:
        with replacing_file(path) as temporary:
            temporary.write_bytes(data)


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder to fill. It becomes `path` if the block ends well. For one writer at a time."""
    recover_folder(path)
    temporary, old = _spare_names(path)
    temporary.mkdir(parents=True)
    try:
        yield temporary
        sync_tree(temporary)
        if not path.exists():
            temporary.rename(path)
        elif not _exchange(temporary, path):
            path.rename(old)
            temporary.rename(path)
        sync(path.parent)
    finally:
        recover_folder(path)


def recover_folder(path: Path) -> None:
    """Clear up after a `replacing_folder` that was cut short."""
    temporary, old = _spare_names(path)
    if old.exists() and not path.exists():
        old.rename(path)
    for leftover in (temporary, old):
        shutil.rmtree(leftover, ignore_errors=True)


def _spare_names(path: Path) -> tuple[Path, Path]:
    return path.with_name(f".{path.name}.tmp"), path.with_name(f".{path.name}.old")


def _exchange(a: Path, b: Path) -> bool:
    """Swap two names in one step, where the system can. NFS and macOS cannot."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return rename is not None and rename(_AT_FDCWD, bytes(a), _AT_FDCWD, bytes(b), _RENAME_EXCHANGE) == 0
