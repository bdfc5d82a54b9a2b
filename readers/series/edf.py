"""EDF and BDF, the formats of EEG and sleep recorders."""

import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from samestep.readers.series.columns import is_bookkeeping
from samestep.readers.series.recording import Array, Found, Recording, Signal, listed
from samestep.readers.tables.table import distinct_names, plain_name
from samestep.utils.errors import BadExample, require

# By lower-case unit. Some recorders write all capitals, and none measures megavolts.
_TO_MICROVOLTS = {"v": 1e6, "volt": 1e6, "mv": 1e3, "millivolt": 1e3, "nv": 1e-3, "nanovolt": 1e-3}
_MICROVOLTS = re.compile(r"(u|micro|[^ -~]+.?)v(olt)?")  # the Greek mu comes in every encoding
_TRIGGERS = ("status", "trigger", "marker", "eventmarker", "events")  # --channels does not count their positions


def read_edf(path: Path, chosen: tuple[str, ...]) -> Found:
    edfio = require("edfio", "edfio", f"Reading {path.name}")
    found = Found()
    try:
        with warnings.catch_warnings(record=True) as complaints:
            warnings.simplefilter("always")
            read = edfio.read_bdf if path.suffix.lower() == ".bdf" else edfio.read_edf
            edf = read(path, header_encoding="latin-1")
            signals = dict(zip(distinct_names(each.label for each in edf.signals), edf.signals, strict=True))
            if not (names := _channels(signals, chosen)):
                raise BadExample(str(path), "holds only annotations or triggers, and no signal")
            fastest = max((signals[name] for name in names), key=lambda each: each.sampling_frequency)
            rate = float(fastest.sampling_frequency)
            values = np.empty((len(fastest.digital), len(names)), np.float32)
            for column, name in enumerate(names):
                data, own_rate = _in_microvolts(name, signals[name], found.notes), signals[name].sampling_frequency
                if own_rate != rate:
                    found.notes.append(f"{name} is interpolated from {own_rate:g} to {rate:g} Hz.")
                    data = np.interp(np.arange(len(values)) / rate, np.arange(len(data)) / own_rate, data)
                values[:, column] = data
    except (OSError, ValueError, IndexError, ArithmeticError, UnboundLocalError) as error:
        raise BadExample(str(path), f"is not an intact EDF file ({error})") from None
    found.notes += dict.fromkeys(f"{path}: {complaint.message}" for complaint in complaints)
    unused = [name for name in signals if name not in names] + ["annotations"] * ("DF+" in edf.reserved)
    if unused:
        found.notes.append(f"Signals ignored as inputs: {listed(unused, 200)}.")
    if "DF+D" in edf.reserved:
        found.notes.append(f"warning: {path} is marked as discontinuous; its records are joined without their gaps.")
    found.recordings.append(Recording(Signal(values), tuple(names), str(path), rate=rate))
    return found


def _channels(signals: dict[str, Any], chosen: tuple[str, ...]) -> list[str]:
    if not chosen:
        return [name for name in signals if not is_bookkeeping(name, signals[name].data)]
    names = [name for name in signals if plain_name(name) in map(plain_name, chosen)]
    return names if len(names) == len(chosen) else [name for name in signals if plain_name(name) not in _TRIGGERS]


def _in_microvolts(name: str, signal: Any, notes: list[str]) -> Array:
    unit = signal.physical_dimension.strip("\0 []()")
    spelling = unit.lower().removesuffix("s")
    if not unit:
        notes.append(f"warning: {name} has no unit, so its values are read as stored, and may not be microvolts.")
    elif spelling not in _TO_MICROVOLTS and not _MICROVOLTS.fullmatch(spelling):
        notes.append(f"{name} is in {unit}, and is not converted to microvolts.")
    return np.asarray(signal.data * _TO_MICROVOLTS.get(spelling, 1.0))
