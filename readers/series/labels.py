"""Classes and subjects from outside a recording's own file: a table, a pattern on its name, or its folder."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from samestep.readers.series.options import RecordingOptions
from samestep.readers.series.people import find_person_column
from samestep.readers.series.signal.recording import Recording, label_text
from samestep.readers.series.tables.columns import FILES, IDS, LABELS
from samestep.readers.tables.table import ROW, column_names, find_column, plain_name, read_table
from samestep.utils.errors import UserError
from samestep.utils.text.phrases import listed

LABEL_TABLES = ("labels", "label", "metadata", "annotations", "classes")
HOW_TO_LABEL = "Put each class in a subfolder, or give the classes with --label_column, --labels or --label_pattern."


def by_pattern(pattern: str, file: str, flag: str) -> str | None:
    """A pattern with a slash in it is matched against the whole path, and any other against the file's name."""
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise UserError(f"{flag} '{pattern}' is not a regular expression ({error}). Try '^([^_]+)_'.") from None
    match = compiled.search(Path(file).as_posix() if "/" in pattern else Path(file).name)
    if match is None:
        return None
    named = flag.removeprefix("--").removesuffix("_pattern")
    return label_text(match[named if named in compiled.groupindex else min(1, compiled.groups)])


def lookalikes(recordings: Sequence[Recording]) -> list[str]:
    """They are not merged, because "a" and "A" may well be two classes."""
    spellings = defaultdict(list)
    for label in sorted({each.label for each in recordings if each.label}):
        spellings[unicodedata.normalize("NFKC", label).casefold().strip(".")].append(label)
    return [f"warning: {' and '.join(own)} count as different classes." for own in spellings.values() if len(own) > 1]


def is_pattern(group: str) -> bool:
    return any(sign in group for sign in "([\\^")


def group_by_path(group: str | None, file: str) -> str | None:
    """What --group makes of a file's path, if it is `folder` or a pattern."""
    if group == "folder":
        return Path(file).absolute().parent.name
    return by_pattern(group, file, "--group") if group and is_pattern(group) else None


def apply_table(path: Path, recordings: Sequence[Recording], options: RecordingOptions) -> list[str]:
    """Rows are matched to recordings by file or id or, where the table has neither, in order. Returns notes."""
    table = read_table(path, [*LABELS, *IDS, options.label_column or "label"], encoding=options.encoding)
    names = column_names(table)
    group = next((name for name in names if plain_name(name) == plain_name(options.group or "")), None)
    person = find_person_column(names) if options.auto_group and not options.group else None
    usual = (*LABELS, "y")
    keys = (*options.id_column, *FILES, "name", *IDS)
    asked_for = options.labels or options.label_column or group
    if not asked_for and set(map(plain_name, names)).isdisjoint(map(plain_name, (*usual, *keys))):
        return [f"{path} has no column of classes or files, and is ignored."]  # a logger's own metadata.csv
    is_required = not (group or person)
    label = find_column(
        names, usual, options.label_column, file=path, what="label", flag="label_column", required=is_required
    )
    others = [name for name in names if name != label]
    key = find_column(others, keys, file=path, what="file", flag="id_column", required=False)
    rows = table.to_pylist()
    is_one_file = len({each.file for each in recordings}) == 1
    names_people = key == group or (key == person and is_one_file)
    if key is None or (names_people and len(rows) == len(recordings) > len(set(table[key].to_pylist()))):
        if len(rows) != len(recordings) or not is_one_file:
            raise UserError(
                f"{path} has no column that names the file or id (found: {', '.join(names)}). Call it file or id."
            )
        matched: Sequence[dict[str, object] | None] = rows
    else:
        matched = _match(path, rows, key, [name for name in (label, group) if name], recordings)
    for recording, row in zip(recordings, matched, strict=True):
        if row is not None:
            recording.label = label_text(row[label]) if label else recording.label
            recording.group = label_text(row[group]) if group else recording.group
            if person and (name := label_text(row[person])):
                recording.person, recording.person_source = name, f"the column {person} of {path.name}"
    unused = [name for name in others if name not in (key, group, person)]
    return [f"{path}: columns ignored: {listed(unused, 200)}."] if unused else []


def _match(
    path: Path, rows: list[dict[str, object]], key: str, read: list[str], recordings: Sequence[Recording]
) -> list[dict[str, object] | None]:
    by_name: defaultdict[str, list[dict[str, object]]] = defaultdict(list)
    for row in rows:
        by_name[_spelling(label_text(row[key]) or "")].append(row)
    spellings = [_names(recording) for recording in recordings]
    # walk/1.csv and run/1.csv are both "1.csv", so that name says nothing.
    owners = Counter(name for names in {tuple(names) for names in spellings} for name in set(names))
    matched = []
    for recording, names in zip(recordings, spellings, strict=True):
        shared = [_spelling(recording.group)] if recording.group else []
        shared += [_spelling(recording.person)] if recording.person and find_person_column([key]) else []
        shared += re.findall(r"^sub-[a-z\d]+(?=_)", Path(recording.file).name.casefold())  # participants.tsv, in BIDS
        known = [name for name in names if owners[name] == 1] + shared
        found = next((by_name[name] for name in known if name in by_name), [])
        if len({tuple(label_text(row[name]) for name in read) for row in found}) > 1:
            lines = " and ".join(str(row[ROW]) for row in found[:4])
            raise UserError(f"{path}, rows {lines} disagree about {found[0][key]}. Keep one.")
        matched.append(found[0] if found else None)
    return matched


def _spelling(name: str) -> str:
    name = name.replace("\\", "/").removeprefix("./").casefold()
    return str(int(name)) if name.isdecimal() and len(name) < 19 else name


def _names(recording: Recording) -> list[str]:
    """What a table may call a recording, most exact first."""
    if recording.id:
        return [_spelling(recording.id)]
    parts = PurePosixPath(Path(recording.file).absolute().as_posix()).parts
    tails = [PurePosixPath(*parts[start:]) for start in range(len(parts))]
    return [_spelling(label_text(str(name)) or "") for tail in tails for name in (tail, tail.with_suffix(""))]
