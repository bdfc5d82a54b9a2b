"""The formats of EEG recorders, the files that belong to them, and the names of their channels."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

from samestep.readers.series.signal.channels import find_channel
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

MARKS = [(onset / RATE, 0, str(code)) for onset, code in zip(ONSETS, CODES, strict=True)]
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", ["a_raw.fif", "a_raw.fif.gz", "a.vhdr", "a.set", "a.gdf", "a.edf"])
def test_each_format_gives_microvolts_its_rate_and_its_annotations(tmp_path, name):
    write(tmp_path / name, raw_of(annotations=MARKS))
    for path in (tmp_path, tmp_path / "*"):
        found = read(path)
        (recording,) = found.recordings
        assert (recording.channels, recording.rate, found.skipped) == (tuple(NAMES), RATE, [])
        assert_allclose(recording.signal.read(), VALUES, atol=0.01)
    assert "Annotations, which --events annotations reads" in " ".join(found.notes)
    epochs = read(tmp_path, events="annotations", event_window=(0, 0.1)).recordings
    assert [(each.offset, each.label[-1]) for each in epochs] == list(zip(ONSETS, map(str, CODES), strict=True))


def test_only_eeg_is_read_unless_asked_for_and_a_bad_channel_is_missing(tmp_path):
    raw = raw_of(eog=VALUES[0] * 1e-6, stim=TRIGGERS)
    write(tmp_path / "a_raw.fif", raw)
    raw.info["bads"] = ["Cz"]
    write(tmp_path / "b_raw.fif", raw)
    found = read(tmp_path)
    assert [each.missing for each in found.recordings] == [(0, 0, 0), (0, VALUES.shape[1], 0)]
    assert "EOG (eog), STIM (stim)" in found.notes[0] and "marked as bad are read as missing" in found.notes[1]
    assert read(tmp_path, channels=("eog", "FP1")).recordings[0].channels == ("EOG", "Fp1")


def test_a_recording_whose_samples_are_missing_or_damaged_is_named(tmp_path):
    write(tmp_path / "a.vhdr", raw_of())
    assert read(tmp_path / "a.eeg").recordings[0].file.endswith("a.vhdr")
    write(tmp_path / "b.vhdr", raw_of()).with_suffix(".eeg").unlink()
    for name in ("c_raw.fif", "d.set", "e.gdf", "f.vhdr"):
        (tmp_path / name).write_bytes(b"not a recording" * 50)
    first, *others = map(str, read(tmp_path).skipped)
    assert "b.eeg" in first
    assert len(others) == 4 and all("is not an intact" in each for each in others)


def test_changed_samples_beside_an_unchanged_header_are_read_anew(tmp_path):
    values = signal(seconds=200)
    before = read(write(tmp_path / "a.vhdr", raw_of(values))).recordings[0]
    (-np.fromfile(tmp_path / "a.eeg", "<f4")).tofile(tmp_path / "a.eeg")
    assert_allclose(read(tmp_path).recordings[0].signal.read(), -before.signal.read())


def test_a_fif_file_in_parts_is_one_recording_and_numbered_runs_are_several(tmp_path):
    values = signal(seconds=900)
    raw_of(values).save(tmp_path / "a_raw.fif", split_size="2MB", fmt="double")
    assert (tmp_path / "a_raw-1.fif").exists()
    for name in ("run.fif", "run-1.fif"):
        write(tmp_path / name, raw_of())
    assert sorted(each.length for each in read(tmp_path).recordings) == [2560, 2560, values.shape[1]]


@pytest.mark.parametrize("name", ["a-epo.fif", "a.set"])
def test_a_file_of_epochs_gives_each_with_its_class(tmp_path, name):
    mne = pytest.importorskip("mne")
    events = np.c_[ONSETS, 0 * ONSETS, CODES]
    epochs = mne.Epochs(raw_of(), events, {"left": 1, "right": 2}, 0, 0.1, baseline=None, preload=True)
    found = read(write(tmp_path / name, epochs)).recordings
    assert [each.label for each in found] == [["left", "right"][code - 1] for code in CODES]
    assert_allclose([each.signal.read() for each in found], epochs.get_data() * 1e6, atol=1e-3)


@pytest.mark.parametrize("suffix", [".vhdr", ".edf"])
def test_a_bids_data_set_is_read_with_its_tables(tmp_path, suffix):
    (tmp_path / "dataset_description.json").write_text("{}")
    (tmp_path / "participants.tsv").write_text("participant_id\tdiagnosis\nsub-01\tcontrol\nsub-02\tpatient\n")
    write(tmp_path / "derivatives/sub-01_clean_raw.fif", raw_of())
    for subject in (1, 2):
        stem = tmp_path / f"sub-0{subject}/eeg/sub-0{subject}_task-a"
        write(stem.with_name(f"{stem.name}_eeg{suffix}"), raw_of(signal(subject)))
        events = f"onset\tduration\ttrial_type\tvalue\n{subject}\tn/a\tgo\t7\n5.5\t0\tstop\t8\n6\t0\tn/a\tn/a\n"
        stem.with_name(f"{stem.name}_events.tsv").write_text(events)
        channels = f"name\ttype\tstatus\nFp1\tEOG\tgood\nCz\tEEG\tgood\nO1\tEEG\t{'bad' if subject == 2 else 'good'}\n"
        stem.with_name(f"{stem.name}_channels.tsv").write_text(channels)
    epochs = read(tmp_path, events="events.tsv", event_window=(0, 0.5)).recordings
    assert [(each.offset, each.label) for each in epochs] == [(128, "go"), (704, "stop"), (256, "go"), (704, "stop")]
    assert (epochs[0].channels, epochs[0].missing, epochs[2].missing) == (("Cz", "O1"), (0, 0), (0, 65))
    assert read(tmp_path, events="events.tsv", event_window=(0, 1), label_column="value").recordings[0].label == "7"
    people = read(tmp_path, labels=(str(tmp_path / "participants.tsv"),), label_column="diagnosis").recordings
    assert [each.label for each in people] == ["control", "patient"]


def test_sleep_stages_come_from_the_hypnogram_beside_the_recording(tmp_path):
    edfio = pytest.importorskip("edfio")
    write(tmp_path / "SC4001E0-PSG.edf", raw_of())
    stages = [(0, 6, "Sleep stage W"), (6, 4, "Sleep stage 3"), (10, 6, "Sleep stage 4"), (16, 99, "Sleep stage ?")]
    edfio.Edf([], annotations=[edfio.EdfAnnotation(*each) for each in stages]).write(
        tmp_path / "SC4001EC-Hypnogram.edf"
    )
    found = read(tmp_path, events="annotations")
    assert [(each.offset // RATE, each.length // RATE, each.label) for each in found.recordings] == [
        *stages[:3],
        (16, 4, "Sleep stage ?"),
    ]
    assert not found.skipped
    merged = read(tmp_path, events="annotations", event_classes=("Sleep stage 3=N3", "Sleep stage 4=N3"))
    assert [each.label for each in merged.recordings] == ["N3", "N3"]


def test_a_discontinuous_edf_file_is_cut_at_its_gaps(tmp_path):
    path = write(tmp_path / "a.edf", raw_of(annotations=[(12, 0, "go")]))
    content = path.read_bytes().replace(b"EDF+C", b"EDF+D").replace(b"+12\x15", b"+42\x15")
    for second in range(10, 20):
        content = content.replace(b"+%d\x14" % second, b"+%d\x14" % (second + 30))
    path.write_bytes(content)
    assert [(each.length, each.seconds()) for each in read(path).recordings] == [(1280, 0), (1280, 40)]
    (epoch,) = read(path, events="annotations", event_window=(0, 1)).recordings
    assert (epoch.offset, epoch.seconds()) == (12 * RATE, 42)


def test_biosemi_triggers_are_read_without_the_status_bits(tmp_path):
    edfio = pytest.importorskip("edfio")
    status = edfio.BdfSignal(TRIGGERS + 2**20, RATE, label="Status", physical_range=(-(2**23), 2**23 - 1))
    edfio.Bdf([edfio.BdfSignal(VALUES[0], RATE, label="Cz", physical_dimension="uV"), status]).write(tmp_path / "a.bdf")
    epochs = read(tmp_path, events="Status", event_window=(0, 0.1)).recordings
    assert [(each.offset, int(each.label)) for each in epochs] == list(zip(ONSETS, CODES, strict=True))


def test_edf_needs_no_mne_and_the_other_formats_ask_for_it(tmp_path, monkeypatch):
    edf, fif = (write(tmp_path / name, raw_of(annotations=MARKS)) for name in ("a.edf", "a_raw.fif"))
    monkeypatch.setitem(sys.modules, "mne", None)
    assert len(read(edf, events="annotations", event_window=(0, 0.1), resample=64).recordings) == len(ONSETS)
    with pytest.raises(UserError, match="pip install mne"):
        read(fif)


@pytest.mark.parametrize(
    ("name", "own"),
    [
        *(("FP1", own) for own in ("EEG Fp1-REF", "Fp1.", "EEG.Fp1", "EEG FP1-LE", "RAW_Fp1", "Fp1 (uV)", "Fp1-A2")),
        *(("T7", "EEG T3-REF"), ("C3-M2", "EEG C3-A2"), ("EEG Fpz-Cz", "FPZ-CZ"), ("FP1-F7", "EEG Fp1-F7")),
    ],
)
def test_a_channel_is_found_in_any_spelling(name, own):
    assert find_channel(name, ["Fp2", "Fp1-F3", "Fp10", own, "ECG"]) == 3


def test_a_channel_that_several_names_could_mean_is_not_guessed():
    assert find_channel("C3", ["C3-A1", "C3-A2"]) is None
    assert find_channel("Fp1", ["Fp1-F7", "Fp1-F3"]) is None
    assert find_channel("1", ["EEG 1", "EEG 2"]) is None


def test_files_that_spell_and_order_their_channels_differently_line_up(tmp_path):
    write_csv(tmp_path / "1.csv")
    write_csv(tmp_path / "2.csv", VALUES[::-1], [f"EEG {name.upper()}-REF" for name in NAMES[::-1]])
    first, second = read(tmp_path).recordings
    assert first.digest == second.digest
