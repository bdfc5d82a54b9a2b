"""Lists of captions that have no header: an image and its text on each line."""

import re
from collections.abc import Callable
from itertools import chain, dropwhile, islice
from pathlib import Path

from samestep.readers.image_text.options import SourceOptions
from samestep.readers.image_text.schema.columns import expected_names
from samestep.readers.image_text.schema.image_search import ImageSearch
from samestep.readers.images.files import is_image_name
from samestep.readers.splits.names import split_name
from samestep.readers.tables.delimited import split_rows
from samestep.readers.tables.table import Cells, NumberedRows, OpenTable, open_table, plain_name
from samestep.readers.tables.workbooks import is_workbook
from samestep.utils.errors import BadExample, UserError
from samestep.utils.text.decoding import read_lines

_PROBES = 50
_NAME_AND_REST = re.compile(r"\s*([^\s,;|]+)\s*[\s,;|]\s*(.*)")
_SEPARATOR = re.compile(r"[\s,;|]")
_CLASS_ID = re.compile(r"\d+|n\d{8}")  # or WordNet's
_LETTER = re.compile(r"[^\W\d_]")


def may_lack_header(table: OpenTable, options: SourceOptions) -> bool:
    expected = {plain_name(name) for name in expected_names(options) if not name.isdecimal()}
    is_unnamed = any(map(is_image_name, table.columns)) or expected.isdisjoint(map(plain_name, table.columns))
    return bool(table.delimiter) and is_unnamed


def without_header(path: Path, first_row: list[str], options: SourceOptions, search: ImageSearch) -> OpenTable | None:
    """None unless the first row names an image. Columns get the usual names, unless options give their numbers."""

    def names_image(cell: str) -> bool:
        return is_image_name(cell) or search.has(cell)

    def is_title(row: tuple[int, Cells | BadExample]) -> bool:
        filled = list(filter(None, row[1].values())) if isinstance(row[1], dict) else []
        return len(filled) == 1 and not names_image(_SEPARATOR.split(filled[0])[0])

    words = _SEPARATOR.split(first_row[0])[:1] if first_row else []
    if not any(map(names_image, [*first_row, *words])):
        return None
    table = open_table(path, header=False, encoding=options.encoding)
    table.rows = dropwhile(is_title, table.rows)
    start = list(islice(table.rows, _PROBES))
    table.rows = chain(start, table.rows)
    rows = [cells for _, cells in start if isinstance(cells, dict)]
    values = {name: filled for name in table.columns if (filled := [cells[name] for cells in rows if cells[name]])}
    images = [name for name, cells in values.items() if _most(names_image, cells)]
    has_loose_commas = table.delimiter == "," and len(values) > 2 and images == ["1"] and bool(table.short_rows)
    if not is_workbook(path) and (has_loose_commas or not images):
        return _names_and_texts(path, options, names_image)
    if not images:
        return None
    # A row's number may be an image's name by chance.
    named = [name for name in images if _most(is_image_name, values[name])]
    return _with_roles(path, table, (named or images)[0], values, options)


def _most(test: Callable[[str], object], cells: list[str]) -> bool:
    return sum(bool(test(cell)) for cell in cells) > len(cells) / 2


def _with_roles(
    path: Path, table: OpenTable, image: str, values: dict[str, list[str]], options: SourceOptions
) -> OpenTable | None:
    roles = {} if options.image_column in table.columns else {image: "file_name"}
    others = [name for name in values if name not in (image, options.image_column)]
    if split := next((name for name in others if all(map(split_name, values[name]))), None):
        roles[split] = "split"
        others.remove(split)
    if not others:
        return None
    if options.text_column not in table.columns:
        worded = [name for name in others if _most(_LETTER.search, values[name]) and "://" not in values[name][0]]
        if len(texts := worded or others) > 1:
            header = table.delimiter.join(roles.get(name) or f"NAME{name}" for name in table.columns)
            raise UserError(
                f"{path} has no header, and any of its columns {', '.join(texts)} may hold the text. Choose one by "
                f"its number, as in --text_column {texts[-1]}, or add a first line such as {header!r}."
            )
        roles[texts[0]] = _text_name(values[texts[0]], options)
    names = [roles.get(name, name) for name in table.columns]
    rows = (
        (number, dict(zip(names, cells.values(), strict=True)) if isinstance(cells, dict) else cells)
        for number, cells in table.rows
    )
    return OpenTable(names, rows, table.delimiter, warnings=table.warnings)


def _text_name(cells: list[str], options: SourceOptions) -> str:
    is_class = options.class_template != SourceOptions.class_template or _most(_CLASS_ID.fullmatch, cells)
    return "label" if is_class else "text"


def _names_and_texts(path: Path, options: SourceOptions, names_image: Callable[[str], bool]) -> OpenTable | None:
    """An image's name, a space or a comma, and the rest of the line."""
    lines = list(islice(filter(str.strip, read_lines(path, options.encoding)), _PROBES))
    matches = [match for match in map(_NAME_AND_REST.fullmatch, lines) if match and names_image(match[1])]
    texts = [match[2] for match in matches]
    if len(matches) <= len(lines) / 2 or not _most(lambda text: _LETTER.search(text) or text.isdecimal(), texts):
        return None
    name = _text_name(texts, options)

    def rows() -> NumberedRows:
        for number, line in enumerate(read_lines(path, options.encoding), 1):
            if match := _NAME_AND_REST.fullmatch(line):
                _, cells = next(split_rows([match[2]], ","), (0, None))
                yield number, {"file_name": match[1], name: cells[0] if cells and len(cells) == 1 else match[2]}
            elif line.strip():
                yield number, BadExample(str(path), "is not an image's name and a text, as the other lines are", number)

    return OpenTable(["file_name", name], rows())
