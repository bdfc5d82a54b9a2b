"""`samestep inspect pretrain|finetune`: what training would see of some recordings."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from samestep.readers.series.options import PreprocessingOptions, RecordingOptions, WindowOptions
from samestep.readers.series.signal.recording import Recording, tally
from samestep.readers.series.signal.windows import Windows
from samestep.readers.splits.policy import load
from samestep.tasks.common.inspection import Cell, InspectOptions, inspect, shown, spread
from samestep.tasks.series.evaluation.plots import signal_image
from samestep.tasks.series.options import SeriesOptions
from samestep.tasks.series.reader import RecordingReader
from samestep.utils.text.phrases import counted

_SAMPLES_SHOWN = 1000


@dataclass
class Options(PreprocessingOptions, RecordingOptions, WindowOptions, InspectOptions):
    """Show the recordings, channels, classes and windows in some data, and why any would be left out."""

    labelled: ClassVar[bool] = False

    seed: int = SeriesOptions.seed
    """As in training, where it decides which recordings are held out."""


@dataclass
class FinetuneOptions(Options):
    __doc__ = Options.__doc__
    labelled: ClassVar[bool] = True


def main(args: Options) -> None:
    reader = RecordingReader(args.for_training(SeriesOptions), args.labelled, limit=args.limit)

    def lines(recordings: list[Recording]) -> Iterator[dict[str, Any]]:
        counts = np.bincount(reader.cut(recordings).owners).tolist()
        return (_as_json(each) | {"windows": count} for each, count in zip(recordings, counts, strict=True))

    inspect(args, load(reader), lines, _describe, lambda recordings: list(_cells(reader.cut(recordings))))


def _cells(windows: Windows) -> Iterator[Cell]:
    for index in shown(len(windows)):
        recording = windows.recording(index)
        image = signal_image(windows.read(index)[:, :_SAMPLES_SHOWN], recording.channels)
        yield image, f"{recording.label or 'no class'}\n{recording.name.rpartition('/')[2][-22:]}"


def _as_json(recording: Recording) -> dict[str, Any]:
    sums = np.sum([np.nansum(block, 1, dtype=float) for block in recording.signal.blocks()], 0).tolist()
    counts = [recording.length - gaps for gaps in recording.missing]
    return {
        "file": recording.file,
        "id": recording.id or None,
        "start": recording.offset or 0,
        "label": recording.label,
        "group": recording.group,
        "channels": len(recording.channels),
        "channel_names": recording.channels,
        "length": recording.length,
        "rate": recording.rate,
        "start_seconds": None if (seconds := recording.seconds()) is None else round(seconds, 6),
        "missing": sum(recording.missing),
        "mean": [float(f"{total / count:.6g}") if count else None for total, count in zip(sums, counts, strict=True)],
    }


def _describe(recordings: list[Recording]) -> Iterator[str]:
    yield f"samples: {spread(each.length for each in recordings)}"
    if rates := [each.rate for each in recordings if each.rate]:
        seconds = [each.length / each.rate for each in recordings if each.rate]
        yield f"sampling rate: {spread(rates)} Hz; seconds: {spread(seconds)}"
    wholes = {(each.file, each.id): each for each in recordings}.values()
    if len(wholes) < len(recordings):
        gaps = sum(len(each.gaps) for each in wholes)
        yield f"cut from {counted(len(wholes), 'recording')}" + f", with {counted(gaps, 'gap')} in time" * bool(gaps)
    if missing := sum(sum(each.missing) for each in recordings):
        yield f"missing values: {missing:,} of {sum(each.length * len(each.channels) for each in recordings):,}"
    if groups := tally(each.group for each in recordings):
        yield f"groups: {groups}"
