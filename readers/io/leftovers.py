"""The files that a reader was given and did not read."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePosixPath

from samestep.readers.io.paths import printable

_PAPERWORK = re.compile(
    r"([\w-]*[-_])?(readme|read_me|licen[cs]e(?!.?plate)|copying|copyright|citation|changelog)([-_ ][^.]*)?"
    r"(\.(txt|cff|dataset\.txt|roboflow\.txt))?"
    r"|(notice|authors|credits|attributions?|source|version|terms|requirements|nshards)(\.txt)?"
    r"|(sha|md)\d+(sums?)?(\.txt)?|checksums?\.\w+|makefile|thumbs\.db|desktop\.ini|dataset[-_](metadata|infos?)\.json"
    r"|(state|dataset_dict)\.json|sample_?submission.*"
    r"|~\$.*|.*\.(md|rst|pdf|html?|url|bib|py|pyc|ipynb|sh|bat|log|lock|cache|md5|sha256)",
    re.IGNORECASE,
)
_KINDS_SHOWN, _COLUMNS_SHOWN = 6, 20


def is_paperwork(name: str) -> bool:
    """A licence, a script or the like, which nobody expects to be read as data."""
    folder, _, file = name.rpartition("/")
    return folder.lower().endswith(("licenses", "licences")) or _PAPERWORK.fullmatch(file) is not None


def columns_phrase(names: Sequence[str]) -> list[str]:
    """For `Reader.unused`: one phrase, or none."""
    more = f" and {len(names) - _COLUMNS_SHOWN:,} more" if len(names) > _COLUMNS_SHOWN else ""
    return [f"the column{'s' * (len(names) > 1)} {', '.join(names[:_COLUMNS_SHOWN])}{more}"] if names else []


def by_kind(names: Sequence[str]) -> str:
    """Such as `notes.csv; 12 .json files, such as a/1.json`."""
    suffixes = [PurePosixPath(name).suffix.lower() for name in names]
    counts = Counter(suffixes)
    phrases = []
    for suffix, count in counts.most_common(_KINDS_SHOWN):
        own = [name for name, each in zip(names, suffixes, strict=True) if each == suffix]
        phrases.append(", ".join(own) if count <= 4 else f"{count:,} {suffix or 'other'} files, such as {own[0]}")
    if rest := sum(count for _, count in counts.most_common()[_KINDS_SHOWN:]):
        phrases.append(f"{rest:,} more")
    return printable("; ".join(phrases))
