"""The split policy of every task, from --train_data, --val_data and --test_data to checked examples.

A `Reader` lists and reads one kind of data. This module decides which split each record belongs to, when validation
data is held out, what counts as a leak, and when there are too many bad examples. `samestep inspect` runs it too.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence, Sized
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from samestep.readers.splits.counts import StoredCounts
from samestep.readers.splits.hold_out import hold_out, select
from samestep.readers.splits.names import SPLIT_WORDS, SPLITS, split_word
from samestep.readers.splits.stored import Mask, StoredHoldOuts
from samestep.utils.bad_examples import check_bad_fraction
from samestep.utils.errors import BadExample, Truncated, UserError
from samestep.utils.logger import Logger
from samestep.utils.named_sets import by_name, role_of
from samestep.utils.options import TrainOptions
from samestep.utils.outages import Unavailable, patiently
from samestep.utils.overlaps import Overlap

T = TypeVar("T")  # a reader's set of examples
SplitLabel = str | None  # the split that the data itself gives a record, by a folder, a file's name or a column
Listed = list[tuple[SplitLabel, Any]]  # things to read, such as files, each with its split label

# Validation and test sets are small, so each by itself may have this share of bad examples.
_SMALL_SPLIT_LIMIT = 0.5
_NOTES_SHOWN = 12


class Records(NamedTuple):
    examples: Any
    bad: Sequence[BadExample] = ()
    filtered: Sequence[BadExample] = ()  # intact, but left out by an option such as --max_faces


class Reader(Generic[T]):
    """One kind of data."""

    noun = "examples"
    why_filtered = ""
    advice = ""  # for when nothing can be used
    pools_sources = False  # whether several paths after --train_data are judged as one source by `assign`

    def __init__(self, args: TrainOptions, limit: int | None = None) -> None:
        self.args, self.limit = args, limit
        self.notes: list[str] = []  # how the data was understood
        self.warnings: list[str] = []
        self.unused: list[str] = []  # the columns and files that it was given and did not use, a phrase for each
        self.overlaps: list[Overlap] = []
        self.resumes = args.resumes and not args.test_only
        self.stored = StoredHoldOuts(Path(args.checkpoint_dir).expanduser(), args.resumes)
        self.counts = StoredCounts(Path(args.checkpoint_dir).expanduser(), self.resumes)

    def refuse_new_run(self, message: str) -> None:
        """For a check that only protects a new run. One that has trained is warned, and its fingerprints guard it."""
        if not self.resumes:
            raise UserError(message)
        self.warnings.append(message)

    def list_source(self, source: str, splits: list[str]) -> Listed:
        """`splits` are those that the source may serve, starting with the one that it was named for."""
        raise NotImplementedError

    def read(self, listed: Listed, split: str) -> Records:
        raise NotImplementedError

    def tally(self, records: Records) -> tuple[int, int]:
        """How many of them are usable, and how many are bad."""
        return len(records.examples or ()), len(records.bad)

    def identities(self, examples: T) -> dict[str, NDArray[Any]]:
        """What two splits must not share: by its name, a value for each example. The first is a hash of the content."""
        raise NotImplementedError

    def name(self, examples: T, index: int) -> str:
        raise NotImplementedError

    def comparable(self, seen: T, scored: T) -> dict[str, tuple[NDArray[Any], NDArray[Any]]]:
        """The `identities` that both have. A reader that knows near copies gives those equal values here."""
        before = self.identities(seen)
        return {noun: (before[noun], ids) for noun, ids in self.identities(scored).items() if noun in before}

    def content_ids(self, examples: T) -> NDArray[Any]:
        """A 64-bit hash of each example's content. A run folder knows its held-out examples by these."""
        return next(iter(self.identities(examples).values()))

    def choose_validation(self, train: T) -> Mask:
        """Which examples a new run holds out. Copies stay together."""
        return hold_out(self.content_ids(train), self.args.val_fraction)

    def hold_out(self, train: T, name: str = "validation") -> tuple[T, T]:
        """The training and validation examples. A resumed run gets those that it stored under `name`."""
        held = self._held_out(name, self.content_ids(train), lambda: self.choose_validation(train))
        return select(train, ~held), select(train, held)

    def _held_out(self, name: str, ids: NDArray[Any], choose_anew: Callable[[], Mask]) -> Mask:
        return self.stored.choose(f"{name}, val_fraction {float(self.args.val_fraction)}", ids, choose_anew)

    def group_keys(self, examples: T) -> Sequence[Sequence[Hashable]]:
        """For cross-validation: examples that share any of these are in one fold."""
        raise NotImplementedError

    def strata(self, examples: T) -> Sequence[Hashable]:
        """For cross-validation: what each fold should have its share of, such as classes."""
        raise NotImplementedError

    def details(self, examples: T) -> str:
        """Words to follow a split's count."""
        return ""

    def review(self, splits: "Splits[T]") -> None:
        """Warn of, or raise, what keeps the task from learning from the finished splits."""


