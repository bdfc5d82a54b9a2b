"""Large files are parsed once into an .npy file, and mapped from there."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import xxhash

from samestep import __version__
from samestep.readers.series.recording import Found, Recording, Signal
from samestep.utils.errors import BadExample
from samestep.utils.files import cache_dir, checksum, replacing_file

SMALL_FILE = 1 << 18
_FIELDS = ("id", "label", "group", "row", "offset", "rate")


def parsed_once(path: Path, settings: object, parse: Callable[[], Found]) -> Found:
    """`settings` is all that the result depends on, beside the file's content and name."""
    if path.stat().st_size <= SMALL_FILE:
        return parse()
    key = xxhash.xxh3_128_hexdigest(repr((__version__, checksum(path), str(path), settings)).encode())
    try:
        index = cache_dir("series") / f"{key}.json"
        return _load(index, str(path))
    except (OSError, ValueError, KeyError, TypeError, EOFError):
        found = parse()
    if len({len(each.channels) for each in found.recordings}) != 1:
        return found
    try:
        _save(index := cache_dir("series") / f"{key}.json", found)
    except OSError as error:
        found.notes.append(f"Recordings stay in memory: the cache cannot be written ({error.strerror}).")
        return found
    return _load(index, str(path))


def _save(index: Path, found: Found) -> None:
    views = [each.signal.view() for each in found.recordings]
    header = {"descr": "<f4", "fortran_order": False, "shape": (sum(v.shape[1] for v in views), len(views[0]))}
    with replacing_file(index.with_suffix(".npy")) as temporary, temporary.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for recording in found.recordings:
            file.writelines(block.T.astype("<f4").tobytes() for block in recording.signal.blocks())
    recordings = [
        [view.shape[1], each.channels, {name: getattr(each, name) for name in _FIELDS}]
        for each, view in zip(found.recordings, views, strict=True)
    ]
    skipped = [[each.reason, each.row] for each in found.skipped]
    with replacing_file(index) as temporary:
        temporary.write_text(json.dumps({"recordings": recordings, "skipped": skipped, "notes": found.notes}))


def _load(index: Path, file: str) -> Found:
    saved, samples = json.loads(index.read_bytes()), index.with_suffix(".npy")
    np.load(samples, mmap_mode="r")  # a file that was cut short or removed fails here, and is made again
    found, start = Found([], [BadExample(file, *each) for each in saved["skipped"]], saved["notes"]), 0
    for length, channels, fields in saved["recordings"]:
        found.recordings.append(
            Recording(Signal(samples, start=start, stop=start + length), tuple(channels), file, **fields)
        )
        start += length
    return found
