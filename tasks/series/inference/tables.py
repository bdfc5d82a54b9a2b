"""What `samestep predict` and `samestep embed` write of new recordings."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from samestep.readers.series.options import RecordingOptions, WindowOptions
from samestep.readers.series.recording import Array
from samestep.readers.series.signal.windows import Windows
from samestep.tasks.common.inference import pick_device
from samestep.tasks.series.inference.applying import over_windows
from samestep.tasks.series.inference.new_data import read_windows
from samestep.tasks.series.metrics import by_recording
from samestep.tasks.series.model import Classifier
from samestep.tasks.series.saving import load

PLACE = ("file", "id", "start", "stop")
COLUMNS = (*PLACE, "label", "probability")
TARGET_COLUMNS = (*PLACE, "prediction")
SECONDS = ("start_seconds", "stop_seconds")


class _Place(NamedTuple):
    samples: tuple[str, str, int, int]  # as in PLACE, counted from the start of the whole recording
    seconds: tuple[float | None, ...]


def window_probabilities(folder: Path, windows: Windows, batch_size: int, device: str | None) -> Array:
    """[windows, classes], or a regressor's [windows, 1]"""
    model = load(folder).to(pick_device(device)).eval()
    assert isinstance(model, Classifier)
    return over_windows(model.predictions, model.card, windows, batch_size).astype(float)


def prediction_rows(
    windows: Windows, probabilities: Array, classes: Sequence[str], per_window: bool, seconds: bool = False
) -> tuple[list[str], list[list[object]]]:
    """The header and the rows. Without `classes`, the one column of `probabilities` is a regressor's."""
    outputs = probabilities if per_window else by_recording(probabilities, windows.owners)
    cells: list[list[Any]] = [[float(f"{value:.7g}")] for value in outputs[:, 0]]
    header = list(TARGET_COLUMNS)
    if classes:
        # A class such as -1 is written as a number, or it would be escaped like a spreadsheet's formula.
        labels = [int(name) if _is_integer(name) else name for name in classes]
        cells = [[labels[row.argmax()], row.max(), *row] for row in outputs.round(6)]
        header = [*COLUMNS, *(f"p_{name}" for name in classes)]
    seconds = seconds and any(each.rate for each in windows.recordings)
    places = zip(_places(windows, per_window), cells, strict=True)
    rows: list[list[object]] = [[*place.samples, *own, *place.seconds * seconds] for place, own in places]
    return [*header, *SECONDS * seconds], rows


def embed(folder: Path, paths: Sequence[str], options: Any, batch_size: int, device: str | None) -> tuple[Any, Array]:
    """A table with a row for each window, and their embeddings. `options` say how recordings are read and cut."""
    assert isinstance(options, RecordingOptions) and isinstance(options, WindowOptions)
    model = load(folder).to(pick_device(device)).eval()
    windows = read_windows(model.card, paths, options, options)
    places = _places(windows, per_window=True)
    recordings = [windows.recording(index) for index in range(len(windows))]
    columns = {name: [each.samples[index] for each in places] for index, name in enumerate(PLACE)}
    optional: dict[str, list[Any]] = {
        name: [each.seconds[index] for each in places] for index, name in enumerate(SECONDS)
    }
    optional |= {name: [getattr(each, name) for each in recordings] for name in ("label", "group")}
    columns |= {name: values for name, values in optional.items() if any(each is not None for each in values)}
    return pa.table(columns), over_windows(model.embeddings, model.card, windows, batch_size)


def _places(windows: Windows, per_window: bool) -> list[_Place]:
    spans = [(number, 0, each.length) for number, each in enumerate(windows.recordings)]
    if per_window:
        spans = list(zip(windows.owners.tolist(), windows.starts.tolist(), windows.lengths.tolist(), strict=True))
    places = []
    for number, start, length in spans:
        recording = windows.recordings[number]
        first, times = (recording.offset or 0) + start, map(recording.seconds, (start, start + length))
        rounded = tuple(None if each is None else round(each, 6) for each in times)
        places.append(_Place((recording.file, recording.id, first, first + length), rounded))
    return places


def _is_integer(name: str) -> bool:
    return name.removeprefix("-").isdecimal() and str(int(name)) == name
