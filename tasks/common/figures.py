"""Figures that several tasks draw."""

import warnings
from collections.abc import Mapping, Sequence
from io import BytesIO
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from samestep.utils import sheets

if TYPE_CHECKING:  # matplotlib is slow to load, and few evaluations draw
    from matplotlib.figure import Figure

MOST_NAMES, _MOST_COUNTS = 60, 20  # along an axis, beyond which the text would overlap


def new_figure(width: float, height: float) -> "Figure":
    """In inches, of 80 pixels."""
    from matplotlib.figure import Figure

    return Figure((width, height), dpi=80, layout="constrained")


def as_image(figure: "Figure") -> Image.Image:
    file = BytesIO()
    with warnings.catch_warnings(action="ignore"):  # of letters that the font lacks
        figure.savefig(file, format="png", dpi="figure")
    return Image.open(file).convert("RGB")


def literal(name: str, length: int = 24) -> str:
    return sheets.literal(name[:length])


def confusion_image(levels: Mapping[str, tuple[NDArray[Any], NDArray[Any]]], classes: Sequence[str]) -> Image.Image:
    """A matrix for each title's true and predicted classes, shaded by the share of its row."""
    side, numbers = min(12, 3.5 + 0.3 * len(classes)), np.arange(len(classes))
    figure = new_figure(side * len(levels), side)
    for place, (title, (truth, predicted)) in enumerate(levels.items(), 1):
        counts = np.zeros((len(classes), len(classes)), int)
        np.add.at(counts, (truth, predicted), 1)
        shares = counts / np.maximum(1, counts.sum(1, keepdims=True))
        axes = figure.add_subplot(1, len(levels), place, title=title, xlabel="predicted", ylabel="true")
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        if len(classes) <= MOST_NAMES:
            axes.set_xticks(numbers, map(literal, classes), rotation=90)
            axes.set_yticks(numbers, map(literal, classes))
        for row, column in np.argwhere(counts) if len(classes) <= _MOST_COUNTS else ():
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, counts[row, column], color=colour, ha="center", va="center")
    return as_image(figure)
