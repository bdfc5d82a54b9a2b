"""Classes that the data gives as numbers: their names come from a file such as classnames.txt, or the run stops."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import xxhash

from samestep.readers.image_text.options import SourceOptions
from samestep.readers.image_text.schema.columns import class_caption, class_in
from samestep.readers.image_text.schema.rows import Example, Notes, Part, Row, RowReader
from samestep.readers.images.files import is_image_name
from samestep.readers.io.cache import file_stamp
from samestep.readers.io.paths import list_folder
from samestep.readers.splits.names import split_name
from samestep.readers.tables.json_files import read_json
from samestep.utils.errors import UserError
from samestep.utils.text.decoding import ascii_head, read_text

_FILE = re.compile(
    r"(class_?names|classes|class_?list|labels|label_?names|categories|words|synset_words|loc_synset_mapping)\.txt"
    r"|(class_?names|classes|id2label|idx_to_class|class_to_idx|label2id|.*class_index|.*_to_\w*(name|map)|label_map)\.json",
    re.IGNORECASE,
)
_ID = re.compile(r"-?\d+(\.0)?|n\d{8}")  # or WordNet's
_KEYED = re.compile(r"(\d+|n\d{8})\s*[\s,;:]\s*(\S.*)")
# What cameras and download tools call their folders, and dates.
_NUMBERED = re.compile(
    rf"{_ID.pattern}|[\d ._-]+|(batch|part|shard|chunk|folder|images?|sample)[ _-]?\d+|\d{{3}}[A-Z_ ]{{5}}"
)
_MOST_BYTES = 1 << 24


def is_names_file(path: Path) -> bool:
    """A labels.txt may also list each image's class."""
    if not _FILE.fullmatch(path.name):
        return False
    return not any(map(is_image_name, re.split(r'[\s,;|"]+', ascii_head(path, 512))))


def with_class_names(parts: list[Part], source: Path, options: SourceOptions) -> list[Part]:
    """The names lie in the source's folder or, if that is a split's, in the one above."""
    folder = source if source.is_dir() else source.parent
    folders = [folder, folder.absolute().parent] if split_name(folder.absolute().name) else [folder]
    files = (each / name for each in folders for name in list_folder(each)[0])
    path = None if options.bare_labels else next(filter(is_names_file, files), None)
    if path is None or path.stat().st_size > _MOST_BYTES:
        return parts
    named = partial(partial, _named_rows, path, options)
    digest = xxhash.xxh3_64_hexdigest(path.read_bytes())

    def wrapped(part: Part) -> Part:
        return replace(
            part,
            read=named(part.read),
            stamp=part.stamp and f"{part.stamp} {file_stamp(path)}",
            pieces=tuple(map(named, part.pieces)),
            content=part.content and f"{part.content} {digest}",
            in_place=part.in_place and wrapped(part.in_place),
        )

    return list(map(wrapped, parts))


def _named_rows(path: Path, options: SourceOptions, read: RowReader, notes: Notes) -> Iterator[Row]:
    names: dict[str, str] | None = None
    template = options.class_template
    for split, row in read(notes):
        if isinstance(row, Example) and row.kind == "label" and _ID.fullmatch(key := class_in(row.text, template)):
            if names is None:
                names, notes.class_names = _read_names(path, options.encoding), str(path)
            if (name := names.get(_plain(key))) is None:
                # Not a bad example: if the list counts from 1, every other row has the wrong name.
                raise UserError(
                    f"{row.file} has the class {key}, which {path} does not name. Its first line is class 0; "
                    "for other numbers, start each line with its class, as in '1 kettle'."
                )
            row = row._replace(text=class_caption(name, template))
        yield split, row


def _read_names(path: Path, encoding: str) -> dict[str, str]:
    if path.suffix.lower() == ".txt":
        lines = [line.strip() for line in read_text(path, encoding).rstrip().splitlines()]
        keyed = [_KEYED.fullmatch(line) for line in lines if line]
        if not all(keyed):
            return {str(number): line for number, line in enumerate(lines) if line}
        # WordNet lists synonyms.
        return {_plain(each[1]): each[2].split(",")[0] if each[1][0] == "n" else each[2] for each in keyed if each}
    document = read_json(path, encoding)
    pairs = (
        document.items() if isinstance(document, dict) else enumerate(document if isinstance(document, list) else [])
    )
    names = {}
    for key, value in pairs:
        if isinstance(value, int):
            key, value = value, key
        elif isinstance(value, list) and len(value) == 2:  # Keras's ["n01440764", "tench"]
            names[str(value[0])] = value = str(value[1])
        if isinstance(value, str):
            names[_plain(str(key))] = value
    return names


def _plain(key: str) -> str:
    return key.removesuffix(".0").lstrip("0") or "0"


def name_as_written(example: Example, template: str = "{}") -> str:
    """A folder's name keeps its underscores, which its caption has lost."""
    name = class_in(example.text, template)
    folders = unicodedata.normalize("NFC", example.image.name).split("/")[:-1]
    return next((folder for folder in folders if class_caption(folder, "{}") == name), name)


def refuse_class_numbers(source: str, sample: Sequence[Example], options: SourceOptions) -> None:
    """Captions may be numbers that the image shows, so those are classes only if they repeat."""
    if options.bare_labels or not sample or any(each.kind not in ("label", "caption") for each in sample):
        return
    texts = [class_in(each.text, options.class_template) if each.kind == "label" else each.text for each in sample]
    are_labels = all(each.kind == "label" for each in sample)
    if are_labels:
        is_bare = all(map(_NUMBERED.fullmatch, texts))
    else:
        is_bare = all(map(_ID.fullmatch, texts)) and len(set(texts)) <= len(texts) / 2
    if is_bare:
        listed = ", ".join(list(dict.fromkeys(texts))[:3])
        names = (
            "Put a classnames.txt beside the data, with a name on each line from class 0 on, or name"
            if are_labels
            else "Name"
        )
        raise UserError(
            f"The texts of {source} are bare class numbers or ids ({listed}), which say nothing of the images. "
            f"{names} a column of words with --text_column. "
            "If the numbers are the texts, as for digits, add --bare_labels."
        )
