"""FIF, BrainVision, EEGLAB and GDF, which MNE reads."""

from pathlib import Path
from typing import Any

import numpy as np

from samestep.readers.series.formats.companions import BAD_CHANNELS, channel_table, suffix_of
from samestep.readers.series.options import RecordingOptions
from samestep.readers.series.signal.channels import asked_for, trigger_in
from samestep.readers.series.signal.electrodes import is_brain
from samestep.readers.series.signal.events import Events, annotate
from samestep.readers.series.signal.recording import Array, Found, Recording, Signal, label_text
from samestep.readers.series.signal.triggers import trigger_events
from samestep.utils.errors import BadExample, require
from samestep.utils.text.phrases import listed

FORMATS = {".fif": "FIF", ".vhdr": "BrainVision", ".set": "EEGLAB", ".gdf": "GDF"}
_BRAIN_KINDS = (("eeg", "seeg", "ecog", "dbs", "csd"), ("mag", "grad"))  # the first that a file has is read
_SCALES = {107: 1e6, 112: 1e15, 201: 1e13}  # by FIF's code of a unit: V to microvolts, T to fT, and T/m to fT/cm
_AT_ONCE = 1 << 22  # values, which MNE gives in float64


def read_mne(path: Path, options: RecordingOptions) -> Found:
    mne = require("mne", "mne", f"Reading {path.name}")
    try:
        with mne.use_log_level("error"):
            return _read(mne, path, options)
    except (BadExample, MemoryError):
        raise
    except FileNotFoundError as error:
        missing = Path(error.filename).name if error.filename else " ".join(str(error).split())
        raise BadExample(str(path), f"needs a file beside it that is missing ({missing}). Copy that too") from None
    except Exception as error:  # MNE's readers fail on a damaged file with errors of every kind
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise BadExample(str(path), f"is not an intact {FORMATS[suffix_of(path)]} recording ({cause})") from None


def _read(mne: Any, path: Path, options: RecordingOptions) -> Found:
    found, source, events = Found(), _open(mne, path), Events.of(options)
    names, rate = list(source.ch_names), float(source.info["sfreq"])
    kinds, bad = channel_table(path, options.encoding)
    kinds = dict(zip(names, source.get_channel_types(), strict=True)) | kinds
    is_epochs = isinstance(source, mne.BaseEpochs)
    if is_epochs and events.source:
        raise BadExample(str(path), "is cut into epochs already, each with its class. Leave out --events")
    trigger = trigger_in(names, events.column, str(path))
    inputs = _channels([name for name in names if name != trigger], kinds, options.channels)
    if not inputs:
        raise BadExample(str(path), f"holds only triggers, and no signal (found: {listed(names)})")
    if unused := [f"{name} ({kinds[name]})" for name in names if name not in inputs]:
        found.notes.append(f"Signals ignored as inputs: {listed(unused, 200)}.")
    rows = [names.index(name) for name in inputs]
    scales = np.array([_SCALES.get(int(source.info["chs"][row]["unit"]), 1.0) for row in rows])[:, None]
    if bad := [name for name in inputs if name in (*bad, *source.info["bads"])]:
        scales[np.isin(inputs, bad)] = np.nan
        found.notes.append(BAD_CHANNELS)

    if is_epochs:
        classes = {code: label_text(name) for name, code in source.event_id.items()}
        for values, (onset, _, code) in zip(source.get_data(picks=rows), source.events.tolist(), strict=True):
            signal, offset = Signal((values * scales).astype(np.float32), "ct"), onset + round(source.tmin * rate)
            found.recordings.append(Recording(signal, tuple(inputs), str(path), "", classes[code], offset=offset))
            found.recordings[-1].rate, found.recordings[-1].has_unit = rate, True
        return found

    recording = Recording(Signal(_samples(source, rows, scales), "ct"), tuple(inputs), str(path), rate=rate)
    recording.has_unit = True
    marks = source.annotations
    onsets = (marks.onset - source.first_time) * rate
    spans = zip(onsets.tolist(), (marks.duration * rate).tolist(), marks.description.tolist(), strict=True)
    annotate(recording, spans, events.is_annotations)
    if trigger is not None:
        codes = source.get_data(picks=[names.index(trigger)])[0]
        if events.triggers == "onsets" and np.abs(codes).max() < 1:  # the file calls its codes microvolts
            codes = codes * 1e6
        recording.events = trigger_events(codes.round(6), events, found.notes)
    found.recordings.append(recording)
    return found


def _open(mne: Any, path: Path) -> Any:
    suffix = suffix_of(path)
    if suffix == ".fif":
        is_epochs = mne.what(path) == "epochs" if "epo" in path.name.lower() else False
        return mne.read_epochs(path) if is_epochs else mne.io.read_raw_fif(path)
    if suffix == ".set":
        try:
            return mne.io.read_raw_eeglab(path)
        except TypeError:  # it holds several trials
            return mne.read_epochs_eeglab(path)
    return mne.io.read_raw_gdf(path) if suffix == ".gdf" else mne.io.read_raw_brainvision(path)


def _channels(names: list[str], kinds: dict[str, str], chosen: tuple[str, ...]) -> list[str]:
    """Most formats call every channel EEG, so the names count too."""
    signals = [name for name in names if kinds[name] not in ("stim", "trig")]
    if chosen:
        return asked_for(names, chosen) or signals
    brain = ([name for name in signals if kinds[name] in own and is_brain(name)] for own in _BRAIN_KINDS)
    return next(filter(None, brain), signals)


def _samples(raw: Any, rows: list[int], scales: Array) -> Array:
    values, step = np.empty((len(rows), raw.n_times), np.float32), max(1, _AT_ONCE // len(raw.ch_names))
    for start in range(0, raw.n_times, step):
        values[:, start : start + step] = raw.get_data(picks=rows, start=start, stop=start + step) * scales
    return values
