"""NumPy files. An .npy file is mapped where it lies; nothing is ever unpickled."""

import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from samestep.readers.series.limits import MOST_CHANNELS, MOST_RECORDINGS, check_size
from samestep.readers.series.options import RecordingOptions
from samestep.readers.series.people import find_person_column
from samestep.readers.series.signal.recording import Array, Found, Recording, Signal, label_text, positions
from samestep.readers.series.tables.archive import without_padding
from samestep.readers.splits.names import split_in
from samestep.readers.tables.table import distinct_names, plain_name
from samestep.utils.errors import BadExample, UserError
from samestep.utils.text.phrases import listed

_VALUES = ("x", "data", "signals", "signal", "values", "series", "samples", "eeg", "arr0")
_LABELS = ("y", "labels", "label", "targets", "target", "classes", "arr1")
_NAMES = ("channels", "channelnames", "chnames", "columns")
_RATES = ("sfreq", "fs", "srate", "rate", "samplingrate", "samplerate", "samplingfrequency")
_ALWAYS_UNPACKED, _MOST_GROWTH = 1 << 28, 200  # bytes, and times the size of the file
_USUAL_CHANNELS = 64  # in an unlabelled two-axis array that --axes does not explain


def label_file(path: Path) -> Path | None:
    """The labels beside an array: y_train.npy for X_train.npy, labels.npy for data.npy, a_labels.npy for a.npy."""
    word = re.compile(rf"(?<![a-z])({'|'.join(_VALUES[:-1])})(?![a-z])", re.IGNORECASE)
    stems = [word.sub(name, path.stem, 1) for name in ("y", "Y", *_LABELS[1:4])]
    stems += [f"{path.stem}_{name}" for name in _LABELS[:3]]
    others = (path.with_stem(stem) for stem in stems if stem != path.stem)
    return next((other for other in others if other.is_file()), None)


def load_array(path: Path) -> Array:
    with _reading(path):
        array = np.load(path, mmap_mode="r")
        if not isinstance(array, np.ndarray):
            raise BadExample(str(path), "is an .npz archive. Rename it to end in .npz")
        return array


def read_npy(path: Path, options: RecordingOptions, alone: bool, channels: int | None) -> Found:
    given = [Path(name).expanduser() for name in options.labels if name.endswith(".npy")]
    beside = label_file(path) or next((file for file in given if len(load_array(file)) == len(load_array(path))), None)
    labels = load_array(beside) if beside else None
    return _from_array(path, path.absolute(), load_array(path), labels, None, options, alone, channels)


def archive_splits(path: Path) -> set[str]:
    """The splits that an .npz file's arrays are named for, if there are several."""
    if path.suffix.lower() == ".npz":
        with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            marks = set(filter(None, map(split_in, archive.namelist())))
            return marks if len(marks) > 1 else set()
    return set()


def read_npz(path: Path, options: RecordingOptions, alone: bool, channels: int | None, split: str) -> Found:
    """An archive that holds X_train and X_test gives the part that `split` names."""
    with _reading(path), zipfile.ZipFile(path) as packed, np.load(path) as archive:
        unpacked, most = sum(each.file_size for each in packed.infolist()), _MOST_GROWTH * path.stat().st_size
        check_size(path, unpacked, max(most, _ALWAYS_UNPACKED), "bytes when unpacked", "Save it without compression")
        parts = {split_in(key) for key in archive.files} - {None}
        split = str(min(parts, key=str)) if len(parts) == 1 else split
        own = [key for key in archive.files if split_in(key) in (None, split)]
        keys = {re.sub(r"train(ing)?|test|val(id(ation)?)?", "", plain_name(key)): key for key in own}
        keys |= {plain_name(key): key for key in own}

        unused = dict.fromkeys(own)

        def take(usual: Sequence[str | None]) -> Array | None:
            key = next((keys[plain_name(name)] for name in usual if name and plain_name(name) in keys), None)
            unused.pop(key, None)
            return archive[key] if key else None

        values = take(own) if len(own) == 1 else take(_VALUES)
        if values is None:
            raise BadExample(str(path), f"has no array X or data for {split} (found: {listed(archive.files)})")
        labels = take([options.label_column] if options.label_column else _LABELS)
        found = _from_array(path, values, values, labels, take([options.group]), options, alone, channels)
        names, rate = take(_NAMES), take(_RATES)
        person = find_person_column(keys) if options.auto_group and not options.group else None
        if person and archive[keys[person]].size == len(found.recordings):
            people = per_recording(take([person]), len(found.recordings), f"{path}: the people")
            for recording, name in zip(found.recordings, people, strict=True):
                recording.person, recording.person_source = name, f"the array {person}"
    if unused:
        found.notes.append(f"Arrays ignored: {listed(unused)}.")
    if rate is not None and not (rate.size == 1 and rate.dtype.kind in "fiu" and 0 < rate.item() < np.inf):
        found.notes.append(f"warning: the sampling rate in {path} is not one number above 0, and is ignored.")
        rate = None
    for recording in found.recordings:
        recording.rate = None if rate is None else float(rate.item())
        if names is not None and names.shape == (len(recording.channels),):
            recording.channels = tuple(distinct_names(label_text(name) or "" for name in names))
    return found


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "object" in str(error).lower():
            fix = "Save numbers or strings, with NaN after the end of short recordings"
            raise BadExample(str(path), f"holds Python objects, which are not safe to load. {fix}") from None
        raise BadExample(str(path), "is not an intact NumPy file. Copy or save it again") from None


