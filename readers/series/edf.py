"""EDF and BDF, the formats of EEG and sleep recorders."""

import warnings
from pathlib import Path

import numpy as np

from samestep.readers.series.recording import Found, Recording, Signal
from samestep.readers.tables.table import plain_name
from samestep.utils.errors import BadExample, require

_TO_MICROVOLTS = {"V": 1e6, "mV": 1e3, "nV": 1e-3}
_EVENTS = ("status", "trigger", "marker", "eventmarker", "events")  # these often hold the class


def read_edf(path: Path, chosen: tuple[str, ...]) -> Found:
    edfio = require("edfio", "edfio", f"Reading {path.name}")
    found = Found()
    try:
        with warnings.catch_warnings(record=True) as complaints:
            warnings.simplefilter("always")
            read = edfio.read_bdf if path.suffix.lower() == ".bdf" else edfio.read_edf
            signals = read(path, header_encoding="latin-1").signals
            wanted = [each for each in signals if plain_name(each.label) in map(plain_name, chosen)]
            if not chosen or len(wanted) != len(chosen):
                wanted = [each for each in signals if plain_name(each.label) not in _EVENTS]
            if not wanted:
                raise BadExample(str(path), "holds annotations but no signals")
            fastest = max(wanted, key=lambda each: each.sampling_frequency)
            rate = float(fastest.sampling_frequency)
            values = np.empty((len(fastest.digital), len(wanted)), np.float32)
            for column, each in enumerate(wanted):
                data = each.data * _TO_MICROVOLTS.get(each.physical_dimension, 1.0)
                if each.sampling_frequency != rate:
                    found.notes.append(f"{each.label} is interpolated from {each.sampling_frequency:g} to {rate:g} Hz.")
                    data = np.interp(
                        np.arange(len(values)) / rate, np.arange(len(data)) / each.sampling_frequency, data
                    )
                values[:, column] = data
    except (OSError, ValueError, IndexError, ArithmeticError, UnboundLocalError) as error:
        raise BadExample(str(path), f"is not a whole EDF file ({error})") from None
    found.notes += dict.fromkeys(f"{path}: {complaint.message}" for complaint in complaints)
    found.recordings.append(Recording(Signal(values), tuple(each.label for each in wanted), str(path), rate=rate))
    return found
