"""Work on large recordings is done once: parsed and filtered samples are mapped from .npy files, and figures kept."""

import json
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from samestep.readers.io.cache import cached, file_stamp
from samestep.readers.series.signal.recording import Annotation, Array, Found, Gap, Recording, Signal, positions
from samestep.utils.errors import BadExample
from samestep.utils.files import read_json

SMALL_FILE = 1 << 18
_FEW_VALUES = 1 << 22  # a pass over these costs less than an entry in the cache is worth


def parsed_once(path: Path, settings: object, parse: Callable[[], Found], others: Sequence[Path] = ()) -> Found:
    """`settings` is all that the result depends on, beside the file and the `others` that belong to it."""
    if sum(each.stat().st_size for each in (path, *others)) <= SMALL_FILE:
        return parse()
    path.open("rb").close()  # an unreadable file is no fault of the cache
    return _stored((str(path), *map(file_stamp, (path, *others)), settings), parse)


def stored_signals(key: object, values: int, make: Callable[[], Iterable[Array]]) -> list[Signal]:
    """The arrays of [channels, time] that `make` gives, which hold about that many `values`."""

    def found() -> Found:
        return Found([Recording(Signal(array, "ct"), positions(len(array)), "") for array in make()])

    return [each.signal for each in (found() if 4 * values <= SMALL_FILE else _stored(key, found)).recordings]


def remembered(key: object, values: int, compute: Callable[[], Any]) -> Any:
    """What `compute` gives, in JSON's types, after reading that many `values`."""
    if values <= _FEW_VALUES:
        return compute()

    def save(folder: Path) -> None:
        (folder / "result.json").write_text(json.dumps({"result": compute()}))

    return read_json(cached("series", key, save) / "result.json")["result"]


def survey(recordings: Sequence[Recording]) -> None:
    """`Recording.survey`, for those that have had none."""
    mapped: dict[Path, list[Recording]] = {}
    for recording in (each for each in recordings if not each.digest):
        if isinstance(recording.signal.source, Path):
            mapped.setdefault(recording.signal.source, []).append(recording)
        else:
            recording.survey()
    for source, own in mapped.items():
        _survey_mapped(source, own)


def _survey_mapped(source: Path, recordings: list[Recording]) -> None:
    def compute() -> list[tuple[int, tuple[int, ...], str]]:
        for recording in recordings:
            recording.survey()
        return [(each.length, each.missing, each.digest) for each in recordings]

    key = ("survey", file_stamp(source), [each.signal for each in recordings])
    results = remembered(key, sum(each.signal.view().size for each in recordings), compute)
    for recording, (length, missing, digest) in zip(recordings, results, strict=True):
        recording.length, recording.missing, recording.digest = length, tuple(missing), digest


def _stored(key: object, make: Callable[[], Found]) -> Found:
    folder = cached("series", key, lambda folder: _save(folder, make()))
    saved = read_json(folder / "found.json")
    found = Found([], [BadExample(*each) for each in saved["skipped"]], saved["notes"])
    for (name, start, stop), fields in saved["recordings"]:
        restored = {name: tuple(value) for name, value in fields.items() if isinstance(value, list)} | {
            "signal": Signal(folder / name, start=start, stop=stop),
            "gaps": tuple(Gap(*each) for each in fields["gaps"]),
            "rejected": tuple(map(tuple, fields["rejected"])),
            "events": None if fields["events"] is None else tuple(Annotation(*each) for each in fields["events"]),
        }
        found.recordings.append(Recording(**fields | restored))
    return found


def _save(folder: Path, found: Found) -> None:
    """Recordings with equally many channels share an array of [time, channels]."""
    recordings: list[object] = [None] * len(found.recordings)
    for width in {len(each.channels) for each in found.recordings}:
        own = {index: each for index, each in enumerate(found.recordings) if len(each.channels) == width}
        starts = np.cumsum([0, *(each.signal.view().shape[1] for each in own.values())]).tolist()
        header = {"descr": "<f4", "fortran_order": False, "shape": (starts[-1], width)}
        with (folder / f"{width}.npy").open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            for (index, each), span in zip(own.items(), pairwise(starts), strict=True):
                file.writelines(block.T.astype("<f4").tobytes() for block in each.signal.blocks())
                recordings[index] = (f"{width}.npy", *span), vars(each) | {"signal": None}
    described = vars(found) | {"recordings": recordings, "skipped": [each.args for each in found.skipped]}
    (folder / "found.json").write_text(json.dumps(described))
