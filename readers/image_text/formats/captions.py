"""Tables that name image files: CSV, TSV, JSON Lines, JSON, COCO captions, and Parquet without images inside."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from samestep.readers.image_text.formats.headerless import may_lack_header, without_header
from samestep.readers.image_text.options import SourceOptions
from samestep.readers.image_text.schema.cells import image_cells
from samestep.readers.image_text.schema.choosing import choose_columns
from samestep.readers.image_text.schema.columns import IMAGE_COLUMNS, Columns, expected_names
from samestep.readers.image_text.schema.image_search import IMAGE_FOLDERS, ImageSearch
from samestep.readers.image_text.schema.modalities import SAMPLE_ROWS, refuse_one_modality
from samestep.readers.image_text.schema.ratings import PreferenceData
from samestep.readers.image_text.schema.rows import Example, Notes, Part, Row
from samestep.readers.images.files import is_image_name
from samestep.readers.io.cache import file_stamp
from samestep.readers.io.paths import list_folder, printable
from samestep.readers.splits.names import split_in, split_name
from samestep.readers.tables.json_files import is_json_lines, read_json
from samestep.readers.tables.table import (
    Cells,
    NumberedRows,
    OpenTable,
    json_records,
    json_table,
    open_table,
    plain_name,
)
from samestep.readers.tables.truncation import refusing_truncation
from samestep.readers.tables.workbooks import is_workbook
from samestep.utils.errors import BadExample, UserError
from samestep.utils.text.compression import inner_suffix
from samestep.utils.text.decoding import read_lines

_PROBES, _MOST_PROBES = 50, 10_000
_FLICKR_TOKEN = re.compile(r"\s*([^\t,]+\.[\w.]+)#\d+\s(.*)")  # photo.jpg#0, a tab, and a caption that is never quoted
_ONE = ("1", "1.0")
_USUAL_IMAGE_NAMES = set(map(plain_name, IMAGE_COLUMNS))


def table_part(path: Path, options: SourceOptions, split_by_path: bool = False) -> Part:
    """With `split_by_path`, a row that names `train/1.jpg` is in the training split."""
    read = partial(_table_rows, path, options, split_by_path)
    return Part(str(path), read, split_in(path.name), f"{file_stamp(path)} {split_by_path}")


def open_rows(path: Path, options: SourceOptions) -> OpenTable:
    if inner_suffix(path) == ".json" and path.is_file() and not is_json_lines(path):
        return json_table(path, _records(path, read_json(path, options.encoding)))
    table = open_table(path, expected_names(options), encoding=options.encoding)
    return table if options.allow_truncated else refusing_truncation(path, table)


def open_captions(path: Path, options: SourceOptions, search: ImageSearch | None) -> tuple[OpenTable, Columns]:
    """With `search`, a table needs no header, and its image column may have any name."""
    table = open_rows(path, options)
    is_text = bool(table.delimiter) and not is_workbook(path)
    if is_text and _FLICKR_TOKEN.match(next(filter(None, read_lines(path, options.encoding)))):
        table = OpenTable(["file_name", "text"], _flickr_tokens(path, options.encoding))
    elif search and may_lack_header(table, options) and (bare := without_header(path, table.columns, options, search)):
        table = bare
    elif table.delimiter and not options.text_column:
        table = _with_one_hot_classes(table, options.image_column)
    first = list(islice(table.rows, SAMPLE_ROWS))
    table.rows = chain(first, table.rows)
    refuse = partial(refuse_one_modality, printable(path), [cells for _, cells in first], options)
    try:
        columns = _choose(printable(path), table, options, search)
    except PreferenceData:
        raise
    except UserError:
        refuse(None)
        raise
    refuse(columns)
    columns.delimited, columns.from_arrow = is_text and bool(table.delimiter), table.schema is not None
    return table, columns


def _choose(file: str, table: OpenTable, options: SourceOptions, search: ImageSearch | None) -> Columns:
    try:
        return choose_columns(file, table.columns, options)
    except UserError:
        if not search or options.image_column or not (image := column_of_images(table, search)):
            raise
        return choose_columns(file, table.columns, replace(options, image_column=image))


def column_of_images(table: OpenTable, search: ImageSearch) -> str | None:
    """In a table that has none under a usual name, the one whose first cells name the most images."""
    if not _USUAL_IMAGE_NAMES.isdisjoint(map(plain_name, table.columns)):
        return None
    first = list(islice(table.rows, _PROBES))
    table.rows = chain(first, table.rows)
    counts: dict[str, int] = {}
    for name in table.columns:
        cells = [each for _, row in first if isinstance(row, dict) for each in image_cells(row.get(name))[:1]]
        found = [cell for cell in cells if search.has(cell) or search.has(re.split("[,;|]", str(cell))[0])]
        # Class numbers repeat, and name the images 0.jpg and 1.jpg only by chance.
        is_repeated = all(str(cell).isdecimal() for cell in found) and len(set(found)) < min(len(found), 10)
        counts[name] = len(found) if len(found) > len(cells) / 2 and not is_repeated else 0
    best = [name for name, count in counts.items() if count and count == max(counts.values())]
    named = [name for name in best if re.search("image|img|photo|picture|file", name, re.IGNORECASE)]
    is_row_number = len(best) == 1 and plain_name(best[0]) in ("index", "column1", "unnamed0")
    return named[0] if named else best[0] if len(best) == 1 and not is_row_number else None


def _flickr_tokens(path: Path, encoding: str) -> NumberedRows:
    for number, line in enumerate(read_lines(path, encoding), 1):
        if match := _FLICKR_TOKEN.match(line):
            yield number, {"file_name": match[1], "text": match[2]}
        elif line.strip():
            yield number, BadExample(str(path), "does not start with IMAGE#NUMBER, as the first line does", number)


def _with_one_hot_classes(table: OpenTable, image_column: str | None) -> OpenTable:
    """Roboflow's _classes.csv: the image, and a column of 0 and 1 for each class. Other tables stay as they are."""
    first = list(islice(table.rows, _PROBES))
    table.rows = chain(first, table.rows)
    others = set(map(plain_name, (*IMAGE_COLUMNS, "split", image_column or "image")))
    classes = [name for name in table.columns if plain_name(name) not in others]
    values = {cells[name] for _, cells in first if isinstance(cells, dict) for name in classes}
    if len(classes) < 2 or not values or not values <= {"0", "0.0", *_ONE}:
        return table

    def with_class(cells: Cells | BadExample) -> Cells | BadExample:
        if isinstance(cells, dict):
            cells["class"] = [name for name in classes if cells[name] in _ONE]
        return cells

    columns = [*(name for name in table.columns if name not in classes), "class"]
    return OpenTable(columns, ((number, with_class(cells)) for number, cells in table.rows), warnings=table.warnings)


