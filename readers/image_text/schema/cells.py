"""One cell to its texts, or to its image. Each function raises ValueError with the reason for skipped.csv."""

import ast
import base64
import json
import math
import os
import re
import warnings
from typing import Any

from samestep.readers.image_text.schema.image_search import ImageSearch
from samestep.readers.images.files import ImageRef, is_image_name
from samestep.readers.io.paths import join_path, printable

MAX_TEXT = 100_000  # characters
_STRING = r"""(?:"(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+')"""
# As json.dumps, pandas (single quotes) and NumPy (no commas) write a list into a CSV cell.
_WRITTEN_LIST = re.compile(rf"\[\s*+(?:{_STRING}\s*+,?\s*+)*+\]", re.DOTALL)
_CAMERA_NAME = re.compile(r"_?(img|dsc[fn]?|pxl|dji|gopr|pic|pict|image|photo|p)[-_ ]?\d{3,}[\d_-]*", re.IGNORECASE)
_URL = re.compile(r"(?!file:)[a-z][a-z0-9+.-]{1,20}://|pipe:", re.IGNORECASE)


def texts_in(cell: Any) -> list[str]:
    """The texts of a cell that holds one or a list of them. Empty ones are kept, as ""."""
    if isinstance(cell, str):
        cell = cell.strip()
        if not (cell.startswith("[") and len(cell) < 10 * MAX_TEXT and _WRITTEN_LIST.fullmatch(cell)):
            return [text_in(cell)]
        cell = [_unquote(literal) for literal in re.findall(_STRING, cell, re.DOTALL)]
    return ([text_in(item) for item in cell] or [""]) if isinstance(cell, list) else [text_in(cell)]


def text_in(cell: Any) -> str:
    if isinstance(cell, dict):
        cell = next((cell[key] for key in ("raw", "caption", "text", "answer") if key in cell), cell)
    if isinstance(cell, bytes):
        cell = cell.decode(errors="replace")
    if isinstance(cell, str):
        if len(cell) > MAX_TEXT:
            raise ValueError(f"its text is over the limit of {MAX_TEXT:,} characters")
        return printable(cell.replace("\0", "").replace("\r\n", "\n").strip())
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, dict | list):
        raise ValueError(f"its text is {'an object' if isinstance(cell, dict) else 'a list'}, not a string")
    return json.dumps(cell) if isinstance(cell, bool) else str(cell)


def _unquote(literal: str) -> str:
    if "\\" not in literal:
        return literal[1:-1]
    try:
        with warnings.catch_warnings(action="ignore"):
            return str(json.loads(literal) if literal.startswith('"') else ast.literal_eval(literal))
    except (ValueError, SyntaxError):
        return literal[1:-1]


def image_cells(cell: Any) -> list[Any]:
    """One for each image of a cell that holds any number of them."""
    if isinstance(cell, str):
        return list(filter(None, texts_in(cell))) if cell.lstrip().startswith("[") else [cell] if cell.strip() else []
    if isinstance(cell, list):
        return cell
    is_empty = isinstance(cell, dict) and not any(cell.values())
    return [] if cell is None or is_empty or (isinstance(cell, float) and math.isnan(cell)) else [cell]


def is_file_name(text: str, image: str) -> bool:
    """Whether a caption is only what a camera or an upload form called the file. `cat` for cat.jpg is a caption."""
    file = image.replace("\\", "/").rpartition("/")[2].lower()
    if is_image_name(text):
        return " " not in text or text.lower() == file
    return _CAMERA_NAME.fullmatch(text) is not None and (text.lower() == file.rpartition(".")[0] or "_" in text)


def image_in(cell: Any, folder: str | None, name: str, search: ImageSearch | None = None) -> ImageRef:
    """`folder` is where relative paths start; with None, no path is followed. `name` is for a nameless image.

    `search` is asked for an image that is not where the cell says.
    """
    if isinstance(cell, list):
        if len(cell) > 1:
            raise ValueError(f"it has {len(cell)} images, and an example takes one")
        cell = cell[0] if cell else None
    if isinstance(cell, dict):
        path = cell.get("path")
        name = printable(path) if path and isinstance(path, str) else name
        cell = cell.get("bytes") or path
    if isinstance(cell, ImageRef):
        return cell if cell.name else ImageRef(name, cell.path, cell.offset, cell.size)
    if isinstance(cell, bytes):
        return ImageRef(name, "", data=cell)
    if search and isinstance(cell, int | float) and math.isfinite(cell):
        cell = str(cell)
    if not isinstance(cell, str) or not (cell := cell.strip()):
        raise ValueError("it names no image")
    if ":" in cell:
        if cell.startswith("data:") and ";base64," in cell[:100]:
            return ImageRef(name, "", data=base64.b64decode(cell.partition(",")[2]))
        if _URL.match(cell):
            if search and (found := search.find(cell)):
                return found
            raise ValueError(f"{cell[:200]} is a URL, and none is fetched; download the images, as img2dataset does")
    if folder is None or len(cell) > 4096:
        raise ValueError(f"{cell[:200]} is not an image that this source holds")
    image = ImageRef(printable(cell), join_path(folder, cell))
    return (search.find(cell) or image) if search and not os.path.isfile(image.path) else image  # noqa: PTH113
