"""From the paths that a user names to recordings with their classes and subjects."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path

from samestep.readers.paths import matching, walk
from samestep.readers.series.archive import read_ts
from samestep.readers.series.arrays import label_file, read_npy, read_npz
from samestep.readers.series.cache import parsed_once
from samestep.readers.series.channels import line_up, select, unused_channels, usual_channels
from samestep.readers.series.checks import pass_over_side_tables, refuse_unmatched_labels, refuse_unusable_options
from samestep.readers.series.columns import may_be_bookkeeping
from samestep.readers.series.edf import read_edf
from samestep.readers.series.labels import LABEL_TABLES, apply_table, by_pattern, is_pattern, lookalikes
from samestep.readers.series.options import RecordingOptions
from samestep.readers.series.recording import Found, Recording, label_text
from samestep.readers.series.table import read_samples
from samestep.readers.split_names import split_in, split_name
from samestep.readers.tables.table import TABLE_SUFFIXES
from samestep.utils.errors import BadExample, UserError

# In a folder, the first family that is present holds the recordings; other files are notes on them.
_FAMILIES = ((".edf", ".bdf"), (".ts",), (".npy", ".npz", ".csv", ".tsv", ".tab", ".parquet", ".pq"), (".txt", ".dat"))
_KINDS = ".ts, .tsv, .csv, .parquet, .npy, .npz or .edf"


def read_recordings(
    paths: Sequence[str],
    options: RecordingOptions,
    split: str = "train",
    channels: Sequence[str] | None = None,
    owner: str = "the training data",
    selected: tuple[str, ...] = (),
) -> Found:
    """Read files and folders. `split` picks the part of a folder that has several; `owner` has `channels`.

    `selected` is the --channels that a model was trained with. Files like its own need it again, and others do not.
    """
    if channels and any(map(may_be_bookkeeping, channels)):  # release 0.1 trained on such columns unasked
        selected = selected or tuple(channels)
    if selected and not options.channels:
        with suppress(UserError):
            return read_recordings(paths, replace(options, channels=selected), split, channels, owner)
    found = Found()
    listings = [_list(name, options, split, found.notes) for name in paths]
    files = list({file.resolve(): file for own, _ in listings for file in own}.values())
    tables = [Path(name).expanduser() for name in options.labels if not name.endswith(".npy")]
    tables = tables or [table for _, own in listings for table in own]
    refuse_unusable_options(options, files, tables)
    for file in files:
        try:
            found.add(_read_file(file, options, len(files) == 1, len(channels) if channels else None, split))
        except BadExample as error:
            found.skipped.append(error)
        except UserError as error:
            if " is empty." not in str(error):
                raise
            found.skipped.append(BadExample(str(file), "is empty"))
    for recording in found.recordings:
        recording.survey()
    pass_over_side_tables(found, files)
    if split == "train" and found.recordings:
        refuse_unmatched_labels(options, found.recordings, tables)
    found.notes += _label(found.recordings, files, tables, options)
    if options.channels:
        _keep(found, lambda recording: select(recording, options.channels))
    _keep(found, _with_values)
    if found.recordings:
        wanted = channels or usual_channels(found.recordings)
        found.notes += unused_channels(found.recordings, wanted)
        _keep(found, lambda recording: line_up(recording, wanted, owner if channels else "the rest of the data"))
    if not found.recordings:
        raise found.skipped[0] if found.skipped else UserError(f"{', '.join(paths)} holds no recordings.")
    found.notes += lookalikes(found.recordings)
    return found


def has_own_validation(paths: Sequence[str]) -> list[str]:
    """Those of the folders that are laid out as train/ and val/, or as X_train and X_val."""
    folders = [name for name in paths if Path(name).expanduser().is_dir()]
    return [name for name in folders if {"train", "val"} <= set(map(_part, walk(Path(name).expanduser())))]


def _list(name: str, options: RecordingOptions, split: str, notes: list[str]) -> tuple[list[Path], list[Path]]:
    """The files of recordings that `name` means, and the tables of labels that lie with them."""
    path = Path(name).expanduser()
    if path.is_file():
        return [path], []
    if not path.is_dir():
        matches = sorted(filter(Path.is_file, matching(str(path))))
        if not matches:
            raise UserError(f"{name} does not exist. Name a {_KINDS} file, or a folder of them.")
        return matches, []
    names = [each for each in walk(path) if not re.match(r"readme|licen[cs]e", Path(each).name.lower())]
    if len((parts := set(map(_part, names))) - {None}) > 1:
        if split not in parts:
            raise UserError(f"{path} is divided into parts, and none is for {split}. Name one of them.")
        notes.append(f"{path} is divided into parts; its {split} part is read.")
        names = [each for each in names if _part(each) == split or (_part(each) is None and _holds_labels(path / each))]
    files = [path / each for each in names]
    tables = [file for file in files if _holds_labels(file)]
    others = {*tables, *(label_file(file) for file in files if file.suffix == ".npy")}
    given = {Path(each).expanduser().resolve() for each in options.labels}
    files = [file for file in files if file not in others and file.resolve() not in given]
    for family in _FAMILIES:
        if own := [file for file in files if file.suffix.lower() in family]:
            return own, tables
    raise UserError(f"{path} holds no {_KINDS} file. Check the path.")


def _holds_labels(file: Path) -> bool:
    words = [word for word in re.findall(r"[a-z]+", file.stem.lower()) if not split_name(word)]
    return (
        file.suffix.lower() in TABLE_SUFFIXES[:3]
        and len(words) == 1
        and words[0] in LABEL_TABLES
        and not re.search(r"\d", file.stem)
    )


def _part(relative: str) -> str | None:
    """Only the top level counts, and no numbered name: test_01.csv is a recording of a test, not a split."""
    top, _, below = relative.partition("/")
    if re.search(r"(train|test|val)[a-z]*[-_ ]?\d", top.lower()):
        return None
    return split_name(top) if below else split_in(Path(top).stem)


def _read_file(path: Path, options: RecordingOptions, alone: bool, channels: int | None, split: str) -> Found:
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return read_npy(path, options, alone, channels)

    def parse() -> Found:
        if suffix == ".npz":
            return read_npz(path, options, alone, channels, split)
        if suffix in (".edf", ".bdf"):
            return read_edf(path, options.channels)
        if suffix in (".mat", ".fif", ".set", ".h5", ".hdf5", ".pt", ".pkl", ".wav", ".arff", ".xdf"):
            raise BadExample(str(path), f"is of a kind that is not read. Save it as {_KINDS}.")
        return read_ts(path) if suffix == ".ts" else read_samples(path, options, alone)

    settings = [getattr(options, field.name) for field in fields(RecordingOptions)]
    try:
        return parsed_once(path, (settings, alone, (channels, split) if suffix == ".npz" else None), parse)
    except OSError as error:
        raise BadExample(str(path), f"cannot be read: {error.strerror}") from None


def _label(recordings: list[Recording], files: list[Path], tables: list[Path], options: RecordingOptions) -> list[str]:
    """A pattern wins over a table, a table over the file's own labels, and those over the folder's name."""
    folders = {str(file): file.absolute().parent.name for file in files}
    for recording in recordings:
        if options.group == "folder":
            recording.group = recording.group or folders[recording.file]
        elif options.group and is_pattern(options.group):
            recording.group = recording.group or by_pattern(options.group, recording.file, "--group")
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
