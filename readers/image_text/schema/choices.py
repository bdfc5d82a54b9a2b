"""Multiple-choice questions, whose answer means nothing without the choices in their other columns."""

import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any

from samestep.readers.image_text.schema.cells import texts_in
from samestep.readers.tables.table import Cells, plain_name

_LISTS = ("choices", "options", "answerchoices", "answeroptions")
_ONE_EACH = re.compile("(option|choice)?[a-h]|(option|choice)[0-9]")


def choice_columns(unused: Sequence[str]) -> list[str]:
    """One with a list, or one for each choice."""
    if lists := [name for name in unused if plain_name(name) in _LISTS]:
        return lists[:1]
    separate = sorted((name for name in unused if _ONE_EACH.fullmatch(plain_name(name))), key=plain_name)
    return separate if len(separate) > 1 and plain_name(separate[0])[-1] in "a01" else []


def choices_in(cells: Cells, columns: Sequence[str]) -> list[str]:
    found: list[str] = []
    for cell in map(cells.get, columns):
        found += texts_in([cell[key] for key in sorted(cell)] if isinstance(cell, dict) else cell)
    while found and not found[-1]:
        found.pop()
    if len(found) > len(ascii_uppercase):
        raise ValueError(f"it has {len(found)} choices, and there are {len(ascii_uppercase)} letters for them")
    return found


def with_choices(question: str, choices: Sequence[str]) -> str:
    """As they are, if the question lists them already or they bring their own letters."""
    if not choices or (all(choice in question for choice in choices) and re.search(r"\bA[.):]", question)):
        return question
    if len(choices) == 1 or re.match(r"\(?A[.):] ", choices[0]):
        return "\n".join([question, *choices])
    return "\n".join([question, *(f"{letter}. {each}" for letter, each in zip(ascii_uppercase, choices, strict=False))])


def chosen_answer(cell: Any, text: str, choices: Sequence[str], columns: Sequence[str]) -> str:
    """A choice's number becomes its letter. Numbers count from 0, unless the first of the `columns` is number 1."""
    if len(choices) < 2 or not text.isdecimal() or (text in choices and not isinstance(cell, int)):
        return text
    first = int(columns[0].endswith("1"))
    if not 0 <= int(text) - first < len(choices):
        raise ValueError(
            f"its answer {text} is none of its {len(choices)} choices, counted from {first}; write a letter"
        )
    return ascii_uppercase[int(text) - first]
