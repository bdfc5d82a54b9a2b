"""An option's value from its text, read the same way on the command line and in a file."""

import re
from enum import Enum
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def item_kind(kind: Any) -> Any:
    """The type of a tuple's or list's items, or None if the option takes a single value."""
    sequence = _sequence(kind)
    return get_args(sequence)[0] if sequence else None


def item_count(kind: Any) -> int | None:
    """How many values the option takes, or None if it takes any number."""
    sequence = _sequence(kind)
    if sequence is None:
        return 1
    return None if get_origin(sequence) is list or ... in get_args(sequence) else len(get_args(sequence))


def _sequence(kind: Any) -> Any:
    return next((each for each in (kind, *get_args(kind)) if get_origin(each) in (tuple, list)), None)


def choices_of(kind: Any) -> list[str]:
    return [each for part in (kind, *get_args(kind)) for each in get_args(part) if isinstance(each, str)]


def is_optional(kind: Any) -> bool:
    return type(None) in get_args(kind)


def read_values(texts: list[str], kind: Any) -> Any:
    """Read by the option's type, so that `1e-4` is a number and `no` a word. Raises ValueError with the cause."""
    item, count = item_kind(kind), item_count(kind)
    if is_optional(kind) and texts == ["None"]:
        return None
    if count is not None and len(texts) != count:
        wanted = "one value" if count == 1 else f"{count} values"
        raise ValueError(f"takes {wanted}, not {len(texts)}" if texts else f"needs {wanted}")
    if item is None:
        return _read(texts[0], kind)
    return get_origin(_sequence(kind))(_read(text, item) for text in texts)


def from_python(value: Any, kind: Any) -> Any:
    """As `read_values`, for a value that a script or a stored run holds."""
    items = value if isinstance(value, list | tuple) else [value]
    return read_values([str(item) for item in items], kind)


def _read(text: str, kind: Any) -> Any:
    kinds, word = get_args(kind) or (kind,), text.strip().lower()
    choices = choices_of(kind)
    numeric = bool({int, float} & set(kinds))
    if Path in kinds:
        return Path(text)
    if enum := next((each for each in kinds if isinstance(each, type) and issubclass(each, Enum)), None):
        return enum[_read(text.removeprefix(f"{enum.__name__}."), Literal[tuple(enum.__members__)])]
    if str in kinds or not (choices or numeric or bool in kinds):
        return text
    # A YAML writer turns an unquoted `no` into `false`.
    for choice in choices:
        if choice.lower() == word or (choice, word) == ("no", "false"):
            return choice
    if is_optional(kind) and word in ("none", "null"):
        return None
    if bool in kinds:
        if word not in BOOLEANS:
            raise ValueError(f"must be true or false, not '{text}'")
        return BOOLEANS[word]
    if not numeric:
        raise ValueError(f"must be one of {', '.join(choices)}, not '{text}'")
    number = _number(word, float not in kinds, "".join(f" or {choice}" for choice in choices))
    return number if int in kinds else float(word)


def _number(text: str, integer: bool, others: str) -> int | float:
    try:
        number = int(text) if re.fullmatch(r"[-+]?\d+", text) else float(text)
    except ValueError:
        raise ValueError(f"must be a number such as {'1024' if integer else '0.001'}{others}, not '{text}'") from None
    if integer and (number % 1 != 0 or re.fullmatch(r"\d{1,3}\.\d{3}", text)):
        raise ValueError(f"must be an integer without separators, not '{text}'")
    return int(number) if integer else number
