"""Compressed files, unpacked as they are read. The name says how: `train.csv.gz`, or a `.zip` of one file."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from samestep.utils.errors import Truncated, UserError

COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
_ALWAYS_ALLOWED, _MOST_GROWTH = 1 << 26, 200  # bytes, and times the packed size. Real tables grow 3 to 30 times
# zipfile raises RuntimeError for a password, and for a method that it lacks.
_DAMAGE = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in COMPRESSION_SUFFIXES


def inner_suffix(path: Path) -> str:
    """In lower case: `.csv` for `a.csv`, for `a.csv.gz`, and for a zip archive that holds one CSV file."""
    if path.suffix.lower() == ".zip":
        try:
            with zipfile.ZipFile(path) as archive:
                names = _files_in(archive)
            return Path(names[0]).suffix.lower() if len(names) == 1 else ".zip"
        except _DAMAGE:
            pass  # Reading it says what is wrong.
    return (is_compressed(path) and Path(path.stem).suffix.lower()) or path.suffix.lower()


def without_packed_copies(names: Sequence[str]) -> list[str]:
    """An archive that lies beside what was unpacked from it is the same data again."""
    if not any(name.lower().endswith(COMPRESSION_SUFFIXES) for name in names):
        return list(names)
    plain = {
        spelling
        for name in names
        if not name.lower().endswith(COMPRESSION_SUFFIXES)
        for spelling in (name, name.rpartition(".")[0])
    }
    return [
        name for name in names if not (name.lower().endswith(COMPRESSION_SUFFIXES) and name.rpartition(".")[0] in plain)
    ]


def check_growth(path: Path, unpacked: int) -> None:
    if unpacked > _ALWAYS_ALLOWED and unpacked > _MOST_GROWTH * path.stat().st_size:
        raise UserError(
            f"{path} unpacks to over the limit of {_MOST_GROWTH} times its size. "
            "If that is as it should be, save the table as a plain file."
        )


@contextmanager
def open_unpacked(path: Path) -> Iterator["io.BufferedReader[Any]"]:
    """Damage is no bad example, since nobody knows how many rows it cost."""
    with path.open("rb") as file:
        if not is_compressed(path):
            yield file
            return
        try:
            with _unpacker(path, file) as unpacker, io.BufferedReader(_Limited(path, unpacker), 1 << 16) as limited:
                yield limited
        except _DAMAGE as error:
            raise Truncated(f"{path} is cut off or damaged ({error}). Copy or download it again.") from None


def _unpacker(path: Path, file: io.BufferedReader) -> Any:
    suffix = path.suffix.lower()
    if suffix == ".zst":
        import pyarrow as pa

        return pa.CompressedInputStream(file, "zstd")
    if suffix == ".zip":
        archive = zipfile.ZipFile(file)
        if len(names := _files_in(archive)) != 1:
            raise UserError(f"{path} is an archive of {len(names):,} files. Unpack it, and name the folder.")
        check_growth(path, archive.getinfo(names[0]).file_size)
        return archive.open(names[0])
    if suffix == ".gz":
        return gzip.open(file)
    return bz2.open(file) if suffix == ".bz2" else lzma.open(file)


def _files_in(archive: zipfile.ZipFile) -> list[str]:
    """Without what macOS adds."""
    return [name for name in archive.namelist() if not name.endswith("/") and not Path(name).name.startswith(".")]


class _Limited(io.RawIOBase):
    def __init__(self, path: Path, unpacker: Any) -> None:
        self._path, self._unpacker, self._count = path, unpacker, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._unpacker.read(len(buffer))
        buffer[: len(data)] = data
        self._count += len(data)
        check_growth(self._path, self._count)
        return len(data)
