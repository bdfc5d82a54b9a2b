"""The training, validation and test windows of a run. Recordings are divided first, and cut afterwards."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from samestep.readers.series.channels import described
from samestep.readers.series.labels import HOW_TO_LABEL, refuse_regression
from samestep.readers.series.recording import Recording, counted, listed, natural_order
from samestep.readers.series.simulated import simulate
from samestep.readers.series.sources import has_own_validation, read_recordings
from samestep.readers.series.splits import hold_out, overlap
from samestep.readers.series.windows import Windows, settle_window
from samestep.tasks.series.card import Card
from samestep.tasks.series.options import SeriesOptions
from samestep.utils.errors import UserError
from samestep.utils.logger import Logger

_FEW_WINDOWS = 1000
_WORDS = {"train": "Training", "val": "Validation", "test": "Test"}


@dataclass
class Splits:
    train: Windows
    val: Windows
    test: Windows

    def check_classes(self, known: Sequence[str], logger: Logger) -> None:
        for name, part in (("validation", self.val), ("test", self.test)):
            classes = classes_of(part.recordings)
            if classes and not set(classes) & set(known):
                raise UserError(
                    f"The {name} data has the classes {listed(classes)}, and the model {listed(known)}. "
                    "Spell them alike."
                )
            if unknown := [each for each in classes if each not in known]:
                logger.warn(
                    f"these classes of the {name} data are not trained on, and count as mistakes: {listed(unknown)}."
                )


def classes_of(recordings: Sequence[Recording]) -> list[str]:
    return sorted({each.label for each in recordings if each.label}, key=natural_order)


def load_splits(args: SeriesOptions, logger: Logger, start: Card | None, labelled: bool) -> Splits:
    """`start` describes the model that the run starts from or scores, whose channels the data must have."""
    reader = _Reader(args, logger, start, labelled)
    if args.is_demo:
        logger.log_messages("No --train_data, so this is the demo: simulated four-electrode EEG with three rhythms.")
        train, val, test = (reader.simulated(count, seed) for seed, count in enumerate((60, 12, 24), 3 * labelled))
    else:
        train = reader.read(args.train_data, "train")
        val = reader.read(args.val_data or has_own_validation(args.train_data), "val")
        test = reader.read(args.test_data, "test")

    cutting = start.cutting(args.window, args.stride) if start and args.test_only else args
    window, stride = settle_window(cutting, train or test or val)
    if args.window is None and window and not args.test_only:
        logger.log_messages(f"The recordings are long, so they are cut into windows of {window}. See --window.")
    if train and not val:
        train, val = _hold_out(args, logger, train, len(Windows(train, window, stride)), bool(test), labelled)

    parts = {"train": train, "val": val, "test": test}
    windows = {name: Windows(part, window, stride) for name, part in parts.items()}
    for name, part in windows.items():
        if len(part):
            logger.log_messages(f"{_WORDS[name]}: {_summary(part, labelled)}.")
            if name != "train":
                _warn_of_leaks(logger, train, part.recordings, _WORDS[name].lower())
    if train:
        args.fit_to(len(windows["train"]))
    return Splits(**windows)


class _Reader:
    def __init__(self, args: SeriesOptions, logger: Logger, start: Card | None, labelled: bool) -> None:
        self.args, self.logger, self.labelled = args, logger, labelled
        self.channels = start.channels if start else None
        self.selected = start.selected if start else ()
        self.owner = "the training data" if start is None else "the model" if args.test_only else "--pretrained_weights"
        self.rate, self.said = start.rate if start else None, set[str]()

    def simulated(self, count: int, seed: int) -> list[Recording]:
        recordings = simulate(count, seed)
        if self.args.channels:
            raise UserError("--channels chooses among the channels of --train_data, and the demo has none. Add it.")
        if self.channels and tuple(self.channels) != recordings[0].channels:
            own = described(recordings[0].channels)
            raise UserError(f"The demo has {own}, and {self.owner} has {described(self.channels)}. Add --train_data.")
        return recordings

    def read(self, paths: Sequence[str], split: str) -> list[Recording]:
        if not paths:
            return []
        args, place = self.args, ", ".join(paths)
        found = read_recordings(paths, args, split, self.channels, self.owner, self.selected)
        recordings, total = found.recordings, len(found.recordings) + len(found.skipped)
        self.channels = self.channels or recordings[0].channels
        for note in found.notes:
            if note not in self.said:
                self.said.add(note)
                self.logger.log_messages(note)
        if self.labelled:
            refuse_regression(recordings, place)
            if not any(each.label for each in recordings):
                raise UserError(f"{place} gives no classes. {HOW_TO_LABEL}")
            # Stretches between labelled ones are how continuous recordings are marked, so they are no fault.
            found.skipped += [
                each.problem("has no class") for each in recordings if not each.label and each.offset is None
            ]
            recordings = [each for each in recordings if each.label]
        if args.group and split == "train" and (lacking := [each for each in recordings if not each.group]):
            raise UserError(
                f"--group {args.group} gives no subject for {lacking[0].name}. Name a column of the data or of "
                "--labels, or 'folder', or a pattern on the file's name, such as 's(\\d+)'."
            )
        self.logger.log_skipped(found.skipped, total, args.max_bad_fraction)
        self.rate = self.rate or recordings[0].rate
        if other := next((each for each in recordings if each.rate and self.rate and each.rate != self.rate), None):
            self.logger.warn(f"{other.file} has {other.rate:g} samples a second, not {self.rate:g}; none is resampled.")
        return recordings


def _hold_out(
    args: SeriesOptions, logger: Logger, recordings: list[Recording], windows: int, tested: bool, labelled: bool
) -> tuple[list[Recording], list[Recording]]:
    wanted = args.group or args.early_stopping_patience or args.criterion != "loss"
    if args.val_fraction is None:
        args.val_fraction = 0.0 if tested and windows < _FEW_WINDOWS and not wanted else 0.1
        if not args.val_fraction:
            logger.log_messages("The examples are few, so all are trained on. --val_fraction holds some out.")
    train, val = hold_out(recordings, args.val_fraction, args.seed, by_class=labelled)
    if args.val_fraction and not val:
        unit = "subject" if args.group else "recording"
        kept = " with every class still trained on" if labelled else ""
        logger.warn(f"no whole {unit} can be held out{kept}, so there is no validation. Add --val_data.")
    elif val and labelled and (absent := [name for name in classes_of(train) if name not in classes_of(val)]):
        logger.warn(f"too few recordings to validate these classes as well as train on them: {listed(absent)}.")
    return train, val


def _summary(windows: Windows, labelled: bool) -> str:
    recordings = windows.recordings
    text = counted(len(recordings), "recording")
    if groups := {each.group for each in recordings if each.group}:
        text += f" from {counted(len(groups), 'group')}"
    text += f", {counted(len(windows), 'window')}" if windows.window else ""
    text += f", {described(recordings[0].channels)}"
    if labelled:
        counts = Counter(each.label for each in recordings)
        text += f"; classes {listed(f'{name} ({counts[name]:,})' for name in classes_of(recordings))}"
    return text


def _warn_of_leaks(logger: Logger, train: list[Recording], other: list[Recording], name: str) -> None:
    copies, groups = overlap(train, other)
    if copies:
        logger.warn(f"{len(copies):,} {name} recordings, such as {copies[0].name}, are also in the training data.")
    if groups:
        logger.warn(f"these groups are in both the training and the {name} data: {listed(sorted(groups))}.")