def _table_rows(path: Path, options: SourceOptions, split_by_path: bool, notes: Notes) -> Iterator[Row]:
    table, columns = open_captions(path, options, image_search(path, options))
    folder, notes.witness, remark = locate_images(path, table, columns, options)
    notes.warning = " ".join(table.warnings)
    if not notes.witness:
        notes.reusable = False
    for split, row in columns.read(table.rows, str(folder), notes, remark):
        if split_by_path and not columns.split and isinstance(row, Example):
            top, slash, _ = row.image.name.replace("\\", "/").removeprefix("./").partition("/")
            split = split_name(top) if slash else None
        yield split, row


def locate_images(path: Path, table: OpenTable, columns: Columns, options: SourceOptions) -> tuple[Path, str, str]:
    """The images' folder, one of them if they are where they were expected, and a remark if they are elsewhere.

    Where no single folder holds them, `columns` gets a search.
    """
    first = list(islice(table.rows, _PROBES))

    def named_in(folder: Path, numbered: list[Any]) -> list[str]:
        return [image.path for number, cells in numbered for image in columns.images_of(number, cells, str(folder))]

    def found_in(folder: Path) -> list[str]:
        return list(filter(os.path.isfile, named_in(folder, probes)))

    probes = first.copy()
    # Rows without an image say nothing of where the images are.
    while set(named_in(path.parent, probes)) == {""} and len(first) < _MOST_PROBES:
        first += (probes := list(islice(table.rows, _PROBES)))
    table.rows = chain(first, table.rows)
    folder = image_folder(path, options)
    if found := found_in(folder):
        return folder, found[0], ""
    nearby = None if options.image_root else likeliest_folder(nearby_folders(folder, path), folder, found_in)
    if nearby is None or (nearby.parent == folder and not _is_usual(nearby)):
        columns.search = image_search(path, options)
    if nearby:
        return nearby, "", f"; images in {nearby}"
    if found_in(folder):
        return folder, "", "; images found by their names"
    return folder, "", ""


