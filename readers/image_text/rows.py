"""What every image-text source is turned into."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from PIL.Image import Image

from samestep.readers.cache import file_stamp
from samestep.readers.images.files import ImageRef, open_image
from samestep.readers.urls import RemoteFile
from samestep.utils.errors import BadExample


class Example(NamedTuple):
    image: ImageRef
    text: str  # the caption, or the answer to `prompt`
    prompt: str = ""
    kind: str = "caption"  # or "label", "prefix", "question", "chat"
    file: str = ""  # with `row`, where the user finds it
    row: int | None = None
    chat: str = ""  # a chat's messages as JSON

    def open(self, shrink_to: int | None = None) -> Image:
        """`open_image`, with a fault traced to the example's row."""
        with self.traced():
            return open_image(self.image, shrink_to)

    @contextmanager
    def traced(self) -> Iterator[None]:
        """A fault of the image in this block is raised as a fault of the example, with its file and row."""
        try:
            yield
        except BadExample as bad:
            raise BadExample(self.file, f"{bad.file} {bad.reason}" if self.row else bad.reason, self.row) from None

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The example as transformers' chat messages, with one image part, ending in the assistant's answer."""
        if self.chat:
            return list(json.loads(self.chat))
        asked = [{"type": "image"}, *([{"type": "text", "text": self.prompt}] if self.prompt else [])]
        answer = [{"type": "text", "text": self.text}]
        return [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]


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


Reader = Callable[[Notes], Iterator[Row]]


@dataclass(frozen=True)
class Part:
    """A table, shard or folder of a source. It reads nothing until asked."""

    name: str
    read: Reader
    split: str | None = None  # for the rows that name none
    stamp: str | None = None  # changes whenever the rows would; None if they must be read to know
    pieces: tuple[Reader, ...] = field(default=(), repr=False)  # the same rows, for a part that holds its own images
    content: str = ""  # tells a part with pieces from another, wherever it lies
    subset: str = ""  # says which rows, if not all
    warning: str = ""  # of what lies beside it and is not read
    # For a plain shard: the same rows, with each image as a place in the file. Its spool is the shard's index.
    in_place: "Part | None" = field(default=None, repr=False)

    def first(self, count: int) -> "Part":
        return replace(self, read=lambda notes: islice(self.read(notes), count), pieces=(), subset=f"first {count}")


def stamp_of(path: Path | RemoteFile) -> str | None:
    return file_stamp(path) if isinstance(path, Path) else path.stamp


def shard_content(path: Path | RemoteFile) -> str:
    """Name and size: reading even a little of each of 100,000 shards would take minutes."""
    return f"{path.name} {path.stat().st_size if isinstance(path, Path) else path.size}"
