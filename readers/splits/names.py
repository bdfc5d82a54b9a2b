"""The names that people give to the parts of a data set."""

import re
import unicodedata
from functools import lru_cache

SPLITS = ("train", "val", "test")
SPLIT_WORDS = {"train": "training", "val": "validation", "test": "test"}
_WORDS = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_word(key: str) -> str:
    """`validation` for `val`, and `validation (shop)` for the named set `val/shop`."""
    role, _, name = key.partition("/")
    return f"{SPLIT_WORDS[role]} ({name})" if name else SPLIT_WORDS[role]


@lru_cache(maxsize=1024)
def split_name(word: str) -> str | None:
    """The split that a folder or cell such as `Validation`, `train2017` or `test_set` means, if any."""
    word = unicodedata.normalize("NFKC", word).strip().lower().removesuffix(".")
    return _WORDS.get(re.sub(r"[-_ ]?(\d{1,4}|set|data|images)$", "", word))


def split_in(file_name: str) -> str | None:
    """The split that a file's name mentions, as in `captions_val2017.json` or `train-00001-of-00004.parquet`."""
    found = {_WORDS[word] for word in re.findall(r"[a-z]+", file_name.lower()) if word in _WORDS}
    return found.pop() if len(found) == 1 else None
