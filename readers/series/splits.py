"""Holding out whole recordings or subjects, before any window is cut."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from samestep.readers.series.recording import Recording


def hold_out(
    recordings: Sequence[Recording], fraction: float, seed: int, by_class: bool = True
) -> tuple[list[Recording], list[Recording]]:
    """About `fraction` of each class, and at least one unit of it, as long as training keeps every class."""
    if not fraction:
        return list(recordings), []
    units = _units(recordings)
    order = [units[index] for index in np.random.default_rng(seed).permutation(len(units))]
    labels = [each.label if by_class else None for each in recordings]
    counts = [Counter(labels[index] for index in unit) for unit in order]
    total = Counter(labels)
    held: Counter[str | None] = Counter()
    chosen: set[int] = set()
    # The rarest class chooses first, because it has the fewest units to choose from.
    for label in sorted(total, key=lambda label: (total[label], label or "")):
        for unit, own in zip(order, counts, strict=True):
            if label not in own or unit[0] in chosen or any(held[each] + own[each] >= total[each] for each in own):
                continue
            if held[label] and held[label] + own[label] / 2 > fraction * total[label]:
                break
            held += own
            chosen.update(unit)
    sides = [index in chosen for index in range(len(recordings))]
    train = [each for each, is_held in zip(recordings, sides, strict=True) if not is_held]
    return train, [each for each, is_held in zip(recordings, sides, strict=True) if is_held]


def overlap(train: Sequence[Recording], other: Sequence[Recording]) -> tuple[list[Recording], set[str]]:
    """The recordings of `other` that are in `train` too, by content, and the subjects that both have."""
    digests = {each.digest for each in train}
    groups = {each.group for each in train if each.group} & {each.group for each in other if each.group}
    return [each for each in other if each.digest in digests], groups


def _units(recordings: Sequence[Recording]) -> list[list[int]]:
    """What stays together: the stretches of a recording, the recordings of a subject, and copies of a recording."""
    first: dict[Hashable, int] = {}
    links = []
    for index, each in enumerate(recordings):
        keys: list[Hashable] = [("recording", each.file, each.id)]
        keys += [("content", each.digest)] if each.offset is None else []
        keys += [("group", each.group)] if each.group else []
        links += [(index, first.setdefault(key, index)) for key in keys]
    graph = coo_array((np.ones(len(links)), tuple(np.array(links).T)), shape=(len(recordings),) * 2)
    units = defaultdict(list)
    for index, unit in enumerate(connected_components(graph, directed=False)[1]):
        units[unit].append(index)
    return list(units.values())
