"""WebDataset shards: tar files in which the members of one sample share a name. Nothing is ever extracted."""

import lzma
import os
import tarfile
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from samestep.readers.image_text.formats.folders import caption_lines
from samestep.readers.image_text.formats.shard_samples import IMAGE, Sample, SampleGatherer
from samestep.readers.image_text.options import SourceOptions
from samestep.readers.image_text.schema.choosing import choose_columns
from samestep.readers.image_text.schema.columns import Columns
from samestep.readers.image_text.schema.ratings import PreferenceData
from samestep.readers.image_text.schema.rows import Notes, Part, Row, shard_content, stamp_of, steady
from samestep.readers.images.files import MAX_IMAGE_BYTES, ImageRef, is_image_name
from samestep.readers.io.paths import is_hidden, printable
from samestep.readers.io.urls import REQUESTS, RemoteFile
from samestep.readers.io.versions import may_pass
from samestep.readers.splits.names import split_in
from samestep.readers.tables.json_files import parse_json
from samestep.utils.cores import map_ahead
from samestep.utils.errors import BadExample, Truncated, UserError
from samestep.utils.text.decoding import MAX_LINE, decode

SHARD_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_TEXT_SUFFIXES = (".txt", ".text", ".caption", ".cls", ".json")
_FIELD_WORDS = ("image", "img", "input", "output", "caption", "text", "meta", "metadata", "info", "jpg", "png")
_END = bytes(2 * tarfile.BLOCKSIZE)
_MOST_READ = 64 << 20  # bytes of compressed shards, before a stream starts