@dataclass
class Splits(Generic[T]):
    """A split is None where it has no usable example."""

    reader: Reader[T]
    train: T | None = None
    val: T | None = None
    test: T | None = None
    named: dict[str, T] = field(default_factory=dict)  # named sets, by keys such as val/shop, apart from those two
    val_is_held_out: bool = False
    # These are by split as it was read, before any hold-out. A stream has no total.
    as_read: dict[str, T] = field(default_factory=dict)
    totals: dict[str, int] = field(default_factory=dict)
    bad: dict[str, list[BadExample]] = field(default_factory=dict)
    filtered: list[BadExample] = field(default_factory=list)
    fault: UserError | None = None  # kept for `check`, so that the data can be shown first

    @property
    def parts(self) -> dict[str, T]:
        found = {name: examples for name in SPLITS if (examples := getattr(self, name)) is not None} | self.named
        return dict(sorted(found.items(), key=lambda pair: SPLITS.index(role_of(pair[0]))))

    def put(self, key: str, examples: T | None) -> None:
        if key in SPLITS:
            setattr(self, key, examples)
        elif examples is None:
            del self.named[key]
        else:
            self.named[key] = examples

    @property
    def notes(self) -> list[str]:
        notes = list(dict.fromkeys(self.reader.notes))
        rest = len(notes) - _NOTES_SHOWN
        if rest <= 1:
            return notes
        return [*notes[:_NOTES_SHOWN], f"... and {rest:,} more notes, which inspect --jsonl lists"]

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(self.reader.warnings))

    @property
    def all_bad(self) -> list[BadExample]:
        return list(chain(*self.bad.values()))

    def counts(self) -> dict[str, str]:
        lines = {}
        for name, examples in self.parts.items():
            count = f"{len(examples):,}" if isinstance(examples, Sized) else "a stream of"
            held = " (held out)" if name == "val" and self.val_is_held_out else ""
            lines[name] = f"{count} {split_word(name)} {self.reader.noun}{held}{self.reader.details(examples)}"
        return lines

    def leave_out(self, split: str, kept: T, bad: Sequence[BadExample]) -> None:
        """Count examples that were read but that the task cannot use. They do not change the hold-out."""
        counted = "train" if split == "val" and self.val_is_held_out and "train" in self.totals else split
        before: Any = self.parts[split]
        self.totals.setdefault(counted, len(before))
        self.bad.setdefault(counted, []).extend(bad)
        self.put(split, kept or None)
        if not kept:
            self.fault = self.fault or self.nothing_usable(split, bad[0])

    def nothing_usable(self, split: str, first: BadExample) -> UserError:
        advice = f". {self.reader.advice}" if self.reader.advice else ""
        what = f"{split_word(split)} {self.reader.noun}"
        return UserError(f"None of the {what} can be used. The first is {first}{advice}")

    def check(self, max_bad_fraction: float, listing: Path | None = None) -> str:
        """The verdict: raises if training must stop, and else returns a warning about the bad examples, if any."""
        if self.fault:
            raise self.fault
        if not self.reader.resumes:
            self._check_each_split(max_bad_fraction, listing)
        bad, total = self.all_bad, sum(self.totals.values())
        return check_bad_fraction(len(bad), total, max_bad_fraction, self.reader.noun, listing, bad[0]) if bad else ""

    def _check_each_split(self, max_bad_fraction: float, listing: Path | None) -> None:
        """A good split must not hide a faulty one. One bad example says little about a split, unless it is all."""
        for name, bad in self.bad.items():
            allowed = 0 if name == "train" else self.totals[name] * _SMALL_SPLIT_LIMIT
            if len(bad) > max(allowed, min(1, self.totals[name] - 1)):
                what = f"{self.reader.noun} of the {split_word(name)} split"
                check_bad_fraction(len(bad), self.totals[name], max_bad_fraction, what, listing, bad[0])

    def report(self, logger: Logger, args: TrainOptions) -> None:
        """Say what was read and what was left out, and stop if that is too much. Call it on every process."""
        logger.once_accepted += [self.reader.stored.save, self.reader.counts.save]
        logger.overlaps += self.reader.overlaps
        for note in self.notes:
            logger.log_messages(note)
        for warning in self.warnings:
            logger.warn(warning)
        if self.filtered:
            logger.warn(f"{self.filtered_count()}; skipped.csv lists them. The first is {self.filtered[0]}")
        self.report_bad(logger, args)
        logger.log_messages("\n  ".join(["Data:", *self.counts().values()]))

    def report_bad(self, logger: Logger, args: TrainOptions) -> None:
        logger.note_skipped([*self.filtered, *self.all_bad])
        try:
            if warning := self.check(args.max_bad_fraction, logger.folder.joinpath("skipped.csv")):
                logger.warn(warning)
        except UserError:
            if logger.skipped:
                logger.write_skipped()
            raise

    def filtered_count(self) -> str:
        count = f"{len(self.filtered):,} of {sum(self.totals.values()):,} {self.reader.noun}"
        return f"{count} {self.reader.why_filtered}, and are left out"