def likeliest_folder(nearby: list[Path], folder: Path, found_in: Callable[[Path], list[str]]) -> Path | None:
    """None if none has the images, or if several of `folder`'s have, and their names do not say which is meant."""
    counts = {each: count for each in nearby if (count := len(found_in(each)))}
    best = max(counts, key=counts.__getitem__, default=None)
    is_unclear = best and best.parent == folder and not _is_usual(best) and len(counts) > 1
    return None if is_unclear else best


def _is_usual(folder: Path) -> bool:
    return folder.name.lower() in IMAGE_FOLDERS or bool(split_name(folder.name))


def image_search(table: Path, options: SourceOptions) -> ImageSearch:
    """Under the table's folder. For one such as `annotations`, under the folder of images beside it."""
    folder = image_folder(table, options)
    split = split_in(table.name) or split_name(folder.name)
    if not options.image_root and folder.name.lower() in ("annotations", "labels", "captions", "meta", "metadata"):
        folder = next(filter(Path.is_dir, (folder.parent / name for name in IMAGE_FOLDERS)), folder)
    return ImageSearch(folder, split)


def image_folder(table: Path, options: SourceOptions) -> Path:
    folder = Path(options.image_root).expanduser() if options.image_root else table.parent
    if not folder.is_dir():
        raise UserError(f"--image_root {folder} is not a folder. Check the path.")
    return folder.absolute()


def nearby_folders(folder: Path, table: Path) -> list[Path]:
    """Where data sets keep the images that their tables name without a folder, likeliest first."""
    split = split_in(table.name) or split_name(folder.name)
    nearby = [folder]
    for parent in (folder, folder / "images", folder.parent, folder.parent / "images"):
        with suppress(UserError):
            names = list_folder(parent)[1]
            likely = [name for name in names if split and split_name(name) == split]
            likely += [name for name in names if name.lower() in IMAGE_FOLDERS]
            # Never just any folder beside the table's own: it may hold other images under the same names.
            others = [name for name in names if not split_name(name)] if parent == folder and len(names) < 10 else []
            nearby += [parent, *(parent / name for name in [*likely, *others])]
    return nearby


def _records(path: Path, document: Any) -> Iterator[tuple[int, Any]]:
    if not isinstance(document, dict) or not document:
        return json_records(path, document)
    if all(map(is_image_name, document)):
        rows = (each if isinstance(each, dict) else {"text": each} for each in document.values())
        return enumerate((row | {"file_name": name} for name, row in zip(document, rows, strict=True)), 1)
    # pandas' to_json writes each column as an object, by row number.
    if all(isinstance(each, dict) and each and all(map(str.isdigit, each)) for each in document.values()):
        numbers = dict.fromkeys(chain(*document.values()))
        return enumerate(({name: each.get(number) for name, each in document.items()} for number in numbers), 1)
    images = document.get("images")
    if not (isinstance(images, list) and images and all(isinstance(image, dict) for image in images)):
        return json_records(path, document)
    if isinstance(annotations := document.get("annotations"), list):
        if not annotations:
            raise UserError(f"{path} lists images but no annotations. Name a file of captions.")
        return _coco_records(path, images, annotations)
    # Karpathy's splits of COCO and Flickr, where `filepath` is only the folder.
    for image in images:
        if "filename" in image and "filepath" in image:
            image["filename"] = f"{image.pop('filepath')}/{image['filename']}"
    return enumerate(images, 1)


def _coco_records(path: Path, images: list[dict[str, Any]], annotations: list[Any]) -> Iterator[tuple[int, Any]]:
    by_id: dict[str, dict[str, Any]] = {}
    for image in images:
        if by_id.setdefault(str(image.get("id")), image).get("file_name") != image.get("file_name"):
            raise UserError(f"{path} gives two images the id {image.get('id')}. Give each image an id of its own.")
    for number, annotation in enumerate(annotations, 1):
        if not isinstance(annotation, dict):
            yield number, annotation
        elif shown := by_id.get(str(annotation.get("image_id"))):
            yield number, shown | annotation
        else:
            reason = f"its image_id {annotation.get('image_id')} is not among the images"
            yield number, BadExample(str(path), reason, number)
