"""Using a saved classifier on new recordings."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from samestep.readers.series.recording import Array
from samestep.readers.series.windows import Windows
from samestep.tasks.common.inference import batches, pick_device
from samestep.tasks.series.data import Examples
from samestep.tasks.series.metrics import by_recording
from samestep.tasks.series.saving import load

COLUMNS = ("file", "id", "start", "stop", "label", "probability")


@torch.no_grad()
def window_probabilities(folder: Path, windows: Windows, batch_size: int, device: str | None) -> Array:
    """[windows, classes]"""
    model = load(folder).to(pick_device(device)).eval()
    examples, probabilities = Examples(windows, model.card), np.empty((len(windows), len(model.card.classes)))
    by_length = np.argsort(windows.lengths, kind="stable").tolist()
    for indices in batches(by_length, batch_size):
        batch = examples.batch(indices)
        logits = model(batch["values"], lengths=batch["lengths"])
        probabilities[indices] = logits.softmax(1).cpu().numpy()
    return probabilities


def prediction_rows(
    windows: Windows, probabilities: Array, classes: Sequence[str], per_window: bool
) -> tuple[list[str], list[list[object]]]:
    """The header and the rows. `start` and `stop` count samples from the recording's beginning."""
    if per_window:
        places = list(zip(windows.owners.tolist(), windows.starts.tolist(), windows.lengths.tolist(), strict=True))
    else:
        places = [(number, 0, each.length) for number, each in enumerate(windows.recordings)]
        probabilities = by_recording(probabilities, windows.owners)
    # A class such as -1 is written as a number, or it would be escaped like a spreadsheet's formula.
    labels = [int(name) if name.removeprefix("-").isdecimal() and str(int(name)) == name else name for name in classes]
    rows: list[list[object]] = []
    for (number, start, length), row in zip(places, probabilities.round(6), strict=True):
        recording = windows.recordings[number]
        first = (recording.offset or 0) + start
        rows.append([recording.file, recording.id, first, first + length, labels[row.argmax()], row.max(), *row])
    return [*COLUMNS, *(f"p_{name}" for name in classes)], rows
