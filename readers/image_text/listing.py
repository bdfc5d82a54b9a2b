"""The rows of a user's data with all of their columns, for the commands that write new columns beside them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from samestep.readers.image_text.formats.arrow_files import arrow_table, embedded_columns, schema_columns
from samestep.readers.image_text.formats.captions import column_of_images, image_search, locate_images, open_rows
from samestep.readers.image_text.formats.headerless import may_lack_header, without_header
from samestep.readers.image_text.options import GroupOptions, ImagePairOptions, SourceOptions
from samestep.readers.image_text.reader import load_splits
from samestep.readers.image_text.schema.cells import image_in, text_in, texts_in
from samestep.readers.image_text.schema.choosing import choose_columns
from samestep.readers.image_text.schema.columns import CAPTION_COLUMNS, IMAGE_COLUMNS, Columns, class_caption
from samestep.readers.image_text.sources import find_parts
from samestep.readers.images.files import ImageRef, find_images, is_image_name
from samestep.readers.io.paths import printable
from samestep.readers.splits.names import split_in, split_name
from samestep.readers.tables.table import Cells, OpenTable, find_column, is_table
from samestep.utils.errors import BadExample, UserError
from samestep.utils.text.decoding import Undecodable, read_lines


class Entry(NamedTuple):
    cells: Cells
    image: ImageRef | None
    texts: list[str]
    group: str = ""
    split: str | None = None
    file: str = ""
    row: int | None = None


@dataclass
class Listing:
    """One table, or what stands for one."""

    layout: str
    columns: Callable[[], list[str]]  # JSON may bring new ones on any row, so they are complete only after a reading
    entries: Callable[[], Iterator[Entry | BadExample]]
    image_column: str | None
    has_texts: bool
    schema: pa.Schema | None = None
    split_column: str | None = None


def list_rows(sources: Sequence[str], options: SourceOptions, images_suffice: bool) -> list[Listing]:
    """With `images_suffice`, a folder without a table gives all of its images, whatever else it has."""
    return [listing for source in sources for listing in _of_source(source, options, images_suffice)]


def joined(listings: Sequence[Listing], rows: Iterator[Cells]) -> OpenTable:
    """A table of `rows` with the listings' columns, and their types if they all have the same."""
    schema = listings[0].schema if all(each.schema == listings[0].schema for each in listings) else None
    names = list(dict.fromkeys(chain(*(each.columns() for each in listings))))
    return OpenTable(names, enumerate(rows, 1), schema=schema)


def _of_source(source: str, options: SourceOptions, images_suffice: bool) -> list[Listing]:
    path = Path(source).expanduser()
    if _is_table(path):
        return [_of_table(path, options, split_in(path.name))]
    if path.is_file() and path.suffix.lower() == ".txt":
        return [_of_lines(path, options.encoding)]
    try:
        parts = find_parts(source, options) if path.is_dir() else []
        if parts and all(_is_table(Path(part.name)) for part in parts):
            return [_of_table(Path(part.name), options, part.split) for part in parts]
    except Undecodable:
        raise
    except UserError:
        pass  # It may still be a folder of images.
    with suppress(UserError):
        if images_suffice and (path.is_dir() or is_image_name(source)):
            return [_of_images(source, find_images([path]))]
    return [_of_examples(source, options)]


def _is_table(path: Path) -> bool:
    return path.is_file() and (is_table(path) or path.suffix.lower() == ".arrow")


