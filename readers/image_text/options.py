"""The options that say how image-text data is read."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from samestep.readers.images.options import ImageFileOptions
from samestep.utils.errors import UserError
from samestep.utils.options import TextOptions, TrainOptions, option

_COLUMNS = "column and caption"


@dataclass
class SourceOptions(TextOptions):
    """Shared by training and `samestep inspect`."""

    help_groups: ClassVar[dict[str, str]] = {"image_column": _COLUMNS}

    image_column: str | None = None
    """The column with each image's path or bytes. Default: file_name, filepath, image, path and the like."""
    text_column: str | None = None
    """The column with the text. Default: text, caption, title and the like."""
    split_column: str | None = None
    """The column that says train, validation or test. Default: split. 'ignore' reads no such column."""
    image_root: str | None = option(None, resume="free")
    """The folder that a table's relative paths start from. Default: the table's own."""
    class_template: str = "{}"
    """Makes a caption from a class name, such as 'a photo of a {}'."""
    whole_txt: bool = False
    """Read a .txt file as one caption, and not as one caption a line."""
    allow_truncated: bool = option(False, resume="reported")
    """Use what is left of a shard or table that is cut short, where the run would stop."""
    folder_classes: bool = option(False, resume="free")
    """Take the texts from the names of a folder's subfolders, whatever annotation files it holds."""
    bare_labels: bool = option(False, resume="free")
    """Learn class numbers and file names as texts. Default: numbers get their names from classnames.txt, or stop."""
    literal_rows: bool = option(False, resume="free")
    """Learn each row as it is written: ignore ratings, choices, lists of tools, reasoning beside an answer and a
    product's other rows, and fill no placeholder."""


@dataclass
class HoldOutOptions(SourceOptions):
    help_groups: ClassVar[dict[str, str]] = {"hold_out_column": _COLUMNS}

    hold_out_column: str | None = None
    """Rows with one value here stay on one side of the hold-out; that does not make them positives.
    Default: a column that names people or products, such as patient_id or sku. 'ignore' reads no such column."""


@dataclass
class GroupOptions(SourceOptions):
    help_groups: ClassVar[dict[str, str]] = {"group_column": _COLUMNS}

    group_column: str | None = None
    """A column such as a product's id. Rows of one group are positives, and are held out together."""


@dataclass
class CatalogueOptions(HoldOutOptions, GroupOptions):
    """With these, groups and hard negatives are read too."""

    negative_column: tuple[str, ...] = ()
    """Columns with a row's hard negatives: texts or image files, one or a list in each cell."""


@dataclass
class PromptSourceOptions(HoldOutOptions):
    """With these, prompts and chats are read too."""

    help_groups: ClassVar[dict[str, str]] = {"prompt_column": _COLUMNS, "objective": "preference tuning"}

    prompt_column: str | None = None
    """The column with the prompt that the text answers. Default: prefix, question, prompt or instruction."""
    objective: Literal["sft", "dpo", "kto", "simpo"] = "sft"
    """sft learns the answers. dpo and simpo learn from chosen and rejected ones, and kto also from rated ones."""


@dataclass
class ImageTextOptions(HoldOutOptions, ImageFileOptions, TrainOptions):
    help_groups: ClassVar[dict[str, str]] = {"stratify": "data", "streaming": "streaming"}

    stratify: bool = True
    """Where the texts are class names, each class gets its share of the hold-out. --no_stratify ignores classes."""
    streaming: bool = False
    """Read the training data as it is needed, with no check or copy beforehand: for data larger than the disk."""
    shuffle_buffer: int = option(2000, least=1)
    """With --streaming, how many examples are shuffled together."""


@dataclass
class ImagePairOptions(CatalogueOptions, ImageTextOptions):
    help_groups: ClassVar[dict[str, str]] = {"data_weights": _COLUMNS}

    data_weights: tuple[float, ...] = option((), least=0, most=1e9)
    """One for each source of --train_data: its share of each epoch, such as 3 1. Default: by their sizes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.group_column and self.hold_out_column not in (None, "ignore", self.group_column):
            raise UserError("--group_column already decides what is held out together. Leave out --hold_out_column.")
        weights, sources = self.data_weights, len(set(self.train_data))
        if weights and not len(weights) == sources == len(self.train_data):
            raise UserError(f"--data_weights has {len(weights)} numbers for {sources} sources. Give one for each.")
        if weights and not any(weights):
            raise UserError("--data_weights are proportions such as 3 1, and one must be above 0.")
        for name in ("group_column", "negative_column", "data_weights"):
            if self.streaming and getattr(self, name):
                raise UserError(f"--{name} needs to know all rows, and --streaming does not. Leave one of them out.")


@dataclass
class ImagePromptOptions(PromptSourceOptions, ImageTextOptions):
    pass
