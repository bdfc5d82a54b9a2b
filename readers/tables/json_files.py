"""JSON and JSON Lines, with a limit on depth and errors that name the line."""

import json
import re
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

from samestep.utils.errors import BadExample, EmptyFile, UserError
from samestep.utils.text.compression import inner_suffix
from samestep.utils.text.decoding import ascii_head, read_lines, read_text

MAX_DEPTH = 64
MAX_JSON_BYTES = 1 << 31
_NOT_BRACKETS = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[^"\[\]{}]++', re.DOTALL)
_DECODER = json.JSONDecoder(strict=False)  # People paste real tabs into strings.


def parse_json(text: str, file: str, line: int | None = None) -> Any:
    # What reads the value later would run out of stack long before Python's parser does.
    if text.count("[") + text.count("{") > MAX_DEPTH:
        depths = accumulate(1 if bracket in "[{" else -1 for bracket in _NOT_BRACKETS.sub("", text))
        if any(depth > MAX_DEPTH for depth in depths):
            raise BadExample(file, f"is nested deeper than the limit of {MAX_DEPTH} levels", line)
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise BadExample(file, f"is not valid JSON ({cause})", line or error.lineno) from None
    except ValueError:
        raise BadExample(file, "holds a number with thousands of digits", line) from None


def read_json(path: Path, encoding: str | None = "utf-8") -> Any:
    if path.is_file() and path.stat().st_size > MAX_JSON_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_JSON_BYTES:,} bytes for JSON. Save it as JSON Lines.")
    if not (text := read_text(path, encoding)).strip():
        raise EmptyFile(f"{path} is empty. Check the path.")
    return parse_json(text, str(path))


def is_json_lines(path: Path) -> bool:
    """By content, since either kind is often saved under the other's suffix."""
    head = ascii_head(path, 1 << 20).lstrip()
    if inner_suffix(path) == ".json":
        return re.match(r"\{[^\r\n]*\}[ \t]*[\r\n]\s*\{", head) is not None
    return re.match(r"\[\s*[{\]]|\{[ \t]*[\r\n]", head) is None


def json_lines(path: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    """Each line's number with its value, or with a BadExample."""
    name = str(path)
    for number, line in enumerate(read_lines(path, encoding), 1):
        if (line := line.strip()) and not line.startswith(("#", "//", "```")):
            try:
                yield number, parse_json(line.removesuffix(","), name, number)
            except BadExample as bad:
                yield number, BadExample(name, bad.reason, number)
