"""The options that say how image-text data is read."""

from dataclasses import dataclass
from typing import ClassVar

from samestep.utils.options import TrainOptions

_COLUMNS = "column and caption"


@dataclass
class SourceOptions:
    """Shared by training and `samestep inspect`."""

    help_groups: ClassVar[dict[str, str]] = {"image_column": _COLUMNS}

    image_column: str | None = None
    """The column with each image's path or bytes. Default: file_name, filepath, image, path and the like."""
    text_column: str | None = None
    """The column with the text. Default: text, caption, title and the like."""
    split_column: str | None = None
    """The column that says train, validation or test. Default: split. 'ignore' reads no such column."""
    image_root: str | None = None
    """The folder that a table's relative paths start from. Default: the table's own."""
    class_template: str = "{}"
    """Makes a caption from a class name, such as 'a photo of a {}'."""
    whole_txt: bool = False
    """Read a .txt file as one caption, and not as one caption a line."""


@dataclass
class PromptSourceOptions(SourceOptions):
    """With these, prompts and chats are read too."""

    help_groups: ClassVar[dict[str, str]] = {"prompt_column": _COLUMNS}

    prompt_column: str | None = None
    """The column with the prompt that the text answers. Default: prefix, question, prompt or instruction."""


@dataclass
class ReleasedPromptOptions(PromptSourceOptions):
    """For a run that began in 0.1: every example has one image, and each answer of a chat is an example."""


@dataclass
class ImageTextOptions(SourceOptions, TrainOptions):
    help_groups: ClassVar[dict[str, str]] = {"streaming": "streaming"}

    streaming: bool = False
    """Read the training data as it is needed, with no check or copy beforehand: for data larger than the disk."""
    shuffle_buffer: int = 2000
    """With --streaming, how many examples are shuffled together."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "shuffle_buffer")


@dataclass
class ImagePromptOptions(PromptSourceOptions, ImageTextOptions):
    pass
