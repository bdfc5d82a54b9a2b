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

from samestep.readers.image_text.arrow_cache import BAD, SPLIT_CODES, CachedRows, cache_part, cache_parts, map_rows
from samestep.readers.image_text.examples import Examples, check_rows
from samestep.readers.image_text.options import (
    CatalogueOptions,
    ImageTextOptions,
    PromptSourceOptions,
    SourceOptions,
)
from samestep.readers.image_text.schema.catalogue import NEGATIVE
from samestep.readers.image_text.schema.rows import Notes, Part, Row, RowReader
from samestep.readers.image_text.sources import find_parts
from samestep.readers.image_text.streaming.shard_index import IndexedShard, on_this_machine
from samestep.readers.image_text.streaming.streams import Stream, cached_pieces, only_splits
from samestep.readers.splits.hold_out import hold_out, linked_ids
from samestep.readers.splits.names import SPLITS
from samestep.readers.splits.policy import Listed, Reader, Records, SplitLabel, Splits, load
from samestep.readers.splits.stored import Mask
from samestep.utils.errors import BadExample, UserError

# Of a stream's first records, so many give its held-out images, and so many are searched for leaks.
_HOLD_OUT_SAMPLE, _LEAK_SAMPLE = 10_000, 2000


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

    def list_source(self, source: str, splits: list[str]) -> Listed:
        parts = find_parts(source, self._options, self.args.streaming or bool(self.limit))
        if any(part.split == splits[0] for part in parts):
            parts = [part for part in parts if part.split in (None, *splits)]
        streams = self.args.streaming and splits[0] == "train"
        shards = [part for part in parts if streams and part.pieces]
        cached = list(self._cache_parts([part for part in parts if not (streams and part.pieces)]))
        self._sources |= {each.path: source for each in cached if splits[0] == "train"}
        for names in [*(each.notes.ignored for each in cached), *([] for _ in shards)]:
            self._ignored = frozenset(names) if self._ignored is None else self._ignored.intersection(names)
        self.notes += [f"{each.name}: {each.notes.layout}" for each in cached if each.notes.layout]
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
        examples, bad = check_selections(selections)
        if isinstance(self.args, CatalogueOptions):
            examples = self._without_negatives(examples, self.args, split == "train")
        return Records(examples, bad)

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

    def sources_of(self, train: Examples) -> NDArray[np.intp]:
        """For each training example, its source's place in --train_data."""
        files, which = train.cache_files()
        return np.array([self.args.train_data.index(self._sources[file]) for file in files], np.intp)[which]

    def identities(self, examples: Examples | Stream) -> dict[str, NDArray[Any]]:
        if isinstance(examples, Examples):
            groups = {"groups": examples.named_group_ids} if self._has_groups(examples) else {}
            return {"images": examples.all_images()[1]} | groups
        return {"images": np.array([each for each, _ in examples.first_images(_LEAK_SAMPLE).values()], np.int64)}

    def name(self, examples: Examples, index: int) -> str:
        positions, _ = examples.all_images()
        return examples[positions[index]].images[index - int(positions.searchsorted(positions[index]))].name

    def details(self, examples: Examples | Stream) -> str:
        if not isinstance(examples, Examples):
            return ""
        text_only = np.count_nonzero(examples.widths == 0)
        groups = f" in {len(np.unique(examples.group_ids)):,} groups" if self._has_groups(examples) else ""
        without = f", {text_only:,} without an image" if text_only else ""
        return f" of {len(np.unique(examples.all_images()[1])):,} images{without}{groups}"

    def content_ids(self, examples: Examples) -> NDArray[np.int64]:
        return examples.image_ids

    def choose_validation(self, train: Examples) -> Mask:
        return hold_out(self._groups(train), self.args.val_fraction)

    def hold_out(self, train: Examples | Stream, name: str = "validation") -> tuple[Any, Any]:
        """A stream gives images of its first records, and training then skips those wherever they come."""
        if isinstance(train, Examples):
            return super().hold_out(train, name)
        stream, fraction = train, self.args.val_fraction
        found = stream.first_images(_HOLD_OUT_SAMPLE if fraction else 0)
        ids = np.array([each for each, _ in found.values()], np.int64)
        held = self._held_out(name, ids, lambda: hold_out(ids, fraction))
        found = {position: each for (position, each), is_held in zip(found.items(), held, strict=True) if is_held}
        if not found:
            return stream, None

        def read(notes: Notes) -> Iterator[Row]:
            start = islice(stream.records(0, 0), _HOLD_OUT_SAMPLE)
            chosen = (record for position, (_, record) in enumerate(start) if position in found)
            return ((None, row) for row in on_this_machine(chosen))

        examples, _ = check_selections([(cache_part(Part("held out", read), self._options), {None})])
        # A damaged image stays in the stream, which lists it and counts it like any other.
        usable = set(examples.image_ids.tolist())
        for each, size in found.values():
            if each in usable:
                stream.held_out.setdefault(size, set()).add(each)
        return stream, examples

    def _groups(self, examples: Examples) -> NDArray[np.int64]:
        """An id that is equal for examples that are linked by any of their images, or by --group_column."""
        if self._has_groups(examples):
            return examples.group_ids
        positions, ids = examples.all_images()
        if len(ids) == np.count_nonzero(examples.widths) or not self.args.val_fraction:
            return examples.image_ids
        groups = linked_ids(examples.image_ids, positions, ids)
        if np.unique(groups, return_counts=True)[1].max() <= len(examples) / 2:
            return groups
        self.warnings.append(
            "Shared images link most of the examples, so those are held out by their first image, and validation "
            "shows some images of the training data. Name --val_data to avoid that."
        )
        return examples.image_ids

    def _has_groups(self, examples: Examples) -> bool:
        return isinstance(self.args, CatalogueOptions) and bool(self.args.group_column) and examples.has_groups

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
    kind = next(each for each in (PromptSourceOptions, CatalogueOptions, SourceOptions) if isinstance(args, each))
    return kind(**{each.name: getattr(args, each.name) for each in fields(kind)})


