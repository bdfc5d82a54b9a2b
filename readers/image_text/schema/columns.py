"""A table's columns in their roles, and a row's examples from them."""

import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from typing import Any

from samestep.readers.image_text.options import SourceOptions
from samestep.readers.image_text.schema import chats
from samestep.readers.image_text.schema.catalogue import CatalogueColumns
from samestep.readers.image_text.schema.cells import MAX_TEXT, image_cells, image_in, is_file_name, text_in, texts_in
from samestep.readers.image_text.schema.choices import choices_in, chosen_answer, with_choices
from samestep.readers.image_text.schema.grounding import OBJECTS, grounded
from samestep.readers.image_text.schema.image_search import ImageSearch
from samestep.readers.image_text.schema.markers import MARKER, PLAIN_MARKER
from samestep.readers.image_text.schema.preferences import Preferences
from samestep.readers.image_text.schema.ratings import Ratings
from samestep.readers.image_text.schema.rows import NO_IMAGE, Example, Notes, Row
from samestep.readers.image_text.schema.shops import Shop
from samestep.readers.image_text.schema.tools import Reading, describes_tools
from samestep.readers.images.files import IMAGE_SUFFIXES, ImageRef, is_image_name
from samestep.readers.splits.names import split_name
from samestep.readers.tables.json_files import parse_json
from samestep.readers.tables.table import Cells, NumberedRows, plain_name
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
_NAMES_AN_IMAGE = ("image", "images", "imageid", "imageurl", "imagepath", "imagename", "img", "imgid", "photo")
_ROWS_JUDGED = 50
_OTHER_MEDIA = ("video", "videos", "audio", "audios")
_QUESTION = re.compile(
    r".*[?\uff1f]|(please )?(describe|explain|what|which|how|tell me|answer|identify)\b.*", re.I | re.S
)
# What a stray pair of quotes leaves inside one cell: a line that starts, or ends, with an image's name.
_SUFFIX = "(?:" + "|".join(map(re.escape, IMAGE_SUFFIXES)) + ")"
_SWALLOWED_ROW = re.compile(rf"\n[^\n,;\t]*{_SUFFIX}[,;\t](?! )|[,;\t][^\s,;]*{_SUFFIX}\n", re.IGNORECASE)


def expected_names(options: SourceOptions) -> list[str]:
    chosen = (options.image_column, options.text_column, getattr(options, "prompt_column", None))
    usual = (*IMAGE_COLUMNS, *CAPTION_COLUMNS, *LABEL_COLUMNS, *PROMPT_COLUMNS, *ANSWER_COLUMNS, "split")
    return [*filter(None, chosen), *usual]


def file_name_fault(text: str) -> str:
    return f"has the file name '{text[:100]}' for a caption; name another text, or add --bare_labels"


def class_caption(name: str, template: str) -> str:
    return template.replace("{}", name.replace("_", " ").strip())


