"""An option's value from its text, read the same way on the command line and in a file."""

import math
import re
from dataclasses import fields
from pathlib import PurePath
from typing import Any, get_args, get_origin

from samestep.utils.errors import UserError

BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
# Options that memory or time grows with, and a value far above any real use. Nothing is tried beyond it, because
# the system may kill the process before an allocation fails. Other counts only have to fit in 64 bits.
SIZES = {
    **dict.fromkeys(("num_workers", "layers", "heads", "mlp_ratio", "num_beams", "image_grid"), 2**10),
    **dict.fromkeys(("width", "embed_dim", "lora_rank", "image_size", "patch_size", "patches_per_photo"), 2**16),
    **dict.fromkeys(("patch", "text_queries", "sheet_samples", "quality_samples", "quality_points"), 2**20),
    "vocab_size": 2**22,
    "tries": 2**10,
    "points": 2**18,
    **dict.fromkeys(("rate", "band", "notch", "resample", "event_window"), 2**32),
}
# Near the end of float32's range, with room for the factors that an optimizer applies.
_LARGEST_FLOAT = 1e30
# For these, infinity means "never".
_UNBOUNDED = ("clip_gradient", "save_every_minutes")
# A NUL, or half of a surrogate pair. U+DC80 to U+DCFF stand for the bytes of a file name that is not UTF-8.
_NOT_TEXT = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")


def check_values(options: Any) -> None:
    """Refuse the values that no command can use."""
    for field in fields(options):
        values = getattr(options, field.name, None)
        for value in values if isinstance(values, tuple) else [values]:
            _check_value(field.name, value)


def check_at_least(options: Any, lowest: float, *names: str) -> None:
    for name in names:
        value = getattr(options, name)
        if isinstance(value, int | float) and value < lowest:
            raise UserError(f"--{name} must be at least {lowest}, not {value}.")
        if isinstance(value, float) and value > _LARGEST_FLOAT and name not in _UNBOUNDED:
            raise UserError(f"--{name} must be at most {_LARGEST_FLOAT}, not {value}.")


def _check_value(name: str, value: Any) -> None:
    if isinstance(value, str | PurePath) and (found := _NOT_TEXT.search(str(value))):
        raise UserError(f"--{name} has the character {found[0]!r}, which no path or text can hold. Take it out.")
    if isinstance(value, float) and math.isnan(value):
        raise UserError(f"--{name} must be a number, not nan.")
    if name != "seed" and (isinstance(value, int) or (isinstance(value, float) and name in SIZES)):
        highest = SIZES.get(name, 2**63 - 1)
        if value > highest:
            raise UserError(f"--{name} must be at most {highest}, not {value}.")


def item_kind(kind: Any) -> Any:
    """The type of a tuple's items, or None if the option takes a single value."""
    tuples = [each for each in (kind, *get_args(kind)) if get_origin(each) is tuple]
    return get_args(tuples[0])[0] if tuples else None


def item_count(kind: Any) -> int | None:
    """How many values the option takes, or None if it takes any number."""
    tuples = [get_args(each) for each in (kind, *get_args(kind)) if get_origin(each) is tuple]
    return 1 if not tuples else None if ... in tuples[0] else len(tuples[0])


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
    return _read(texts[0], kind) if item is None else [_read(text, item) for text in texts]


def _read(text: str, kind: Any) -> Any:
    kinds, word = get_args(kind) or (kind,), text.strip().lower()
    choices = [each for part in (kind, *kinds) for each in get_args(part) if isinstance(each, str)]
    numeric = bool({int, float} & set(kinds))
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
    return _number(word, float not in kinds, "".join(f" or {choice}" for choice in choices))


def _number(text: str, integer: bool, others: str) -> int | float:
    try:
        number = int(text) if re.fullmatch(r"[-+]?\d+", text) else float(text)
    except ValueError:
        raise ValueError(f"must be a number such as {'1024' if integer else '0.001'}{others}, not '{text}'") from None
    if integer and (number % 1 != 0 or re.fullmatch(r"\d{1,3}\.\d{3}", text)):
        raise ValueError(f"must be an integer without separators, not '{text}'")
    return int(number) if integer else number
