"""Sampling rates, gaps, filters and epochs. Expected values come from MNE's own Raw and Epochs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from samestep.readers.series.options import WindowOptions
from samestep.readers.series.signal.preprocessing import SignalProcessing
from samestep.readers.series.signal.windows import settle_window
from samestep.utils.errors import UserError
from tests.tasks.series.eeg_files import (
    CODES,
    NAMES,
    ONSETS,
    RATE,
    TRIGGERS,
    VALUES,
    raw_of,
    read,
    signal,
    write,
    write_csv,
)

STEPS = np.arange(VALUES.shape[1])
JITTER = np.random.default_rng(0).uniform(0, 0.6 / RATE, len(STEPS))
CLOCKS = {
    "seconds": ("time", STEPS / RATE),
    "rounded Unix time that drifts": ("timestamps", (1.7e9 + STEPS / 128.02).round(3)),
    "Unix milliseconds": ("timestamp", (1.7e12 + STEPS * 1000 / RATE).astype(int)),
    "milliseconds by name": ("Time (ms)", STEPS * 1000 / RATE),
    "jitter": ("time", STEPS / RATE + JITTER),
    "a stamp for each packet": ("time", STEPS // 12 * 12 / RATE),
    "bursts": ("time", STEPS // 12 * 12 / RATE + STEPS % 12 * 1e-5),
    "whole seconds": ("timestamp", 1_700_000_000 + (STEPS + 77) // RATE),
    "a late packet": ("time", np.where((STEPS >= 900) & (STEPS < 930), 930, STEPS) / RATE),
    "dates": ("time", np.datetime64("2024-01-01T10:00") + (STEPS * 1e6 / RATE).astype("m8[us]")),
    "times of day": ("time", [f"01/02/2024 10:00:{step / RATE:06.3f}" for step in STEPS]),
}
FILTERS = {
    "band": ({"band": (1, 30)}, lambda raw: raw.filter(1, 30)),
    "high-pass": ({"band": (0.5, 0)}, lambda raw: raw.filter(0.5, None)),
    "low-pass": ({"band": (0, 20)}, lambda raw: raw.filter(None, 20)),
    "notch": ({"notch": 50}, lambda raw: raw.notch_filter(50)),
    "harmonics": ({"notch": 25}, lambda raw: raw.notch_filter([25, 50])),
    "reference": ({"reference": "average"}, lambda raw: raw.set_eeg_reference("average")),
    "half the rate": ({"resample": 64}, lambda raw: raw.resample(64, method="polyphase")),
    "all": (
        {"band": (1, 40), "notch": 50, "resample": 100, "reference": "average"},
        lambda raw: raw.notch_filter(50).filter(1, 40).resample(100, method="polyphase").set_eeg_reference("average"),
    ),
}


def samples(found):
    return np.hstack([each.signal.read() for each in found.recordings])


@pytest.mark.parametrize("clock", CLOCKS)
def test_a_time_column_gives_the_rate_and_no_false_gap(tmp_path, clock):
    name, times = CLOCKS[clock]
    (recording,) = read(write_csv(tmp_path / "a.csv", clock=times, time=name)).recordings
    assert (recording.rate, recording.length) == (RATE, len(STEPS))


def test_a_rate_is_asked_for_where_it_is_needed_and_unknown(tmp_path):
    path = write_csv(tmp_path / "a.csv", clock=STEPS)
    recordings = read(path).recordings
    with pytest.raises(UserError, match=r"--window 2s needs the sampling rate.*--rate"):
        settle_window(WindowOptions("2s"), recordings)
    with pytest.raises(UserError, match=r"--band 1 30 needs the sampling rate.*--rate"):
        read(path, band=(1, 30))
    assert settle_window(WindowOptions("2s", "250ms"), read(path, rate=100).recordings) == (200, 25)
    assert settle_window(WindowOptions("1e3", 7), recordings) == (1000, 7)


def test_the_users_rate_wins_over_a_time_column_and_not_over_a_header(tmp_path):
    found = read(write_csv(tmp_path / "a.csv"), rate=500)
    assert found.recordings[0].rate == 500 and "time gives 128 Hz" in found.notes[-1]
    np.savez(tmp_path / "a.npz", X=VALUES, sfreq=RATE)
    with pytest.raises(UserError, match=r"says 128 Hz.*--resample"):
        read(tmp_path / "a.npz", rate=500)


@pytest.mark.parametrize("seconds", [20, 200], ids=["in memory", "from the cache"])
def test_a_gap_cuts_a_recording_and_no_filter_or_epoch_crosses_it(tmp_path, seconds):
    values, steps = signal(seconds=seconds), np.arange(seconds * RATE)
    markers = np.isin(steps, [500, 990, 1100]).astype(int)
    path = write_csv(tmp_path / "a.csv", values, clock=steps / RATE + 7.5 * (steps >= 1000), Marker=markers)
    before, after = read(path, band=(1, 30)).recordings
    assert (before.length, after.offset, after.seconds()) == (1000, 1000, pytest.approx(1000 / RATE + 7.5))
    assert_allclose(after.signal.read(), raw_of(values[:, 1000:]).filter(1, 30).get_data() * 1e6, atol=1e-4)
    found = read(path, events="Marker", event_window=(0, 0.5), resample=64)
    assert [each.seconds() for each in found.recordings] == pytest.approx([500 / RATE, 1100 / RATE + 7.5])
    assert "1 event left out" in found.notes[-1]


@pytest.mark.parametrize("case", FILTERS)
def test_filters_agree_with_mne(tmp_path, case):
    options, by_mne = FILTERS[case]
    np.save(tmp_path / "a.npy", VALUES)
    found = read(tmp_path / "a.npy", rate=RATE, **options)
    assert_allclose(samples(found), by_mne(raw_of()).get_data() * 1e6, atol=1e-3)


@pytest.mark.parametrize("rate", [None, 100, 200])
def test_a_long_recording_is_filtered_in_blocks_as_mne_filters_it_whole(monkeypatch, rate):
    values = signal(seconds=400)[:, :-32]
    raw = raw_of(values).notch_filter(50).filter(0.5, 40).resample(rate or RATE, method="polyphase")
    monkeypatch.setattr("samestep.readers.series.signal.preprocessing._BLOCK", 1)
    assert_allclose(SignalProcessing(RATE, (0.5, 40), 50, rate).apply(values, NAMES), raw.get_data() * 1e6, atol=1e-3)


def test_a_change_of_class_leaves_no_mark_on_the_filtered_signal(tmp_path):
    path = write_csv(tmp_path / "a.csv", label=np.array(["open", "shut"])[STEPS // 701 % 2])
    found = read(path, band=(1, 30), resample=64)
    assert [(each.offset, each.label) for each in found.recordings][:2] == [(0, "open"), (350, "shut")]
    assert_array_equal(samples(found), samples(read(path, band=(1, 30), resample=64, targets="none")))


def test_missing_values_stay_missing_and_do_not_spread():
    values = VALUES + 5000
    whole = SignalProcessing(RATE, (1, 30), resample=64).apply(values, NAMES)
    values[0, 1000:1020], values[1] = np.nan, np.nan
    done = SignalProcessing(RATE, (1, 30), resample=64).apply(values, NAMES)
    assert np.flatnonzero(np.isnan(done[0])).tolist() == list(range(500, 510)) and np.isnan(done[1]).all()
    assert_allclose(done[0, 530:], whole[0, 530:], atol=1)
    referenced = SignalProcessing(reference="average").apply(values, NAMES)
    assert_allclose(referenced[0, :9], (values[0, :9] - values[2, :9]) / 2, atol=1e-3)


def test_an_offset_does_not_become_a_tone_and_other_sensors_stay_out_of_the_reference():
    assert_allclose(SignalProcessing(RATE, resample=200).apply(np.full((1, 999), 2e4), ("Cz",)), 2e4)
    done = SignalProcessing(reference="average").apply(VALUES, ("Cz", "ECG", "Pz"))
    assert_allclose(done, [(VALUES[0] - VALUES[2]) / 2, VALUES[1], (VALUES[2] - VALUES[0]) / 2], atol=1e-4)


@pytest.mark.parametrize("length", [1, 2, 60])
def test_a_recording_shorter_than_the_filter_is_filtered_with_a_warning(tmp_path, length):
    np.save(tmp_path / "a.npy", VALUES[:, :length])
    found = read(tmp_path / "a.npy", rate=RATE, axes="ct", band=(1, 30), notch=50, resample=100)
    assert np.isfinite(samples(found)).all() and "the high-pass filter lasts 3.3 s" in found.notes[-1]


@pytest.mark.parametrize("source", ["Marker", "STIM", "annotations", "events.tsv", "3"])
def test_epochs_agree_with_mne(tmp_path, source):
    mne = pytest.importorskip("mne")
    raw = raw_of(stim=TRIGGERS, annotations=[(at / RATE, 0, str(code)) for at, code in zip(ONSETS, CODES, strict=True)])
    if source in ("STIM", "annotations"):
        write(tmp_path / "a_raw.fif", raw.copy().crop(1 / RATE))  # whose first sample is then not the recorder's first
        raw.crop(1 / RATE)
    elif source == "3":
        np.savez(tmp_path / "a.npz", X=np.vstack([VALUES, TRIGGERS]), fs=RATE)
    else:
        write_csv(tmp_path / "a.csv", Marker=TRIGGERS.astype(int))
        rows = "".join(f"{at / RATE}\t0\t{code}\n" for at, code in zip(ONSETS, CODES, strict=True))
        (tmp_path / "a_events.tsv").write_text("onset\tduration\ttrial_type\n" + rows)
    path = tmp_path / "a.csv" if source == "Marker" else tmp_path
    found = read(path, events=source, event_window=(-0.1, 0.8), band=(1, 30))
    expected = mne.Epochs(raw.filter(1, 30), mne.find_events(raw), None, -0.1, 0.8, None, "eeg", preload=True)
    assert [int(each.label) for each in found.recordings] == expected.events[:, 2].tolist() == [2, 1, 1, 2, 1]
    assert_allclose([each.signal.read() for each in found.recordings], expected.get_data() * 1e6, atol=1e-3)


def test_spans_marked_as_bad_and_joins_are_in_no_example(tmp_path):
    mne = pytest.importorskip("mne")
    marks = [(1, 0, "go"), (4.5, 0, "go"), (5, 2, "BAD_blink"), (7, 0, "go"), (19.5, 0, "go")]
    raw = mne.concatenate_raws([raw_of(annotations=marks), raw_of(signal(1))])
    path = write(tmp_path / "a_raw.fif", raw)
    assert [(each.seconds(), each.length / RATE) for each in read(path).recordings] == [(0, 5), (7, 13), (20, 20)]
    found = read(path, events="annotations", event_window=(0, 1), band=(1, 30))
    expected = mne.Epochs(raw.filter(1, 30), mne.events_from_annotations(raw)[0], None, 0, 1, None, preload=True)
    assert_allclose([each.signal.read() for each in found.recordings], expected.get_data() * 1e6, atol=1e-3)


def test_markers_may_be_words_held_for_a_while_or_on_rows_of_their_own(tmp_path):
    words = np.where((STEPS >= 100) & (STEPS < 110), "left", "")
    path = write_csv(tmp_path / "a.csv", cue=words)
    lines = path.read_text().splitlines()
    path.write_text("\n".join([*lines[:501], f"{499.5 / RATE},,,,right", *lines[501:]]))
    epochs = read(path, events="cue", event_window=(0, 0.5)).recordings
    assert [(each.offset, each.label, each.channels) for each in epochs] == [
        (100, "left", tuple(NAMES)),
        (500, "right", tuple(NAMES)),
    ]


def test_a_recording_never_gets_the_events_that_are_named_for_another(tmp_path):
    for name, onset in (("a1", 1), ("a2", 2)):
        write_csv(tmp_path / f"{name}.csv", Marker=TRIGGERS)
        (tmp_path / f"{name}_events.tsv").write_text(f"onset\tduration\tvalue\n{onset}\t1\tgo\n")
    assert [each.seconds() for each in read(tmp_path, events=str(tmp_path / "a1_events.tsv")).recordings] == [1, 2]
    assert read(tmp_path, events="Marker", event_window=(0, 0.1)).skipped == []


def test_one_table_may_hold_the_events_of_many_files(tmp_path):
    for name in ("a1", "a2"):
        write_csv(tmp_path / f"{name}.csv")
    (tmp_path / "scoring.csv").write_text("file;onset;duration;stage\na1.csv;0;2,5;W\na2;4;8;N1\n")
    found = read(tmp_path, events=str(tmp_path / "scoring.csv")).recordings
    assert [(each.file[-6:], each.offset, each.length, each.label) for each in found] == [
        ("a1.csv", 0, 320, "W"),
        ("a2.csv", 512, 1024, "N1"),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"band": (30, 1)}, "give the low edge, then the high one"),
        ({"band": (1, 64)}, "only frequencies below 64 Hz"),
        ({"band": (1e-9, 30)}, "at least 0.001 Hz"),
        ({"notch": 100}, "only frequencies below 64 Hz"),
        ({"resample": 0}, "--resample is in Hz"),
        ({"resample": 1e-6}, "too far from the 128 Hz"),
        ({"resample": 1e9}, "too far from the 128 Hz"),
        ({"reference": "average", "channels": ("Cz",)}, "needs two EEG channels"),
        ({"events": "Marker"}, "needs --event_window"),
        ({"event_window": (0, 1)}, "--event_window needs --events"),
        ({"events": "Marker", "event_window": (1, 0)}, "the start and then the stop"),
        ({"events": "Markr", "event_window": (0, 1)}, "Did you mean Marker"),
        ({"events": "Marker", "event_window": (0, 800)}, "no event that fits"),
        ({"events": "Marker", "event_window": (0, 1), "event_classes": ("9",)}, r"Choose among 1 \(4\), 2 \(3\)"),
        ({"events": "annotations"}, "cannot hold any"),
        ({"events": "events.tsv"}, "neither does a_events.tsv"),
    ],
)
def test_options_that_cannot_work_are_refused_with_their_cause(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        read(write_csv(tmp_path / "a.csv", Marker=TRIGGERS), **options)