def _of_table(path: Path, options: SourceOptions, split: str | None) -> Listing:
    reopen = partial(arrow_table, [path]) if path.suffix.lower() == ".arrow" else partial(_open, path, options)
    table, file = reopen(), printable(path)
    if not options.image_column and table.schema is None:
        options = replace(options, image_column=column_of_images(table, image_search(path, options)))
    columns = _choose(file, table, options)
    folder, remark = path.parent, ""
    if columns.image and not (table.schema is not None and columns.image in embedded_columns(table.schema)):
        # Any text will do for finding where the images are.
        probe = Columns(file, columns.image, [columns.image])
        folder, _, remark = locate_images(path, table, probe, options)
        columns.search = probe.search
    group = options.group_column if isinstance(options, GroupOptions) else None
    group = group and find_column(table.columns, (), group, file=file, what="group", flag="group_column")
    names = table.columns

    def entry(number: int, cells: Cells) -> Entry:
        image = None
        with suppress(ValueError):  # the row may still have a text
            image = image_in(cells.get(columns.image or ""), str(folder), f"{file}#{number}", columns.search)
        marked = split_name(text_in(cells.get(columns.split or "")))
        return Entry(
            cells, image, _texts(cells, columns), text_in(cells.get(group or "")), marked or split, file, number
        )

    def entries() -> Iterator[Entry | BadExample]:
        opened = reopen()
        for number, cells in opened.rows:
            try:
                yield entry(number, cells) if isinstance(cells, dict) else cells
            except ValueError as error:
                yield BadExample(file, str(error), number)
        names[:] = opened.columns

    layout = f"{file}: {str(columns).partition('; ignored')[0]}{remark}"
    return Listing(layout, lambda: names, entries, columns.image, bool(columns.texts), table.schema, columns.split)


def _open(path: Path, options: SourceOptions) -> OpenTable:
    """With all of its own columns, and the usual names for those of a list that has no header."""
    table = open_rows(path, options)
    if may_lack_header(table, options):
        return without_header(path, table.columns, options, image_search(path, options)) or table
    return table


def _choose(file: str, table: OpenTable, options: SourceOptions) -> Columns:
    """As training would or, for a table of only images or only texts, that one column."""
    with suppress(UserError):
        if table.schema is None:
            return choose_columns(file, table.columns, options, has_answers=False)
        return schema_columns(file, table.schema, options)
    find = partial(find_column, table.columns, file=file, required=False)
    embedded = [] if table.schema is None else embedded_columns(table.schema)
    image = find([*IMAGE_COLUMNS, *embedded], options.image_column, what="image", flag="image_column")
    text = find((*CAPTION_COLUMNS, "query"), options.text_column, what="text", flag="text_column", required=not image)
    return Columns(file, image, [text] if text else [])


def _texts(cells: Cells, columns: Columns) -> list[str]:
    cell: Any = cells.get(columns.texts[0]) if columns.texts else None
    if isinstance(cell, int) and 0 <= cell < len(columns.classes):
        cell = columns.classes[cell]
    texts = [text for text in texts_in(cell) if text]
    return texts if columns.template is None else [class_caption(text, columns.template) for text in texts]


def _of_lines(path: Path, encoding: str) -> Listing:
    def entries() -> Iterator[Entry]:
        for number, line in enumerate(read_lines(path, encoding), 1):
            if text := line.strip():
                yield Entry({"text": text}, None, [text], file=printable(path), row=number)

    return Listing(f"{path}: a text on each line", lambda: ["text"], entries, None, True)


def _of_images(source: str, paths: list[Path]) -> Listing:
    def entries() -> Iterator[Entry]:
        return (Entry({"file_name": printable(path)}, ImageRef.of(path), [], file=printable(path)) for path in paths)

    return Listing(f"{source}: {len(paths):,} image files", lambda: ["file_name"], entries, "file_name", False)


def _of_examples(source: str, options: SourceOptions) -> Listing:
    """Shards, data sets on the Hub, and folders with captions in files or classes in subfolders."""
    settings = {name: value for name, value in asdict(options).items() if name in GroupOptions.__dataclass_fields__}
    settings |= {"hold_out_column": "ignore", "near_copies": "ignore"}  # nothing is held out
    splits = load_splits(ImagePairOptions(train_data=(source,), val_fraction=0, checkpoint_dir="-", **settings))
    names = ["file_name", "text", "split", *(["group"] if settings.get("group_column") else [])]

    def entries() -> Iterator[Entry | BadExample]:
        yield from splits.all_bad
        for split, examples in splits.as_read.items():
            for each in examples:
                cells = dict(zip(names, (each.image.name, each.text, split, each.group), strict=False))
                yield Entry(cells, each.image, [each.text], each.group, split, each.file, each.row)

    return Listing("; ".join(splits.notes), lambda: names, entries, "file_name", True, split_column="split")
