"""Images with captions, prompts or chats, as the split policy reads them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from samestep.readers.image_text.accounting import Account
from samestep.readers.image_text.arrow_cache import (
    BAD,
    SPLIT_CODES,
    CachedRows,
    cache_part,
    cache_parts,
    map_rows,
    row_at,
)
from samestep.readers.image_text.class_names import refuse_class_numbers
from samestep.readers.image_text.examples import Examples, check_rows
from samestep.readers.image_text.formats.webdataset import check_ends
from samestep.readers.image_text.options import (
    CatalogueOptions,
    HoldOutOptions,
    ImageTextOptions,
    PromptSourceOptions,
    SourceOptions,
)
from samestep.readers.image_text.schema.catalogue import NEGATIVE
from samestep.readers.image_text.schema.rows import Example, Notes, Part, Row, RowReader
from samestep.readers.image_text.sources import find_parts
from samestep.readers.image_text.streaming.loose_images import LooseImages
from samestep.readers.image_text.streaming.shard_index import IndexedShard, on_this_machine, row_of
from samestep.readers.image_text.streaming.streams import Stream, cached_pieces, only_splits
from samestep.readers.images.checks import ImageFacts, check_image, content_id
from samestep.readers.images.depth import Levels
from samestep.readers.images.seen import SeenImages, copies_note
from samestep.readers.io.leftovers import by_kind, columns_phrase
from samestep.readers.io.versions import version_of
from samestep.readers.splits.hold_out import hold_out, hold_out_groups, linked_ids
from samestep.readers.splits.names import SPLITS
from samestep.readers.splits.policy import Listed, Reader, Records, SplitLabel, Splits, load
from samestep.readers.splits.stored import Mask
from samestep.utils.errors import BadExample, UserError

# Of a stream's first records, so many give its held-out images, and so many are searched for leaks.
_HOLD_OUT_SAMPLE, _LEAK_SAMPLE = 10_000, 2000
_TEXT_SAMPLE = 100
_DEPTH_SAMPLE = 256  # of a stream whose first image has more than 8 bits


def load_splits(args: ImageTextOptions, limit: int | None = None) -> Splits[Any]:
    """The splits are `Examples`, except that training data may be a `Stream`. Call their `report` next."""
    return load(ImageTextReader(args, limit))


@dataclass(eq=False)
class _Source:
    """It is listed once for each of its split labels, since the rows of one table may have several."""

    cached: list[CachedRows]
    shards: list[Part]  # streamed, and so not read yet
    rows_name_splits: bool  # in the shards
    labels: set[SplitLabel]


class ImageTextReader(Reader[Any]):
    args: ImageTextOptions
    _ignored: frozenset[str] | None = None  # the options that no part listed so far can use
    negatives: Examples | None = None  # of the training data's rows, with --negative_column

    def __init__(self, args: ImageTextOptions, limit: int | None = None) -> None:
        super().__init__(args, limit)
        self._options = source_options(args)
        self._sources: dict[Path, str] = {}  # of each file in the Arrow cache
        self._account = Account()
        self._seen, self._peaks = SeenImages(), Levels()
        self._groups_are_classes = False

    def list_source(self, source: str, splits: list[str]) -> Listed:
        parts = find_parts(source, self._options, self.args.streaming or bool(self.limit))
        return self.list_parts(source, parts, splits)

    def list_parts(self, source: str, parts: list[Part], splits: list[str]) -> Listed:
        set_aside: set[str] = set()
        if any(part.split == splits[0] for part in parts):
            set_aside = set(SPLITS) - set(splits)
            parts = [part for part in parts if part.split not in set_aside]
        for refusal in dict.fromkeys(part.refusal for part in parts if part.refusal):
            self.refuse_new_run(refusal)
        streams = self.args.streaming and splits[0] == "train"
        shards = [part for part in parts if streams and part.pieces]
        cached = list(self._cache_parts([part for part in parts if not (streams and part.pieces)]))
        self._account.add(source, parts, cached, set_aside)
        refuse_class_numbers(source, _sample(cached, shards), self._options)
        self._sources |= {each.path: source for each in cached if splits[0] == "train"}
        for names in [*(each.notes.ignored for each in cached), *([] for _ in shards)]:
            self._ignored = frozenset(names) if self._ignored is None else self._ignored.intersection(names)
        self.notes += [f"{each.name}: {each.notes.layout}" for each in cached if each.notes.layout]
        self.notes += [f"Class names from {each.notes.class_names}" for each in cached if each.notes.class_names]
        self.warnings += [text for each in cached for text in (each.beside, each.notes.warning) if text]
        self.warnings += [part.warning for part in shards if part.warning]
        rows_name_splits = bool(shards) and _rows_name_splits(shards[0])
        labels = {part.split for part in shards} | _split_labels_in(cached) | set(SPLITS if rows_name_splits else ())
        found = _Source(cached, shards, rows_name_splits, labels)
        return [(label, found) for label in labels or [None]]

    def read(self, listed: Listed, split: str) -> Records:
        for name in sorted(self._ignored or ()):
            if getattr(self.args, name, None) not in (getattr(PromptSourceOptions, name), "ignore"):
                self.refuse_new_run(f"--{name} does not apply to this data ({self.notes[0]}). Remove it.")
        wanted: dict[_Source, set[SplitLabel]] = {}
        for label, source in listed:
            # A malformed row has no split label, whatever the table says of the others.
            wanted.setdefault(source, {None} if split == "train" or len(source.labels) <= 1 else set()).add(label)
        shards = {
            source: [part for part in source.shards if source.rows_name_splits or part.split in labels]
            for source, labels in wanted.items()
        }
        if self.args.streaming and split == "train":
            return Records(_stream(wanted, shards, self.args.shuffle_buffer, self._options))
        selections = []
        for source, labels in wanted.items():
            narrowed = self._cache_parts([_narrowed(part, labels) for part in shards[source]])
            selections += [(each, labels) for each in (*source.cached, *narrowed)]
        examples, bad = check_selections(selections, self._seen)
        if split == "train":  # which is read first
            self._peaks = self._seen.peaks
        if isinstance(self.args, CatalogueOptions):
            examples = self._without_negatives(examples, self.args, split == "train")
        if split == "train" and examples and not getattr(self.args, "group_column", None):
            self._review_hold_out_column(examples)
        return Records(examples, bad)

    def class_names(self, listed: Listed) -> set[str]:
        """The captions of the training split's classes, for which no image is checked."""
        table = map_rows([each.path for source in {source for _, source in listed} for each in source.cached])
        is_training = pc.less_equal(table["split"], SPLIT_CODES.index("train"))
        return set(table["text"].filter(pc.and_(pc.equal(table["kind"], "label"), is_training)).unique().to_pylist())

    def _review_hold_out_column(self, train: Examples) -> None:
        named = self.args.hold_out_column
        if not train.has_groups:
            if named not in (None, "ignore"):
                self._refuse_empty("hold_out_column", str(named))
            return
        groups = train.named_group_ids
        count = len(np.unique(groups))
        are_classes = train.kinds == {"label"} and count == len(np.unique(train.text_ids))
        self._groups_are_classes = not named and (are_classes or count == 1)
        if self._groups_are_classes:
            self.notes.append("The hold-out groups are not used: holding one out would leave its class untrained.")
        elif count < len(np.unique(train.image_ids)):
            self.notes.append(
                f"Each of the {count:,} hold-out groups stays on one side of the hold-out. "
                "--hold_out_column ignore turns that off."
            )

    def brightest(self, train: Examples | Stream | None) -> Levels:
        """The brightest pixels in the training images of more than 8 bits."""
        if not isinstance(train, Stream):
            return self._peaks
        sample = SeenImages()
        for example in (each for each in train.sample(_DEPTH_SAMPLE) if each.images):
            if isinstance(facts := check_image(example.image), ImageFacts):
                sample.add(facts)
                if not any(sample.peaks):
                    break
        return sample.peaks

    def review(self, splits: Splits[Any]) -> None:
        self.unused += columns_phrase(self._account.unused_columns())
        for folder, names, is_data in [] if self.limit else self._account.unused_files():
            listed = by_kind(names)
            self.unused.append(f"in {folder}, {listed}")
            if is_data:
                self.warnings.append(f"{folder} has more images and annotations, which are not read: {listed}.")
            else:
                self.notes.insert(1, f"{folder}: files that are not used: {listed}")

    def _without_negatives(self, examples: Examples, args: CatalogueOptions, is_training: bool) -> Examples:
        is_negative = examples.is_of_kind(NEGATIVE)
        if is_training and examples:
            if args.negative_column and not is_negative.any():
                self._refuse_empty("negative_column", " ".join(args.negative_column))
            if args.group_column and not examples.has_groups:
                self._refuse_empty("group_column", args.group_column)
            self.negatives = examples.select(is_negative)
        return examples.select(~is_negative) if is_negative.any() else examples

    def _refuse_empty(self, flag: str, column: str) -> None:
        raise UserError(f"--{flag} {column}: the training data has no such column, or it is empty ({self.notes[0]}).")

    def tally(self, records: Records) -> tuple[int, int]:
        if isinstance(stream := records.examples, Stream):
            return stream.loose.present, stream.loose.missing
        return super().tally(records)

    def sources_of(self, train: Examples) -> NDArray[np.intp]:
        """For each training example, its source's place in --train_data."""
        files, which = train.cache_files()
        return np.array([self.args.train_data.index(self._sources[file]) for file in files], np.intp)[which]

    def identities(self, examples: Examples | Stream) -> dict[str, NDArray[Any]]:
        if isinstance(examples, Examples):
            positions, ids = examples.all_images()
            groups = {"groups": examples.named_group_ids[positions]} if self._has_groups(examples) else {}
            return {"images": ids} | groups
        return {"images": np.array([each for each, _ in examples.first_images(_LEAK_SAMPLE).values()], np.int64)}

    def comparable(self, seen: Any, scored: Any) -> dict[str, tuple[NDArray[Any], NDArray[Any]]]:
        found = super().comparable(seen, scored)
        before, ids = found["images"]
        if self.args.near_copies == "together" and isinstance(seen, Examples) and len(before) and len(ids):
            files, count = (seen.image_files(), scored.image_files()), len(before)
            both = np.concatenate([before, ids])
            both = self._seen.originals(both, lambda at: files[0](at) if at < count else files[1](at - count), count)
            found["images"] = ids[np.isin(both[count:], both[:count])], ids
        return found

    def name(self, examples: Examples, index: int) -> str:
        return examples.image_files()(index).name

    def details(self, examples: Examples | Stream) -> str:
        if not isinstance(examples, Examples):
            return ""
        text_only = np.count_nonzero(examples.widths == 0)
        groups = f" in {len(np.unique(examples.group_ids)):,} groups" if self._has_groups(examples) else ""
        if text_only == len(examples):
            return groups
        without = f", {text_only:,} without an image" if text_only else ""
        return f" of {len(np.unique(examples.all_images()[1])):,} images{without}{groups}"

    def content_ids(self, examples: Examples) -> NDArray[np.int64]:
        return examples.image_ids

    def choose_validation(self, train: Examples) -> Mask:
        if not (fraction := self.args.val_fraction):
            return np.zeros(len(train), bool)
        groups = self._with_copies(train, self._groups(train))
        classes = train.text_ids if self.args.stratify and train.kinds == {"label"} else None
        is_linked = self.args.near_copies == "together" and not np.array_equal(groups, train.image_ids)
        if classes is None and not is_linked:
            return hold_out(groups, fraction)
        return hold_out_groups(groups, fraction, classes)

    def _with_copies(self, examples: Examples, groups: NDArray[np.int64]) -> NDArray[np.int64]:
        positions, ids = examples.all_images()
        if self.args.near_copies == "ignore" or not len(ids):
            return groups
        originals = self._seen.originals(ids, examples.image_files())
        if not (copies := len(np.unique(ids)) - len(np.unique(originals))):
            return groups
        self.notes.append(copies_note(copies))
        has_copy = np.isin(originals, originals[originals != ids])
        return linked_ids(groups, positions[has_copy], originals[has_copy])

    def hold_out(self, train: Examples | Stream, name: str = "validation") -> tuple[Any, Any]:
        """A stream gives images of its first records, and training then skips those wherever they come."""
        if isinstance(train, Examples):
            return super().hold_out(train, name)
        stream, fraction = train, self.args.val_fraction
        found = stream.first_images(_HOLD_OUT_SAMPLE if fraction else 0)
        ids = np.array([each for each, _ in found.values()], np.int64)
        rows = (row_of(record) for _, record in islice(stream.records(0, 0), max(found, default=-1) + 1))
        named = {at: row.group for at, row in enumerate(rows) if isinstance(row, Example) and row.group}
        groups = np.array([content_id(named[at].encode()) if at in named else found[at][0] for at in found], np.int64)
        groups = linked_ids(groups, np.arange(len(ids)), ids) if named else groups
        held = self._held_out(name, ids, lambda: hold_out(groups, fraction))
        found = {position: each for (position, each), is_held in zip(found.items(), held, strict=True) if is_held}
        if not found:
            return stream, None

        def read(notes: Notes) -> Iterator[Row]:
            start = islice(stream.records(0, 0), _HOLD_OUT_SAMPLE)
            chosen = (record for position, (_, record) in enumerate(start) if position in found)
            return ((None, row) for row in on_this_machine(chosen))

        examples, _ = check_selections([(cache_part(Part("held out", read), self._options), {None})], self._seen)
        # A damaged image stays in the stream, which lists it and counts it like any other.
        usable = set(examples.image_ids.tolist())
        for each, size in found.values():
            if each in usable:
                stream.held_out.setdefault(size, set()).add(each)
        stream.held_groups = {named[at] for at in found if at in named}
        return stream, examples

    def _groups(self, examples: Examples) -> NDArray[np.int64]:
        """An id that is equal for examples that are linked by any of their images, or by their group."""
        own = examples.group_ids if self._has_groups(examples) else examples.image_ids
        positions, ids = examples.all_images()
        if len(ids) == np.count_nonzero(examples.widths):
            return own
        groups = linked_ids(own, positions, ids)
        if np.unique(groups, return_counts=True)[1].max() <= len(examples) / 2:
            return groups
        self.warnings.append(
            "Shared images link most of the examples, so those are held out by their first image, and validation "
            "shows some images of the training data. Name --val_data to avoid that."
        )
        return own

    def _has_groups(self, examples: Examples) -> bool:
        return examples.has_groups and not self._groups_are_classes

    def _cache_parts(self, parts: list[Part]) -> Iterator[CachedRows]:
        options, room = self._options, self.limit
        if room is None:
            yield from cache_parts(parts, options)
            return
        for part in sorted(parts, key=lambda part: SPLITS.index(part.split or "train")):
            if room > 0:
                yield (some := cache_part(part.first(room), options))
                room -= len(map_rows([some.path]))


