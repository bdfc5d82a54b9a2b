"""Users' text files, in the encoding that `--encoding` names. None is guessed: a wrong guess garbles text in silence.

An `encoding` of None is for a file that `--encoding` does not apply to, which is always UTF-8.
"""

import codecs
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path

from samestep.utils.errors import BadExample, UserError
from samestep.utils.text.compression import open_unpacked

MAX_LINE = 1 << 24  # characters
_NOT_TEXT = {
    b"PK\x03\x04": "is a workbook or a zip archive, not text. Let its name end in .xlsx or .zip",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook, not text. Save it as .xlsx or CSV",
    b"\x1f\x8b": "is compressed. Let its name end in .gz, or unpack it with gunzip",
    b"version https://git-lfs": "is a Git LFS pointer, not the file itself. Run: git lfs pull",
}


class Undecodable(BadExample):
    """The file is text in another encoding, or no text."""


def read_text(path: Path, encoding: str | None = "utf-8") -> str:
    """A small file's text, with `\\n` line ends."""
    try:
        with open_unpacked(path) as file:
            return decode(file.read(), str(path), encoding)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None


def decode(data: bytes, name: str, encoding: str | None = "utf-8") -> str:
    return (
        "".join(_pieces(io.BufferedReader(io.BytesIO(data)), name, encoding, limit=-1)).lstrip("\ufeff").rstrip("\x1a")
    )


def read_lines(path: Path, encoding: str | None = "utf-8") -> Iterator[str]:
    """The lines of a file of any size, without their ends."""
    try:
        with open_unpacked(path) as file:
            for number, line in enumerate(_pieces(file, str(path), encoding, MAX_LINE + 1), 1):
                if len(line) > MAX_LINE:
                    raise UserError(f"{path}, line {number} is over the limit of {MAX_LINE:,} characters. Remove it.")
                # Files joined with `cat` keep their byte-order marks, and DOS tools end a file with Ctrl-Z.
                yield line.lstrip("\ufeff").rstrip("\n\x1a")
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None


def _pieces(file: io.BufferedReader, name: str, encoding: str | None, limit: int) -> Iterator[str]:
    """Lines with their ends, each cut at `limit` characters."""
    codec = encoding or "utf-8"
    head = file.peek(256)[:256]
    for start, reason in _NOT_TEXT.items():
        if head.startswith(start):
            raise BadExample(name, f"{reason}.")
    # These decode without an error: UTF-16 as letters between NULs, and UTF-8's byte-order mark in a code page.
    has_nuls = re.search("\0[^\0]\0", head.decode(codec, "replace"))
    if has_nuls or (head.startswith(codecs.BOM_UTF8) and not codecs.lookup(codec).name.startswith("utf-8")):
        raise _undecodable(name, 1, encoding)
    count = 0
    try:
        with io.TextIOWrapper(file, codec) as text:
            while line := text.readline(limit):
                count += 1
                yield line
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):  # It holds the block that follows the last whole line.
            before = error.object[: error.start].decode(error.encoding, "replace")
            count += len(re.findall("\r\n?|\n", before))
        raise _undecodable(name, count + 1, encoding) from None


def _undecodable(name: str, line: int, encoding: str | None) -> Undecodable:
    if encoding is None:
        return Undecodable(name, f"line {line} is not UTF-8 text. Save the file as UTF-8.")
    advice = "Name the file's encoding, most likely with --encoding cp1252 or --encoding utf-16, or save it as UTF-8."
    if codecs.lookup(encoding).name != "utf-8":
        advice = "Check --encoding, which applies to every table and text file of the data, or save them all as UTF-8."
    if codecs.lookup(encoding).name == "utf-16":
        advice += " UTF-16 without a byte-order mark needs --encoding utf-16-le or --encoding utf-16-be."
    return Undecodable(name, f"line {line} is not {encoding} text. {advice}")


def ascii_head(path: Path, size: int = 4096) -> str:
    """The ASCII characters at a file's start, whatever its encoding: enough to tell what kind of file it is."""
    if not path.is_file() or not os.access(path, os.R_OK):
        return ""
    with open_unpacked(path) as file:
        return file.read(size).replace(b"\0", b"").decode("ascii", "ignore")
