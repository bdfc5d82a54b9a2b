"""Images alone and texts alone, beside pairs, for a run that learns from a teacher and so needs no captions."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from samestep.readers.image_text.detection.files import folder_split
from samestep.readers.image_text.listing import Entry, Listing, list_rows
from samestep.readers.image_text.options import ImageTextOptions
from samestep.readers.image_text.reader import ImageTextReader
from samestep.readers.image_text.schema.rows import NO_IMAGE, Example, Notes, Part, Row
from samestep.readers.image_text.sources import find_parts
from samestep.readers.splits.policy import Listed, Splits, load
from samestep.utils.errors import BadExample, Truncated, UserError
from samestep.utils.text.decoding import Undecodable

UNPAIRED = "unpaired"  # the kind of an example that has an image or a text


def load_any_splits(args: ImageTextOptions) -> Splits[Any]:
    return load(_AnyReader(args))


class _AnyReader(ImageTextReader):
    def list_source(self, source: str, splits: list[str]) -> Listed:
        """The names of folders are not taken for captions here, unless --folder_classes says so."""
        fault = None
        try:
            parts = find_parts(source, self._options)
            if not any(part.is_guessed for part in parts) or self._options.folder_classes:
                return self.list_parts(source, parts, splits)
        except (Undecodable, Truncated):
            raise
        except UserError as error:
            fault = error
        try:
            listings = list_rows([source], self._options, images_suffice=True)
        except UserError as error:
            raise fault or error from None
        return self.list_parts(source, [Part(source, partial(_rows, source, each)) for each in listings], splits)

    def review(self, splits: Splits[Any]) -> None:
        """A file of captions that is not used costs a student nothing."""


def _rows(source: str, listing: Listing, notes: Notes) -> Iterator[Row]:
    notes.layout = listing.layout.removeprefix(f"{source}: ")
    for entry in listing.entries():
        if isinstance(entry, BadExample):
            yield None, entry
        elif entry.image is None and not entry.texts:
            yield None, BadExample(entry.file, "it has no image and no text", entry.row)
        else:
            split = entry.split or _split_of_file(source, entry)
            for text in entry.texts or [""]:
                prompt = "" if entry.image else text  # by which an example without an image is held out
                image = entry.image or NO_IMAGE
                yield split, Example(image, text, prompt, UNPAIRED, entry.file, entry.row, group=entry.group)


def _split_of_file(source: str, entry: Entry) -> str | None:
    """From the name of a folder directly below the source."""
    folder, file = Path(source).expanduser(), Path(entry.file)
    below = file.relative_to(folder).parts if file.is_relative_to(folder) else ()
    return folder_split(f"{below[0]}/") if len(below) > 1 else None
