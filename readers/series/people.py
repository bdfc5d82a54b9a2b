"""The people that recordings are of, where nobody has said so with --group."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from samestep.readers.series.signal.recording import Recording
from samestep.readers.splits.group_columns import person_column
from samestep.readers.tables.table import plain_name
from samestep.utils.text.phrases import counted

# Beside signals, these mean a person too.
_BARE = ("user", "username", "users", "sub", "animal", "subjects", "participants", "patients", "subjectids")
_BIDS = r"sub-[a-z]*\d[a-z\d]*|sub-[a-z]+(?=_(?:ses|task|acq|run)-|_i?eeg|_meg)"
_NUMBERED = r"(?:subject|subj|sub|participant|patient|volunteer)[-_ ]?\d+"
_IN_FOLDER = re.compile(rf"(?<![a-z])(?:{_BIDS}|{_NUMBERED})")
_IN_FILE = re.compile(rf"{_IN_FOLDER.pattern}|(?<![a-z])(?:user|person)[-_ ]?\d+")  # a folder user1 may be a home
_FOLDERS = 3  # as in sub-01/ses-1/eeg/


def find_person_column(names: Iterable[str]) -> str | None:
    listed = list(names)
    return person_column(listed) or next((name for name in listed if plain_name(name) in _BARE), None)


@lru_cache(maxsize=1024)
def person_in_path(file: str) -> str | None:
    """BIDS's sub-01, or a word with a number such as subject07, in the file's name or in a folder close above it."""
    name, *folders = reversed(Path(file.casefold()).parts)
    matches = [_IN_FILE.search(name), *map(_IN_FOLDER.search, folders[:_FOLDERS])]
    return next((match[0] for match in matches if match), None)


def why_not_grouped(recordings: Sequence[Recording], has_classes: bool) -> str | None:
    """A note, where no person can be held out. Some of the recordings must have one."""
    source = next(each.person_source for each in recordings if each.person)
    people: defaultdict[str | None, set[str | None]] = defaultdict(set)
    for each in recordings:
        people[each.label if has_classes else None].add(each.person)
    if len(set().union(*people.values())) == 1:
        return f"By {source}, all recordings are of one person, so the scores say nothing about other people."
    if has_classes and all(len(own) == 1 for own in people.values()):
        return (
            f"By {source}, each class is of one person, so recordings are held out, and not people. "
            "The scores show how well those people are told apart."
        )
    return None


def group_by_person(recordings: Sequence[Recording]) -> str:
    """Returns a note. Some of the recordings must have a person."""
    for each in recordings:
        each.group = each.person
    source = next(each.person_source for each in recordings if each.person)
    count = counted(len({each.person for each in recordings} - {None}), "group")
    return (
        f"People are known by {source} ({count}), and each stays on one side of a split. "
        "--no_auto_group splits by recording."
    )
