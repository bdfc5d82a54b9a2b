"""EDF and BDF, the formats of EEG and sleep recorders."""

import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from samestep.readers.series.formats.companions import BAD_CHANNELS, channel_table, scoring_file
from samestep.readers.series.options import RecordingOptions
from samestep.readers.series.signal.channels import asked_for, trigger_in
from samestep.readers.series.signal.electrodes import is_on_scalp
from samestep.readers.series.signal.events import Events, annotate
from samestep.readers.series.signal.recording import Array, Found, Gap, Recording, Signal
from samestep.readers.series.signal.triggers import trigger_events
from samestep.readers.series.tables.columns import is_bookkeeping, may_be_bookkeeping
from samestep.readers.tables.table import distinct_names, plain_name
from samestep.utils.errors import BadExample, require
from samestep.utils.text.phrases import listed

# By lower-case unit. Some recorders write all capitals, and none measures megavolts.
_TO_MICROVOLTS = {"v": 1e6, "volt": 1e6, "mv": 1e3, "millivolt": 1e3, "nv": 1e-3, "nanovolt": 1e-3}
_MICROVOLTS = re.compile(r"(u|micro|[^ -~]+.?)v(olt)?")  # the Greek mu comes in every encoding
_TRIGGERS = ("status", "trigger", "marker", "eventmarker", "events")  # --channels does not count their positions


def read_edf(path: Path, options: RecordingOptions) -> Found:
    edfio = require("edfio", "edfio", f"Reading {path.name}")
    found, events = Found(), Events.of(options)
    kinds, bad = channel_table(path, options.encoding)
    try:
        with warnings.catch_warnings(record=True) as complaints:
            warnings.simplefilter("always")
            read = edfio.read_bdf if path.suffix.lower() == ".bdf" else edfio.read_edf
            edf = read(path, header_encoding="latin-1")
            signals = dict(zip(distinct_names(each.label for each in edf.signals), edf.signals, strict=True))
            trigger = trigger_in(list(signals), events.column, str(path))
            if not (names := [name for name in _channels(signals, options.channels, kinds) if name != trigger]):
                raise BadExample(str(path), "holds only annotations or triggers, and no signal")
            fastest = max((signals[name] for name in names), key=lambda each: each.sampling_frequency)
            rate = float(fastest.sampling_frequency)
            values = np.empty((len(names), len(fastest.digital)), np.float32)
            for column, name in enumerate(names):
                data, own_rate = _in_microvolts(name, signals[name], found.notes), signals[name].sampling_frequency
                if own_rate != rate:
                    found.notes.append(f"{name} is interpolated from {own_rate:g} to {rate:g} Hz.")
                    data = np.interp(np.arange(values.shape[1]) / rate, np.arange(len(data)) / own_rate, data)
                values[column] = np.nan if name in bad else data
            recording = Recording(Signal(values, "ct"), tuple(names), str(path), rate=rate)
            recording.has_unit = all(signals[name].physical_dimension.strip("\0 ") for name in names)
            if "DF+D" in edf.reserved:
                recording.gaps = _gaps(edf, fastest.samples_per_data_record)
            _annotate(recording, edfio.read_edf(other) if (other := scoring_file(path)) else edf, events, found)
            if trigger:
                marks = trigger_events(_trigger_codes(path, signals[trigger], events), events, found.notes)
                recording.events = tuple(each.scaled(rate / signals[trigger].sampling_frequency) for each in marks)
    except (OSError, ValueError, IndexError, ArithmeticError, UnboundLocalError) as error:
        raise BadExample(str(path), f"is not an intact EDF file ({error})") from None
    found.notes += dict.fromkeys(f"{path}: {complaint.message}" for complaint in complaints)
    unused = [name for name in signals if name not in names]
    if unused:
        found.notes.append(f"Signals ignored as inputs: {listed(unused, 200)}.")
    if set(bad) & set(names):
        found.notes.append(BAD_CHANNELS)
    found.recordings.append(recording)
    return found


def _trigger_codes(path: Path, signal: Any, events: Events) -> Array:
    """MNE knows a channel of trigger lines by its name, and takes its digital values less the amplifier's status."""
    if events.triggers == "onsets" and signal.label.lower() in ("status", "trigger"):
        mne = require("mne", "mne", f"Finding the triggers in {path.name}")
        read = mne.io.read_raw_bdf if path.suffix.lower() == ".bdf" else mne.io.read_raw_edf
        with mne.use_log_level("error"):
            return np.asarray(read(path, include=[signal.label], encoding="latin1").get_data()[0])
    codes: Array = signal.data.round().astype(int)
    return codes & 0xFFFF if plain_name(signal.label) == "status" else codes


def _annotate(recording: Recording, edf: Any, events: Events, found: Found) -> None:
    """Damaged annotations cost the recording only if they are its classes."""
    try:
        spans = [(each.onset, each.duration or 0, each.text) for each in edf.annotations]
    except ValueError as error:
        if events.is_annotations:
            raise
        found.notes.append(f"warning: the annotations of {recording.file} cannot be read ({error}).")
        return
    annotate(recording, recording.in_samples(spans), events.is_annotations)


def _gaps(edf: Any, samples: int) -> tuple[Gap, ...]:
    """Each data record of `samples` starts its annotations with its own time. This takes the signals out of `edf`."""
    edf.drop_signals(range(edf.num_signals))
    records = np.frombuffer(edf.to_bytes(), np.uint8)[edf.bytes_in_header_record :].reshape(edf.num_data_records, -1)
    starts = np.array([float(record.tobytes().partition(b"\x14")[0]) for record in records])
    lost = ((starts - starts[0]) / edf.data_record_duration - np.arange(len(starts))) * samples
    return tuple(Gap(int(at) * samples, float(lost[at])) for at in np.flatnonzero(np.diff(lost) > 0.5) + 1)


def _channels(signals: dict[str, Any], chosen: tuple[str, ...], kinds: dict[str, str]) -> list[str]:
    if not chosen:
        names = [name for name in signals if not _is_bookkeeping(name, signals[name])]
        return [name for name in names if kinds.get(name, "eeg") in ("eeg", "seeg", "ecog", "dbs")] or names
    names = [name for name in signals if plain_name(name) in map(plain_name, chosen)]
    if len(names) == len(chosen):
        return names
    spelled = [] if "," in "".join(chosen) else asked_for(list(signals), chosen)  # it decides the sampling rate
    return spelled or [name for name in signals if plain_name(name) not in _TRIGGERS]


def _is_bookkeeping(name: str, signal: Any) -> bool:
    """An electrode's name settles it, and saves a pass over a day of samples."""
    return not (is_on_scalp(name) and not may_be_bookkeeping(name)) and is_bookkeeping(name, signal.data)


def _in_microvolts(name: str, signal: Any, notes: list[str]) -> Array:
    unit = signal.physical_dimension.strip("\0 []()")
    spelling = unit.lower().removesuffix("s")
    if not unit:
        notes.append(f"warning: {name} has no unit, so its values are read as stored, and may not be microvolts.")
    elif spelling not in _TO_MICROVOLTS and not _MICROVOLTS.fullmatch(spelling):
        notes.append(f"{name} is in {unit}, and is not converted to microvolts.")
    return np.asarray(signal.data * _TO_MICROVOLTS[spelling] if spelling in _TO_MICROVOLTS else signal.data)
