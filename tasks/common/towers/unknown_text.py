"""Texts in a script that a tokenizer does not know. It makes the same few [UNK] tokens of all of them."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from samestep.readers.splits.names import split_word
from samestep.utils.errors import UserError
from samestep.utils.logger import Logger
from samestep.utils.options import TrainOptions

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_ADVICE = f"Train with a multilingual text model, such as --text_model {MULTILINGUAL}."
_MOST_TEXTS, _MOST_LETTERS = 20_000, 1000
_SCORED_SPLIT_LIMIT = 0.5  # a small split may have a few such texts by chance


def unreadable(tokenizer: Any, texts: Iterable[str]) -> list[str]:
    """Those that lose over half of their characters to the unknown token. One such token may stand for a sentence."""
    unknown = getattr(tokenizer, "unk_token_id", None)
    foreign = [text for text in texts if not text.isascii()]
    if unknown is None or not foreign:
        return []
    rows = tokenizer([text[:_MOST_LETTERS] for text in foreign], add_special_tokens=False, verbose=False)["input_ids"]
    return [
        text
        for text, row in zip(foreign, rows, strict=True)
        if unknown in row and 2 * _letters(tokenizer.decode(row, skip_special_tokens=True)) < _letters(text)
    ]


def why_unreadable(text: str) -> str:
    return f"the model's tokenizer turns most of {text[:40]!r} into [UNK]"


def refuse_unreadable(tokenizer: Any, texts: Sequence[str], most: float = 0) -> None:
    """For a model at work. That share of the texts, `most`, may be unreadable."""
    if len(found := unreadable(tokenizer, texts)) > most * len(texts):
        raise UserError(f"This model cannot read the text: {why_unreadable(found[0])}. {_ADVICE}")


def check_texts(tokenizer: Any, texts: Iterable[str], split: str, args: TrainOptions, logger: Logger) -> None:
    """Stop a new run if more of a split's texts are unreadable than --max_bad_fraction allows."""
    sample = list(islice(texts, _MOST_TEXTS))
    if not (found := unreadable(tokenizer, sample)):
        return
    message = f"{len(found):,} of {len(sample):,} {split_word(split)} texts cannot be read: {why_unreadable(found[0])}."
    limit = max(args.max_bad_fraction, 0 if split == "train" else _SCORED_SPLIT_LIMIT)
    is_too_many = len(found) > max(limit * len(sample), min(1, len(sample) - 1))
    if is_too_many and (args.test_only or not args.resumes):
        raise UserError(f"{message} {_ADVICE} To go on with them as they are, raise --max_bad_fraction.")
    logger.warn(f"{message} {_ADVICE}")


def _letters(text: str) -> int:
    return len("".join(text[:_MOST_LETTERS].split()))
