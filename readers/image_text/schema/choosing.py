"""Which columns hold the image, the text, the prompt and the split."""

import re
import shlex
from collections.abc import Mapping, Sequence
from functools import partial

from samestep.readers.image_text.options import HoldOutOptions, PromptSourceOptions, SourceOptions
from samestep.readers.image_text.schema.catalogue import CatalogueColumns
from samestep.readers.image_text.schema.choices import choice_columns
from samestep.readers.image_text.schema.columns import (
    ANSWER_COLUMNS,
    CAPTION_COLUMNS,
    CHAT_COLUMNS,
    IMAGE_COLUMNS,
    LABEL_COLUMNS,
    PROMPT_COLUMNS,
    Columns,
)
from samestep.readers.image_text.schema.preferences import Preferences
from samestep.readers.image_text.schema.ratings import Ratings, refuse_pairs
from samestep.readers.image_text.schema.shops import TITLE_COLUMNS, Shop, product_column
from samestep.readers.images.files import is_image_name
from samestep.readers.tables.table import find_column, plain_name
from samestep.utils.errors import UserError

_IMAGE_WORD = re.compile("image|img|photo|picture|file", re.IGNORECASE)
_BOX_COLUMNS = {"bbox", "bboxes", "boxes", "objects", "xmin", "segmentation"}
_CONTEXT_COLUMNS = {role: (role, f"{role}_prompt") for role in ("input", "system", "history")}
_CONTEXT_COLUMNS["tools"] = ("tools", "functions")
NO_BOXES = "holds detection boxes, which only `train vlm` reads, and only in an export such as COCO, YOLO or Pascal VOC"


def choose_columns(
    file: str,
    names: Sequence[str],
    options: SourceOptions,
    embedded: Sequence[str] = (),
    classes: Mapping[str, Sequence[str]] | None = None,
    has_answers: bool = True,
) -> Columns:
    """`embedded` are the columns that hold image bytes, and `classes` the names behind numbered labels."""
    if headless := next(filter(is_image_name, names), None):
        raise UserError(f"{file} starts with '{headless}', not with column names. Add a line that names them.")
    preferences = None
    if has_answers and isinstance(options, PromptSourceOptions) and options.objective != "sft":
        preferences = Preferences.choose(file, names, options.objective, options.text_column)
    elif has_answers and not (options.literal_rows or options.text_column):
        refuse_pairs(file, names)
    pair = preferences.answers if preferences else ()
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
    if len(pair) == 2:
        texts, answer = [pair[0]], [pair[0]]
        chat = None if prompt else find_text(CHAT_COLUMNS)
    elif options.text_column:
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
        alone = alone or (find_text(TITLE_COLUMNS) if product_column(names) else None)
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
        is_text_only = (prompt or pair) and any(answer) and not any(map(_IMAGE_WORD.search, names))
        required = not (chat or is_text_only)
        image = find_image(names, IMAGE_COLUMNS, options.image_column, required=required, likely=likely)
    ignored = options.split_column == "ignore"
    split = None if ignored else find(["split"], options.split_column, what="split", flag="split_column")
    template = options.class_template if is_label else None
    known = classes.get(texts[0], ()) if texts else ()
    columns = Columns(file, image, texts, prompt, chat, split, name, template, known, names=names)
    columns.reads_prompts, columns.preferences = reads_prompts, preferences
    # As LLaMA-Factory reads them. Beside other prompts, a column named input or history may mean anything.
    alpaca = any(answer) and plain_name(prompt or "instruction") in ("instruction", "query")
    applies = {"input": alpaca, "system": alpaca or prompt or chat, "history": alpaca}
    applies["tools"] = applies["system"] and not options.literal_rows
    context = {role: find_text(_CONTEXT_COLUMNS[role]) or role for role in applies if applies[role]}
    columns.context = {role: name for role, name in context.items() if name not in columns.used}
    columns.refuses_file_names, columns.has_answers = not options.bare_labels, has_answers
    unused = columns.unused
    if isinstance(options, HoldOutOptions):
        used = set(columns.used)
        columns.catalogue = CatalogueColumns.choose(file, [name for name in names if name not in used], options)
    if not options.literal_rows:
        _add_modifiers(columns, unused, options)
    return columns


def _add_modifiers(columns: Columns, unused: list[str], options: SourceOptions) -> None:
    is_asked = bool(columns.prompt or columns.chat)
    columns.fills_placeholders = columns.reads_reasoning = columns.reads_prompts
    columns.choices = choice_columns(unused) if columns.prompt and not columns.chat else ()
    columns.prompt_is_caption = not options.text_column and list(map(plain_name, columns.texts)) == ["prompt"]
    if columns.has_answers and not columns.preferences:
        columns.ratings = Ratings.choose(columns.file, unused, columns.used, is_asked)
    # Two photos of one person, which are only held out together, do not share a caption.
    product = product_column(columns.names) or (None if columns.catalogue.only_holds_out else columns.catalogue.group)
    if product and columns.image and columns.texts and not (is_asked or columns.preferences):
        columns.shop = Shop.choose(product, columns.image, columns.texts[0], columns.split, unused)


def _only_other(names: Sequence[str], taken: Sequence[str | None]) -> str | None:
    known = {plain_name(name) for name in (*taken, "split", "id") if name}
    others = [name for name in names if plain_name(name) not in known and not name.lower().endswith("_id")]
    return others[0] if len(others) == 1 else None
