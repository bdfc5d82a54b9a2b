"""A run's splits, or a fold's, once they are cut into windows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path

from samestep.readers.series.signal.recording import Recording, counted, listed, natural_order
from samestep.readers.series.signal.windows import Windows
from samestep.readers.splits import policy
from samestep.readers.splits.folds import divide
from samestep.readers.splits.names import SPLITS, split_word
from samestep.tasks.series import leakage
from samestep.utils.errors import UserError
from samestep.utils.logger import Logger


@dataclass
class WindowSplits:
    train: Windows
    val: Windows
    test: Windows
    named: dict[str, Windows] = field(default_factory=dict)
    uncut: policy.Splits[list[Recording]] | None = None

    @classmethod
    def of(cls, splits: policy.Splits[list[Recording]], cut: Callable[[list[Recording]], Windows]) -> "WindowSplits":
        train, val, test = (cut(splits.parts.get(name, [])) for name in SPLITS)
        return cls(train, val, test, {key: cut(each) for key, each in splits.named.items()}, splits)

    @property
    def scored(self) -> dict[str, Windows]:
        return {"val": self.val, "test": self.test} | self.named

    def folds(self, count: int) -> list["WindowSplits"]:
        assert self.uncut
        cut = partial(Windows, window=self.train.window, stride=self.train.stride)
        folds = [WindowSplits.of(each, cut) for each in divide(self.uncut, count)]
        for position, fold in enumerate(folds, 1):
            known, held = classes_of(fold.train.recordings), classes_of(fold.test.recordings)
            if len(known) == 1 or (held and set(known).isdisjoint(held)):
                raise UserError(
                    f"--folds {count}: fold {position} would train on the classes {listed(known)}, and be tested on "
                    f"{listed(held)}. Each class needs at least two groups or recordings."
                )
        return folds

    def report(self, logger: Logger) -> None:
        """For a fold. `load_splits` has reported on all of the data."""
        assert self.uncut
        logger.log_messages("\n  ".join(["Data:", *self.uncut.counts().values()]))
        for warning in unknown_classes({"test": self.test.recordings}, classes_of(self.train.recordings)):
            logger.warn(warning)

    def record_training(self, source: Path | None, group: str | None, logger: Logger) -> None:
        """Validation data counts, since it picks the model."""
        used = [self.train, *(each for key, each in self.scored.items() if key.startswith("val"))]
        leakage.write_record(chain(*(each.recordings for each in used)), source, group, logger)

    def check_unseen(self, source: Path, group: str | None, logger: Logger) -> None:
        tested = [each for key, windows in self.scored.items() if key.startswith("test") for each in windows.recordings]
        if seen := leakage.seen_by(source, tested, group):
            what = counted(len(seen), "test group" if group else "test recording")
            logger.warn(f"{source} was trained on {what} ({listed(seen, 6)}), so they are not unseen data.")

    def check_classes(self, known: Sequence[str], logger: Logger) -> None:
        """For a saved model's classes. `load_splits` has compared the splits with each other."""
        if list(known) != classes_of(self.train.recordings):
            for warning in unknown_classes({key: each.recordings for key, each in self.scored.items()}, known):
                logger.warn(warning)


def classes_of(recordings: Sequence[Recording]) -> list[str]:
    return sorted({each.label for each in recordings if each.label and not each.regression}, key=natural_order)


def unknown_classes(parts: dict[str, list[Recording]], known: Sequence[str]) -> list[str]:
    """Warnings of classes that the model cannot predict. Raises if a split has no other."""
    warnings = []
    for name, recordings in parts.items():
        word, classes = split_word(name), classes_of(recordings)
        unknown = [each for each in classes if each not in known]
        if unknown and unknown == classes:
            raise UserError(
                f"The {word} data has the classes {listed(classes)}, and the model {listed(known)}. Spell them alike."
            )
        if unknown:
            warnings.append(f"The {word} classes {listed(unknown)} are not trained on, and count as mistakes.")
    return warnings
