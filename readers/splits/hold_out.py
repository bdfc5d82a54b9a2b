"""Choosing validation examples and folds by group.

A migrated run has not stored its hold-outs, so it gets other examples if these choices change.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray


def select(examples: Any, mask: NDArray[np.bool_]) -> Any:
    return list(compress(examples, mask)) if isinstance(examples, list) else examples.select(mask)


def hold_out(ids: NDArray[Any], fraction: float) -> NDArray[np.bool_]:
    """Mark the examples of that share of the distinct `ids`, which are hashes. Order and seed play no part."""
    distinct = np.unique(ids)
    count = min(max(1, round(fraction * len(distinct))), len(distinct) - 1) if fraction else 0
    return np.isin(ids, distinct[: max(count, 0)])


def hold_out_groups(
    groups: NDArray[np.int64], fraction: float, classes: NDArray[np.int64] | None = None
) -> NDArray[np.bool_]:
    """`hold_out` for groups of any size and, with each example's class, that share of each class's groups."""
    distinct, first, sizes = np.unique(groups, return_index=True, return_counts=True)
    count = int(hold_out(distinct, fraction).sum())
    kinds = np.zeros(len(distinct), int) if classes is None else np.unique(classes[first], return_inverse=True)[1]
    # Training keeps a group that would swamp the validation data, and the only group of a class.
    is_open = sizes <= max(2 * fraction * len(groups), 2 * np.median(sizes))
    has_others = is_open & (np.bincount(kinds)[kinds] > 1)
    places = np.flatnonzero(has_others if has_others.sum() >= 2 * count else is_open)
    if classes is not None and count:
        # Evenly spaced through the classes in turn, which gives each its share to within one group.
        places = places[np.argsort(kinds[places], kind="stable")]
        places = places[(2 * np.arange(count) + 1) * len(places) // (2 * count)]
    return np.isin(groups, distinct[places[:count]])


def linked_ids(own: NDArray[np.int64], positions: NDArray[np.int64], shared: NDArray[np.int64]) -> NDArray[np.int64]:
    """The example at each of `positions` also has that one of the `shared` ids. Linked examples get their least id."""
    keys = [[each] for each in own.tolist()]
    for position, key in zip(positions.tolist(), shared.tolist(), strict=True):
        keys[position].append(key)
    linked = own.copy()
    for group in _groups(keys):
        linked[group] = own[group].min()
    return linked


def stratified_hold_out(
    keys: Sequence[Iterable[Hashable]], labels: Sequence[str | None], fraction: float, seed: int
) -> NDArray[np.bool_]:
    """Mark about `fraction` of each class, and at least one group of it, as long as training keeps every class.

    Examples that share any of their `keys` are one group.
    """
    groups = _groups(keys)
    order = [groups[index] for index in np.random.default_rng(seed).permutation(len(groups))]
    counts = [Counter(labels[index] for index in group) for group in order]
    total = Counter(labels)
    held: Counter[str | None] = Counter()
    chosen = np.zeros(len(labels), bool)
    # The rarest class chooses first, because it has the fewest groups to choose from.
    for label in sorted(total, key=lambda label: (total[label], label or "")) if fraction else ():
        for group, own in zip(order, counts, strict=True):
            if label not in own or chosen[group[0]] or any(held[each] + own[each] >= total[each] for each in own):
                continue
            if held[label] and held[label] + own[label] / 2 > fraction * total[label]:
                break
            held += own
            chosen[group] = True
    return chosen


def stratified_folds(
    keys: Sequence[Iterable[Hashable]], labels: Sequence[Hashable], count: int, seed: int
) -> NDArray[np.int_]:
    """Each example's fold, so that every fold has about an equal share of each class. Groups are as above.

    With fewer groups than `count`, the last folds stay empty.
    """
    groups = _groups(keys)
    numbers = {label: number for number, label in enumerate(dict.fromkeys(labels))}
    classes = np.array([numbers[label] for label in labels])
    totals = np.bincount(classes)
    order = [groups[index] for index in np.random.default_rng(seed).permutation(len(groups))]
    held, folds = np.zeros((min(count, len(groups)), len(totals))), np.zeros(len(labels), int)
    # The largest groups go first, so that the small ones can even the folds out.
    for group in sorted(order, key=len, reverse=True):
        own = np.bincount(classes[group], minlength=len(totals))
        crowding = (held * (own / totals**2)).sum(1)  # what the group adds to the sum of each fold's squared shares
        fold = np.lexsort((held.sum(1), crowding))[0]
        held[fold] += own
        folds[group] = fold
    return folds


def _groups(keys: Sequence[Iterable[Hashable]]) -> list[list[int]]:
    from scipy.sparse import coo_array, csgraph

    first: dict[Hashable, int] = {}
    links = [(index, first.setdefault(key, index)) for index, own in enumerate(keys) for key in own]
    graph = coo_array((np.ones(len(links)), tuple(np.array(links).T)), shape=(len(keys),) * 2)
    groups = defaultdict(list)
    for index, group in enumerate(csgraph.connected_components(graph, directed=False)[1]):
        groups[group].append(index)
    return list(groups.values())
