"""Cross-validation, as part of the split policy: each fold is a set of splits whose test data is the held-out part."""

from collections.abc import Hashable
from functools import cache
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from samestep.readers.splits.hold_out import select, stratified_folds
from samestep.readers.splits.policy import Reader, Splits
from samestep.utils.errors import UserError
from samestep.utils.named_sets import role_of

T = TypeVar("T")


def divide(splits: Splits[T], count: int) -> list[Splits[T]]:
    """The folds of the training data, as it was before any validation data was held out of it."""
    reader, examples = splits.reader, splits.as_read["train"]
    ids, fold_numbers = reader.content_ids(examples), cache(lambda: _fold_numbers(reader, examples, count))

    def fold(number: int) -> Splits[T]:
        name = f"fold {number + 1} of {count}"
        held = reader.stored.choose(name, ids, lambda: fold_numbers() == number)
        return _fold(splits, name, select(examples, ~held), select(examples, held))

    return list(map(fold, range(count)))


def _fold_numbers(reader: Reader[T], examples: T, count: int) -> NDArray[np.int_]:
    folds = stratified_folds(reader.group_keys(examples), reader.strata(examples), count, reader.args.seed)
    if (found := folds.max() + 1) < count:
        fix = f"Use --folds {found}" if found > 1 else "Add more data"
        raise UserError(
            f"--folds {count}: the training data has only {found} groups or distinct {reader.noun}, and none may be on "
            f"both sides of a fold. {fix}."
        )
    return folds


def _fold(splits: Splits[T], name: str, train: T, test: T) -> Splits[T]:
    """Validation picks the best model, so it gets nothing that shares a group with the held-out examples."""
    reader, fold = splits.reader, Splits(splits.reader, train, test=test)
    held: set[Hashable] = {key for own in reader.group_keys(test) for key in own}
    given = {key: examples for key, examples in splits.as_read.items() if role_of(key) == "val"}
    for key, examples in given.items():
        if kept := select(examples, np.array([held.isdisjoint(own) for own in reader.group_keys(examples)])):
            fold.put(key, kept)
    if not given:
        fold.train, val = reader.hold_out(train, f"validation in {name}")
        fold.val, fold.val_is_held_out = val or None, bool(val)
    return fold
