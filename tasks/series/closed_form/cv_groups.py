"""Which training windows the closed-form fits use, and what is held out together to judge them."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np
import torch

from samestep.readers.series.signal.recording import Array
from samestep.readers.series.signal.windows import Windows
from samestep.readers.splits.hold_out import stratified_folds, stratified_hold_out
from samestep.tasks.series.closed_form.ridge import Sample, in_several_cv_groups
from samestep.tasks.series.data import WindowDataset

_VALUES = 1 << 16  # a window with more values than this counts as several
_STRETCHES, _FOLDS = 10, 5


@dataclass
class CvGroups:
    """Each window's class and CV group: a --group, a recording or, where those are too few, a stretch of time."""

    labels: Array
    numbers: Array
    kind: str

    @classmethod
    def of(cls, examples: WindowDataset) -> "CvGroups":
        windows, labels = examples.windows, examples.labels
        recordings = _numbered((each.file, each.id) for each in windows.recordings)[windows.owners]
        choices = [
            cls(labels, groups_of(windows), "group"),
            cls(labels, recordings, "recording"),
            cls(labels, _stretches(windows, recordings * (labels.max() + 1) + labels), "stretch of time"),
        ]
        # A target may be constant in a CV group, and one other CV group then says nothing about it.
        least = 3 if examples.config.target else 2
        coverage = [each.judged.mean() * (each.numbers.max() + 1 >= least) for each in choices]
        return next(each for each, own in zip(choices, coverage, strict=True) if own >= 0.8 * max(coverage))

    @property
    def judged(self) -> Array:
        return in_several_cv_groups(torch.from_numpy(self.labels), torch.from_numpy(self.numbers)).numpy()

    def held_out(self, fraction: float, seed: int) -> Array:
        """Marks the windows of about `fraction` of the CV groups. The others still have every class."""
        pairs, places = np.unique(np.stack([self.numbers, self.labels], 1), axis=0, return_inverse=True)
        return stratified_hold_out(pairs[:, :1].tolist(), list(map(str, pairs[:, 1])), fraction, seed)[places]

    def sample(self, examples: WindowDataset, chosen: Array, class_weights: Array, seed: int) -> Sample:
        """A class weighs as much as in all of the training data, however many of its windows were chosen."""
        labels, cv_groups = self.labels[chosen], self.numbers[chosen]
        weights = class_weights[labels] * np.bincount(self.labels)[labels] / np.bincount(labels)[labels]
        targets = examples.targets[chosen, None] if examples.config.target else np.eye(len(class_weights))[labels]
        folds = stratified_folds(cv_groups[:, None].tolist(), labels.tolist(), _FOLDS, seed)
        columns = (
            targets.astype(float),
            weights / weights.mean(),
            cv_groups,
            folds,
            groups_of(examples.windows)[chosen],
        )
        return Sample(*map(torch.from_numpy, columns))


def groups_of(windows: Windows) -> Array:
    return _numbered(each.group for each in windows.recordings)[windows.owners]


def has_groups(windows: Windows) -> bool:
    """Several, and not one for each window."""
    return bool(2 <= groups_of(windows).max() + 1 <= len(windows) / 2)


def choose_windows(examples: WindowDataset, most: int, seed: int) -> Array:
    """At most `most`, and fewer where they are very large. Classes take turns, so a rare one keeps all of its own."""
    windows = examples.windows
    order = np.random.default_rng(seed).permutation(len(windows))
    labels = examples.labels[order] * bool(examples.config.classes)
    values = len(examples.config.channels) * int(windows.lengths.max())
    count = min(most, max(most * _VALUES // values, 4 * (labels.max() + 1)))
    return np.sort(order[np.argsort(_ranks(labels), kind="stable")[:count]])


def _numbered(keys: Iterable[Hashable]) -> Array:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])


def _ranks(keys: Array) -> Array:
    """How many of the same key come before each."""
    order, ranks = np.argsort(keys, kind="stable"), np.empty(len(keys), int)
    ranks[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return ranks


def _stretches(windows: Windows, keys: Array) -> Array:
    """Which tenth of its key's windows, in time, each one is in."""
    offsets = np.array([each.offset or 0 for each in windows.recordings])
    order, stretches = np.argsort(offsets[windows.owners] + windows.starts, kind="stable"), np.empty(len(keys), int)
    _, places, counts = np.unique(keys[order], return_inverse=True, return_counts=True)
    stretches[order] = _ranks(places) * _STRETCHES // counts[places]
    return stretches
