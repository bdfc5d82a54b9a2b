"""Scored examples that the model has met before. results.json and the model card give their number.

The split policy counts those that the splits share. A task that knows of others, before `do_train`:

    logger.overlaps.append(Overlap("test", "recordings", shared=12, total=40, seen_in="pretraining"))
"""

from collections.abc import Iterable
from typing import Literal, NamedTuple

_SPLITS = {"val": "validation", "test": "test", "cv": "cross-validation"}


class Overlap(NamedTuple):
    split: str  # val or test, or a named set such as val/shop
    noun: str
    shared: int
    total: int
    seen_in: Literal["training", "pretraining", "validation"] = "training"

    @property
    def key(self) -> str:
        return f"overlap/{self.split}/{self.noun.replace(' ', '_')}_in_{self.seen_in}"

    def __str__(self) -> str:
        role, _, name = self.split.partition("/")
        split = f"{_SPLITS[role]} ({name})" if name else _SPLITS[role]
        return f"{self.shared:,} of {self.total:,} {split} {self.noun} also occur in the {self.seen_in} data"


def overlap_numbers(overlaps: Iterable[Overlap], role: str) -> dict[str, float]:
    """For results.json, of the splits with that role: the count, and its share of the split."""
    numbers: dict[str, float] = {}
    for each in overlaps:
        if each.split.partition("/")[0] == role:
            numbers |= {each.key: each.shared, f"{each.key}_share": each.shared / each.total}
    return numbers
