"""Pictures of signals and of scores. They are drawn with Pillow, which loads far faster than matplotlib."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw

from samestep.readers.series.recording import Array
from samestep.utils.sheets import label_font

MOST_CHANNELS, _MOST_POINTS = 4, 2000
_SIGNAL, _RECONSTRUCTED, _HIDDEN = "#1f4e79", "#d9480f", "#eeeeee"


def signal_picture(
    values: Array, size: tuple[int, int], reconstructed: Array | None = None, masks: Array | None = None
) -> Image.Image:
    """The first few channels of [channels, time], each in a band of its own."""
    picture = Image.new("RGB", (2 * size[0], 2 * size[1]), "white")
    draw, shown = ImageDraw.Draw(picture), values[:MOST_CHANNELS]
    band, edges = picture.height / len(shown), np.linspace(0, picture.width, values.shape[1] + 1)
    middles = (edges[1:] + edges[:-1]) / 2
    for row, channel in enumerate(shown):
        lines = {_SIGNAL: channel}
        if reconstructed is not None and masks is not None:
            lines[_RECONSTRUCTED] = np.where(masks[row], reconstructed[row], np.nan)
            for start, stop in _runs(masks[row] > 0):
                draw.rectangle((edges[start], row * band, edges[stop], (row + 1) * band), _HIDDEN)
        drawn = np.concatenate([line[np.isfinite(line)] for line in lines.values()])
        low, high = (float(drawn.min()), float(drawn.max())) if len(drawn) else (0.0, 0.0)
        for colour, line in lines.items():
            heights = (row + 0.5 - 0.84 * (line - (low + high) / 2) / (high - low or 1)) * band
            for start, stop in _runs(np.isfinite(line)):
                step = -(-len(line) // _MOST_POINTS)
                points = list(zip(middles[start:stop:step].tolist(), heights[start:stop:step].tolist(), strict=True))
                if len(points) > 1:
                    draw.line(points, colour, 3)
                else:
                    draw.circle(points[0], 3, colour)
    draw.rectangle((0, 0, picture.width - 1, picture.height - 1), outline="grey")
    return picture.reduce(2)


def reconstruction_picture(windows: Sequence[Sequence[Array]], channels: Sequence[str]) -> Image.Image:
    """Each window is its values, the reconstructed ones and the masks."""
    names, left, top, width = channels[:MOST_CHANNELS], 80, 26, 800
    height = max(140, 70 * len(names))
    picture = Image.new("RGB", (left + width + 10, top + len(windows) * (height + 10)), "white")
    draw = ImageDraw.Draw(picture)
    draw.text((left, 6), "Blue: the signal. Grey: masked. Orange: reconstructed.", "black", label_font(12))
    for number, (values, reconstructed, masks) in enumerate(windows):
        start = top + number * (height + 10)
        picture.paste(signal_picture(values, (width, height), reconstructed, masks), (left, start))
        for row, name in enumerate(names):
            draw.text((left - 6, start + (row + 0.5) * height / len(names)), name[:10], "black", label_font(), "rm")
    return picture


def confusion_picture(matrices: Mapping[str, Array], classes: Sequence[str]) -> Image.Image:
    """Matrices side by side, each shaded by the share of its row."""
    font, names = label_font(), [name[:24] for name in classes]
    cell = int(np.clip(720 // len(names), 2, 56))
    named = cell >= 12
    margin = 30 + (max(int(font.getlength(name)) for name in names) if named else 0)
    side = max(260, margin + cell * len(names) + 10)
    picture = Image.new("RGB", (side * len(matrices), 20 + margin + cell * len(names)), "white")
    for number, (title, matrix) in enumerate(matrices.items()):
        shares = matrix / np.maximum(1, matrix.sum(1, keepdims=True))
        colours = (255 - shares[..., None] * (224, 177, 134)).astype(np.uint8).repeat(cell, 0).repeat(cell, 1)
        left, top = number * side + margin, 30
        picture.paste(Image.fromarray(colours), (left, top))
        draw = ImageDraw.Draw(picture)
        draw.rectangle((left, top, left + len(colours), top + len(colours)), outline="grey")
        draw.text((number * side + 6, 8), f"{title}: true (rows) by predicted", "black", label_font(12))
        for index, name in enumerate(names if named else ()):
            draw.text((left - 5, top + (index + 0.5) * cell), name, "black", font, "rm")
            upright = Image.new("RGB", (margin - 20, cell), "white")
            ImageDraw.Draw(upright).text((margin - 24, cell / 2), name, "black", font, "rm")
            picture.paste(upright.rotate(90, expand=True), (left + index * cell, top + len(colours) + 1))
        for row, column in np.argwhere(matrix).tolist() if cell >= 24 else ():
            place = (left + (column + 0.5) * cell, top + (row + 0.5) * cell)
            draw.text(place, str(matrix[row, column]), "white" if shares[row, column] > 0.5 else "black", font, "mm")
    return picture


def scatter_picture(truth: Array, predicted: Array) -> Image.Image:
    """Predictions against targets, on one scale. A perfect model lies on the diagonal."""
    left, top, side, font = 70, 30, 400, label_font()
    picture = Image.new("RGB", (left + side + 20, top + side + 30), "white")
    draw, both = ImageDraw.Draw(picture), np.stack([truth, predicted])[:, np.isfinite(predicted)]
    low, high = float(both.min(initial=truth.min())), float(both.max(initial=truth.max()))
    draw.text((6, 8), "windows: predicted (up) by true (across)", "black", label_font(12))
    draw.rectangle((left, top, left + side, top + side), outline="grey")
    draw.line((left, top + side, left + side, top), "grey")
    for value, place in ((low, 0), (high, side)):
        draw.text((left - 6, top + side - place), f"{value:.4g}", "black", font, "rm")
        draw.text((left + place, top + side + 6), f"{value:.4g}", "black", font, "mt")
    for across, up in np.unique(((both - low) / (high - low or 1) * side).round(), axis=1).T.tolist():
        draw.circle((left + across, top + side - up), 2, _SIGNAL)
    return picture


def bars_picture(values: Mapping[str, float], title: str) -> Image.Image:
    """A bar for each name, from 0 and in order of size, with a line at their mean."""
    font, ranked = label_font(), sorted(values.items(), key=lambda pair: pair[1])
    row = int(np.clip(1600 // len(ranked), 1, 16))
    named = row >= 12
    left, top, width = 12 + (max(int(font.getlength(name[:24])) for name in values) if named else 0), 30, 400
    picture = Image.new("RGB", (left + width + 70, top + row * len(ranked) + 10), "white")
    draw, mean = ImageDraw.Draw(picture), float(np.mean(list(values.values())))
    scale = width / (ranked[-1][1] or 1)
    draw.text((6, 8), f"{title}; the line is their mean, {mean:.3g}", "black", label_font(12))
    for index, (name, value) in enumerate(ranked):
        start = top + index * row
        draw.rectangle((left, start, left + value * scale, start + row - 1 - 2 * named), _SIGNAL)
        if named:
            draw.text((left - 6, start + row / 2), name[:24], "black", font, "rm")
            draw.text((left + width + 8, start + row / 2), f"{value:.3g}", "black", font, "lm")
    draw.line((left + mean * scale, top - 3, left + mean * scale, picture.height - 8), _RECONSTRUCTED, 2)
    return picture


def _runs(flags: Array) -> list[list[int]]:
    """The start and stop of each run of True."""
    return list(np.flatnonzero(np.diff(np.r_[False, flags, False])).reshape(-1, 2).tolist())
