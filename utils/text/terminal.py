"""Printing. Cells and file names may hold control characters, which a terminal would obey."""

import re
import sys
from collections.abc import Sequence
from typing import TextIO

# All control characters but the tab and the line feed, and those that turn the direction of what follows.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def harmless(text: str, stream: TextIO | None = None) -> str:
    """With escapes such as `\\x1b` for control characters, and for those that the stream's encoding lacks."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    escaped = _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def one_line(value: object) -> str:
    """For a cell of tab-separated output."""
    return " ".join(str(value).replace("\t", " ").splitlines())


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """A table, with its columns padded to one width each."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def say(*parts: object, sep: str = " ", end: str = "\n", file: TextIO | None = None, flush: bool = False) -> None:
    """Stands in for `print` everywhere. JSON passes unchanged, as it has its own escapes."""
    stream = file or sys.stdout
    print(harmless(sep.join(map(str, parts)), stream), end=end, file=stream, flush=flush)
