"""Predictions, drawn over the signal that they were made from."""

from collections import defaultdict
from collections.abc import Sequence
from colorsys import hsv_to_rgb
from pathlib import Path

import numpy as np
from PIL import Image

from samestep.readers.series.signal.recording import Array, Recording
from samestep.readers.series.signal.windows import Windows
from samestep.tasks.common.figures import as_image, literal, new_figure
from samestep.tasks.series.evaluation.plots import MOST_CHANNELS, draw_signal

MOST_DRAWN = 12  # recordings
_WIDTH = 1000  # columns of pixels, about


def whole_recordings(windows: Windows) -> list[list[int]]:
    """Each one's pieces, which gaps or events have cut it into."""
    pieces = defaultdict(list)
    for number, each in enumerate(windows.recordings):
        pieces[each.file, each.id].append(number)
    return list(pieces.values())


def timeline_image(windows: Windows, outputs: Array, classes: Sequence[str]) -> Image.Image:
    """For each recording, a strip of the probabilities or predicted values, and the signal in its class's colour."""
    drawn = whole_recordings(windows)[:MOST_DRAWN]
    colours = [hsv_to_rgb((0.57 + 0.38 * number) % 1, 0.7, 0.85) for number in range(len(classes))]
    figure = new_figure(14, 0.5 + 3.5 * len(drawn))
    panels = figure.subplots(2 * len(drawn), height_ratios=[1, 3] * len(drawn)).reshape(-1, 2)
    for numbers, (strip, signal) in zip(drawn, panels, strict=True):
        pieces = [windows.recordings[number] for number in numbers]
        first, end = pieces[0], max(_time(each, each.length) for each in pieces)
        times, columns = np.linspace(0, end, _WIDTH), _by_pixel(windows, outputs, numbers, end)
        if classes:
            layers = strip.stackplot(times, columns.T, step="mid", colors=colours)
            for number, colour in enumerate(colours):
                is_likeliest = (columns.argmax(1) == number) & ~np.isnan(columns[:, 0])
                tint = MOST_CHANNELS * is_likeliest - 0.5
                signal.fill_between(times, -0.5, tint, step="mid", facecolor=colour, alpha=0.3)
        else:
            strip.plot(times, columns)
        outline = _outline(pieces, end)
        draw_signal(signal, np.linspace(0, end, outline.shape[1]), [outline], first.channels)
        title = "/".join(Path(first.file).parts[-3:]) + (f" #{first.id}" if first.id else "")
        strip.set(
            title=literal(title, 120), ylabel="probability" if classes else "prediction", xlim=(0, end), xticks=[]
        )
        signal.set(xlabel="seconds" if first.rate else "samples", xlim=(0, end))
    if classes:  # a name that starts with _ would be left out
        figure.legend(layers, [f" {literal(name)}" for name in classes], loc="outside upper center", ncols=6)
    return as_image(figure)


def _time(piece: Recording, sample: int) -> float:
    """In seconds where the sampling rate is known, and else in samples."""
    return piece.seconds(sample) or (0 if piece.rate else (piece.offset or 0) + sample)


def _by_pixel(windows: Windows, outputs: Array, numbers: list[int], end: float) -> Array:
    """[width, outputs]: the mean of the windows that cover each column of pixels, or NaN."""
    sums, counts = np.zeros((_WIDTH, outputs.shape[1])), np.zeros((_WIDTH, 1))
    for index in np.flatnonzero(np.isin(windows.owners, numbers)).tolist():
        piece, start = windows.recording(index), int(windows.starts[index])
        left, right = (int(_time(piece, at) / end * _WIDTH) for at in (start, start + int(windows.lengths[index])))
        sums[left : max(right, left + 1)] += outputs[index]
        counts[left : max(right, left + 1)] += 1
    return np.asarray(sums / np.where(counts, counts, np.nan))


def _outline(pieces: list[Recording], end: float) -> Array:
    """[channels, points]: the lowest and highest value of each column of pixels, so that no spike is lost."""
    step, channels = _time(pieces[0], 1) - _time(pieces[0], 0), min(MOST_CHANNELS, len(pieces[0].channels))
    count = min(_WIDTH, round(end / step))
    extremes = np.full((2, count, channels), np.nan, np.float32)
    for piece in pieces:
        done = 0
        for block in piece.signal.blocks():
            times = _time(piece, done) + step * (np.arange(block.shape[1]) + 0.5)
            columns, firsts = np.unique((times / end * count).astype(int).clip(max=count - 1), return_index=True)
            for extreme, pick in zip(extremes, (np.fmin, np.fmax), strict=True):
                extreme[columns] = pick(extreme[columns], pick.reduceat(block[:channels].T, firsts))
            done += block.shape[1]
    return extremes[0].T if count < _WIDTH else extremes.T.reshape(channels, -1)
