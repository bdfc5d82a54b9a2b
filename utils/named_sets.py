"""Named validation and test sets, as in `--val_data shop=a.csv general=b.csv`, which are scored apart.

A split's key is `train`, `val` or `test`, and a named set's is such as `val/shop`.
"""

import glob
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from samestep.utils.errors import UserError

_NAMED = re.compile(r"(\w[\w.-]*)=(.*)", re.DOTALL)


def name_and_source(word: str) -> tuple[str, str]:
    """The name is empty where there is none. An existing path with `=` in it stays a path."""
    named = _NAMED.fullmatch(word)
    if not named or os.path.lexists(word) or any(glob.iglob(word)):  # noqa: PTH207 (the pattern may be absolute)
        return "", word
    if not named[2]:
        raise UserError(f"'{word}' names a set but no data. Write {named[1]}=PATH, with no spaces.")
    return named[1], named[2]


def by_name(words: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """Sources with the same name, or with none, make one set."""
    sets: dict[str, tuple[str, ...]] = {}
    for name, source in map(name_and_source, words):
        sets[name] = (*sets.get(name, ()), source)
    return sets


def without_names(*words: str) -> list[str]:
    return [name_and_source(word)[1] for word in words]


def role_of(key: str) -> str:
    return key.partition("/")[0]


def by_split(parts: Mapping[str, Any]) -> list[Any]:
    """For training, validation and test: None, the one set, or a dict of the sets by name, as `do_train` takes it."""
    grouped: list[Any] = []
    for role in ("train", "val", "test"):
        sets = {key.partition("/")[2]: each for key, each in parts.items() if role_of(key) == role and each is not None}
        grouped.append(sets if any(sets) else sets.get(""))
    return grouped


def check_names(flag: str, words: Iterable[str], scored: Iterable[str] = ()) -> None:
    """Refuse a named set that the script would not score by itself."""
    if missing := [name for name in by_name(words) if name and name not in scored]:
        raise UserError(
            f"{flag} names the set '{missing[0]}', which this script does not score apart. Leave out the names, or "
            "pass a dict of loaders by name to do_train and do_test, as the scripts in train/ do."
        )
