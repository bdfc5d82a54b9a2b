"""A run's splits, or a fold's, once they are cut into windows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Literal

from samestep.readers.series.signal.recording import Recording, natural_order
from samestep.readers.series.signal.windows import Windows
from samestep.readers.splits import policy
from samestep.readers.splits.folds import divide
from samestep.readers.splits.names import SPLITS, split_word
from samestep.tasks.series import leakage
from samestep.tasks.series.config import ModelConfig
from samestep.tasks.series.options import SeriesOptions
from samestep.tasks.series.units import other_units
from samestep.utils.errors import UserError
from samestep.utils.logger import Logger
from samestep.utils.named_sets import role_of
from samestep.utils.text.phrases import counted, listed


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

    @property
    def held_out(self) -> Windows | None:
        """The validation data, if it was taken out of the training data."""
        return self.val if self.uncut and self.uncut.val_is_held_out else None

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

    def check_unseen(
        self, source: Path, group: str | None, logger: Logger, seen_in: Literal["training", "pretraining"]
    ) -> None:
        """Count the test data that the model in `source` was trained on. It goes beside the scores."""
        counted_already = {each.split for each in logger.overlaps if each.seen_in == seen_in}
        for key, windows in self.scored.items():
            if role_of(key) != "test" or key in counted_already:
                continue
            if seen := leakage.seen_by(source, windows.recordings, group):
                overlap = leakage.overlap(key, seen, windows.recordings, seen_in)
                logger.overlaps.append(overlap)
                what = counted(len(seen), f"test {overlap.noun.removesuffix('s')}")
                logger.warn(f"{source} was trained on {what} ({listed(seen, 6)}), so they are not unseen data.")

    def check_units(self, config: ModelConfig, args: SeriesOptions) -> None:
        """Scores of data in other units mean nothing. A run that has begun is not stopped."""
        is_fold = self.uncut is not None and not self.uncut.as_read  # whose test data is training data
        if args.scale == 1 or is_fold or (args.resumes and not args.test_only):
            return
        for windows in self.scored.values():
            if windows is not self.held_out and (refusal := other_units(config, windows)):
                # The factor would apply to the training data too.
                advice = "" if args.test_only else " In training, convert the files, as --scale applies to all data."
                raise UserError(refusal + advice)

    def check_not_refitted(self, source: Path, config: ModelConfig) -> None:
        """Without test data, --test_only scores the validation data."""
        is_tested = any(len(each) for key, each in self.scored.items() if key.startswith("test"))
        if not config.before_refit or is_tested or self.held_out is None:
            return
        if leakage.seen_by(source, self.val.recordings, None) != []:
            raise UserError(
                f"{source} was fitted to the held-out part of its training data too, so that part cannot score it. "
                "Its validation scores are in the run's results.json. Add --test_data."
            )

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
