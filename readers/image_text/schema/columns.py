"""Which columns hold the image, the text, the prompt and the split, and a row's examples from them."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from samestep.readers.image_text.options import HoldOutOptions, PromptSourceOptions, SourceOptions
from samestep.readers.image_text.schema import chats
from samestep.readers.image_text.schema.catalogue import CatalogueColumns
from samestep.readers.image_text.schema.cells import MAX_TEXT, image_cells, image_in, text_in, texts_in
from samestep.readers.image_text.schema.rows import NO_IMAGE, Example, Notes, Row
from samestep.readers.images.files import IMAGE_SUFFIXES, is_image_name
from samestep.readers.splits.names import split_name
from samestep.readers.tables.json_files import parse_json
from samestep.readers.tables.table import Cells, NumberedRows, find_column, plain_name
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
_IMAGE_WORD = re.compile("image|img|photo|picture|file", re.IGNORECASE)
_NAMES_AN_IMAGE = ("image", "images", "imageid", "imageurl", "imagepath", "imagename", "img", "imgid", "photo")
_OTHER_MEDIA = ("video", "videos", "audio", "audios")
_BOX_COLUMNS = {"bbox", "bboxes", "boxes", "objects", "xmin", "segmentation"}
NO_BOXES = "holds detection boxes, which only `train vlm` reads, and only as a COCO, YOLO or Pascal VOC export"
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
    image: str | None  # None where chats name their own images, or there are none
    texts: list[str]  # a row takes the first that it fills, so one file may mix captions and answers
    prompt: str | None = None
    chat: str | None = None
    split: str | None = None
    name: str | None = None  # names the images that a table holds itself
    template: str | None = None  # set if the text is a class name
    classes: Sequence[str] = field(default=(), repr=False)  # the names of numbered classes
    delimited: bool = False
    context: dict[str, str] = field(default_factory=dict)  # the columns for Alpaca's input, system and history
    names: Sequence[str] = ()  # all columns
    reads_prompts: bool = False  # and chats, with any number of images. Not for contrastive data
    unread: set[str] = field(default_factory=set)  # what the chats so far held besides
    catalogue: CatalogueColumns = field(default_factory=CatalogueColumns)

    @property
    def used(self) -> list[str]:
        roles = (self.image, *self.texts, self.prompt, self.chat, self.split, self.name, *self.context.values())
        return [name for name in self.names if name in (*roles, *self.catalogue.used, "status")]

    def __str__(self) -> str:
        chosen = {"image": self.image, "text": " or ".join(self.texts), "prompt": self.prompt}
        chosen |= {"chat": self.chat, "split": self.split, self.catalogue.group_role: self.catalogue.group}
        chosen |= {"negatives": "', '".join(self.catalogue.negatives)}
        chosen |= {role: name for role, name in self.context.items() if name in self.names}
        roles = ", ".join(f"{role} from '{name}'" for role, name in chosen.items() if name)
        unused = [name for name in self.names if name not in (*chosen.values(), *self.texts, self.name)]
        unused = [name for name in unused if name not in self.catalogue.negatives]
        return f"{roles}; ignored: {', '.join(unused)}" if unused else roles

    @property
    def warning(self) -> str:
        if self.unread:
            return f"{self.file}: ignored in chats: {'; '.join(sorted(self.unread)[:20])}."
        return self.catalogue.warning(self.file)

    def read(self, rows: NumberedRows, folder: str | None, notes: Notes, remark: str = "") -> Iterator[Row]:
        """The examples of these rows. What was chosen and ignored goes to `notes`."""
        notes.layout = f"{self}{remark}"
        notes.ignored = ["whole_txt", *(["class_template"] if self.template is None else [])]
        failed = 0
        for number, cells in rows:
            # img2dataset keeps a row for each address that it tried.
            if isinstance(cells, dict) and str(cells.get("status")).startswith("failed_to_"):
                failed += 1
                notes.warning = f"{self.file}: rows ignored as failed downloads: {failed:,}."
            else:
                yield from self.rows(number, cells, folder)
        notes.warning = f"{notes.warning} {self.warning}".strip()
        notes.layout = f"{self}{remark}"  # JSON may bring new keys on any row

    def rows(self, number: int, cells: Cells | BadExample, folder: str | None) -> Iterator[Row]:
        """One for each caption, answer or chat."""
        if isinstance(cells, BadExample):
            yield None, cells
            return
        split = None
        try:
            if self.split and (word := text_in(cells.get(self.split))) and (split := split_name(word)) is None:
                raise ValueError(f"its split '{word[:40]}' is not train, validation or test (see --split_column)")
            for example in self._examples(number, cells, folder):
                yield split, self.catalogue.completed(example, cells) if isinstance(example, Example) else example
            for negative in self.catalogue.negatives_of(cells, self.file, number, folder):
                yield split, negative
        except ValueError as error:
            yield split, BadExample(self.file, str(error), number)

    def _examples(self, number: int, cells: Cells, folder: str | None) -> Iterator[Example | BadExample]:
        name = (self.name and text_in(cells.get(self.name))) or f"{self.file}#{number}"
        system = text_in(cells.get(self.context["system"])) if "system" in self.context else ""
        history = "history" in self.context and cells.get(self.context["history"])
        named = self._image_cells(cells)

        def example(shown: list[Any], text: str, prompt: str, kind: str) -> Example:
            if not shown and self.reads_prompts and (prompt or kind == "chat"):
                self._check_text_only(cells)
                return Example(NO_IMAGE, text, prompt, kind, self.file, number)
            each_image = shown if self.reads_prompts and shown else [shown]
            first, *more = (image_in(cell, folder, name) for cell in each_image)
            return Example(first, text, prompt, kind, self.file, number, more_images=tuple(more))

        def conversation(turns: Any, kind: str = "chat") -> Example:
            chat = chats.read_chat(turns, system)
            return self._with_chat(chat, example(chat.place(named), "", "", "chat")._replace(kind=kind))

        if turns := self._turns(cells):
            yield conversation(turns)
            return
        asked, prompt, kind = "", "", "caption" if self.template is None else "label"
        if self.prompt or "input" in self.context:
            asked = self._asked(cells)
            prompt = asked.replace("<image>", "").strip()
            kind = "prefix" if plain_name(self.prompt or "") == "prefix" else "question" if prompt else "caption"
        texts = [""]
        for column in self.texts:
            if any(texts := self._texts(cells, column, prompt)):
                break
        for text in texts:
            if not text:
                subject = example(named, text, prompt, kind).image.name or "it"
                yield BadExample(self.file, f"{subject} has an empty {'answer' if prompt else 'caption'}", number)
            elif self.delimited and "\n" in text and _SWALLOWED_ROW.search(text):
                # Not a BadExample, which would count any number of lost rows as one.
                raise UserError(f'{self.file}, line {number}: a stray quote (") takes in the rows below. Remove it.')
            elif system or history:
                yield conversation(chats.pairs_as_turns([*self._pairs(history), [asked, text]]))
            elif self.reads_prompts and _places_images(asked, len(named)):
                yield conversation(chats.pairs_as_turns([[asked, text]]), kind)
            else:
                text = text if self.template is None else class_caption(text, self.template)
                yield example(named, text, prompt, kind)

    def _image_cells(self, cells: Cells) -> list[Any]:
        cell = cells.get(self.image) if self.image else None
        if not self.reads_prompts:
            return cell if isinstance(cell, list) else [cell] if cell else []
        if medium := next((name for name in _OTHER_MEDIA if isinstance(cells.get(name), list) and cells[name]), None):
            raise ValueError(f"it has {medium}, and only text and images are read")
        # A file may say `image` on one row and `images` on another, or name its first image after many rows.
        return image_cells(cell) or image_cells(cells.get("images")) or image_cells(cells.get("image"))

    def _check_text_only(self, cells: Cells) -> None:
        """A row whose image lies in a column that was not found must not be learned without it."""
        used = set(self.used)
        for name, cell in cells.items():
            first = cell[0] if isinstance(cell, list) and cell else cell
            if name in used or plain_name(name) == "id" or not first:
                continue
            if plain_name(name) in _OTHER_MEDIA:
                raise ValueError(f"it has {name}, and only text and images are read")
            is_file = isinstance(first, str) and is_image_name(first)
            if is_file or plain_name(name) in _NAMES_AN_IMAGE:
                raise ValueError(f"it names no image; if '{name}' holds its file, add --image_column {name}")

    def _turns(self, cells: Cells) -> Any:
        """A row's messages, if it has some. Of TRL's prompt and completion, only the completion is learned."""
        if self.chat and (turns := cells.get(self.chat)):
            return self._parsed(turns)
        prompt = cells.get(self.prompt) if self.prompt else None
        completion = next(filter(None, map(cells.get, self.texts)), None) if prompt else None
        if not (chats.is_chat(prompt) or chats.is_chat(completion)):
            return None
        asked, answer = (
            self._parsed(cell) if chats.is_chat(cell) else [{"role": role, "content": cell}]
            for role, cell in (("user", prompt), ("assistant", completion))
        )
        return [turn | {"weight": 0} if isinstance(turn, dict) else turn for turn in asked] + answer

    def _pairs(self, history: Any) -> list[Any]:
        pairs = self._parsed(history or [])
        return pairs if isinstance(pairs, list) else [pairs]

    def _with_chat(self, chat: chats.Chat, row: Example) -> Example:
        """The chat as one example, which ends with its last answer to learn."""
        places = chats.answer_places(chat.messages)
        if not places:
            raise ValueError("its messages hold no user's turn followed by an answer to learn")
        if not row.images and not all(message["content"] for message in chat.messages):
            raise ValueError("a user's turn is empty")
        end = places[-1] + 1
        example = row.with_chat(chat.messages[:end])
        if len(example.chat) > MAX_TEXT:
            raise ValueError(f"its chat is over the limit of {MAX_TEXT:,} characters")
        self.unread |= chat.unread
        if chat.messages[end:]:
            self.unread.add("messages after the last answer")
        return example

    def _asked(self, cells: Cells) -> str:
        prompt, more = (cells.get(name) if name else None for name in (self.prompt, self.context.get("input")))
        return f"{text_in(prompt)}\n{text_in(more)}".strip()

    def _texts(self, cells: Cells, column: str, prompt: str) -> list[str]:
        cell = self._class_name(cells.get(column)) if self.classes else cells.get(column)
        is_answer = prompt or plain_name(column) in ANSWER_COLUMNS
        # An answer may itself be JSON. Only a plural name, such as `answers`, means several.
        is_one = is_answer and not plain_name(column).endswith("s")
        has_object = any(isinstance(each, dict) for each in (cell if isinstance(cell, list) else [cell]))
        if is_one and has_object and self.reads_prompts:
            return [text_in(chats.json_text(cell))]
        if is_answer and isinstance(cell, dict) and len(cell) > 1:
            raise ValueError("its answer is a JSON object; write it as a string")
        return [text_in(cell)] if is_one and isinstance(cell, str) else texts_in(cell)

    def _class_name(self, cell: Any) -> Any:
        if isinstance(cell, int):
            return self.classes[cell] if 0 <= cell < len(self.classes) else None
        return cell

    def _parsed(self, cell: Any) -> Any:
        try:
            return parse_json(cell, self.file) if isinstance(cell, str) else cell
        except BadExample as bad:
            raise ValueError(f"its chat {bad.reason}") from None


def _places_images(prompt: str, images: int) -> bool:
    """Whether a prompt's markers say anything but that all of the images come first."""
    *before, _ = chats.MARKER.split(prompt)
    return bool(before) and (len(before) != images or any(map(str.strip, before)))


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
    reads_prompts = isinstance(options, PromptSourceOptions)
    prompt = chat = None
    answer = []
    if isinstance(options, PromptSourceOptions):
        prompt = find(PROMPT_COLUMNS, options.prompt_column, what="prompt", flag="prompt_column")
        answer = [find_text(ANSWER_COLUMNS)]
        chat = None if options.text_column or options.prompt_column else find_text(CHAT_COLUMNS)
    label = None
    if options.text_column:
        texts = [name for name in [find_text((), options.text_column)] if name]
        if plain_name(texts[0]) in CHAT_COLUMNS and reads_prompts:
            chat, texts = texts[0], []
    else:
        texts = [name for name in [*answer, find_text(CAPTION_COLUMNS)] if name]
    if not texts and not chat:
        label = find_text(LABEL_COLUMNS) or next(iter(classes), None)
        if _BOX_COLUMNS & set(map(plain_name, names)) and (reads_prompts or not label):
            raise UserError(f"{file} {NO_BOXES}" + (f"; --text_column {label} learns only classes." if label else "."))
        likely = _only_other(names, (*IMAGE_COLUMNS, *embedded, options.image_column, prompt))
        if prompt and not label and not likely and plain_name(prompt) != "prompt":
            raise UserError(
                f"{file} has questions but no answers to train on (found: {', '.join(names)}). "
                f"To have them answered, run: samestep caption MODEL {shlex.quote(file)}"
            )
        # Tables of generated images call their caption the prompt.
        alone = label or (None if find_text(ANSWER_COLUMNS) else find_text(["prompt"]))
        texts = [name for name in [alone or find_text((), what="caption", required=True, likely=likely)] if name]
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
        is_text_only = prompt and any(answer) and not any(map(_IMAGE_WORD.search, names))
        required = not (chat or is_text_only)
        image = find_image(names, IMAGE_COLUMNS, options.image_column, required=required, likely=likely)
    ignored = options.split_column == "ignore"
    split = None if ignored else find(["split"], options.split_column, what="split", flag="split_column")
    template = options.class_template if is_label else None
    known = classes.get(texts[0], ()) if texts else ()
    columns = Columns(file, image, texts, prompt, chat, split, name, template, known, names=names)
    columns.reads_prompts = reads_prompts
    # As LLaMA-Factory reads them. Beside other prompts, a column named input or history may mean anything.
    alpaca = any(answer) and plain_name(prompt or "instruction") in ("instruction", "query")
    applies = {"input": alpaca, "system": alpaca or prompt or chat, "history": alpaca}
    context = {role: find_text([role, f"{role}_prompt"]) or role for role in applies if applies[role]}
    columns.context = {role: name for role, name in context.items() if name not in columns.used}
    if isinstance(options, HoldOutOptions):
        used = set(columns.used)
        columns.catalogue = CatalogueColumns.choose(file, [name for name in names if name not in used], options)
    return columns


def _only_other(names: Sequence[str], taken: Sequence[str | None]) -> str | None:
    known = {plain_name(name) for name in (*taken, "split", "id") if name}
    others = [name for name in names if plain_name(name) not in known and not name.lower().endswith("_id")]
    return others[0] if len(others) == 1 else None
