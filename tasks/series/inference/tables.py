"""What `samestep predict` and `samestep embed` write of new recordings."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from samestep.readers.series.signal.recording import Array
from samestep.readers.series.signal.windows import Windows
from samestep.tasks.series.evaluation.metrics import by_recording

Columns = dict[str, list[Any]]


def prediction_columns(windows: Windows, outputs: Array, classes: Sequence[str], per_window: bool) -> Columns:
    """Without `classes`, the one column of `outputs` is a regressor's."""
    places, seconds = _places(windows, per_window)
    outputs = outputs if per_window else by_recording(outputs, windows.owners)
    if not classes:
        return places | {"prediction": [float(f"{value:.7g}") for value in outputs[:, 0]]} | seconds
    # A class such as -1 is written as a number, or it would be escaped like a spreadsheet's formula.
    labels = [int(name) if _is_integer(name) else name for name in classes]
    outputs = outputs.round(6)
    likeliest = {"label": [labels[index] for index in outputs.argmax(1)], "probability": outputs.max(1).tolist()}
    each_class = {f"p_{name}": column.tolist() for name, column in zip(classes, outputs.T, strict=True)}
    return places | likeliest | each_class | seconds


def embedding_table(windows: Windows, vectors: Array) -> pa.Table:
    """A row for each window."""
    places, seconds = _places(windows, per_window=True)
    recordings = [windows.recording(index) for index in range(len(windows))]
    labels = {name: [getattr(each, name) for each in recordings] for name in ("label", "group")}
    known = {name: column for name, column in labels.items() if any(column)}
    embeddings = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    return pa.table(places | seconds | known | {"embedding": embeddings})


def _places(windows: Windows, per_window: bool) -> tuple[Columns, Columns]:
    """Where each row lies in its whole recording: in samples and, where a sampling rate is known, in seconds."""
    rows = windows if per_window else Windows(windows.recordings, 0, 0)
    places: Columns = defaultdict(list)
    seconds: Columns = defaultdict(list)
    for index, (start, length) in enumerate(zip(rows.starts.tolist(), rows.lengths.tolist(), strict=True)):
        recording = rows.recording(index)
        places["file"].append(recording.file)
        places["id"].append(recording.id)
        for name, sample in (("start", start), ("stop", start + length)):
            time = recording.seconds(sample)
            places[name].append((recording.offset or 0) + sample)
            seconds[f"{name}_seconds"].append(time and round(time, 6))
    return places, seconds if any(each.rate for each in windows.recordings) else {}


def _is_integer(name: str) -> bool:
    return name.removeprefix("-").isdecimal() and str(int(name)) == name