def load(reader: Reader[T], demo: object = "") -> Splits[T]:
    """Read all that `reader.args` names, or else `demo`. No model is needed, and every process gets the same result."""
    args, splits = reader.args, Splits(reader)
    named = {"train": (str(demo),) if args.is_demo else args.train_data} | scored_sources(args)
    _read_splits(splits, named, _list_splits(splits, named))
    if splits.train is not None and "val" not in map(role_of, splits.totals):
        train, val = reader.hold_out(splits.train)
        splits.train, splits.val, splits.val_is_held_out = train, val or None, bool(val)
        if reader.args.val_fraction and not val:
            reader.warnings.append("Too few distinct examples or groups to hold any out, so nothing is validated.")
    _count_overlaps(splits)
    try:
        if not splits.fault:
            reader.review(splits)
    except UserError as error:
        splits.fault = error
    return splits


def scored_sources(args: TrainOptions) -> dict[str, tuple[str, ...]]:
    """The sources of `val`, `test` and each named set, by its key."""
    sources: dict[str, tuple[str, ...]] = {}
    for role, words in (("val", args.val_data), ("test", args.test_data)):
        sets = by_name(words) or {"": ()}
        sources |= {f"{role}/{name}" if name else role: each for name, each in sets.items()}
    return sources


def needed(splits: Any, test_only: bool) -> dict[str, Any]:
    """The examples of each split, or None where there are none or the run has no use for them."""
    parts = {name: getattr(splits, name) for name in SPLITS} | splits.named
    has_test = any(examples for key, examples in parts.items() if role_of(key) == "test")
    unused = () if not test_only else ("train", "val") if has_test else ("train",)
    return {key: None if role_of(key) in unused else examples for key, examples in parts.items()}


def assign(
    source: str, labels: set[SplitLabel], splits: list[str], warnings: list[str], resumes: bool = False
) -> dict[SplitLabel, str]:
    """The split that the records of each split label go to, for a source that is named for the first of `splits`."""
    role = splits[0]
    if len(labels) <= 1:
        return dict.fromkeys([None, *labels], role)
    if role == "train" and labels & {"train", None}:
        return {None: "train"} | {name: name for name in splits}
    stand_ins = [] if role == "train" else [None, "val", "test"]
    for label in [role, *stand_ins]:
        if label in labels:
            if (role, label) == ("val", "test") and not resumes:
                raise UserError(
                    f"--val_data {source} has training and test data, but no validation data, and test data must not "
                    "pick the best model. Leave out --val_data, and a part of the training data is held out."
                )
            if label != role:
                own = SPLIT_WORDS[label] if label else "unmarked"
                warnings.append(f"{source} has no {SPLIT_WORDS[role]} data, so its {own} data is used as that.")
            return {label: role}
    raise UserError(f"{source} has validation and test data, but no training data. Name the subfolder or file to use.")