def class_in(caption: str, template: str) -> str:
    """The reverse of `class_caption`."""
    before, *between, after = map(re.escape, template.split("{}"))
    match = re.fullmatch(before + "(.*?)" + "".join(each + r"\1" for each in between) + after, caption, re.DOTALL)
    return match[1] if match else caption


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
    context: dict[str, str] = field(default_factory=dict)  # the columns for input, system, history and tools
    names: Sequence[str] = ()  # all columns
    reads_prompts: bool = False  # and chats, with any number of images. Not for contrastive data
    unread: set[str] = field(default_factory=set)  # what the chats so far held besides
    catalogue: CatalogueColumns = field(default_factory=CatalogueColumns)
    search: ImageSearch | None = None  # for images that are not where their cells say
    refuses_file_names: bool = False  # as captions
    from_arrow: bool = False
    preferences: Preferences | None = None
    # What else changes a row's meaning. Under --literal_rows, none of it applies.
    fills_placeholders: bool = False
    reads_reasoning: bool = False
    has_answers: bool = True  # False in a table of questions, where a stand-in takes their place
    choices: Sequence[str] = ()
    ratings: Ratings | None = None
    shop: Shop | None = None
    prompt_is_caption: bool = False
    _filled: bool = field(default=False, repr=False)  # whether any row so far had a placeholder

    @property
    def used(self) -> list[str]:
        roles = (self.image, *self.texts, self.prompt, self.chat, self.split, self.name, *self.context.values())
        consulted = (*self.catalogue.used, *(self.ratings.used if self.ratings else ()), "status")
        used = {*roles, *self._modifiers, *consulted}
        return [name for name in self.names if name in used]

    @property
    def _modifiers(self) -> list[str]:
        objects = [OBJECTS] if self.fills_placeholders else []
        rivals = self.preferences.used if self.preferences else []
        return [*self.choices, *objects, *rivals, *([self.shop.key, *self.shop.photos] if self.shop else [])]

    @property
    def unused(self) -> list[str]:
        roles = (self.image, *self.texts, self.prompt, self.chat, self.split, self.name, *self.context.values())
        idle = {None if self._filled else OBJECTS, self.shop.key if self.shop and not self.shop.has_joined else None}
        taken = {*roles, self.catalogue.group, *self.catalogue.negatives, *(set(self._modifiers) - idle)}
        return [name for name in self.names if name not in taken]

    def __str__(self) -> str:
        chosen = {"image": self.image, "text": " or ".join(self.texts), "prompt": self.prompt}
        chosen |= self.preferences.roles if self.preferences else {}
        chosen |= {"chat": self.chat, "split": self.split, self.catalogue.group_role: self.catalogue.group}
        chosen |= {"negatives": "', '".join(self.catalogue.negatives), "choices": "', '".join(self.choices)}
        chosen |= {
            "more images": "', '".join(self.shop.photos[1:] if self.shop else ()),
            "boxes": OBJECTS * self._filled,
        }
        chosen |= {"products": self.shop.key} if self.shop and self.shop.has_joined else {}
        chosen |= {role: name for role, name in self.context.items() if name in self.names}
        roles = ", ".join(f"{role} from '{name}'" for role, name in chosen.items() if name)
        return f"{roles}; ignored: {', '.join(self.unused)}" if self.unused else roles

    @property
    def warning(self) -> str:
        if self.unread:
            return f"{self.file}: ignored in chats: {'; '.join(sorted(self.unread)[:20])}."
        return self.catalogue.warning(self.file)

    def read(self, rows: NumberedRows, folder: str | None, notes: Notes, remark: str = "") -> Iterator[Row]:
        """The examples of these rows. What was chosen and ignored goes to `notes`."""
        notes.layout = f"{self}{remark}"
        notes.ignored = ["whole_txt", *(["class_template"] if self.template is None else [])]
        notes.unused_columns = self.unused
        notes.reusable &= not (self.fills_placeholders and OBJECTS in self.names)  # boxes depend on the images' sizes
        failed = 0
        rows = self._without_questions(rows) if self.prompt_is_caption else rows
        for number, cells in self.shop.rows(rows) if self.shop else rows:
            # img2dataset keeps a row for each address that it tried.
            if isinstance(cells, dict) and str(cells.get("status")).startswith("failed_to_"):
                failed += 1
                notes.warning = f"{self.file}: rows ignored as failed downloads: {failed:,}."
            else:
                notes.see(self, number, cells)
                yield from self.rows(number, cells, folder)
        notes.warning = f"{notes.warning} {self.warning}".strip()
        if self.ratings:
            self.ratings.finish()
        if self.shop and self.shop.without_photo:
            remark += f"; rows of variants without a photo of their own: {self.shop.without_photo:,}"
        notes.layout, notes.unused_columns = f"{self}{remark}", self.unused  # JSON may bring new keys on any row

    def _without_questions(self, rows: NumberedRows) -> NumberedRows:
        """A prompt is the caption of a generated image, but not if it asks for an answer in some other column."""
        first = list(islice(rows, _ROWS_JUDGED))
        prompts = [str(cells.get(self.texts[0])).strip() for _, cells in first if isinstance(cells, dict)]
        if sum(bool(_QUESTION.fullmatch(prompt)) for prompt in prompts) > len(prompts) / 2:
            raise UserError(
                f"{self.file} has questions in '{self.texts[0]}', and no column of answers (found: "
                f"{', '.join(self.names)}). Name it with --text_column, or name '{self.texts[0]}' to learn those."
            )
        return chain(first, rows)

    def images_of(self, number: int, cells: Cells | BadExample, folder: str) -> list[ImageRef]:
        """The first image of each of a row's examples, for finding where the images lie."""
        found: list[ImageRef] = []
        with suppress(ValueError):
            for _, own in replace(self.shop).rows(iter([(number, cells)])) if self.shop else [(number, cells)]:
                examples = self._examples(number, own, folder) if isinstance(own, dict) else []
                found += [each.image for each in examples if isinstance(each, Example)]
        return found

    def rows(self, number: int, cells: Cells | BadExample, folder: str | None) -> Iterator[Row]:
        """One for each caption, answer or chat."""
        if isinstance(cells, BadExample):
            yield None, cells
            return
        split = None
        try:
            if self.split and (word := text_in(cells.get(self.split))) and (split := split_name(word)) is None:
                raise ValueError(f"its split '{word[:40]}' is not train, validation or test (see --split_column)")
            if self.ratings:
                self.ratings.check(cells, number)
            for example in map(partial(self._meant, cells), self._examples(number, cells, folder)):
                yield split, self.catalogue.completed(example, cells) if isinstance(example, Example) else example
            for negative in self.catalogue.negatives_of(cells, self.file, number, folder):
                yield split, negative
        except ValueError as error:
            yield split, BadExample(self.file, str(error), number)

    def _meant(self, cells: Cells, example: Example | BadExample) -> Example | BadExample:
        if isinstance(example, BadExample):
            return example
        if self.preferences:
            example = grounded(example, None) if self.fills_placeholders else example
            return example if self.preferences.answers else self.preferences.rate(example, cells)
        if self.refuses_file_names and example.kind == "caption" and is_file_name(example.text, example.image.name):
            return BadExample(self.file, f"{example.image.name} {file_name_fault(example.text)}", example.row)
        if not self.fills_placeholders or not (example.prompt or example.chat):
            return example
        filled = grounded(example, cells.get(OBJECTS), self.has_answers)
        self._filled |= filled is not example
        return filled

    def _examples(self, number: int, cells: Cells, folder: str | None) -> Iterator[Example | BadExample]:
        name = (self.name and text_in(cells.get(self.name))) or f"{self.file}#{number}"
        system = text_in(cells.get(self.context["system"])) if "system" in self.context else ""
        history = "history" in self.context and cells.get(self.context["history"])
        named, marker = self._image_cells(cells), MARKER if self.fills_placeholders else PLAIN_MARKER
        choices, tools = choices_in(cells, self.choices), self._tools(cells)

        def example(shown: list[Any], text: str, prompt: str, kind: str) -> Example:
            if not shown and self.reads_prompts and (prompt or kind == "chat"):
                self._check_text_only(cells)
                return Example(NO_IMAGE, text, prompt, kind, self.file, number)
            each_image = shown if self.reads_prompts and shown else [shown]
            first, *more = (image_in(cell, folder, name, self.search) for cell in each_image)
            return Example(first, text, prompt, kind, self.file, number, more_images=tuple(more))

        def conversation(turns: Any, kind: str = "chat") -> Example:
            chat = chats.read_chat(turns, system, marker, tools, Reading(self.reads_reasoning, self.from_arrow))
            return self._with_chat(chat, example(chat.place(named), "", "", "chat")._replace(kind=kind))

        if self.preferences and self.preferences.answers:
            usual = next(filter(None, map(cells.get, self.texts)), None)
            opening = self._prompt_turns(cells, choices, history)
            yield from self.preferences.examples(cells, opening, usual, bool(named), conversation)
            return
        if turns := self._turns(cells):
            if self.ratings:
                self.ratings.check_messages(turns, number)
            yield conversation(turns)
            return
        asked, prompt, kind = "", "", "caption" if self.template is None else "label"
        if self.prompt or "input" in self.context:
            asked = with_choices(self._asked(cells), choices)
            prompt = asked.replace("<image>", "").strip()
            kind = "prefix" if plain_name(self.prompt or "") == "prefix" else "question" if prompt else "caption"
        texts = [""]
        for column in self.texts:
            if any(texts := self._texts(cells, column, prompt)):
                texts = [chosen_answer(cells.get(column), text, choices, self.choices) for text in texts]
                break
        for text in texts:
            if not text:
                subject = example(named, text, prompt, kind).image.name or "it"
                yield BadExample(self.file, f"{subject} has an empty {'answer' if prompt else 'caption'}", number)
            elif self.delimited and "\n" in text and _SWALLOWED_ROW.search(text):
                # Not a BadExample, which would count any number of lost rows as one.
                raise UserError(f'{self.file}, line {number}: a stray quote (") takes in the rows below. Remove it.')
            elif system or history or tools:
                yield conversation(chats.pairs_as_turns([*self._pairs(history), [asked, text]]))
            elif self.reads_prompts and _places_images(asked, len(named), marker):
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
                raise ValueError(
                    f"it names no image; if '{name}' holds its file, add --image_column {shlex.quote(name)}"
                )

    def _turns(self, cells: Cells) -> Any:
        """A row's messages, if it has some. Of TRL's prompt and completion, only the completion is learned."""
        if self.chat and (turns := cells.get(self.chat)):
            return self._parsed(turns)
        prompt = cells.get(self.prompt) if self.prompt else None
        completion = next(filter(None, map(cells.get, self.texts)), None) if prompt else None
        # An answer that is one JSON object is a text to learn, whatever its keys.
        is_object = isinstance(completion, dict) or (isinstance(completion, str) and completion.lstrip()[:1] == "{")
        asked, answer = chats.turns_in(prompt), [] if is_object else chats.turns_in(completion)
        if not (asked or answer):
            return None
        context = [turn | {"weight": 0} for turn in asked or [{"role": "user", "content": prompt}]]
        return context + (answer or [{"role": "assistant", "content": completion}])

    def _prompt_turns(self, cells: Cells, choices: Sequence[str], history: Any) -> list[Any]:
        """What comes before a pair's answers. Nothing, if those hold their prompt themselves."""
        if self.chat and (turns := cells.get(self.chat)):
            turns = self._parsed(turns)
            return turns if isinstance(turns, list) else [turns]
        prompt = cells.get(self.prompt) if self.prompt else self._request(cells).get("messages")
        if turns := chats.turns_in(prompt):
            return list(turns)
        asked = with_choices(self._asked(cells), choices)
        return [*chats.pairs_as_turns(self._pairs(history)), {"role": "user", "content": asked}] if asked else []

    def _request(self, cells: Cells) -> Cells:
        """OpenAI's pairs have their messages and tools in an object, `input`."""
        request = cells.get(self.context.get("input", ""))
        return request if self.preferences and isinstance(request, dict) else {}

    def _tools(self, cells: Cells) -> Any:
        if (column := self.context.get("tools")) is None:
            return None
        tools = cells.get(column) or self._request(cells).get("tools")
        if describes_tools(tools):
            return tools
        if tools and str(tools).strip() not in ("", "[]"):
            self.unread.add(f"the column '{column}', where it holds no JSON objects")
        return None

    def _pairs(self, history: Any) -> list[Any]:
        pairs = self._parsed(history or [])
        return pairs if isinstance(pairs, list) else [pairs]

    def _with_chat(self, chat: chats.Chat, row: Example) -> Example:
        """The chat as one example, which ends with its last answer to learn."""
        places = chats.answer_places(chat.messages)
        if not places:
            raise ValueError("its messages hold no user's turn followed by an answer to learn")
        if not row.images and not all(each["content"] for each in chat.messages if each["role"] == "user"):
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


def _places_images(prompt: str, images: int, marker: re.Pattern[str]) -> bool:
    """Whether a prompt's markers say anything but that all of the images come first."""
    *before, _ = PLAIN_MARKER.split(prompt)
    if len(marker.findall(prompt)) != len(before):
        return True
    return bool(before) and (len(before) != images or any(map(str.strip, before)))
