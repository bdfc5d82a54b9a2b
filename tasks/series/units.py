"""Whether new recordings are in the units of the training data. A model's output would not show it.

A window's level is its root mean square against the training data's, in the median channel. Units scale it, and a
quiet recording keeps it if it has an offset. A model saves how far its training data's levels reached.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from samestep.readers.series.signal.recording import Array
from samestep.readers.series.signal.windows import Windows
from samestep.tasks.series.config import ModelConfig
from samestep.utils.text.phrases import counted

_MARGIN = 6  # times beyond those levels: below the 9.8 of g and m/s², and above what differs between people
_STATED_MARGIN = 100  # a file that states its unit may be loud or quiet, but the training data may have had another
_UNKNOWN_LEVELS = (1 / 30, 30)
_TRAINING_WINDOWS, _FILE_WINDOWS = 2048, 32
_RARE = 0.05  # of a class's windows, at each end: artefacts and lost contact


def usual_levels(config: ModelConfig, train: Windows) -> tuple[float, ...]:
    """The lowest and the highest, of any class but for its rare windows, and of any file."""
    by_class, by_file = defaultdict(list), defaultdict(list)
    for index, level in _levels(config, train, np.arange(len(train)), _TRAINING_WINDOWS):
        recording = train.recording(index)
        by_class[None if recording.regression else recording.label].append(level)
        by_file[recording.file].append(level)
    ends = [end for own in by_class.values() for end in np.quantile(own, [_RARE, 1 - _RARE])]
    ends += map(np.median, by_file.values())
    return tuple(float(f"{pick(ends):.2g}") for pick in (min, max)) if ends else ()


def other_units(config: ModelConfig, windows: Windows, option: str = "--scale ") -> str | None:
    """A refusal, if a file's values are far from all that the model was trained on."""
    files = defaultdict(list)
    for index in range(len(windows)):
        files[windows.recording(index).file].append(index)
    low, high = config.levels or _UNKNOWN_LEVELS
    unlike = {}
    for file, indices in files.items():
        levels = [level for _, level in _levels(config, windows, indices, _FILE_WINDOWS)]
        margin = _STATED_MARGIN if windows.recording(indices[0]).has_unit else _MARGIN
        if levels and not low / margin < np.median(levels) < high * margin:
            unlike[file] = float(np.median(levels)) / math.sqrt(low * high)
    if not unlike:
        return None
    file, ratio = next(iter(unlike.items()))
    others = f" (and {counted(len(unlike) - 1, 'more file')})" if len(unlike) > 1 else ""
    size = f"{float(f'{max(ratio, 1 / ratio):.2g}'):,.0f} times {'larger' if ratio > 1 else 'smaller'}"
    prefix = 1000.0 ** -round(math.log(ratio, 1000))
    example = f"{prefix if prefix != 1 else 1 / ratio:.2g}"
    return (
        f"{file}{others}: the values are about {size} than in training, as if in other units. Give the factor that "
        f"converts them, such as {option}{example}, or {option}1 if the units are the same."
    )


def _levels(
    config: ModelConfig, windows: Windows, indices: Sequence[int] | Array, most: int
) -> Iterator[tuple[int, float]]:
    """Of at most so many of these windows. A channel of zeros, or of missing values, says nothing."""
    usual = np.hypot(config.mean, config.std)
    for index in np.asarray(indices)[np.unique(np.linspace(0, len(indices) - 1, most).astype(int))].tolist():
        values = windows.read(index).astype(float)
        ratios = np.sqrt(np.nansum(values**2, 1) / np.maximum(1, (~np.isnan(values)).sum(1))) / usual
        if ratios.any():
            yield index, float(np.median(ratios[ratios > 0]))
