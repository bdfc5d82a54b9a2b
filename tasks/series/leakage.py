"""What a model has been trained on, so that a run which starts from it can tell whether its test data is unseen."""

import json
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from samestep.readers.series.labels import group_by_path
from samestep.readers.series.people import person_in_path
from samestep.readers.series.signal.recording import Recording
from samestep.utils.files import read_json
from samestep.utils.logger import Logger
from samestep.utils.outputs import claim_run_files, write_run_file
from samestep.utils.overlaps import Overlap

# It names local files, so it lies in the run folder, and not in a model that may be shared.
RECORD = "trained_on.json"
GroupKey = tuple[str, ...]


def group_keys(recordings: Sequence[Recording]) -> list[list[GroupKey]]:
    """Recordings that share any of these stay on one side of a split: stretches, copies and a subject's recordings."""
    paths = {file: str(Path(file).resolve()) for file in {each.file for each in recordings}}
    found: list[list[GroupKey]] = [[("recording", paths[each.file], each.id)] for each in recordings]
    for own, each in zip(found, recordings, strict=True):
        own += [("content", each.digest)] if each.offset is None else []
        own += [("content", each.family)] if each.family else []
        own += [("group", each.group)] if each.group else []
    return found


def ties(recordings: Sequence[Recording]) -> list[list[GroupKey]]:
    """With the person too, by whom another run may group them even if this one does not."""
    pairs = zip(group_keys(recordings), recordings, strict=True)
    return [[*own, ("group", each.person)] if each.person else own for own, each in pairs]


def traces(recordings: Sequence[Recording]) -> list[set[Hashable]]:
    """How another run may know each recording: by its group keys, or as part of a file that it did not divide by id."""
    return [{*own, (*own[0][:2], "")} for own in group_keys(recordings)]


def write_record(recordings: Iterable[Recording], source: Path | None, group: str | None, logger: Logger) -> None:
    """`source` is the model that the run started from, whose own record is kept too."""
    if logger.is_main:
        own = {key for each in ties(list(recordings)) for key in each}
        claim_run_files(logger.folder, [RECORD])
        record = {"group": group, "ties": sorted(own | _keys_in(_read(source)))}
        write_run_file(logger.folder, RECORD, json.dumps(record) + "\n")


def seen_by(source: Path, recordings: Sequence[Recording], group: str | None) -> list[str] | None:
    """The groups, or else recordings, that the model in `source` was trained on. None if its record cannot tell."""
    record = _read(source)
    seen = _keys_in(record)
    # Its run may have had no --group, or another one.
    by_path = [group_by_path(group, key[1]) for key in seen if key[0] == "recording"]
    seen |= {("group", name) for name in by_path if name}
    people = () if group else (person_in_path(key[1]) for key in list(seen) if key[0] == "recording")
    seen |= {("group", name) for name in people if name}
    pairs = zip(recordings, traces(recordings), strict=True)
    found = list(dict.fromkeys(each.group or each.name for each, own in pairs if not own.isdisjoint(seen)))
    is_certain = record and (group in (None, record.get("group")) or all(by_path))
    return found if found or is_certain else None


def overlap(
    split: str, seen: Sequence[str], recordings: Sequence[Recording], seen_in: Literal["training", "pretraining"]
) -> Overlap:
    """From what `seen_by` has found among the recordings."""
    noun = "groups" if any(each.group for each in recordings) else "recordings"
    return Overlap(split, noun, len(seen), len({each.group or each.name for each in recordings}), seen_in)


def _read(source: Path | None) -> dict[str, Any]:
    return read_json(source.parent / RECORD) if source and source.name in ("best", "model") else {}


def _keys_in(record: dict[str, Any]) -> set[GroupKey]:
    return set(map(tuple, record.get("ties", ())))
