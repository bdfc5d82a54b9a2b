"""Text files in the encodings that editors and spreadsheets save."""

import codecs
from pathlib import Path

from samestep.utils.errors import UserError


def read_text(path: Path) -> str:
    """A small file's text with `\\n` line ends: UTF-8 with or without BOM, UTF-16, or Windows-1252."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")
