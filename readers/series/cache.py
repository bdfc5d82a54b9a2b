"""Large files are parsed once into an .npy file, and mapped from there."""

import json
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import numpy as np

from samestep.readers.cache import cached, file_stamp
from samestep.readers.series.recording import Found, Recording, Signal
from samestep.utils.errors import BadExample
from samestep.utils.files import read_json

SMALL_FILE = 1 << 18


def parsed_once(path: Path, settings: object, parse: Callable[[], Found]) -> Found:
    """`settings` is all that the result depends on, beside the file."""
    if path.stat().st_size <= SMALL_FILE:
        return parse()
    path.open("rb").close()  # an unreadable file is no fault of the cache
    folder = cached("series", (str(path), file_stamp(path), settings), lambda folder: _save(folder, parse()))
    saved = read_json(folder / "found.json")
    found = Found([], [BadExample(*each) for each in saved["skipped"]], saved["notes"])
    for (name, start, stop), fields in saved["recordings"]:
        signal = Signal(folder / name, start=start, stop=stop)
        found.recordings.append(Recording(**fields | {"signal": signal, "channels": tuple(fields["channels"])}))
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
