"""Shards and tables behind a URL. Shards and Parquet files with images are read in place, and tables are downloaded."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import quote

from samestep.readers.image_text.formats.arrow_files import embedding_parquet_part
from samestep.readers.image_text.formats.captions import image_folder
from samestep.readers.image_text.formats.webdataset import SHARD_SUFFIXES, shard_part
from samestep.readers.image_text.options import SourceOptions
from samestep.readers.image_text.schema.rows import Notes, Part, Row, RowReader
from samestep.readers.images.files import ImageRef, starts_as_image
from samestep.readers.io.downloads import download_each
from samestep.readers.io.urls import REQUESTS, NotFound, RemoteFile, find_files, is_url, read_whole, shown
from samestep.readers.splits.names import split_in
from samestep.readers.tables.table import METADATA_NAMES, PARQUET_SUFFIXES, TABLE_ENDINGS
from samestep.utils.cores import map_ahead
from samestep.utils.errors import BadExample, Truncated, UserError

LocalParts = Callable[[Path, SourceOptions], list[Part]]


def remote_parts(pattern: str, options: SourceOptions, streaming: bool, local_parts: LocalParts) -> list[Part]:
    """`local_parts` reads a file that had to be downloaded."""
    files = find_files(pattern, _data_files)
    large = [file for file in files if file.name.lower().endswith((*SHARD_SUFFIXES, *PARQUET_SUFFIXES))]
    has_ranges = not large or (large[0].serves_ranges() and all(file.size is not None for file in large))
    opened = map_ahead(partial(_in_place, options=options), large if has_ranges else [], REQUESTS, REQUESTS)
    parts = {file: part for file, part in zip(large, opened, strict=False) if part}
    rest = [file for file in files if file not in parts]
    for file, path in zip(rest, download_each(rest), strict=True):
        parts[file] = _downloaded(file, path, options, local_parts)
    if streaming and not has_ranges:
        warning = f"The server of {shown(pattern)} sends only complete files, so they were downloaded to the cache."
        parts[large[0]] = replace(parts[large[0]], warning=warning)
    return [replace(parts[file], split=split_in(file.below)) for file in files]


def _data_files(names: list[str]) -> list[str]:
    """Of a folder: its metadata tables, or else its shards, its Parquet and Arrow files, or its other tables."""
    metadata = tuple(f"/{name}" for name in METADATA_NAMES)
    for endings in (metadata, SHARD_SUFFIXES, (*PARQUET_SUFFIXES, ".arrow"), TABLE_ENDINGS):
        if found := [name for name in names if f"/{name.lower()}".endswith(endings)]:
            if endings is TABLE_ENDINGS and found[1:] and not all(map(split_in, found)):
                raise UserError(f"That URL's folder has several tables ({', '.join(found[:5])}). Name those to read.")
            return found
    return []


def _in_place(file: RemoteFile, options: SourceOptions) -> Part | None:
    if file.name.lower().endswith(SHARD_SUFFIXES):
        return shard_part(file, options)
    has_root = options.image_root and not is_url(options.image_root)
    return embedding_parquet_part(file, options, str(image_folder(Path(), options)) if has_root else None)


def _downloaded(file: RemoteFile, path: Path, options: SourceOptions, local_parts: LocalParts) -> Part:
    """The copy's part, which speaks of the URL. Without a local --image_root, the images lie beside that."""
    root = options.image_root or shown(file.url).rpartition("/")[0]
    try:
        # With a root of its own, the table's reader tries no other folder for the images.
        (part,) = local_parts(path, replace(options, image_root=str(path.parent)) if is_url(root) else options)
    except UserError as error:
        raise _renamed(error, path, file) from None
    if part.pieces:
        return part
    read = partial(_table_rows, part.read, file, path, root if is_url(root) else None)
    return replace(part, name=str(file), read=read, stamp=f"{part.stamp} {root}")


def _table_rows(read: RowReader, file: RemoteFile, path: Path, root: str | None, notes: Notes) -> Iterator[Row]:
    own = Notes() if root else notes

    def fetched(numbered: Row) -> Row:
        split, row = numbered
        if isinstance(row, BadExample):
            return split, BadExample(str(file), row.reason, row.row)
        row = row._replace(file=str(file))
        if root is None:
            return split, row
        try:
            with row.traced():
                return split, row.with_images([_fetched_image(image, root, file) for image in row.images])
        except BadExample as bad:
            notes.reusable = False  # it may be there next time
            return split, bad

    try:
        yield from map_ahead(fetched, read(own), REQUESTS if root else 0, 4 * REQUESTS)
    except UserError as error:
        raise _renamed(error, path, file) from None
    notes.layout, notes.warning, notes.ignored = own.layout, own.warning.replace(str(path), str(file)), own.ignored
    notes.unused_columns = own.unused_columns


def _fetched_image(image: ImageRef, root: str, table: RemoteFile) -> ImageRef:
    """A table from elsewhere may name only what lies under its own folder."""
    if image.data is not None or image.size >= 0:
        return image
    name = image.name.replace("\\", "/").removeprefix("./")
    if re.match(r"[/~]|\w+:", name) or ".." in name.split("/"):
        raise BadExample(image.name, f"is not under {shown(root)}; name a folder on this machine with --image_root")
    url = f"{root.rstrip('/')}/{quote(name) if root.startswith('http') else name}"
    with suppress(NotFound):
        if starts_as_image(data := read_whole(url)):
            return ImageRef(image.name, "", data=data)
    # The fault is the image's only if it comes again while the server is seen to have the table.
    table.wait_until_unchanged()
    try:
        return ImageRef(image.name, "", data=read_whole(url))
    except NotFound:
        raise BadExample(image.name, f"is missing (looked under {shown(root)})") from None


def _renamed(error: UserError, path: Path, file: RemoteFile) -> UserError:
    kind = Truncated if isinstance(error, Truncated) else UserError
    return kind(str(error).replace(str(path), str(file)))
