"""What every image-text source is turned into."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from PIL.Image import Image
from PIL.Image import new as new_image

from samestep.readers.image_text.schema.chats import (
    LABEL,
    REJECTED,
    Message,
    as_context,
    count_images,
    last_exchange,
    said_in,
    text_message,
)
from samestep.readers.images.depth import EACH_ITS_OWN, Levels
from samestep.readers.images.files import ImageRef, open_image
from samestep.readers.io.cache import file_stamp
from samestep.readers.io.urls import RemoteFile
from samestep.readers.io.versions import check_version, version_of
from samestep.utils.errors import BadExample, UserError
from samestep.utils.outages import patient_items

NO_IMAGE = ImageRef("", "")
BOXES = "boxes"  # the kind of an example whose text is its boxes as JSON
GROUNDED = "grounded"  # of a chat whose boxes are location tokens until they are written in the model's format
PAIR, RATED = "pair", "rated"  # of a chat that ends in a chosen and a rejected answer, or in one that is good or bad


class Example(NamedTuple):
    image: ImageRef  # the first, or NO_IMAGE
    text: str  # the caption, or the answer to `prompt`; of a chat, the last
    prompt: str = ""
    kind: str = "caption"  # or "label", "prefix", "question", "chat"
    file: str = ""  # with `row`, where the user finds it
    row: int | None = None
    chat: str = ""  # a chat's messages as JSON
    more_images: tuple[ImageRef, ...] = ()
    group: str = ""  # the value of --group_column, or else of --hold_out_column

    @property
    def images(self) -> tuple[ImageRef, ...]:
        return (self.image, *self.more_images) if self.image.name or self.image != NO_IMAGE else ()

    def with_images(self, images: Sequence[ImageRef]) -> "Example":
        return self._replace(image=images[0] if images else NO_IMAGE, more_images=tuple(images[1:]))

    @property
    def context(self) -> bytes:
        """What tells two examples with one image and text apart."""
        if self.kind in (PAIR, RATED):  # without the answers, so that all those to one prompt are held out together
            return f"{self.kind} {json.dumps(self.messages[:-1])}".encode()
        return f"{self.kind} {self.prompt} {self.chat}".encode()

    @property
    def answers(self) -> bytes:
        """What tells two examples with one image and context apart."""
        return (json.dumps(self.messages[-1]) if self.kind in (PAIR, RATED) else self.text).encode()

    @property
    def rejected_text(self) -> str:
        """A pair's rejected answer, and of any other example nothing."""
        return said_in(self.messages[-1][REJECTED]) if self.kind == PAIR else ""

    @property
    def is_bad(self) -> bool:
        return self.kind == RATED and not self.messages[-1][LABEL]

    @property
    def subject(self) -> ImageRef:
        """Examples with the same bytes here are held out together."""
        return self.image if self.images else ImageRef("", "", data=self.context)

    def open(self, shrink_to: int | None = None, number: int = 0, white: Levels = EACH_ITS_OWN) -> Image:
        """`open_image` for the image of that number, with a fault traced to the example's row."""
        with self.traced():
            return open_image(self.images[number], shrink_to, white)

    def preview(self, side: int) -> Image:
        """The images side by side, within a square of that size. It is blank without any."""
        images = [self.open(side, number) for number in range(len(self.images))]
        if not images:
            return new_image("RGB", (side, side), "white")
        for image in images:
            image.thumbnail((max(side // len(images), 1), side))
        lefts = [0, *accumulate(image.width for image in images)]
        row = new_image("RGB", (lefts.pop(), max(image.height for image in images)), "white")
        for image, left in zip(images, lefts, strict=True):
            row.paste(image, (left, 0))
        return row

    @contextmanager
    def traced(self) -> Iterator[None]:
        """A fault of the image in this block is raised as a fault of the example, with its file and row."""
        try:
            yield
        except BadExample as bad:
            raise BadExample(self.file, f"{bad.file} {bad.reason}" if self.row else bad.reason, self.row) from None

    @property
    def messages(self) -> list[Message]:
        """The example as transformers' chat messages, with a part for each image, ending in the assistant's answer."""
        if self.chat:
            return list(json.loads(self.chat))
        return [text_message("user", self.prompt, len(self.images)), text_message("assistant", self.text)]

    def with_chat(self, messages: Sequence[Message]) -> "Example":
        """It keeps the images that these messages show."""
        text, prompt = last_exchange(messages)
        changed = self._replace(text=text, prompt=prompt, chat=json.dumps(messages, ensure_ascii=False))
        return changed.with_images(self.images[: count_images(messages)])

    def up_to(self, place: int) -> "Example":
        """A chat with only the answer at this place to learn, and the messages before it."""
        messages = self.messages
        return self.with_chat([*as_context(messages[:place]), messages[place]]) if self.chat else self


# The split that the source puts a row in, if any, and the row.
Row = tuple[str | None, Example | BadExample]


@dataclass
class Notes:
    """What a reader found out on its way."""

    layout: str = ""  # such as the columns that it chose
    warning: str = ""
    reusable: bool = True  # False if the rows depend on more than the file that `Part.stamp` describes
    witness: str = ""  # a file without which the rows would differ
    ignored: list[str] = field(default_factory=list)  # the options that cannot apply to this part
    files: list[str] = field(default_factory=list)  # those that it read, besides the part's own and the images
    unused_columns: list[str] = field(default_factory=list)
    class_names: str = ""  # the file that gave numbered classes their names
    wants_cells: ClassVar[bool] = False  # whether `see` needs all columns, and not only those in use

    def see(self, columns: Any, number: int, cells: Any) -> None:
        """Is shown each row of a table, with its `Columns`, before that row's examples are given."""


RowReader = Callable[[Notes], Iterator[Row]]


@dataclass(frozen=True)
class Part:
    """A table, shard or folder of a source. It reads nothing until asked."""

    name: str
    read: RowReader
    split: str | None = None  # for the rows that name none
    stamp: str | None = None  # changes whenever the rows would; None if they must be read to know
    pieces: tuple[RowReader, ...] = field(default=(), repr=False)  # the same rows, for a part that holds its own images
    content: str = ""  # tells a part with pieces from another, wherever it lies
    subset: str = ""  # says which rows, if not all
    warning: str = ""  # of what lies beside it and is not read
    is_guessed: bool = False  # whether its texts are the names of folders
    refusal: str = ""  # why a new run must not learn it
    # For a plain shard: the same rows, with each image as a place in the file. Its cached rows are the shard's index.
    in_place: "Part | None" = field(default=None, repr=False)
    file: Path | RemoteFile | None = field(default=None, repr=False)  # of a shard

    def first(self, count: int) -> "Part":
        return replace(self, read=lambda notes: islice(self.read(notes), count), pieces=(), subset=f"first {count}")


def steady(path: Path | RemoteFile, read: RowReader) -> RowReader:
    """A stream opens a file long after it was listed. What goes wrong while that is away or changed is an outage."""
    return partial(_steady_rows, path, version_of(path) if isinstance(path, Path) else 0, read)


def _steady_rows(path: Path | RemoteFile, version: int, read: RowReader, notes: Notes) -> Iterator[Row]:
    def confirm_fault() -> None:
        if isinstance(path, Path):
            check_version(path, version)
        else:
            path.wait_until_unchanged()

    def rows() -> Iterator[Row]:
        check_version(str(path), version)
        try:
            for split, row in read(notes):
                if isinstance(row, BadExample):
                    confirm_fault()
                yield split, row
        except UserError:
            confirm_fault()
            raise
        check_version(str(path), version)

    return patient_items(rows, path)


def stamp_of(path: Path | RemoteFile) -> str | None:
    return file_stamp(path) if isinstance(path, Path) else path.stamp


def shard_content(path: Path | RemoteFile) -> str:
    """Name and size: reading even a little of each of 100,000 shards would take minutes."""
    return f"{path.name} {path.stat().st_size if isinstance(path, Path) else path.size}"
