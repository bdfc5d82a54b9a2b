"""From the paths that a user names to recordings with their classes and subjects."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from samestep.readers.io.downloads import local_copy
from samestep.readers.io.paths import matching, walk
from samestep.readers.io.urls import is_url
from samestep.readers.series.checks import pass_over_side_tables, refuse_unmatched_labels, refuse_unusable_options
from samestep.readers.series.formats.arrays import archive_splits, label_file, read_npy, read_npz
from samestep.readers.series.formats.companions import files_of, header_of, is_companion, is_events_table, suffix_of
from samestep.readers.series.formats.edf import read_edf
from samestep.readers.series.formats.mne_files import FORMATS, read_mne
from samestep.readers.series.labels import LABEL_TABLES, apply_table, by_pattern, group_by_path, lookalikes
from samestep.readers.series.options import RecordingOptions
from samestep.readers.series.people import find_person_column, person_in_path
from samestep.readers.series.preparing import Reading, prepare
from samestep.readers.series.signal.cache import parsed_once, survey
from samestep.readers.series.signal.channels import (
    adapted,
    line_up,
    select,
    take_trigger,
    unused_channels,
    usual_channels,
)
from samestep.readers.series.signal.events import Events
from samestep.readers.series.signal.recording import Found, Recording, label_text
from samestep.readers.series.tables.archive import read_ts
from samestep.readers.series.tables.columns import may_be_bookkeeping
from samestep.readers.series.tables.table import read_samples
from samestep.readers.series.targets import set_targets_apart
from samestep.readers.series.unread import OTHER_FORMATS, SIDECAR, describe_unread, unread_files
from samestep.readers.splits.names import SPLIT_WORDS, split_in, split_name
from samestep.readers.splits.policy import assign
from samestep.readers.tables.table import TABLE_SUFFIXES
from samestep.readers.tables.workbooks import WORKBOOK_SUFFIXES
from samestep.utils.errors import BadExample, EmptyFile, UserError
from samestep.utils.text.compression import inner_suffix, is_compressed, without_packed_copies

# In a folder, the first family that is present holds the recordings; other files are notes on them.
_FAMILIES = (
    (".edf", ".bdf", *FORMATS),
    (".ts",),
    (".npy", ".npz", ".csv", ".tsv", ".tab", ".parquet", ".pq"),
    (".txt", ".dat"),
    WORKBOOK_SUFFIXES,
)
_KINDS = ".ts, .tsv, .csv, .xlsx, .parquet, .npy, .npz, .edf, .bdf, .fif, .vhdr, .set or .gdf"
_NOT_RAW = ("derivatives/", "sourcedata/", "code/", "stimuli/")  # folders of a BIDS data set
_AFTER_PARSING = ("rate", "match_rates", "scale", "event_window", "event_classes")
# As --channels, this names none. A parser then keeps markers and counters too.
EVERY_COLUMN = ("*",)


class RecordingFile(NamedTuple):
    path: Path
    split: str | None = None
    tables: tuple[Path, ...] = ()  # of labels, which lie with it


def read_recordings(
    paths: Sequence[str],
    options: RecordingOptions,
    split: str = "train",
    channels: Sequence[str] | None = None,
    owner: str = "the training data",
    selected: tuple[str, ...] = (),
    reading: Reading | None = None,
) -> Found:
    """As `read_files`, for the files and folders that serve as `split`. Raises if nothing can be used."""
    files, notes = [], list[str]()
    for path in paths:
        own = list_recordings(path, options, [split], notes)
        marks = assign(path, {each.split for each in own}, [split], notes)
        files += [each for each in own if each.split in marks]
        if any(each.split not in marks for each in own):
            notes.append(f"{path} is divided into splits; its {SPLIT_WORDS[split]} split is read.")
    found = read_files(files, options, split, channels, owner, selected, reading)
    if not found.recordings:
        raise found.skipped[0] if found.skipped else UserError(f"{', '.join(paths)} holds no recordings.")
    found.notes += notes
    return found


def read_files(
    listed: Sequence[RecordingFile],
    options: RecordingOptions,
    split: str,
    channels: Sequence[str] | None,
    owner: str,
    selected: tuple[str, ...] = (),
    reading: Reading | None = None,
) -> Found:
    """`channels` are those that the recordings must have, as `owner` does.

    `selected` is the --channels that a model was trained with. Files like its own need it again, and others do not.
    """
    # Such columns are read only if they are named.
    if channels and (any(map(may_be_bookkeeping, channels)) or find_person_column(channels)):
        selected = selected or tuple(channels)
    if selected and not options.channels:
        with suppress(UserError):
            again = replace(options, channels=selected)
            found = read_files(listed, again, split, channels, owner, (), reading)
            if found.recordings:
                return found
    found, reading, events = Found(), reading or Reading(), Events.of(options)
    marks = {each.path: each.split or split for each in listed}
    files = list({file.resolve(): file for file in marks}.values())
    tables = [Path(name).expanduser() for name in options.labels if not name.endswith(".npy")]
    tables = tables or list(dict.fromkeys(chain(*dict.fromkeys(each.tables for each in listed))))
    if reading.checks_options:
        refuse_unusable_options(options, files, tables)
    for file in files:
        try:
            width = len(channels) + bool(events.column) if channels else None
            found.add(_read_file(file, options, len(files) == 1, width, marks[file]))
        except BadExample as error:
            found.skipped.append(error)
        except EmptyFile:
            found.skipped.append(BadExample(str(file), "is empty"))
    for recording in found.recordings:
        set_targets_apart(recording)
        if options.scale:
            recording.signal = replace(recording.signal, gain=options.scale)
    survey(found.recordings)
    pass_over_side_tables(found, files)
    if events.column:
        _keep(found, lambda recording: take_trigger(recording, events, found.notes))
    if split == "train" and found.recordings and reading.checks_options:
        refuse_unmatched_labels(options, found.recordings, tables)
    found.notes += _label(found.recordings, files, tables, options)
    if options.channels not in ((), EVERY_COLUMN):
        _keep(found, lambda recording: select(recording, options.channels))
    _keep(found, _with_values)
    if found.recordings:
        wanted = channels or usual_channels(found.recordings)
        if channels and reading.may_adapt:
            wanted, notes = adapted(usual_channels(found.recordings), channels, bool(options.channels))
            found.notes += notes
        found.notes += unused_channels(found.recordings, wanted)
        _keep(
            found, lambda recording: line_up(recording, wanted, owner if wanted is channels else "the rest of the data")
        )
    if found.recordings:
        prepare(found, options, reading)
    found.notes = list(dict.fromkeys(found.notes + lookalikes(found.recordings)))
    return found


def list_recordings(
    name: str, options: RecordingOptions, splits: list[str], warnings: list[str], unused: list[str] | None = None
) -> list[RecordingFile]:
    """An archive that holds X_train and X_test is listed once for each. `splits` are those that `name` may serve."""
    path = local_copy(name) if is_url(name) else Path(name).expanduser()
    if path.is_dir():
        files = _list_folder(path, options, warnings, [] if unused is None else unused)
    elif path.is_file():
        files = [RecordingFile(header_of(path))]
    else:
        files = [RecordingFile(each) for each in _matching_recordings(str(path), Events.of(options))]
    if not files:
        raise UserError(f"{name} does not exist. Name a {_KINDS} file, or a folder of them.")
    listed = []
    for file in files:
        marks = set() if file.split else archive_splits(file.path)
        if "val" in marks and "val" in splits[1:]:  # Using it unasked would change the hold-outs of existing runs.
            warnings.append(f"The validation arrays of {file.path} are used only if --val_data names it too.")
            marks.remove("val")
        listed += [file._replace(split=mark) for mark in sorted(marks)] or [file]
    return listed


def _matching_recordings(pattern: str, events: Events) -> list[Path]:
    """A pattern such as sub-01/eeg/* also matches the files that belong to a recording."""
    files = list(dict.fromkeys(header_of(each) for each in matching(pattern) if each.is_file()))
    files = [each for each in files if not is_events_table(each, events) and not is_companion(each)]
    if any(suffix_of(each) in _FAMILIES[0] for each in files):
        return [each for each in files if not SIDECAR.search(each.name)]
    return files


def _list_folder(
    folder: Path, options: RecordingOptions, warnings: list[str], unused: list[str]
) -> list[RecordingFile]:
    names = [each for each in walk(folder) if not re.match(r"readme|licen[cs]e", Path(each).name.lower())]
    names = without_packed_copies(names)
    events, skipped = Events.of(options), _NOT_RAW if "dataset_description.json" in names else ()
    if aside := sorted({each.partition("/")[0] for each in names if each.startswith(skipped)}):
        warnings.append(f"{folder} is a BIDS data set, so these folders are not read: {', '.join(aside)}.")
    names = [each for each in names if not each.startswith(skipped)]
    names = [each for each in names if not is_companion(folder / each) and not is_events_table(Path(each), events)]
    is_divided = len(set(map(_part, names)) - {None}) > 1  # by itself, `train` may be a class
    marks = {folder / each: _part(each) if is_divided else None for each in names}
    tables = [file for file in marks if _holds_labels(file)]
    others = {*tables, *(label_file(file) for file in marks if file.suffix == ".npy")}
    given = {Path(each).expanduser().resolve() for each in options.labels}
    files = [file for file in marks if file not in others and file.resolve() not in given]
    found: dict[str | None, list[RecordingFile]] = {}
    for mark in dict.fromkeys(marks.values()):
        own_tables = tuple(table for table in tables if marks[table] in (mark, None))
        families = ([file for file in files if marks[file] == mark and suffix_of(file) in each] for each in _FAMILIES)
        found[mark] = [RecordingFile(file, mark, own_tables) for file in next(filter(None, families), [])]
    left = unread_files(files, [each.path for each in chain(*found.values())])
    readable = set(chain(*_FAMILIES))
    data = [
        describe_unread(end, own) for end, own in left.items() if end in OTHER_FORMATS or suffix_of(own[0]) in readable
    ]
    unused += [describe_unread(end, own) for end, own in left.items()]
    if "train" in found:
        kinds = {each.path.suffix for each in found["train"]}
        if unread := [each.path for each in found.pop(None, []) if each.path.suffix in kinds]:
            warnings.append(f"{len(unread):,} files, such as {unread[0]}, are in no split and are not read.")
    if not found.get("train", any(found.values())):
        fix = f"It has {'; '.join(data)}, which cannot be read. Convert them" if data else "Check the path"
        raise UserError(f"{folder} holds no {_KINDS} file{' for training' * ('train' in found)}. {fix}.")
    if data:
        fix = "If they are recordings, name them by a pattern, or convert them to the format of the others"
        warnings.append(f"These are not read: {'; '.join(data)}. {fix}.")
    return list(chain(*found.values()))


def _holds_labels(file: Path) -> bool:
    stem = Path(file.stem).stem if is_compressed(file) else file.stem
    words = [word for word in re.findall(r"[a-z]+", stem.lower()) if not split_name(word)]
    return (
        suffix_of(file) in (*TABLE_SUFFIXES[:3], *WORKBOOK_SUFFIXES)
        and len(words) == 1
        and words[0] in LABEL_TABLES
        and not re.search(r"\d", stem)
    )


def _part(relative: str) -> str | None:
    """Only the top level counts, and no numbered name: test_01.csv is a recording of a test, not a split."""
    top, _, below = relative.partition("/")
    if re.search(r"(train|test|val)[a-z]*[-_ ]?\d", top.lower()):
        return None
    return split_name(top) if below else split_in(Path(top).stem)


def _read_file(path: Path, options: RecordingOptions, alone: bool, channels: int | None, split: str) -> Found:
    suffix = suffix_of(path)
    if suffix == ".npy":
        return read_npy(path, options, alone, channels)

    def parse() -> Found:
        if suffix == ".npz":
            return read_npz(path, options, alone, channels, split)
        if suffix in (".edf", ".bdf"):
            return read_edf(path, options)
        if suffix in FORMATS:
            return read_mne(path, options)
        if suffix in (".eeg", ".vmrk", ".fdt"):
            raise BadExample(str(path), "is read through the .vhdr or .set file of the same name, which is missing")
        if suffix in (*OTHER_FORMATS, ".gz", ".bz2", ".xz", ".zst"):
            kind = OTHER_FORMATS.get(suffix, f"packed {inner_suffix(path)}")
            raise BadExample(str(path), f"is of a kind that is not read ({kind}). Save it as {_KINDS}.")
        return read_ts(path, options.encoding) if suffix == ".ts" else read_samples(path, options, alone)

    settings = [getattr(options, field.name) for field in fields(RecordingOptions) if field.name not in _AFTER_PARSING]
    try:
        others = files_of(path) if suffix in _FAMILIES[0] else []
        return parsed_once(path, (settings, alone, (channels, split) if suffix == ".npz" else None), parse, others)
    except OSError as error:
        raise BadExample(str(path), f"cannot be read: {error.strerror}") from None


def _label(recordings: list[Recording], files: list[Path], tables: list[Path], options: RecordingOptions) -> list[str]:
    """A pattern wins over a table, a table over the file's own labels, and those over the folder's name."""
    folders = {str(file): file.absolute().parent.name for file in files}
    for recording in recordings:
        recording.group = recording.group or group_by_path(options.group, recording.file)
        if options.auto_group and not (options.group or recording.person):
            recording.person, recording.person_source = person_in_path(recording.file), "the files' names"
    notes = [note for table in tables if recordings for note in apply_table(table, recordings, options)]
    if options.label_pattern:
        for recording in recordings:
            recording.label = by_pattern(options.label_pattern, recording.file, "--label_pattern")
    elif not any(each.label for each in recordings):
        if options.group == "folder":  # class/subject/file
            folders = {str(file): file.absolute().parent.parent.name for file in files}
        for recording in recordings if len(set(folders.values())) > 1 else ():
            recording.label = label_text(folders[recording.file])
    return notes


def _with_values(recording: Recording) -> Recording:
    if all(gaps == recording.length for gaps in recording.missing):
        raise recording.problem("has no values")
    return recording


def _keep(found: Found, change: Callable[[Recording], Recording]) -> None:
    kept = []
    for recording in found.recordings:
        try:
            kept.append(change(recording))
        except BadExample as error:
            found.skipped.append(error)
    found.recordings = kept
