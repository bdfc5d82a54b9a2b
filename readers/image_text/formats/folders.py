"""Folders of images with no table: captions in files beside them, or one subfolder for each class."""

import os
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from samestep.readers.image_text.formats.signatures import VOC, YOLO, format_of
from samestep.readers.image_text.options import PromptSourceOptions, SourceOptions
from samestep.readers.image_text.schema.cells import is_file_name, text_in
from samestep.readers.image_text.schema.choosing import NO_BOXES, choose_columns
from samestep.readers.image_text.schema.columns import Columns, class_caption, file_name_fault
from samestep.readers.image_text.schema.image_search import IMAGE_FOLDERS, is_derived
from samestep.readers.image_text.schema.rows import Example, Notes, Part, Row
from samestep.readers.images.files import ImageRef, is_image_name
from samestep.readers.io.paths import printable
from samestep.readers.splits.names import split_name
from samestep.readers.tables.json_files import read_json
from samestep.readers.tables.table import OpenTable, json_table
from samestep.utils.errors import BadExample, UserError
from samestep.utils.text.decoding import MAX_LINE, decode

_CAPTION_SUFFIXES = (".txt", ".caption")
_OWN_IMAGE, _PROBES = "the file beside it", 20
_TABLE_OPTIONS = ("image_column", "text_column", "prompt_column", "split_column", "image_root")


def caption_lines(text: str, options: SourceOptions, notes: Notes) -> list[str]:
    lines = [text] if options.whole_txt else [line for line in text.split("\n") if line.strip()]
    if len(lines) > 1:
        notes.warning = "Each line of a caption file is read as a caption. --whole_txt reads a file as one."
    return lines or [""]


def captioned_part(folder: Path, files: list[str], options: SourceOptions) -> Part | None:
    """`files` are all those under the folder. None if the images have no caption files beside them."""
    images = [name for name in files if is_image_name(name)]
    _refuse_boxes(folder, files, images, options)
    if any(beside := _beside(files, images, _CAPTION_SUFFIXES)):
        return Part(str(folder), partial(_captioned_rows, folder, images, beside, options))
    return None


def json_captioned_part(folder: Path, files: list[str], options: SourceOptions, faults: list[UserError]) -> Part | None:
    """Each image has a JSON file beside it, which is its row of a table."""
    images = [name for name in files if is_image_name(name)]
    pairs = [(image, name) for image, name in zip(images, _beside(files, images, (".json",)), strict=True) if name]
    if not pairs or format_of(folder / pairs[0][1]):
        return None
    try:
        _json_table(folder, pairs[:_PROBES], options)
    except UserError as error:
        faults.append(error)
        return None
    return Part(str(folder), partial(_json_rows, folder, pairs, options))


def class_part(folder: Path, files: list[str], options: SourceOptions, one_class_will_do: bool) -> Part | None:
    images = [name for name in files if is_image_name(name)]
    # A wrapper such as `images/` is no class, and neither is the `images/` inside each class of Tiny ImageNet.
    folders = sorted({name.rpartition("/")[0] for name in images} - {""})
    shared = len(os.path.commonprefix([name.split("/") for name in folders]))  # noqa: RUF071
    if len(folders) <= 1 and not (one_class_will_do and folders and folders[0].lower() not in IMAGE_FOLDERS):
        return None
    depth = shared if len(folders) > 1 else 0
    inner = folder.joinpath(*folders[0].split("/")[:depth])
    classes = sorted({name.split("/")[depth] for name in folders if name.count("/") >= depth})
    if depth and all(map(split_name, classes)):
        raise UserError(f"{inner} has subfolders that are splits, not classes. Name that folder, or a table.")
    part = Part(str(folder), partial(_class_rows, folder, images, depth, options), is_guessed=True)
    is_role = [name.lower() in (*IMAGE_FOLDERS, "jpegimages", "rgb") or is_derived(f"{name}/") for name in classes]
    if sum(is_role) > max(1, len(classes) / 2) and not options.folder_classes:
        refusal = (
            f"The subfolders of {inner} ({', '.join(classes[:5])}) hold images and what was made from them, such as "
            "masks, and no captions. Add a metadata.csv, or --folder_classes if those names are the texts."
        )
        return replace(part, refusal=refusal)
    return part


