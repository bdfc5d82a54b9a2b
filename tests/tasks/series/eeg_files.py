"""One recording of EEG with events, and writers of it in each format. Values are in microvolts."""

import struct

import numpy as np
import pytest

from samestep.readers.series.options import RecordingOptions
from samestep.readers.series.preparing import Reading
from samestep.readers.series.reader import read_recordings
from samestep.readers.series.signal.preprocessing import SignalProcessing

RATE, NAMES = 128, ["Fp1", "Cz", "O1"]
ONSETS, CODES = np.array([10, 300, 350, 900, 1500, 2000, 2540]), np.array([1, 2, 1, 1, 2, 1, 2])


def signal(seed=0, seconds=20, channels=3):
    noise = np.random.default_rng(seed).normal(size=(2, channels, seconds * RATE))
    return (10 * noise[0] + noise[1].cumsum(1) + 20 * np.sin(np.arange(seconds * RATE) * 2 * np.pi * 50 / RATE)).round(
        3
    )


VALUES = signal()
TRIGGERS = np.zeros(VALUES.shape[1])
TRIGGERS[ONSETS] = CODES


def read(path, band=None, notch=None, resample=None, reference=None, **options):
    reading = Reading(SignalProcessing(None, band, notch, resample, reference))
    return read_recordings([str(path)], RecordingOptions(**options), reading=reading)


def write_csv(path, values=VALUES, names=NAMES, clock=None, time="time", **columns):
    clock = np.arange(values.shape[1]) / RATE if clock is None else clock
    columns = {time: clock, **dict(zip(names, values, strict=True)), **columns}
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = (",".join(map(str, row)) for row in zip(*columns.values(), strict=True))
    path.write_text("\n".join([",".join(columns), *rows]) + "\n")
    return path


def raw_of(values=VALUES, annotations=None, **others):
    """`others` are further channels, by their type."""
    mne = pytest.importorskip("mne")
    mne.set_log_level("error")
    info = mne.create_info([*NAMES, *map(str.upper, others)], RATE, ["eeg"] * 3 + list(others))
    raw = mne.io.RawArray(np.vstack([values * 1e-6, *others.values()]), info)
    return raw.set_annotations(mne.Annotations(*zip(*annotations, strict=True))) if annotations else raw


def write(path, raw):
    path.parent.mkdir(parents=True, exist_ok=True)
    if ".fif" in path.name:
        raw.save(path)
    elif path.suffix == ".gdf":
        _write_gdf(path, raw)
    else:
        pytest.importorskip({".vhdr": "pybv", ".set": "eeglabio", ".edf": "edfio"}[path.suffix])
        raw.export(path)
    return path


def _write_gdf(path, raw):
    """Version 1.25, as one record of float32. No library writes GDF."""
    count, marks = len(raw.ch_names), raw.annotations
    header = b"GDF 1.25" + b"X X".ljust(160) + b"2020010100000000" + struct.pack("<q", 256 * (count + 1)) + bytes(44)
    header += struct.pack("<q3I", 1, raw.n_times, RATE, count)
    header += b"".join(name.encode().ljust(16) for name in raw.ch_names) + b" " * 80 * count + b"uV".ljust(8) * count
    header += b"".join(struct.pack(kind, limit) * count for kind in ("<d", "<q") for limit in (-1000, 1000))
    header += b" " * 80 * count + struct.pack("<i", raw.n_times) * count + struct.pack("<i", 16) * count
    events = b"\1" + RATE.to_bytes(3, "little") + struct.pack("<I", len(marks))
    events += ((marks.onset * RATE).round() + 1).astype("<u4").tobytes()
    events += np.array(list(map(int, marks.description)), "<u2").tobytes()
    path.write_bytes(header + bytes(32 * count) + (raw.get_data() * 1e6).astype("<f4").tobytes() + events)
