"""From --train_data, --val_data and --test_data to checked training, validation and test examples."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from samestep.readers.image_text.examples import Examples, check_rows
from samestep.readers.image_text.options import ImageTextOptions, PromptSourceOptions, SourceOptions
from samestep.readers.image_text.overlaps import overlaps
from samestep.readers.image_text.row_cache import BAD, SPLIT_CODES, Spool, layouts, map_rows, spool, warnings_of
from samestep.readers.image_text.rows import Notes, Part, Reader, Row
from samestep.readers.image_text.sources import find_parts
from samestep.readers.image_text.streams import Stream, only_splits, spooled_pieces
from samestep.readers.images.checks import content_id
from samestep.readers.split_names import SPLIT_WORDS, SPLITS
from samestep.utils.errors import BadExample, UserError
from samestep.utils.logger import Logger

STREAM_SAMPLE = 10_000  # records, of which a stream's validation images are a part

# A spooled part, and which of its splits to take.
Selection = tuple[Spool, set[str | None]]


@dataclass
class Splits:
    train: Examples | Stream | None = None
    val: Examples | None = None
    test: Examples | None = None
    bad: dict[str, list[BadExample]] = field(default_factory=dict)  # by split
    warnings: list[str] = field(default_factory=list)
    val_is_held_out: bool = False
    layouts: list[str] = field(default_factory=list)  # the columns that were chosen, and the like

    def report(self, logger: Logger, args: ImageTextOptions) -> None:
        """Say what was read and what was left out, and stop if that is too much. Call it on every process."""
        for line in self.layouts:
            logger.log_messages(line)
        sizes = {name: len(each) if isinstance(each := getattr(self, name), Examples) else 0 for name in SPLITS}
        if self.val_is_held_out:
            sizes["train"], sizes["val"] = sizes["train"] + sizes["val"], 0
        bad = [each for name in SPLITS for each in self.bad.get(name, [])]
        logger.note_skipped(bad)
        for name, own in self.bad.items():
            # A sound split must not hide a faulty one. Validation and test sets are small, so they get more room.
            total = sizes[name] + len(own)
            if len(own) > total * max(args.max_bad_fraction, 0 if name == "train" else 0.5):
                logger.log_skipped(own, total, args.max_bad_fraction)
            if own and not sizes[name]:
                logger.write_skipped()
                raise UserError(f"None of the {SPLIT_WORDS[name]} examples can be used. The first is {own[0]}")
        logger.log_skipped(bad, sum(sizes.values()) + len(bad), args.max_bad_fraction)
        for warning in self.warnings:
            logger.warn(warning)
        counts = ["training examples are streamed"] if isinstance(self.train, Stream) else []
        for name in SPLITS:
            if isinstance(examples := getattr(self, name), Examples):
                held = ", held out from training" if name == "val" and self.val_is_held_out else ""
                images = len(np.unique(examples.image_ids))
                counts.append(f"{len(examples):,} {SPLIT_WORDS[name]} examples of {images:,} images{held}")
        logger.log_messages(f"Data: {'; '.join(counts)}.")


def load_splits(args: ImageTextOptions) -> Splits:
    """Reads and checks everything that `args` names. No model is needed, and every process gets the same result."""
    options, splits = source_options(args), Splits()
    named = {"train": args.train_data, "val": args.val_data, "test": args.test_data}
    chosen: dict[str, list[Selection]] = {name: [] for name in SPLITS}
    pieces: list[Reader] = []
    contents, countable, spooled = [], True, []
    for role, sources in named.items():
        for source in sources:
            parts = find_parts(source, options, args.streaming)
            # The training data's own validation and test splits serve unless others are named.
            roles = [role, *(name for name in SPLITS[1:] if role == "train" and not named[name])]
            if any(part.split == role for part in parts):
                parts = [part for part in parts if part.split in (None, *roles)]
            streams = args.streaming and role == "train"
            shards = [part for part in parts if streams and part.pieces]
            spools = [spool(part, options) for part in parts if not (streams and part.pieces)]
            marked = bool(shards) and _rows_name_splits(shards[0])
            present = {part.split for part in shards} | _splits_in(spools) | (set(SPLITS) if marked else set())
            for name, wanted in _assign(source, present, role, roles).items():
                mine = [part for part in shards if marked or part.split in wanted]
                if streams and name == "train":
                    own = [(read, part.split) for part in mine for read in part.pieces]
                    own += [(read, None) for each in spools for read in spooled_pieces(each)]
                    pieces += [partial(only_splits, read, split, wanted) for read, split in own]
                    contents += [*(part.content for part in mine), *map(_spooled_content, spools)]
                    countable = countable and not mine
                else:
                    narrowed = [spool(_narrowed(part, wanted), options) for part in mine]
                    chosen[name] += [(each, wanted) for each in [*spools, *narrowed]]
            spooled += spools
    splits.warnings = warnings_of(spooled)
    splits.layouts = layouts(spooled)

    if args.streaming and args.train_data:
        splits.train = stream = Stream(pieces, args.shuffle_buffer, "\n".join(contents), countable)
        if all(next(piece(Notes()), None) is None for piece in pieces):
            raise UserError(f"{', '.join(args.train_data)} holds no training examples. Check the path.")
    for name, selections in chosen.items():
        examples, bad = check_selections(selections)
        if len(examples) or bad:
            setattr(splits, name, examples if len(examples) else None)
            splits.bad[name] = bad
        elif named[name] and not (name == "train" and args.streaming):
            raise UserError(f"{', '.join(named[name])} holds no {SPLIT_WORDS[name]} examples. Check the path.")

    if "val" not in splits.bad and args.val_fraction:
        if isinstance(splits.train, Examples) and (held := hold_out(splits.train.image_ids, args.val_fraction)).any():
            splits.train, splits.val = splits.train.select(~held), splits.train.select(held)
        elif isinstance(splits.train, Stream):
            splits.val = _hold_out_of_stream(stream, args.val_fraction, options)
        splits.val_is_held_out = splits.val is not None
    if splits.train is not None:
        others = {"val": None if splits.val_is_held_out else splits.val, "test": splits.test}
        splits.warnings += overlaps(splits.train, others)
    return splits


def hold_out(ids: NDArray[np.int64], fraction: float) -> NDArray[np.bool_]:
    """Mark the examples of that share of the distinct `ids`, which are hashes. Order and seed play no part."""
    distinct = np.unique(ids)
    count = min(max(1, round(fraction * len(distinct))), len(distinct) - 1) if fraction else 0
    return np.isin(ids, distinct[: max(count, 0)])


def source_options(args: SourceOptions) -> SourceOptions:
    """Only the options that decide what is read, so that no other one makes the cache stale."""
    if "{}" not in args.class_template:
        raise UserError("--class_template needs {} where the class name goes, as in 'a photo of a {}'.")
    kind = PromptSourceOptions if isinstance(args, PromptSourceOptions) else SourceOptions
    return kind(**{each.name: getattr(args, each.name) for each in fields(kind)})


def check_selections(selections: Sequence[Selection]) -> tuple[Examples, list[BadExample]]:
    rows, start = [np.empty(0, np.int64)], 0
    for each, wanted in selections:
        codes = map_rows([each.path])["split"].to_numpy()
        rows.append(start + np.flatnonzero(np.isin(codes, [SPLIT_CODES.index(name) for name in wanted])))
        start += len(codes)
    return check_rows([each.path for each, _ in selections], np.concatenate(rows))


def _splits_in(spools: Iterable[Spool]) -> set[str | None]:
    table = map_rows([each.path for each in spools])
    # A malformed row has no split, whatever the table says of the others.
    codes = table["split"].filter(pc.or_(pc.not_equal(table["kind"], BAD), pc.not_equal(table["split"], 0)))
    return {SPLIT_CODES[code] for code in pc.unique(codes).to_pylist()}


def _assign(source: str, present: set[str | None], role: str, roles: list[str]) -> dict[str, set[str | None]]:
    """Which of a source's own splits go to each role, when it is given as `role`."""
    if len(present) <= 1:
        return {role: set(SPLIT_CODES) if not present else {None, *present}}
    if role not in present and None not in present:
        has = " and ".join(SPLIT_WORDS[name] for name in SPLITS if name in present)
        raise UserError(f"{source} has {has} data, but no {SPLIT_WORDS[role]} data. Name the subfolder or file to use.")
    # Rows of no split are training rows, except where nothing else can be meant.
    return {
        name: {name, None} if name == role and (role == "train" or role not in present) else {name} for name in roles
    }