def _beside(files: list[str], images: list[str], suffixes: tuple[str, ...]) -> list[str | None]:
    texts = {name.rpartition(".")[0]: name for name in files if name.lower().endswith(suffixes)}
    return [texts.get(name) or texts.get(name.rpartition(".")[0]) for name in images]


def _refuse_boxes(folder: Path, files: list[str], images: list[str], options: SourceOptions) -> None:
    """Files of boxes would pass for captions, and their folders for classes."""
    stems = {Path(name).stem for name in images[:1000]}
    for name in islice((name for name in files if name.endswith((".txt", ".xml")) and Path(name).stem in stems), 20):
        kind = format_of(folder / name)
        # Folders of classes may come with XML files too, and `--folder_classes` then reads them as classes.
        is_voc = kind == VOC and (isinstance(options, PromptSourceOptions) or name.startswith("Annotations/"))
        if is_voc or kind == YOLO or (kind and name.endswith(".txt") and not options.bare_labels):
            raise UserError(f"{folder / name} {NO_BOXES}. It looks like {kind}.")


def _json_table(folder: Path, pairs: list[tuple[str, str]], options: SourceOptions) -> tuple[OpenTable, Columns]:
    def record(image: str, name: str) -> object:
        try:
            found = read_json(folder / name, options.encoding)
        except UserError as error:
            return error if isinstance(error, BadExample) else BadExample(str(folder / name), "is empty or unreadable")
        return (found if isinstance(found, dict) else {"captions": found}) | {_OWN_IMAGE: image}

    table = json_table(folder, enumerate((record(*pair) for pair in pairs), 1))
    file = printable(folder / "*.json")
    return table, choose_columns(file, table.columns, replace(options, image_column=_OWN_IMAGE))


def _json_rows(folder: Path, pairs: list[tuple[str, str]], options: SourceOptions, notes: Notes) -> Iterator[Row]:
    notes.files = [str(folder / name) for _, name in pairs]
    table, columns = _json_table(folder, pairs, options)
    return columns.read(table.rows, str(folder.absolute()), notes)


def _captioned_rows(
    folder: Path, images: list[str], beside: list[str | None], options: SourceOptions, notes: Notes
) -> Iterator[Row]:
    notes.layout, base = "captions in text files beside the images", folder.absolute()
    notes.ignored = [*_TABLE_OPTIONS, "class_template"]
    notes.files = [f"{folder}/{name}" for name in beside if name]
    for name, text_name in zip(images, beside, strict=True):
        image, file = ImageRef(printable(name), f"{base}/{name}"), printable(f"{folder}/{name}")
        try:
            if text_name is None:
                raise ValueError("has no .txt caption beside it")
            source = ImageRef(printable(text_name), f"{base}/{text_name}")
            if source.byte_count() > MAX_LINE:
                raise ValueError(f"{source.name} is over the limit of {MAX_LINE:,} bytes")
            for line in caption_lines(decode(source.read_bytes(), source.name, options.encoding), options, notes):
                if not (text := text_in(line)):
                    raise ValueError(f"has an empty caption in {source.name}")
                if not options.bare_labels and is_file_name(text, name):
                    raise ValueError(file_name_fault(text))
                yield None, Example(image, text, file=file)
        except ValueError as error:
            yield None, BadExample(file, str(error))
        except BadExample as bad:
            yield None, BadExample(file, f"{bad.file} {bad.reason}")


def _class_rows(folder: Path, images: list[str], depth: int, options: SourceOptions, notes: Notes) -> Iterator[Row]:
    notes.layout, base = "one subfolder for each class", folder.absolute()
    notes.ignored = [*_TABLE_OPTIONS, "whole_txt"]
    for name in images:
        file, folders = printable(f"{folder}/{name}"), name.split("/")[depth:-1]
        if not folders:
            yield None, BadExample(file, "is in no class's subfolder")
            continue
        text = class_caption(unicodedata.normalize("NFC", printable(folders[0])), options.class_template)
        yield None, Example(ImageRef(printable(name), f"{base}/{name}"), text, kind="label", file=file)