class _Header(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        """tarfile takes a cut-off or damaged header for the archive's end."""
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from None


def shard_part(path: Path | RemoteFile, options: SourceOptions) -> Part:
    """A local shard's images are left where they lie. A remote one's come with its rows, except in `in_place`."""
    is_local = isinstance(path, Path)
    read = steady(path, partial(_shard_rows, path, options, is_local))
    part = Part(str(path), read, split_in(path.name), stamp_of(path), (read,), shard_content(path), file=path)
    # The name decides, because opening each of 100,000 shards would take minutes.
    if not (path.name.lower().endswith(".tar") and part.stamp and (isinstance(path, Path) or path.suits_small_reads)):
        return part
    places = steady(path, partial(_shard_rows, path, options, True))
    return replace(part, in_place=part if is_local else replace(part, read=places, subset="in place"))


def check_ends(parts: Sequence[Part], options: SourceOptions) -> None:
    """Before streaming: a shard that is found cut short later can no longer be replaced without changing the run.

    A plain one ends in two blocks of zeros. A compressed one must be read to tell, so only the smallest are.
    """
    shards = [part for part in parts if part.file and part.file.name.lower().endswith(SHARD_SUFFIXES)]
    if options.allow_truncated:
        return
    plain = [part for part in shards if part.in_place]
    has_end = map_ahead(_ends_in_zeros, plain, REQUESTS, 4 * REQUESTS)
    doubtful = [part for part, is_whole in zip(plain, has_end, strict=True) if not is_whole]
    others = sorted((part for part in shards if not part.in_place), key=_size)
    small = [part for part, total in zip(others, accumulate(map(_size, others)), strict=True) if total < _MOST_READ]
    for part in (*doubtful, *small):
        deque(part.read(Notes()), maxlen=0)


def _size(part: Part) -> int:
    return (part.file.stat().st_size if isinstance(part.file, Path) else part.file and part.file.size) or 0


def _ends_in_zeros(part: Part) -> bool:
    if part.file is None or (size := _size(part)) % tarfile.BLOCKSIZE or size < len(_END):
        return False
    with suppress(OSError), part.file.open("rb", buffering=0) as file:
        file.seek(size - len(_END))
        return file.read(len(_END)) == _END
    return False


def _shard_rows(path: Path | RemoteFile, options: SourceOptions, in_place: bool, notes: Notes) -> Iterator[Row]:
    file, number = printable(str(path)), 0
    known: dict[tuple[str, ...], Columns] = {}
    read: set[str] = set()
    samples = _samples(path, _members(path, options, in_place, notes), options.allow_truncated)
    for number, (key, sample) in enumerate(samples, 1):
        if key in read and IMAGE not in sample:
            notes.warning = f"{file}: members far from their sample are ignored, such as those of {printable(key)}."
            continue
        read.add(key)
        try:
            cells = _cells(printable(key), sample, options, notes)
            if (columns := known.get(names := tuple(cells))) is None:
                columns = known[names] = _columns(file, printable(key), names, options)
                notes.layout = notes.layout or f"WebDataset, {columns}"
                notes.unused_columns += [name for name in columns.unused if name not in notes.unused_columns]
                notes.ignored = ["image_root", *(["class_template"] if columns.template is None else [])]
        except BadExample as bad:
            yield None, BadExample(file, f"{bad.file} {bad.reason}".strip(), number)
        else:
            notes.see(columns, number, cells)
            yield from columns.rows(number, cells, None)
            notes.warning = columns.warning or notes.warning
    for ratings in filter(None, (columns.ratings for columns in known.values())):
        ratings.finish()
    if not number:
        yield None, BadExample(file, "holds no images or captions")


def _columns(file: str, key: str, names: tuple[str, ...], options: SourceOptions) -> Columns:
    try:
        return choose_columns(file, names, replace(options, image_column=IMAGE))
    except PreferenceData:
        raise
    except UserError:
        found = ", ".join(name for name in names if name != IMAGE) or "only the image"
        raise BadExample(key, f"has no caption (found: {found[:200]}); name it with --text_column") from None


def _cells(key: str, sample: Sample, options: SourceOptions, notes: Notes) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    for field, value in sorted(sample.items(), key=lambda item: not item[0].endswith("json")):
        if isinstance(value, str):
            raise BadExample(key, value)
        name = f"{key}.{field}"
        if field.endswith("json"):
            record = parse_json(decode(value, name, encoding=None), name)
            cells |= record if isinstance(record, dict) else {"captions": record}
        elif field != IMAGE:
            cells[field] = caption_lines(decode(value, name, options.encoding), options, notes)
    if IMAGE not in sample:
        raise BadExample(key, "has no image")
    return cells | {IMAGE: sample[IMAGE]}


def _samples(path: object, members: Iterator[tuple[str, str, Any]], may_be_cut: bool) -> Iterator[tuple[str, Sample]]:
    gatherer, fault = SampleGatherer(path), None
    try:
        for member in members:
            yield from gatherer.add(*member)
    except (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError, RecursionError) as error:
        if may_pass(error):
            raise
        if (last := gatherer.last) is None:
            raise Truncated(f"{path} is not a readable tar file ({error}). Copy it again, or leave it out.") from None
        if not may_be_cut:
            raise Truncated(
                f"{path} is cut off or damaged at its sample {printable(last)} ({error}). Copy it again, or pass "
                "--allow_truncated to use the samples before that."
            ) from None
        fault = f"the shard is cut off or damaged from here on ({error})"
    yield from gatherer.rest()
    if fault:
        yield "", {"fault": fault}


@contextmanager
def _open(path: Path | RemoteFile) -> Iterator[tuple[tarfile.TarFile, bool]]:
    """The archive, and whether its members can be read where they lie."""
    with path.open("rb") as file:
        packed = file.read(6).startswith((b"\x1f\x8b", b"BZh", b"\xfd7zXZ"))
        file.seek(0)
        with tarfile.open(fileobj=file, mode="r|*" if packed else "r:", tarinfo=_Header) as archive:
            yield archive, not packed
            if not packed:
                _check_padding(archive.offset, file.seek(0, os.SEEK_END))


def _check_padding(end: int, size: int) -> None:
    """An archive is padded to a whole record. A download that stopped in a file of its full size leaves more zeros."""
    record = max(tarfile.RECORDSIZE, size & -size)
    if size - end > record + len(_END):
        raise tarfile.ReadError(f"its members end after {end:,} of its {size:,} bytes")


def _members(
    path: Path | RemoteFile, options: SourceOptions, in_place: bool, notes: Notes
) -> Iterator[tuple[str, str, Any]]:
    chosen = [name.lower() for name in (options.image_column, options.text_column) if name]
    location, unread = str(path.absolute()) if isinstance(path, Path) else path.url, set[str]()
    with _open(path) as (archive, is_plain):
        for member in iter(archive.next, None):
            archive.members.clear()  # type: ignore[attr-defined]
            name = member.name.removeprefix("./")
            stem, _, suffix = name.rpartition(".")
            if not member.isreg() or member.issparse() or is_hidden(name.rpartition("/")[2]) or "__MACOSX/" in name:
                continue
            # WebDataset ends a key at the first dot, which would join `a.1.jpg` and `a.2.jpg`.
            key, _, word = stem.rpartition(".")
            field, word = suffix.lower(), word.lower()
            named = next((each for each in chosen if each in (field, word, f"{word}.{field}")), None)
            key = key if key and (word in _FIELD_WORDS or named not in (None, field)) else stem
            if is_image_name(name):
                if options.image_column and not named and options.image_column.lower() != IMAGE:
                    continue
                field, limit = IMAGE, MAX_IMAGE_BYTES
            elif named or f".{field}" in _TEXT_SUFFIXES:
                field, limit = named if named and field != "json" else field, MAX_LINE
            else:
                unread.add(printable(f".{field}"))
                notes.warning = f"Members of shards are ignored: {', '.join(sorted(unread)[:20])}."
                continue
            if member.size > limit:
                yield key, field, f"is over the limit of {limit:,} bytes"
            elif field == IMAGE and in_place and is_plain:
                yield key, field, ImageRef(printable(name), location, member.offset_data, member.size)
            else:
                data = archive.extractfile(member).read()  # type: ignore[union-attr]
                yield key, field, ImageRef(printable(name), "", data=data) if field == IMAGE else data
