"""Tables that pair texts with texts, or images with images. Contrastive training refuses them by name."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from samestep.readers.image_text.options import PromptSourceOptions, SourceOptions
from samestep.readers.image_text.schema.columns import Columns
from samestep.readers.images.files import is_image_name, starts_as_image
from samestep.readers.tables.table import Cells, plain_name
from samestep.utils.errors import UserError

SAMPLE_ROWS = 20
_SIDE = re.compile(r"^(left|right|first|second)|(left|right|[ab012])$")
_REPEATED = re.compile(r" \(\d+\)$")  # a column's name that came twice, which has its own message
_ROLES = {"anchor", "positive", "negative", "query", "document", "passage", "question", "answer", "source", "target"}
_PAIR_VERDICTS = {"0", "1", "true", "false", "yes", "no", "same", "different", "match", "nomatch", "similar"}
_WORD = re.compile(r"[^\W\d_]+")


def refuse_one_modality(file: str, rows: Iterable[Any], options: SourceOptions, chosen: Columns | None) -> None:
    """`rows` are the table's first, and `chosen` its columns' roles, or None if those were not found."""
    if isinstance(options, PromptSourceOptions) or options.literal_rows:
        return
    sample = [cells for cells in rows if isinstance(cells, dict)]
    names = [name for name in dict.fromkeys(chain(*sample)) if not _REPEATED.search(name)]
    images = [name for name in names if _mostly(_is_image, sample, name)]
    texts = [name for name in names if name not in images and _is_text_column(sample, name)]
    if not images and len(texts) > 1 and (chosen is None or _mostly(_is_sentence, sample, chosen.image)):
        raise UserError(
            f"{file} is a text-text table: it pairs {_listed(texts)}, and has no images. Contrastive training pairs "
            "an image with a text; sentence-transformers trains on text pairs. If a column names images, give it "
            "with --image_column."
        )
    if len(images) > 1 and (not texts if chosen is None else _pairs_images(file, chosen, images, sample, options)):
        raise UserError(
            f"{file} is an image-image table: it pairs {_listed(images)}, and has no captions. Contrastive training "
            "pairs an image with a text. Add a column of captions, or name one that describes the image with "
            "--text_column."
        )


def _pairs_images(file: str, chosen: Columns, images: list[str], sample: list[Cells], options: SourceOptions) -> bool:
    """Whether the text is the second image, or only says whether two images match. A mask is no second image."""
    text = chosen.texts[0]
    if text in images:
        return not options.bare_labels and _mostly(partial(_is_whole_image, Path(file).parent), sample, text)
    stems = [_SIDE.sub("", plain_name(name)) for name in images]
    are_alike = len(set(stems)) < len(stems) or not _ROLES.isdisjoint(stems)
    is_verdict = all(plain_name(str(cells.get(text))) in _PAIR_VERDICTS for cells in sample)
    return are_alike and is_verdict and not options.text_column


def _is_text_column(sample: list[Cells], name: str) -> bool:
    """Ids and codes are one word."""
    least = 1 if plain_name(name) in _ROLES or _SIDE.sub("", plain_name(name)) in ("text", "sentence") else 2
    return _mostly(lambda cell: _words(cell) >= least, sample, name)


def _is_sentence(cell: Any) -> bool:
    """A file's name without its extension may have a few words too."""
    return _words(cell) >= 4


def _words(cell: Any) -> int:
    if not isinstance(cell, str):
        return 0
    has_no_spaces = any(ord(letter) >= 0x2E80 for letter in cell[:20])  # as Chinese and Japanese
    return len(cell) // 2 if has_no_spaces else sum(bool(_WORD.search(word)) for word in cell.split())


def _is_image(cell: Any) -> bool:
    if isinstance(cell, str):
        return is_image_name(cell.strip()) or cell.startswith(("data:", "http://", "https://"))
    return (isinstance(cell, bytes) and starts_as_image(cell)) or (isinstance(cell, dict) and "bytes" in cell)


def _is_whole_image(folder: Path, cell: Any) -> bool:
    """A caption may end in a file's name, or begin with a URL."""
    has_several_words = isinstance(cell, str) and len(cell.split()) > 1
    return os.path.isfile(folder / cell.strip()) if has_several_words else _is_image(cell)  # noqa: PTH113


def _mostly(test: Callable[[Any], bool], sample: list[Cells], name: str | None) -> bool:
    cells = (row.get(name or "") for row in sample)
    filled = [cell[0] if isinstance(cell, list) else cell for cell in cells if cell]
    return sum(map(test, filled)) > len(filled) / 2


def _listed(names: Sequence[str]) -> str:
    return f"'{names[0][:40]}' with '{names[1][:40]}'"
