"""A table of questions or chats that are still to be answered.

Each row is given a stand-in for its answer and then read as training reads it, so both take the same formats.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from samestep.readers.image_text.formats.arrow_files import arrow_table, embedded_columns, is_saved_dataset, saved_parts
from samestep.readers.image_text.formats.captions import locate_images, open_rows
from samestep.readers.image_text.options import PromptSourceOptions
from samestep.readers.image_text.schema.chats import with_last_answer
from samestep.readers.image_text.schema.choosing import choose_columns
from samestep.readers.image_text.schema.columns import Columns
from samestep.readers.image_text.schema.rows import Example
from samestep.readers.io.cache import file_stamp
from samestep.readers.io.paths import printable
from samestep.readers.tables import table as tables
from samestep.readers.tables.json_files import parse_json
from samestep.readers.tables.table import Cells, NumberedRows, OpenTable, plain_name
from samestep.utils.errors import BadExample, UserError

_ANSWER, _STAND_IN = "suffix", "?"  # of the names for an answer's column, the one that is looked for first


@dataclass
class Questions:
    files: Sequence[Path]
    open: Callable[[], OpenTable]  # the table as it is, from its first row
    columns: Columns
    folder: Path  # where relative paths start
    layout: str = ""  # the columns that were chosen

    def __iter__(self) -> Iterator[Example | BadExample]:
        """One for each row. What an example asks is its messages but the last."""
        for number, cells in _with_answers(self.open().rows, self.columns):
            ((_, example),) = self.columns.rows(number, cells, str(self.folder))
            yield example

    def stamp(self) -> list[str]:
        return [file_stamp(path) for path in self.files]


def is_table(path: Path) -> bool:
    return is_saved_dataset(path) if path.is_dir() else tables.is_table(path) or path.suffix.lower() == ".arrow"


def open_questions(path: Path, options: PromptSourceOptions) -> Questions:
    """`path` is a table, an Arrow file, or a folder from `save_to_disk`."""
    if (path / "dataset_dict.json").exists():
        raise UserError(f"{path} holds several splits. Name the folder of one, such as {path / 'test'}.")
    files = [Path(part.name) for part in saved_parts(path, options)] if path.is_dir() else [path]
    is_arrow = path.is_dir() or path.suffix.lower() == ".arrow"
    reopen = partial(arrow_table, files) if is_arrow else partial(open_rows, path, options)
    table = reopen()
    names = [*(name for name in table.columns if plain_name(name) != _ANSWER), _ANSWER]
    options = replace(options, split_column="ignore", text_column=_ANSWER if options.prompt_column else None)
    embedded = embedded_columns(table.schema) if table.schema is not None else ()
    columns = choose_columns(printable(path), names, options, embedded, has_answers=False)
    columns.texts, columns.from_arrow = [_ANSWER], table.schema is not None
    table.rows = _with_answers(table.rows, columns)
    folder, _, remark = locate_images(files[0], table, columns, options)
    layout = str(replace(columns, texts=[], names=table.columns)).replace("; ignored: ", "; not asked: ")
    return Questions(files, reopen, columns, folder, f"{layout}{remark}")


def questions_about(images: Sequence[Path]) -> Questions:
    """A table with one column, which names these files."""

    def reopen() -> OpenTable:
        return OpenTable(["image"], enumerate(({"image": str(path)} for path in images), 1))

    return Questions([], reopen, Columns("the images", "image", [_ANSWER]), Path.cwd())


def _with_answers(rows: NumberedRows, columns: Columns) -> NumberedRows:
    for number, cells in rows:
        try:
            yield number, _with_answer(cells, columns) if isinstance(cells, dict) else cells
        except BadExample as bad:
            yield number, BadExample(columns.file, f"its chat {bad.reason}", number)


def _with_answer(cells: Cells, columns: Columns) -> Cells:
    if columns.chat and (turns := cells.get(columns.chat)):
        turns = parse_json(turns, columns.file) if isinstance(turns, str) else turns
        cells = cells | {columns.chat: with_last_answer(turns, _STAND_IN)}
    return cells | {_ANSWER: _STAND_IN}