def _rows_name_splits(part: Part) -> bool:
    return any(split not in (None, part.split) for split, _ in islice(part.read(Notes()), 100))


def _narrowed(part: Part, wanted: set[str | None]) -> Part:
    return replace(part, read=partial(only_splits, part.read, part.split, wanted), subset=str(sorted(map(str, wanted))))


def _spooled_content(each: Spool) -> str:
    table, digest = map_rows([each.path]), xxhash.xxh3_128()
    for name in ("text_id", "context_id", "split"):
        digest.update(table[name].to_numpy().tobytes())
    return digest.hexdigest()


def _hold_out_of_stream(stream: Stream, fraction: float, options: SourceOptions) -> Examples | None:
    """As `hold_out`, among the stream's first records. Training then passes over those images wherever they come."""

    def start() -> Iterator[Any]:
        return (record for _, record in islice(stream.records(0, 0), STREAM_SAMPLE))

    found: dict[int, tuple[int, int]] = {}  # by position: the image's id and size
    for position, record in enumerate(start()):
        try:
            data = stream[record].image.read_bytes()
            found[position] = content_id(data), len(data)
        except BadExample:
            continue
    held = hold_out(np.array([each for each, _ in found.values()], np.int64), fraction)
    found = {position: each for (position, each), is_held in zip(found.items(), held, strict=True) if is_held}

    def read(notes: Notes) -> Iterator[Row]:
        return ((None, record) for position, record in enumerate(start()) if position in found)

    examples, _ = check_selections([(spool(Part(f"{stream.fingerprint} {fraction}", read), options), {None})])
    # A damaged image stays in the stream, which lists it and counts it like any other.
    usable = set(examples.image_ids.tolist())
    for each, size in found.values():
        if each in usable:
            stream.held_out.setdefault(size, set()).add(each)
    return examples if len(examples) else None