def source_options(args: SourceOptions) -> SourceOptions:
    """Only the options that decide what is read, so that no other one makes the cache stale."""
    if "{}" not in args.class_template:
        raise UserError("--class_template needs {} where the class name goes, as in 'a photo of a {}'.")
    kinds = (PromptSourceOptions, CatalogueOptions, HoldOutOptions, SourceOptions)
    kind = next(each for each in kinds if isinstance(args, each))
    return kind(**{each.name: getattr(args, each.name) for each in fields(kind)})


def check_selections(
    selections: Sequence[tuple[CachedRows, set[SplitLabel]]], seen: SeenImages
) -> tuple[Examples, list[BadExample]]:
    """Check those rows of each cached part that have one of the split labels beside it."""
    positions, start = [np.empty(0, np.int64)], 0
    for each, labels in selections:
        codes = map_rows([each.path])["split"].to_numpy()
        positions.append(start + np.flatnonzero(np.isin(codes, [SPLIT_CODES.index(label) for label in labels])))
        start += len(codes)
    return check_rows([each.path for each, _ in selections], np.concatenate(positions), seen)


def _stream(
    wanted: dict[_Source, set[SplitLabel]], shards: dict[_Source, list[Part]], block_size: int, options: SourceOptions
) -> Stream | list[Any]:
    pieces: list[RowReader | IndexedShard] = []
    contents = []
    for source, labels in wanted.items():
        for part in shards[source]:
            if part.in_place:
                version = version_of(part.file) if isinstance(part.file, Path) else 0
                pieces.append(IndexedShard(replace(part.in_place, split=part.split), labels, version))
            else:
                pieces += [partial(only_splits, read, part.split, labels) for read in part.pieces]
        pieces += [partial(only_splits, read, None, labels) for each in source.cached for read in cached_pieces(each)]
        contents += [*(part.content for part in shards[source]), *map(_cached_content, source.cached)]
    if any(shards.values()) and options.encoding != SourceOptions.encoding:
        contents.append(options.encoding)  # A shard is known by its name and size, and not by its texts.
    readers = (_narrowed(each.part, each.splits).read if isinstance(each, IndexedShard) else each for each in pieces)
    if all(next(read(Notes()), None) is None for read in readers):
        return []
    check_ends([part for parts in shards.values() for part in parts], options)
    loose = LooseImages([each for source in wanted for each in source.cached])
    return Stream(pieces, block_size, "\n".join(contents), not any(shards.values()), options=options, loose=loose)


