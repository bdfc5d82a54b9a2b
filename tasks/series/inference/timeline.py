"""Predictions, drawn over the signal that they were made from."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops, ImageColor, ImageDraw

from samestep.readers.series.recording import Array, Recording
from samestep.readers.series.signal.windows import Windows
from samestep.tasks.series.plots import MOST_CHANNELS, signal_picture
from samestep.utils.sheets import label_font

MOST_DRAWN = 12  # recordings
_LEFT, _WIDTH, _STRIP, _BAND, _TITLE, _AXIS = 90, 1000, 40, 45, 20, 26
_TICKS, _TINT = 10, 0.3


def whole_recordings(windows: Windows) -> list[list[int]]:
    """Each one's pieces, which gaps or events have cut it into."""
    pieces = defaultdict(list)
    for number, each in enumerate(windows.recordings):
        pieces[each.file, each.id].append(number)
    return list(pieces.values())


def timeline_picture(windows: Windows, outputs: Array, classes: Sequence[str]) -> Image.Image:
    """For each recording, a strip of the probabilities or predicted values, and the signal in its class's colour."""
    colours = np.array([ImageColor.getrgb(f"hsv({(205 + 137 * n) % 360}, 70%, 85%)") for n in range(outputs.shape[1])])
    panels = [_legend(classes, colours)] if classes else []
    panels += [_panel(windows, outputs, own, colours, bool(classes)) for own in whole_recordings(windows)[:MOST_DRAWN]]
    return Image.fromarray(np.concatenate([np.asarray(each) for each in panels]))


def _legend(classes: Sequence[str], colours: Array) -> Image.Image:
    in_a_row, font = 6, label_font(12)
    picture = Image.new("RGB", (_LEFT + _WIDTH + 30, 8 + 18 * -(-len(classes) // in_a_row)), "white")
    draw = ImageDraw.Draw(picture)
    for number, (name, colour) in enumerate(zip(classes, colours.tolist(), strict=True)):
        left, top = _LEFT + number % in_a_row * (_WIDTH // in_a_row), 6 + 18 * (number // in_a_row)
        draw.rectangle((left, top, left + 12, top + 12), tuple(colour))
        draw.text((left + 18, top + 6), name[:20], "black", font, "lm")
    return picture


def _panel(windows: Windows, outputs: Array, numbers: list[int], colours: Array, has_classes: bool) -> Image.Image:
    pieces = [windows.recordings[number] for number in numbers]
    end = max(_time(each, each.length) for each in pieces)
    names, font = pieces[0].channels[:MOST_CHANNELS], label_font()
    height = _BAND * max(2, len(names))
    picture = Image.new("RGB", (_LEFT + _WIDTH + 30, _TITLE + _STRIP + height + _AXIS), "white")
    draw, top = ImageDraw.Draw(picture), _TITLE + _STRIP
    title = "/".join(Path(pieces[0].file).parts[-3:]) + (f" #{pieces[0].id}" if pieces[0].id else "")
    draw.text((_LEFT, 4), title, "black", label_font(12))

    columns, signal = _by_pixel(windows, outputs, numbers, end), signal_picture(_outline(pieces, end), (_WIDTH, height))
    known = ~np.isnan(columns[:, 0])
    if has_classes:
        levels = (np.arange(_STRIP, 0, -1)[:, None, None] - 0.5) / _STRIP
        stacked = (columns.cumsum(1) < levels).sum(2).clip(max=len(colours) - 1)  # [strip, width]
        strip = np.where(known[:, None], colours[stacked], 255)
        picture.paste(Image.fromarray(strip.astype(np.uint8)), (_LEFT, _TITLE))
        tint = np.where(known[:, None], 255 - _TINT * (255 - colours[columns.argmax(1)]), 255)
        signal = ImageChops.multiply(signal, Image.fromarray(tint[None].astype(np.uint8).repeat(height, 0)))
        draw.text((_LEFT - 6, _TITLE + _STRIP / 2), "probability", "black", font, "rm")
    elif known.any():
        picture.paste(signal_picture(columns.T, (_WIDTH, _STRIP)), (_LEFT, _TITLE))
        draw.text((_LEFT - 6, _TITLE), f"{np.nanmax(columns):.4g}", "black", font, "rt")
        draw.text((_LEFT - 6, top), f"{np.nanmin(columns):.4g}", "black", font, "rs")
    picture.paste(signal, (_LEFT, top))
    for row, name in enumerate(names):
        draw.text((_LEFT - 6, top + (row + 0.5) * height / len(names)), name[:12], "black", font, "rm")
    for tick in _ticks(end):
        text = f"{tick:,.10g}{' s' if pieces[0].rate else ''}"
        draw.text((_LEFT + tick / end * _WIDTH, top + height + 4), text, "black", font, "mt")
    return picture


def _ticks(end: float) -> list[float]:
    """Round numbers from 0 to `end`."""
    power = 10.0 ** np.floor(np.log10(end / _TICKS))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= end / _TICKS)
    return list((step * np.arange(int(end / step + 1e-6) + 1)).tolist())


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