def _from_array(
    path: Path,
    source: Array | Path,
    array: Array,
    labels: Array | None,
    groups: Array | None,
    options: RecordingOptions,
    alone: bool,
    channels: int | None,
) -> Found:
    if array.dtype.kind not in "fiub" or not 1 <= array.ndim <= 3 or not array.size:
        raise BadExample(str(path), f"must hold numbers on one to three axes, not {array.dtype} of shape {array.shape}")
    axes = _axes(array.shape, labels, alone, channels) if options.axes == "auto" else options.axes
    if len(axes) != array.ndim:
        raise UserError(f"{path} has the shape {array.shape}, which --axes {axes} does not fit.")
    count = len(array) if axes[0] == "n" else 1
    check_size(path, count, MOST_RECORDINGS, "recordings", "Check --axes, or divide it into several files")
    check_size(path, len(Signal(source, axes).view()), MOST_CHANNELS, "channels", "Check --axes")
    found, names = Found(), positions(len(Signal(source, axes).view()))
    if options.axes == "auto" and array.ndim > 1:
        words = ", ".join({"n": "recordings", "c": "channels", "t": "time"}[axis] for axis in axes)
        found.notes.append(f"Arrays are read as [{words}]. If that is wrong, set --axes.")
    texts = [
        per_recording(each, count, f"{path}: the {what}") for each, what in ((labels, "labels"), (groups, "groups"))
    ]
    for item, (label, group) in enumerate(zip(*texts, strict=True)):
        view = Signal(source, axes, item).view()
        stop = without_padding(view).shape[1] if np.isnan(view[:, -1]).all() else None
        signal, id = Signal(source, axes, item, stop=stop), str(item) if axes[0] == "n" else ""
        found.recordings.append(Recording(signal, names, str(path), id, label, group))
    return found


def _axes(shape: tuple[int, ...], labels: Array | None, alone: bool, channels: int | None) -> str:
    if len(shape) == 1:
        return "t"
    first, second = shape[-2:]
    order = "tc" if (second == channels if channels in (first, second) else first > second) else "ct"
    if len(shape) == 3:
        return "n" + order
    if labels is not None and labels.size > 1:
        return "nt"
    if channels is not None:
        return "nt" if channels == 1 and min(shape) > 1 else order
    return "nt" if alone and min(shape) > _USUAL_CHANNELS else order


def per_recording(values: Array | None, count: int, what: str) -> list[str | None]:
    if values is None:
        return [None] * count
    if values.ndim == 2 and values.shape[1] > 1 and values.dtype.kind in "fiub" and (values.sum(1) == 1).all():
        values = values.argmax(1)  # one-hot
    if values.size != count:
        raise UserError(f"{what} number {values.size:,} and the recordings {count:,}. Check them, and --axes.")
    return [label_text(value) for value in values.ravel().tolist()]