def _sample(cached: Sequence[CachedRows], shards: Sequence[Part]) -> list[Example]:
    """Examples from all over a source, or from the start of a streamed one. None if a file named their classes."""
    notes, table = Notes(), map_rows([each.path for each in cached])
    places = np.linspace(0, len(table) - 1, min(len(table), _TEXT_SAMPLE), dtype=int).tolist()
    rows = [row_at(table.columns, place) for place in places]
    rows += [row for part in shards[:1] for _, row in islice((part.in_place or part).read(notes), _TEXT_SAMPLE)]
    are_named = any(each.class_names for each in (notes, *(each.notes for each in cached)))
    return [] if are_named else [row for row in rows if isinstance(row, Example) and row.kind != NEGATIVE]


def _split_labels_in(cached: Sequence[CachedRows]) -> set[SplitLabel]:
    table = map_rows([each.path for each in cached])
    codes = table["split"].filter(pc.or_(pc.not_equal(table["kind"], BAD), pc.not_equal(table["split"], 0)))
    return {SPLIT_CODES[code] for code in pc.unique(codes).to_pylist()}


def _rows_name_splits(part: Part) -> bool:
    return any(split not in (None, part.split) for split, _ in islice(part.read(Notes()), 100))


def _narrowed(part: Part, labels: set[SplitLabel]) -> Part:
    return replace(part, read=partial(only_splits, part.read, part.split, labels), subset=str(sorted(map(str, labels))))


def _cached_content(each: CachedRows) -> str:
    table, digest = map_rows([each.path]), xxhash.xxh3_128()
    for name in ("text_id", "context_id", "split"):
        digest.update(table[name].to_numpy().tobytes())
    return digest.hexdigest()
