"""Recordings, as the split policy reads them. They are divided first, and cut into windows afterwards."""

from collections import defaultdict
from collections.abc import Hashable, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain, count
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from samestep.readers.images.checks import content_id
from samestep.readers.series.checks import class_in_a_channel
from samestep.readers.series.copies import near_copies
from samestep.readers.series.labels import HOW_TO_LABEL
from samestep.readers.series.options import in_seconds
from samestep.readers.series.people import group_by_person, why_not_grouped
from samestep.readers.series.preparing import Reading, prepare
from samestep.readers.series.reader import EVERY_COLUMN, RecordingFile, list_recordings, read_files
from samestep.readers.series.signal.channels import described
from samestep.readers.series.signal.clock import same_rate, usual_rate
from samestep.readers.series.signal.preprocessing import SignalProcessing
from samestep.readers.series.signal.recording import Found, Recording, tally
from samestep.readers.series.signal.windows import Windows, settle_window, without_remnants
from samestep.readers.series.simulated import simulate
from samestep.readers.series.targets import describe_targets, holds_targets, keep_numbers, note_choice, number
from samestep.readers.splits import policy
from samestep.readers.splits.hold_out import select, stratified_hold_out
from samestep.readers.splits.names import SPLITS, split_word
from samestep.readers.splits.stored import Mask
from samestep.tasks.series import leakage
from samestep.tasks.series.config import ModelConfig
from samestep.tasks.series.options import SeriesOptions
from samestep.tasks.series.splits import WindowSplits, classes_of, unknown_classes
from samestep.utils.errors import UserError
from samestep.utils.logger import Logger
from samestep.utils.text.phrases import counted, listed

if TYPE_CHECKING:
    from samestep.tasks.series.resuming import Resumed

_FEW_WINDOWS = 1000
_TARGET_STRATA = 4
_DEMO_SIZES = {"train": 60, "val": 12, "test": 24}


Options = TypeVar("Options", bound=SeriesOptions)


def load_splits(
    args: Options, logger: Logger, start: ModelConfig | None, labelled: bool, without: Set[Hashable] = frozenset()
) -> tuple[WindowSplits, Options]:
    """Also returns the options with the defaults that depend on the data.

    `start` describes the model that the run starts from or scores, whose channels the data must have.
    Recordings with any of the group keys in `without` are passed over.
    """
    from samestep.tasks.series.resuming import Resumed  # it needs torch, which `samestep inspect` does without

    reader = RecordingReader(args, labelled, start)
    reader.without, reader.resumed = without, Resumed.find(args, labelled)
    if args.is_demo:
        logger.log_messages("No --train_data, so this is the demo: simulated four-electrode EEG with three rhythms.")
    splits = policy.load(reader, "the demo")
    splits.report(logger, args)
    windows = WindowSplits.of(splits, reader.cut)
    return windows, cast(Options, reader.args).fitted_to(len(windows.train)) if splits.train else args


def hold_out_the_end(parts: list[Recording], fraction: float) -> tuple[list[Recording], list[Recording]]:
    """For the events of a single recording. Those that overlap the held-out ones are on neither side."""
    count = round(fraction * len(parts))
    is_one = len({(each.file, each.id) for each in parts}) == 1
    if not (is_one and count and all(each.offset is not None and each.row is None for each in parts)):
        return parts, []
    border = sorted(each.offset or 0 for each in parts)[-count]
    train = [each for each in parts if (each.offset or 0) + each.length <= border]
    val = [each for each in parts if (each.offset or 0) >= border]
    return (train, val) if train and classes_of(train) == classes_of(parts) else (parts, [])


