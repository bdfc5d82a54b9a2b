"""What shows only once all files are read: options that none of them can use, and tables that hold no recording."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from samestep.readers.series.formats.companions import suffix_of
from samestep.readers.series.formats.mne_files import FORMATS
from samestep.readers.series.labels import by_pattern
from samestep.readers.series.options import RecordingOptions
from samestep.readers.series.signal.events import Events
from samestep.readers.series.signal.recording import Found, Recording
from samestep.utils.errors import UserError
from samestep.utils.text.phrases import listed

_NOT_TABLES = {".edf", ".bdf", *FORMATS, ".ts", ".npy", ".npz"}
_SAMPLED = 256  # recordings, and samples of each
_SIDE_TABLE = re.compile(r"trials|events|markers|participants|subjects|sessions|channels|meta|info|index|summary")


def refuse_unusable_options(options: RecordingOptions, files: Sequence[Path], label_tables: Sequence[Path]) -> None:
    kinds = set(map(suffix_of, files))
    has_table = bool(kinds - _NOT_TABLES)
    # Each option: whether these files can use it, and what could.
    needs = {
        "time_column": (has_table, "tables"),
        "layout": (has_table, "tables"),
        "decimal": (has_table, "tables"),
        "id_column": (has_table or label_tables, "tables"),
        "label_column": (
            has_table or label_tables or ".npz" in kinds or Events.of(options).is_table,
            "tables and .npz files",
        ),
        "axes": (kinds & {".npy", ".npz"}, ".npy and .npz files"),
    }
    for name, (usable, what) in needs.items():
        if not usable and getattr(options, name) != getattr(RecordingOptions, name):
            raise UserError(f"--{name} applies only to {what}, not to {files[0]}. Remove it.")
    if Events.of(options).is_annotations and kinds.isdisjoint({".edf", ".bdf", *FORMATS}):
        raise UserError(
            f"--events annotations: {files[0]} cannot hold any. Name a marker column, or a table of events."
        )
    if options.events and options.label_pattern:
        raise UserError("--events and --label_pattern both give the classes. Remove one.")
    if ".npy" not in kinds and any(name.endswith(".npy") for name in options.labels):
        raise UserError(f"--labels as an .npy file applies only to .npy files, not to {files[0]}. Name a table.")


def refuse_unmatched_labels(
    options: RecordingOptions, recordings: Sequence[Recording], label_tables: Sequence[Path]
) -> None:
    first, pattern = recordings[0], options.label_pattern
    labelled = label_tables or options.events or any(each.label or each.regression for each in recordings)
    if options.label_column and not labelled:
        cause = f"{first.file} has no such column, or it is empty (its channels: {listed(first.channels)})"
        raise UserError(f"--label_column {options.label_column}: {cause}. Check the name.")
    if pattern and not any(by_pattern(pattern, each.file, "--label_pattern") for each in recordings):
        raise UserError(f"--label_pattern '{pattern}' matches no file's name, such as {first.file}. Check it.")


def class_in_a_channel(recordings: Sequence[Recording]) -> str | None:
    """A channel, among real signals, that holds nothing but each class's own integer. Judged on a sample."""
    sample = recordings[:: -(-len(recordings) // _SAMPLED)]
    labels = [each.label for each in sample]
    if not 2 <= len(set(labels)) <= len(sample) / 2:
        return None
    starts = [each.signal.read(0, _SAMPLED) for each in sample]
    is_constant = np.all([(values == values[:, :1].round()).all(1) for values in starts], 0)
    for column in () if is_constant.all() else np.flatnonzero(is_constant).tolist():
        codes = [float(values[column, 0]) for values in starts]
        if len(set(codes)) == len(set(labels)) == len(set(zip(codes, labels, strict=True))):
            return str(sample[0].channels[column])
    return None


def pass_over_side_tables(found: Found, files: Sequence[Path]) -> None:
    """A list of trials or subjects has such a name, or at least no number in it, and no channel of the recordings."""
    tables = {str(file): file.stem.lower() for file in files if suffix_of(file) not in _NOT_TABLES}
    suspects = {file for file, stem in tables.items() if _SIDE_TABLE.search(stem)}
    others = [each for each in found.recordings if each.file not in suspects]
    samples: Counter[tuple[str, ...]] = Counter()
    for recording in others:
        samples[recording.channels] += recording.length
    channels = {name for usual, _ in samples.most_common(1) for name in usual}
    suspects |= {each.file for each in others if not re.search(r"\d", tables.get(each.file, "0"))}
    side = suspects - {each.file for each in found.recordings if channels.intersection(each.channels)}
    if others and side:
        found.recordings = [each for each in found.recordings if each.file not in side]
        found.skipped = [each for each in found.skipped if each.file not in side]
        found.notes.append(f"These tables hold no recording, and are ignored: {listed(sorted(side))}.")