def _list_splits(found: Splits[T], named: dict[str, tuple[str, ...]]) -> dict[str, Listed]:
    reader = found.reader
    chosen: dict[str, Listed] = {key: [] for key in named}
    for key, sources in named.items():
        role = role_of(key)
        # The training data's own validation and test splits serve unless others are named.
        splits = [role, *(name for name in SPLITS[1:] if role == "train" and named.get(name) == ())]
        listings = [reader.list_source(source, splits) for source in sources]
        pooled = _split_labels(chain(*listings)) if role == "train" and reader.pools_sources else None
        for source, listed in zip(sources, listings, strict=True):
            try:
                targets = assign(source, pooled or _split_labels(listed), splits, reader.warnings, reader.args.resumes)
            except UserError as error:
                found.fault, targets = error, {name: name for name in splits}
            room = reader.limit or len(listed)
            for name in splits:
                own = [(label, item) for label, item in listed if targets.get(label) == name][:room]
                chosen[key if name == role else name] += own
                room -= len(own)
    return chosen


def _split_labels(listed: Iterable[tuple[SplitLabel, Any]]) -> set[SplitLabel]:
    """A malformed row says nothing of how its source is divided."""
    return {label for label, item in listed if label or not isinstance(item, BadExample)}


def _read_splits(splits: Splits[T], named: dict[str, tuple[str, ...]], chosen: dict[str, Listed]) -> None:
    reader = splits.reader
    room = 0  # with a limit, since one file may hold many examples
    for name, listed in chosen.items():
        room += (reader.limit or 0) * len(named[name])
        try:
            wanted = listed and (room or not reader.limit)
            examples, bad, filtered = _read_all(reader, listed, name, named) if wanted else Records([])
        except UserError as error:
            if name != "test" or named[name] or isinstance(error, Truncated):
                raise
            # Nobody asked for it by name, and competitions ship theirs without labels.
            reader.warnings.append(f"The test split of the training data is not used. {error}")
            continue
        if reader.limit:
            examples = select(examples, np.arange(len(examples)) < room)
            room -= len(examples)
        if examples:
            splits.as_read[name] = examples
            splits.put(name, examples)
        elif bad and reader.resumes and name != "train" and not named[name]:
            reader.warnings.append(str(splits.nothing_usable(name, bad[0])))
        elif bad or (filtered and named[name]):
            splits.fault = splits.fault or splits.nothing_usable(name, [*bad, *filtered][0])
        elif named[name] and not splits.fault:
            raise UserError(f"{', '.join(named[name])} holds no {split_word(name)} {reader.noun}. Check the path.")
        if isinstance(examples, Sized) and (total := len(examples) + len(bad) + len(filtered)):
            splits.totals[name], splits.bad[name] = total, list(bad)
            splits.filtered += filtered


def _count_overlaps(splits: Splits[T]) -> None:
    """What the user's own splits share with the training data, and the test data with the validation data."""
    given = {name: examples for name, examples in splits.as_read.items() if name != "train"}
    validation = splits.as_read.get("val")
    for name, examples in given.items():
        if splits.train is not None:
            _count_overlap(splits.reader, name, examples, splits.train, "training")
        if validation is not None and role_of(name) == "test":
            _count_overlap(splits.reader, name, examples, validation, "validation")


def _count_overlap(reader: Reader[T], name: str, scored: T, seen: T, role: Literal["training", "validation"]) -> None:
    least = "" if isinstance(seen, Sized) else "At least "  # a stream shows only a sample
    for noun, (before, ids) in reader.comparable(seen, scored).items():
        if (shared := np.isin(ids, before)).any():
            overlap = Overlap(name, noun, len(np.unique(ids[shared])), len(np.unique(ids)), role)
            first = reader.name(scored, int(shared.argmax()))
            reader.overlaps.append(overlap)
            reader.warnings.append(f"{least}{overlap}, so the scores will be too optimistic. The first is {first}.")


def _read_all(reader: Reader[T], listed: Listed, key: str, named: dict[str, tuple[str, ...]]) -> Records:
    """Examples that a resumed run could read before, and cannot now, are an outage and not newly bad ones."""

    def attempt() -> Records:
        records = reader.read(listed, role_of(key))
        if loss := reader.counts.loss(key, named[key] or named["train"], *reader.tally(records)):
            first = f"; the first bad one is {records.bad[0]}" if records.bad else ""
            cause = f"{loss}{first}; data that has changed for good needs another --checkpoint_dir"
            raise Unavailable(f"Some of the {split_word(key)} {reader.noun}", cause)
        return records

    return patiently(attempt, passing=())
