"""Folders of images with no table: captions in files beside them, or one subfolder for each class."""

import os
import re
import unicodedata
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from samestep.readers.image_text.options import PromptSourceOptions, SourceOptions
from samestep.readers.image_text.schema.cells import text_in
from samestep.readers.image_text.schema.columns import NO_BOXES, class_caption
from samestep.readers.image_text.schema.rows import Example, Notes, Part, Row
from samestep.readers.images.files import ImageRef, is_image_name
from samestep.readers.io.paths import printable
from samestep.readers.splits.names import split_name
from samestep.utils.decoding import MAX_LINE, ascii_head, decode
from samestep.utils.errors import BadExample, UserError

IMAGE_FOLDERS = ("images", "image", "imgs", "img", "photos", "data")
_CAPTION_SUFFIXES = (".txt", ".caption")
_YOLO_LINE = re.compile(r"\s*\d+( +[01](\.[\d.e-]+)?){4}")
_TABLE_OPTIONS = ("image_column", "text_column", "prompt_column", "split_column", "image_root")


def caption_lines(text: str, options: SourceOptions, notes: Notes) -> list[str]:
    lines = [text] if options.whole_txt else [line for line in text.split("\n") if line.strip()]
    if len(lines) > 1:
        notes.warning = "Each line of a caption file is read as a caption. --whole_txt reads a file as one."
    return lines or [""]


def loose_part(folder: Path, files: list[str], options: SourceOptions, one_class_will_do: bool) -> Part | None:
    """`files` are all those under the folder. None if the images have neither caption files nor classes."""
    images = [name for name in files if is_image_name(name)]
    _refuse_boxes(folder, files, images, options)
    texts = {name.rpartition(".")[0]: name for name in files if name.lower().endswith(_CAPTION_SUFFIXES)}
    beside = [texts.get(name) or texts.get(name.rpartition(".")[0]) for name in images]
    if any(beside):
        return Part(str(folder), partial(_captioned_rows, folder, images, beside, options))
    # A wrapper such as `images/` is no class, and neither is the `images/` inside each class of Tiny ImageNet.
    folders = sorted({name.rpartition("/")[0] for name in images} - {""})
    shared = len(os.path.commonprefix([name.split("/") for name in folders]))  # noqa: RUF071
    if len(folders) > 1 or (one_class_will_do and folders and folders[0].lower() not in IMAGE_FOLDERS):
        depth = shared if len(folders) > 1 else 0
        if depth and all(split_name(name.split("/")[depth]) for name in folders if name.count("/") >= depth):
            inner = folder.joinpath(*folders[0].split("/")[:depth])
            raise UserError(f"{inner} has subfolders that are splits, not classes. Name that folder, or a table.")
        return Part(str(folder), partial(_class_rows, folder, images, depth, options))
    return None


def _refuse_boxes(folder: Path, files: list[str], images: list[str], options: SourceOptions) -> None:
    """YOLO's labels would pass for captions, and its folders, like Pascal VOC's, for classes."""
    stems = {Path(name).stem for name in images[:1000]}
    for name in islice((name for name in files if name.endswith((".txt", ".xml")) and Path(name).stem in stems), 20):
        head = ascii_head(folder / name)
        # Folders of classes may come with boxes too, and still serve for contrastive training.
        voc = "<bndbox>" in head and (isinstance(options, PromptSourceOptions) or name.startswith("Annotations/"))
        if voc or _YOLO_LINE.match(head):
            raise UserError(f"{folder / name} {NO_BOXES}.")


def _captioned_rows(
    folder: Path, images: list[str], beside: list[str | None], options: SourceOptions, notes: Notes
) -> Iterator[Row]:
    notes.layout, base = "captions in text files beside the images", folder.absolute()
    notes.ignored = [*_TABLE_OPTIONS, "class_template"]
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