class RecordingReader(policy.Reader[list[Recording]]):
    args: SeriesOptions
    noun = "recordings"

    def __init__(
        self, args: SeriesOptions, labelled: bool, start: ModelConfig | None = None, limit: int | None = None
    ) -> None:
        super().__init__(args, limit)
        self.labelled, self.start = labelled, start
        self.owner = "the training data" if start is None else "the model" if args.test_only else "--pretrained_weights"
        self.first: list[Recording] = []  # the first split that is read decides the channels and the window
        self.regresses: bool | None = None  # and this
        self.everything: list[Recording] = []
        self.without: Set[Hashable] = frozenset()
        self.resumed: Resumed | None = None
        self.selected = start.selected if start else ()
        preprocessing = _inherited_preprocessing(args, start, self.owner, self.warnings)
        self.reading = Reading(preprocessing, checks_options=not args.resumes, rate=start.rate if start else None)
        # For reading: a model that is only scored gets the examples that it was trained on.
        self.options = args.with_values(**start.events.unless_given(args)) if start and args.test_only else args
        if self.options.events:
            self.noun = "events"

    def list_source(self, source: str, splits: list[str]) -> policy.Listed:
        if self.args.is_demo:
            return [(name, (size, 3 * self.labelled + SPLITS.index(name))) for name, size in _DEMO_SIZES.items()]
        files = list_recordings(source, self.options, splits, self.warnings, self.unused)
        if self.limit:  # folders take turns, since they may be the classes
            turns: dict[object, count[int]] = defaultdict(count)
            files.sort(key=lambda each: next(turns[each.path.parent]))
        return [(each.split, each) for each in files]

    def read(self, listed: policy.Listed, split: str) -> policy.Records:
        items = [each for _, each in listed]
        found = self._simulated(*items[0]) if self.args.is_demo else self._read_files(items, split)
        recordings, bad = found.recordings, found.skipped
        self.notes += found.notes
        if self.without:
            recordings = select(
                recordings, np.array([self.without.isdisjoint(own) for own in leakage.ties(recordings)])
            )
        if self.labelled and self.regresses is None and recordings:
            self.regresses = self._has_targets(recordings)
        if self.labelled and self.regresses and any(each.label for each in recordings):
            recordings, others = keep_numbers(recordings)
            bad += others
        elif self.labelled and any(each.label for each in recordings):
            # Stretches between labelled ones are how continuous recordings are marked, so they are no fault.
            marked = {(each.file, each.id) for each in recordings if each.label and each.offset is not None}
            firsts = (each for each in recordings if not each.offset and (each.file, each.id) not in marked)
            bad += [each.problem("has no class") for each in firsts if not each.label]
            recordings = [replace(each, regression=False) for each in recordings if each.label]
        elif self.labelled and recordings and split == "test":
            raise UserError(f"{recordings[0].file} gives no classes. {HOW_TO_LABEL}")
        self._group_people(recordings)
        if split == "train":
            families = near_copies(recordings)
            recordings = [replace(each, family=families.get(each.digest, "")) for each in recordings]
        self.first = self.first or recordings
        if any(each.gaps or each.rejected for each in recordings):
            recordings = without_remnants(recordings, self.window_and_stride[0], self.notes)
        self.everything += recordings
        return policy.Records(recordings, bad)

    def _group_people(self, recordings: list[Recording]) -> None:
        """Where the first split is grouped by person, so are the others, even if they have only one."""
        if not any(each.person for each in recordings):
            return
        obstacle = None if _groups(self.first) else why_not_grouped(recordings, self.labelled and not self.regresses)
        note = obstacle or group_by_person(recordings)
        if not (self.first or self.args.test_only):
            self.notes.append(note)

    def cut(self, recordings: list[Recording]) -> Windows:
        return Windows(recordings, *self.window_and_stride)

    @cached_property
    def window_and_stride(self) -> tuple[int, int]:
        args = self.args
        trained = self.resumed.config if self.resumed else self.start if args.test_only else None
        cutting = trained.cutting(args.window, args.stride) if trained else args
        return settle_window(cutting, self.first, epochs=bool(self.options.event_window))

    def content_ids(self, examples: list[Recording]) -> NDArray[np.int64]:
        return np.array([content_id(each.digest.encode()) for each in examples], np.int64)

    def choose_validation(self, train: list[Recording]) -> Mask:
        """The stretches of a recording, its copies and the recordings of a subject stay on one side."""
        by_class = self.labelled and not self.regresses
        labels = [each.label if by_class else None for each in train]
        return stratified_hold_out(self.group_keys(train), labels, self.args.val_fraction or 0, self.args.seed)

    def hold_out(self, train: list[Recording], name: str = "validation") -> tuple[list[Recording], list[Recording]]:
        args = self.args
        if args.val_fraction is None:
            wanted = args.group or args.early_stopping_patience or args.criterion != "loss"
            is_few = args.is_tested and len(self.cut(train)) < _FEW_WINDOWS and not wanted
            args = self.args = args.with_values(val_fraction=0.0 if is_few else 0.1)
            if not args.val_fraction:
                self.notes.append("The examples are few, so all are trained on. --val_fraction holds some out.")
        train, val = super().hold_out(train, name)
        if args.val_fraction and not val:
            train, val = hold_out_the_end(train, args.val_fraction)
            self.notes += ["There is one recording, so its last part is held out for validation."] * bool(val)
        if val and self.labelled and (absent := [each for each in classes_of(train) if each not in classes_of(val)]):
            self.warnings.append(f"These classes have too few recordings to validate as well: {listed(absent)}.")
        return train, val

    def identities(self, examples: list[Recording]) -> dict[str, NDArray[Any]]:
        groups = {"groups": np.array([each.group or each.name for each in examples])}
        contents = np.array([self.families.get(each.digest, each.digest) for each in examples])
        return {self.noun: contents} | (groups if _groups(examples) else {})

    @cached_property
    def families(self) -> dict[str, str]:
        """Over all splits, once they are read."""
        return near_copies(self.everything)

    def group_keys(self, examples: list[Recording]) -> Sequence[Sequence[Hashable]]:
        return leakage.group_keys(examples)

    def strata(self, examples: list[Recording]) -> Sequence[Hashable]:
        """Classes, or ranges of the target."""
        if not self.regresses:
            return [each.label for each in examples]
        targets = [number(each.label) for each in examples]
        edges = np.quantile(targets, np.linspace(0, 1, _TARGET_STRATA + 1)[1:-1])
        return list(np.searchsorted(edges, targets).tolist())

    def name(self, examples: list[Recording], index: int) -> str:
        return examples[index].name

    def details(self, examples: list[Recording]) -> str:
        text = f" with {described(examples[0].channels)}"
        if rate := usual_rate(examples):
            text += f" at {rate:g} Hz"
        if groups := _groups(examples):
            text += f", from {counted(len(groups), 'group')}"
        if (windows := self.cut(examples)).window:
            text += f", in {counted(len(windows), 'window')} of {windows.window:,} samples (--window)"
        if classes_of(examples):
            text += f"; classes {tally(each.label for each in examples)}"
        if self.regresses:
            text += f"; {describe_targets(windows)}"
        return text

    def review(self, splits: policy.Splits[list[Recording]]) -> None:
        args = self.args
        self._compare_rates(list(chain(*splits.parts.values())))
        if args.group and (lacking := [each for each in splits.as_read.get("train", []) if not each.group]):
            raise UserError(
                f"--group {args.group} gives no subject for {lacking[0].name}. Name a column of the data or of "
                "--labels, or 'folder', or a pattern on the file's name, such as 's(\\d+)'."
            )
        if not self.labelled or self.limit:  # the first few recordings say little about the classes
            return
        for name, recordings in splits.as_read.items():
            place = ", ".join(policy.scored_sources(args).get(name, args.train_data)) or f"The {split_word(name)} split"
            if not any(each.label for each in recordings):
                raise UserError(f"{place} gives no classes. {HOW_TO_LABEL}")
        if classes := classes_of(splits.train or []):
            if len(classes) < 2 and not args.test_only:
                raise UserError(f"All training data has the class {classes[0]}, and a classifier needs two.")
            self.warnings += unknown_classes(splits.parts, classes)
            if not (args.channels or args.test_only) and (leak := class_in_a_channel(splits.as_read["train"])):
                self.refuse_new_run(
                    f"The channel {leak} holds the class as a number, so a model would only learn to copy it. "
                    "Name the signals with --channels, or keep it with --channels '*'."
                )

    def _read_files(self, files: list[RecordingFile], split: str) -> Found:
        def read(channels: Sequence[str] | None, selected: tuple[str, ...], may_adapt: bool = False) -> Found:
            owner = self.owner if self.start and channels == self.start.channels else "the training data"
            reading = replace(self.reading, may_adapt=may_adapt, rate=usual_rate(self.first) or self.reading.rate)
            return read_files(files, self.options, split, channels, owner, selected, reading)

        if self.first:
            return read(self.first[0].channels, self.selected)
        channels, may_adapt = self.start.channels if self.start else None, not self.args.test_only
        if resumed := self.resumed:
            # Its model may take columns that a new run would leave out, such as markers.
            own = resumed.config.channels if resumed.config else channels
            for wanted, selected, adapts in ((channels, self.selected, may_adapt), (own, EVERY_COLUMN, False)):
                with suppress(UserError):
                    found = read(wanted, selected, adapts)
                    if found.recordings and resumed.takes(found.recordings[0].channels):
                        self.selected = selected
                        return found
        return read(channels, self.selected, may_adapt)

    def _has_targets(self, recordings: list[Recording]) -> bool:
        args = self.args
        if self.resumed and args.targets == "auto":
            return self.resumed.outputs == 1
        if self.start and self.start.outputs and args.test_only:
            return bool(self.start.target)
        if args.targets == "none":
            raise UserError("--targets none leaves finetune nothing to learn. Write classes or numbers.")
        if args.targets != "auto":
            return args.targets == "numbers"
        found = holds_targets(recordings)
        self.notes += note_choice(recordings, found)
        return found

    def _compare_rates(self, recordings: list[Recording]) -> None:
        """A window in seconds, or an epoch, would have several lengths."""
        own = usual_rate(self.first)
        timed = self.options.events or in_seconds(self.args.window) or in_seconds(self.args.stride)
        for rate in filter(None, (own, self.start.rate if self.start else None)):
            if other := next((each for each in recordings if each.rate and not same_rate(each.rate, rate)), None):
                cause = f"{other.file} is sampled at {other.rate:g} Hz, not {rate:g}, and not resampled."
                if timed and rate == own:
                    raise UserError(f"{cause} Times in seconds need one sampling rate: add --resample {rate:g}.")
                self.warnings.append(f"{cause} To resample it, add --resample {rate:g}.")
                return

    def _simulated(self, size: int, seed: int) -> Found:
        recordings = simulate(size, seed)
        if self.args.channels:
            raise UserError("--channels chooses among the channels of --train_data, and the demo has none. Add it.")
        if self.start and tuple(self.start.channels) != recordings[0].channels:
            own, other = described(recordings[0].channels), described(self.start.channels)
            raise UserError(f"The demo has {own}, and {self.owner} has {other}. Add --train_data.")
        if self.args.events:
            raise UserError("--events finds the events of --train_data, and the demo has none. Add it.")
        found = Found(recordings)
        prepare(found, self.args, self.reading)
        return found


def _groups(recordings: Sequence[Recording]) -> set[str]:
    return {each.group for each in recordings if each.group}


def _inherited_preprocessing(
    args: SeriesOptions, start: ModelConfig | None, owner: str, warnings: list[str]
) -> SignalProcessing:
    """That of the saved model, if there is one, with what the user changes. A model that is only scored allows none."""
    given = SignalProcessing.of(args)
    if start is None:
        return given
    for name, flag in given.steps.items():
        before = start.preprocessing.steps.get(name, f"no --{name}")
        if flag != before and not (name == "resample" and given.resample == start.rate):
            difference = f"{flag} differs from {owner}, which was trained with {before}."
            if args.test_only:
                raise UserError(f"{difference} Leave the option out.")
            warnings.append(f"{difference} Its encoder will see another signal.")
    return replace(start.preprocessing, **{name: getattr(given, name) for name in given.steps})
