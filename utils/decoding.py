"""Text files in the encodings that editors and spreadsheets save."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from samestep.utils.errors import BadExample, UserError

MAX_LINE = 1 << 24  # characters
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NOT_TEXT = {
    b"PK\x03\x04": "is a workbook or a zip archive, not text. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook, not text. Save it as CSV",
    b"\x1f\x8b": "is compressed. Unpack it with gunzip",
    b"version https://git-lfs": "is a Git LFS pointer, not the file itself. Run: git lfs pull",
}


def _stray_bytes(error: UnicodeError) -> tuple[str, int]:
    """Rows pasted from a Windows file into a UTF-8 one keep their accents."""
    assert isinstance(error, UnicodeDecodeError)
    stray = error.object[error.start : error.end]
    return stray.decode("cp1252", errors="replace") if error.encoding == "utf-8" else "\ufffd", error.end


codecs.register_error("samestep.stray", _stray_bytes)


def read_text(path: Path, encoding: str = "utf-8") -> str:
    """A small file's text with `\\n` line ends: UTF-8 with or without BOM, UTF-16, or Windows-1252."""
    try:
        return decode(path.read_bytes(), str(path))
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None


def decode(data: bytes, name: str, encoding: str = "utf-8") -> str:
    return _as_text(io.BytesIO(data), name).read().lstrip("\ufeff").rstrip("\x1a")


def read_lines(path: Path, encoding: str = "utf-8") -> Iterator[str]:
    """The lines of a file of any size, without their ends."""
    try:
        with path.open("rb") as file, _as_text(file, str(path)) as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE:
                    raise UserError(f"{path}, line {number} is over the limit of {MAX_LINE:,} characters. Remove it.")
                # Files joined with `cat` keep their byte-order marks, and DOS tools end a file with Ctrl-Z.
                yield line.lstrip("\ufeff").rstrip("\n\x1a")
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None


def _as_text(file: BinaryIO, name: str) -> io.TextIOWrapper:
    encoding = _encoding(file, name)
    file.seek(0)
    return io.TextIOWrapper(file, encoding, errors="samestep.stray")


def _encoding(file: BinaryIO, name: str) -> str:
    head = file.read(4096)
    for start, reason in _NOT_TEXT.items():
        if head.startswith(start):
            raise BadExample(name, f"{reason}.")
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 16, 4 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    if len(re.findall(rb"[\x00-\x08\x0e-\x19]", head.rstrip(b"\0"))) > max(8, len(head) // 20):
        raise BadExample(name, "is not a text file. Check the path, or save it as CSV.")

    file.seek(0)
    valid = invalid = in_runs = 0
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    while True:
        block = file.read(1 << 20)
        text = decoder.decode(block, final=not block)
        if not text.isascii():
            encodable = len(text.encode("utf-16-le", "ignore").decode("utf-16-le"))
            invalid += len(text) - encodable
            valid += encodable - len(text.encode("ascii", "ignore"))
            if encodable < len(text):
                in_runs += sum(map(len, re.findall(rb"[\x80-\xff]{4,}", block)))
        if not block:
            break
    if invalid == 0 or valid > 2 * invalid:
        return "utf-8"
    # Western languages have an accent here and there. Whole words of high bytes are Cyrillic, Greek or East Asian.
    if in_runs > max(8, invalid // 2):
        raise BadExample(name, "is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.")
    return "utf-8" if valid >= invalid else "cp1252"