def check_selections(selections: Sequence[tuple[CachedRows, set[SplitLabel]]]) -> tuple[Examples, list[BadExample]]:
    """Check those rows of each cached part that have one of the split labels beside it."""
    positions, start = [np.empty(0, np.int64)], 0
    for each, labels in selections:
        codes = map_rows([each.path])["split"].to_numpy()
        positions.append(start + np.flatnonzero(np.isin(codes, [SPLIT_CODES.index(label) for label in labels])))
        start += len(codes)
    return check_rows([each.path for each, _ in selections], np.concatenate(positions))


def _stream(
    wanted: dict[_Source, set[SplitLabel]], shards: dict[_Source, list[Part]], block_size: int, options: SourceOptions
) -> Stream | list[Any]:
    pieces: list[RowReader | IndexedShard] = []
    contents = []
    for source, labels in wanted.items():
        for part in shards[source]:
            if part.in_place:
                pieces.append(IndexedShard(replace(part.in_place, split=part.split), labels))
            else:
                pieces += [partial(only_splits, read, part.split, labels) for read in part.pieces]
        pieces += [partial(only_splits, read, None, labels) for each in source.cached for read in cached_pieces(each)]
        contents += [*(part.content for part in shards[source]), *map(_cached_content, source.cached)]
    if any(shards.values()) and options.encoding != SourceOptions.encoding:
        contents.append(options.encoding)  # A shard is known by its name and size, and not by its texts.
    readers = (_narrowed(each.part, each.splits).read if isinstance(each, IndexedShard) else each for each in pieces)
    if all(next(read(Notes()), None) is None for read in readers):
        return []
    return Stream(pieces, block_size, "\n".join(contents), countable=not any(shards.values()), options=options)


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
