"""Which columns hold the image, the text, the prompt and the split, and a row's examples from them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from samestep.readers.image_text.cells import MAX_TEXT, image_in, text_in, texts_in
from samestep.readers.image_text.chats import answers, read_chat
from samestep.readers.image_text.options import PromptSourceOptions, SourceOptions
from samestep.readers.image_text.rows import Example, Row
from samestep.readers.images.files import IMAGE_SUFFIXES, is_image_name
from samestep.readers.split_names import split_name
from samestep.readers.tables.json_files import parse_json
from samestep.readers.tables.table import Cells, find_column, plain_name
from samestep.utils.errors import BadExample, UserError

IMAGE_COLUMNS = (
    *("file_name", "filepath", "image", "path", "image_path", "image_file", "image_file_name", "image_name"),
    *("img", "img_path", "file", "images", "photo", "picture", "jpg", "png", "webp"),
)
CAPTION_COLUMNS = ("txt", "text", "caption", "captions", "sentences", "sentence", "title", "description", "alt_text")
LABEL_COLUMNS = ("label", "class", "class_name", "category", "cls")
PROMPT_COLUMNS = ("prefix", "question", "prompt", "instruction", "query")
ANSWER_COLUMNS = ("suffix", "answer", "multiple_choice_answer", "answers", "response", "completion", "output")
CHAT_COLUMNS = ("messages", "conversations", "conversation", "texts")
# What a stray pair of quotes leaves inside one cell: a line that starts, or ends, with an image's name.
_SUFFIX = "(?:" + "|".join(map(re.escape, IMAGE_SUFFIXES)) + ")"
_SWALLOWED_ROW = re.compile(rf"\n[^\n,;\t]*{_SUFFIX}[,;\t](?! )|[,;\t][^\s,;]*{_SUFFIX}\n", re.IGNORECASE)


def expected_names(options: SourceOptions) -> list[str]:
    chosen = (options.image_column, options.text_column, getattr(options, "prompt_column", None))
    usual = (*IMAGE_COLUMNS, *CAPTION_COLUMNS, *LABEL_COLUMNS, *PROMPT_COLUMNS, *ANSWER_COLUMNS, "split")
    return [*filter(None, chosen), *usual]


def class_caption(name: str, template: str) -> str:
    return template.replace("{}", name.replace("_", " ").strip())


@dataclass
class Columns:
    file: str
    image: str | None  # None where chats name their own images
    texts: list[str]  # a row takes the first that it fills, so one file may mix captions and answers
    prompt: str | None = None
    chat: str | None = None
    split: str | None = None
    name: str | None = None  # names the images that a table holds itself
    template: str | None = None  # set if the text is a class name
    classes: Sequence[str] = field(default=(), repr=False)  # the names of numbered classes
    delimited: bool = False

    def __str__(self) -> str:
        chosen = {"image": self.image, "text": " or ".join(self.texts), "prompt": self.prompt}
        chosen |= {"chat": self.chat, "split": self.split}
        return ", ".join(f"{role} from '{name}'" for role, name in chosen.items() if name)

    def rows(self, number: int, cells: Cells | BadExample, folder: str | None) -> Iterator[Row]:
        """One for each caption or answer."""
        if isinstance(cells, BadExample):
            yield None, cells
            return
        split = None
        try:
            if self.split and (word := text_in(cells.get(self.split))) and (split := split_name(word)) is None:
                raise ValueError(f"its split '{word[:40]}' is not train, validation or test (see --split_column)")
            for example in self._examples(number, cells, folder):
                yield split, example
        except ValueError as error:
            yield split, BadExample(self.file, str(error), number)

    def _examples(self, number: int, cells: Cells, folder: str | None) -> Iterator[Example | BadExample]:
        cell = cells.get(self.image) if self.image else None
        name = (self.name and text_in(cells.get(self.name))) or f"{self.file}#{number}"
        if self.chat and (turns := cells.get(self.chat)):
            messages, own = read_chat(self._parsed(turns) if isinstance(turns, str) else turns)
            image = image_in(cell or own, folder, name)
            if not (found := list(answers(messages))):
                raise ValueError("no answer follows its image")
            if len(found[-1][2]) > MAX_TEXT:
                raise ValueError(f"its chat is over the limit of {MAX_TEXT:,} characters")
            yield from (Example(image, text, asked, "chat", self.file, number, chat) for text, asked, chat in found)
            return
        image = image_in(cell, folder, name)
        prompt, kind = "", "caption" if self.template is None else "label"
        if self.prompt:
            prompt = text_in(cells.get(self.prompt)).replace("<image>", "").strip()
            kind = "prefix" if plain_name(self.prompt) == "prefix" else "question" if prompt else "caption"
        texts = [""]
        for column in self.texts:
            if any(texts := texts_in(self._class_name(cells.get(column)) if self.classes else cells.get(column))):
                break
        for text in texts:
            if not text:
                yield BadExample(self.file, f"{image.name} has an empty {'answer' if prompt else 'caption'}", number)
            elif self.delimited and "\n" in text and _SWALLOWED_ROW.search(text):
                # Not a BadExample, which would count any number of lost rows as one.
                raise UserError(f'{self.file}, line {number}: a stray quote (") takes in the rows below. Remove it.')
            else:
                text = text if self.template is None else class_caption(text, self.template)
                yield Example(image, text, prompt, kind, self.file, number)

    def _class_name(self, cell: Any) -> Any:
        if isinstance(cell, int):
            return self.classes[cell] if 0 <= cell < len(self.classes) else None
        return cell

    def _parsed(self, text: str) -> Any:
        try:
            return parse_json(text, self.file)
        except BadExample as bad:
            raise ValueError(f"its chat {bad.reason}") from None


def choose_columns(
    file: str,
    names: Sequence[str],
    options: SourceOptions,
    embedded: Sequence[str] = (),
    classes: Mapping[str, Sequence[str]] | None = None,
) -> Columns:
    """`embedded` are the columns that hold image bytes, and `classes` the names behind numbered labels."""
    if headless := next(filter(is_image_name, names), None):
        raise UserError(f"{file} starts with '{headless}', not with column names. Add a line such as: file_name,text")
    find = partial(find_column, names, file=file, required=False)
    find_text = partial(find, what="text", flag="text_column")
    classes = classes or {}
    prompt = chat = None
    answer = []
    if isinstance(options, PromptSourceOptions):
        prompt = find(PROMPT_COLUMNS, options.prompt_column, what="prompt", flag="prompt_column")
        answer = [find_text(ANSWER_COLUMNS)]
        chat = None if options.text_column or options.prompt_column else find_text(CHAT_COLUMNS)
    label = None
    if options.text_column:
        texts = [name for name in [find_text((), options.text_column)] if name]
        if plain_name(texts[0]) in CHAT_COLUMNS and isinstance(options, PromptSourceOptions):
            chat, texts = texts[0], []
    else:
        texts = [name for name in [*answer, find_text(CAPTION_COLUMNS)] if name]
    if not texts and not chat:
        label = find_text(LABEL_COLUMNS) or next(iter(classes), None)
        # Tables of generated images call their caption the prompt.
        alone = label or (None if find_text(ANSWER_COLUMNS) else find_text(["prompt"]))
        likely = _only_other(names, (*IMAGE_COLUMNS, *embedded, options.image_column))
        texts = [alone or find_column(names, (), file=file, what="caption", flag="text_column", likely=likely)]
    if prompt in texts:
        prompt = None
    is_label = not prompt and bool(texts) and (label or texts[0] in classes or plain_name(texts[0]) in LABEL_COLUMNS)

    find_image = partial(find_column, file=file, what="image", flag="image_column")
    name = None
    if embedded and not options.image_column:
        image: str | None = find_image(embedded, IMAGE_COLUMNS, required=False) or embedded[0]
        name = find_image([each for each in names if each not in embedded], IMAGE_COLUMNS, required=False)
    else:
        likely = _only_other(names, (*texts, prompt))
        image = find_image(names, IMAGE_COLUMNS, options.image_column, required=not chat, likely=likely)
    ignored = options.split_column == "ignore"
    split = None if ignored else find(["split"], options.split_column, what="split", flag="split_column")
    template = options.class_template if is_label else None
    return Columns(file, image, texts, prompt, chat, split, name, template, classes.get(texts[0], ()) if texts else ())


def _only_other(names: Sequence[str], taken: Sequence[str | None]) -> str | None:
    known = {plain_name(name) for name in (*taken, "split", "id") if name}
    others = [name for name in names if plain_name(name) not in known]
    return others[0] if len(others) == 1 else None
