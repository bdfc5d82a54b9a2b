"""The reader gives the events that MNE gives, accounts for every file, and keeps to its limits."""

import time

import numpy as np
import pytest

from samestep.readers.series.limits import MOST_CHANNELS
from samestep.utils.errors import UserError
from tests.support.fuzz import memory_cap
from tests.tasks.series.eeg_files import RATE, VALUES, raw_of, read, signal, write, write_csv


def codes_of(idle):
    """Pulses of three samples. One steps down to another code, and one up."""
    codes = np.zeros(VALUES.shape[1], int)
    for onset, code in {100: 1, 400: 4, 403: 2, 900: 1, 903: 2, 1500: 4}.items():
        codes[onset : onset + 3] = code
    return codes + idle


@pytest.mark.parametrize("idle", [0, 65280])
@pytest.mark.parametrize("name", ["a.bdf", "a_raw.fif", "a.csv", "a.npz"])
def test_triggers_are_those_of_mne_in_every_format(tmp_path, name, idle):
    mne, edfio, path = pytest.importorskip("mne"), pytest.importorskip("edfio"), tmp_path / name
    raw, channel = raw_of(stim=codes_of(idle)), "STIM"
    if name == "a.bdf":  # BioSemi gives its status channel the calibration of the EEG
        digital, channel = codes_of(idle).astype(np.int32) + 2**20, "Status"
        status = edfio.BdfSignal.from_digital(digital, RATE, label=channel, physical_range=(-262144, 262143))
        edfio.Bdf([edfio.BdfSignal(VALUES[0], RATE, label="Cz", physical_dimension="uV"), status]).write(path)
        raw = mne.io.read_raw_bdf(path)
    elif name == "a.npz":
        np.savez(path, X=np.vstack([VALUES, codes_of(idle)]), channels=raw.ch_names, rate=RATE)
    else:
        write_csv(path, STIM=codes_of(idle)) if name == "a.csv" else write(path, raw)
    expected = mne.find_events(raw)[:, [0, 2]].tolist()
    found = read(path, events=channel, event_window=(0, 0.1))
    assert [[each.offset, int(each.label)] for each in found.recordings] == expected and len(expected) == 5
    assert "--triggers changes" in str(found.notes)
    if name != "a.bdf" and not idle:
        assert len(read(path, events=channel, event_window=(0, 0.1), triggers="changes").recordings) == 6


def test_messages_of_several_widths_give_each_sensor_its_channels(tmp_path):
    lines = [f"{n}.0,/watch/acc,{n},2,3\n{n}.0,/watch/heart,{60 + n}\n{n}.5,/watch/state,on wrist\n" for n in range(9)]
    (tmp_path / "a.csv").write_text("".join(lines))
    found = read(tmp_path / "a.csv")
    (recording,) = found.recordings
    assert recording.channels == ("/watch/acc 1", "/watch/acc 2", "/watch/acc 3", "/watch/heart 1")
    np.testing.assert_array_equal(recording.signal.read().T, [[n, 2, 3, 60 + n] for n in range(9)])
    assert "/watch/state" in str(found.notes)


def test_a_format_that_stays_unread_is_named(tmp_path):
    (tmp_path / "b.mat").write_bytes(b"MATLAB 5.0")
    with pytest.raises(UserError, match=r"1 MATLAB \(.mat\) file"):
        read(tmp_path)
    write_csv(tmp_path / "a.csv")
    (tmp_path / "c.txt").write_text("1 2\n3 4\n")
    said = str(read(tmp_path).notes)
    assert "b.mat" in said and "c.txt" in said


def test_recordings_of_mixed_rates_are_resampled_to_the_usual_one(tmp_path):
    for name, rate in (("a", 100), ("b", 100), ("c", 250)):
        clock = np.arange(4 * rate) / rate
        write_csv(tmp_path / f"{name}.csv", np.sin(2 * np.pi * 3 * clock)[None].round(5), ["x"], clock)
    first, _, last = read(tmp_path).recordings
    assert (last.rate, last.length) == (100, 400)
    np.testing.assert_allclose(last.signal.read()[:, 20:-20], first.signal.read()[:, 20:-20], atol=5e-3)
    assert read(tmp_path, match_rates=False).recordings[2].length == 1000


def write_wide(path, columns, rows=6):
    lines = [",".join(["label", *(f"t{n}" for n in range(columns))])]
    lines += [",".join(["ab"[row % 2], *map(str, signal(row, 1, 200).ravel()[:columns])]) for row in range(rows)]
    path.write_text("\n".join(lines) + "\n")
    return path


def test_past_a_limit_a_file_is_refused_quickly(tmp_path):
    np.savez_compressed(tmp_path / "many.npz", X=np.zeros((4_000_000, 1, 1), np.float32))
    wide = write_wide(tmp_path / "wide.csv", 10_000)
    start = time.process_time()
    with memory_cap(0.5):
        with pytest.raises(UserError, match="4,000,000 recordings, and the limit"):
            read(tmp_path / "many.npz")
        with pytest.raises(UserError, match="10,000 columns to read as channels, and the limit"):
            read(wide, layout="long")
    assert time.process_time() - start < 3


@pytest.mark.slow
def test_below_the_limits_time_and_memory_stay_small(tmp_path):
    np.savez_compressed(tmp_path / "some.npz", X=np.zeros((50_000, 1, 1), np.float32))
    wide, narrower = write_wide(tmp_path / "wide.csv", 10_000), write_wide(tmp_path / "less.csv", MOST_CHANNELS)
    start = time.process_time()
    with memory_cap(0.5):
        assert len(read(tmp_path / "some.npz").recordings) == 50_000
        assert [each.length for each in read(wide).recordings] == [10_000] * 6
        assert len(read(narrower, layout="long").recordings[0].channels) == MOST_CHANNELS
    assert time.process_time() - start < 15
