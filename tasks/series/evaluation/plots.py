"""Images of signals and of scores."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from samestep.readers.series.signal.recording import Array
from samestep.tasks.common.figures import MOST_NAMES, as_image, literal, new_figure

if TYPE_CHECKING:  # matplotlib is slow to load, and only a run's last evaluation draws
    from matplotlib.axes import Axes

MOST_CHANNELS, _MOST_POINTS = 4, 2000
_SIGNAL, _RECONSTRUCTED, _MASKED = "#1f4e79", "#d9480f", "#eeeeee"


def draw_signal(axes: "Axes", times: Array, lines: Sequence[Array], channels: Sequence[str]) -> None:
    """The first few channels, each scaled into a band of its own. `lines` are [channels, time]: one, or two."""
    shown = np.ma.masked_invalid(np.stack(lines)[:, :MOST_CHANNELS])
    low, high = shown.min((0, 2), keepdims=True), shown.max((0, 2), keepdims=True)
    rows = np.arange(shown.shape[1])
    heights = rows[:, None] - 0.84 * ((shown - (low + high) / 2) / (high - low + 1e-30))
    for line, colour in zip(heights, (_SIGNAL, _RECONSTRUCTED), strict=False):
        axes.plot(times, line.T, color=colour, linewidth=1, marker=".", markersize=1)
    axes.set_yticks(rows, [literal(name, 12) for name in channels[: len(rows)]])
    axes.set(ylim=(len(rows) - 0.5, -0.5), xmargin=0)


def signal_image(values: Array, channels: Sequence[str]) -> Image.Image:
    """A thumbnail of [channels, time]."""
    figure = new_figure(2, 2)
    axes = figure.add_subplot()
    draw_signal(axes, np.arange(values.shape[1]), [values], channels)
    axes.set(xticks=[], yticks=[])
    return as_image(figure)


def reconstruction_image(windows: Sequence[Sequence[Array]], channels: Sequence[str]) -> Image.Image:
    """Each window is its values, the reconstructed ones and the masks."""
    figure = new_figure(11, len(windows) * max(2, len(channels[:MOST_CHANNELS])))
    figure.suptitle("Blue: the signal. Grey: masked. Orange: reconstructed.")
    for place, window in enumerate(windows, 1):
        axes, length = figure.add_subplot(len(windows), 1, place), window[0].shape[1]
        times = np.arange(0, length, -(-length // _MOST_POINTS))
        values, reconstructed, masks = (each[:, times] for each in window)
        for row, masked in enumerate(masks[:MOST_CHANNELS]):
            axes.fill_between(times, row - 0.5, row - 0.5 + masked, step="mid", facecolor=_MASKED)
        draw_signal(axes, times, [values, np.where(masks, reconstructed, np.nan)], channels)
    return as_image(figure)


def scatter_image(truth: Array, predicted: Array) -> Image.Image:
    """A perfect model lies on the diagonal."""
    figure = new_figure(6, 6)
    axes = figure.add_subplot(title="windows", xlabel="true", ylabel="predicted")
    axes.plot(truth, predicted, ".", color=_SIGNAL)
    axes.axline((truth[0], truth[0]), slope=1, color="grey", linewidth=1)
    axes.set_aspect("equal", "datalim")
    return as_image(figure)


def bars_image(values: Mapping[str, float], title: str) -> Image.Image:
    """A bar for each name, in order of size, with a line at their mean."""
    names, mean = sorted(values, key=values.__getitem__), float(np.mean(list(values.values())))
    figure = new_figure(7, 1.2 + 0.22 * min(len(names), MOST_NAMES))
    axes = figure.add_subplot(title=f"{title}; the line is their mean, {mean:.3g}", yticks=[], xmargin=0.1)
    bars = axes.barh(range(len(names)), [values[name] for name in names], color=_SIGNAL)
    axes.axvline(mean, color=_RECONSTRUCTED)
    if len(names) <= MOST_NAMES:
        axes.set_yticks(range(len(names)), map(literal, names))
        axes.bar_label(bars, fmt="%.3g", padding=3)
    return as_image(figure)
