"""The files that a reader was given and did not read."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePosixPath

from samestep.readers.io.paths import printable

_PAPERWORK = re.compile(
    r"(.*[-_. ])?(readme|read_me|licen[cs]e|copying|copyright|citation|changelog)([-_. ].*)?"
    r"|(notice|authors|credits|attributions?|sources?|info|about|version|terms|requirements|nshards)(\.txt)?"
    r"|(sha|md)\d+(sums?)?(\.txt)?|checksums?\.\w+|makefile|thumbs\.db|desktop\.ini|dataset[-_](metadata|infos?)\.json"
    r"|(state|dataset_dict)\.json|sample_?submission.*"
    r"|~\$.*|.*\.(md|rst|pdf|html?|url|bib|py|pyc|ipynb|sh|bat|log|lock|cache|md5|sha256)",
    re.IGNORECASE,
)
_KINDS_SHOWN = 6


def is_paperwork(name: str) -> bool:
    """A licence, a script or the like, which nobody expects to be read as data."""
    return _PAPERWORK.fullmatch(name.rpartition("/")[2]) is not None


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
