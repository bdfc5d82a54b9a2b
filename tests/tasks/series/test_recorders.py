"""Files as EEG headsets, phones and data loggers write them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from samestep.cli import main as samestep
from samestep.readers.series.options import RecordingOptions
from samestep.readers.series.reader import read_recordings
from samestep.utils.errors import UserError
from tests.readers.formats import write

X, Y = np.random.default_rng(0).normal(size=(2, 60)).round(3)


def lines(template, count=60):
    """Each row may use its number n, its samples x and y, and its half h of the file."""
    return "".join(template.format(n=n, x=X[n], y=Y[n], h=n * 2 // count, wrap=n % 16) + "\n" for n in range(count))


def read(path, text=None, **options):
    found = read_recordings([str(path if text is None else write(path, text))], RecordingOptions(**options))
    return found.recordings, "\n".join(found.notes), found.skipped


def samples(recordings):
    return np.concatenate([each.signal.read() for each in recordings], 1)


def with_row(text, row, at=20):
    return "\n".join([*text.split("\n")[:at], row, *text.split("\n")[at:]])


PLAIN = "time,x,y\n" + lines("{n},{x},{y}")
OPENBCI = "%Recorder, raw data\n%Rate = 250 Hz\n%\n"
LOGS = {
    "comments, a counter and a clock": (OPENBCI + lines("{wrap}, {x}, {y}, 09:00:00.{n:03}"), "Comment lines"),
    "dates and no header": (lines("2024-01-01 10:00:{n:02},{x},{y},2024-01-01 10:00"), "inputs: 0, 3."),
    "a header in a comment": (OPENBCI + "%Sample Index,x,y\n" + lines("{wrap},{x},{y}"), "Sample Index"),
    "a comment among the rows": (with_row(PLAIN, "#paused, 5 s, by hand"), "Comment lines"),
    "spaces": ("// made by hand\ntime  x y\n" + lines("{n}  {x} {y}"), "time (time)"),
    "semicolons at the ends": ("time,x,y;\n" + lines("{n},{x},{y};").replace(";\n", ";", 1), "time (time)"),
    "a class that is a usual name": (lines("{x},{y},run"), "inputs: 2."),
    "an event in its own column": (with_row(PLAIN.replace("y\n", "y,Elements\n"), "19.5,,,/blink"), "Event rows"),
    "an event in a channel": (with_row(PLAIN, "19.5,BUTTON"), "Event rows"),
    "an event for a time": (with_row(PLAIN, "EVENT,3"), "Event rows"),
    "a row with too many cells": (with_row(PLAIN, "19.5,1,2,20,3,4"), "1 malformed row ignored"),
    "a comma in a name": ("x (left,uV),y\n" + lines("{x},{y}"), ""),
    "a wider header": ("x,y,note\n" + lines("{x},{y}"), "has 3 columns, and 60 rows fewer cells"),
    "a narrower header": ("x,y\n" + lines("{n},{x},{y}"), "its header has 2 cells and the rows 3"),
    "greetings and no header": ("Starting\nready\n" + lines("{n},{x},{y}"), "its header has 1 cell and the rows 3"),
    "dashes for units": ("x,y,label\n-,-,\n" + lines("{x},{y},up"), "label (label)"),
    "Emotiv": (
        "title:a, rate:128\nTimestamp,EEG.Counter,EEG.Interpolated,EEG.AF3,EEG.F7,EEG.RawCq,MarkerValueInt,CQ.AF3\n"
        + lines("{n},{wrap},0,{x},{y},5{n},{h},4"),
        "EEG.Counter, EEG.Interpolated, EEG.RawCq, MarkerValueInt, CQ.AF3.",
    ),
    "Muse": ("TP9,AF7,HeadBandOn,HSI_TP9,Battery,Marker0\n" + lines("{x},{y},1,2.0,85.5,{h}"), "HeadBandOn, HSI_TP9"),
    "OpenBCI": ("EXG 0,EXG 1,Other,Other,Marker Channel\n" + lines("{x},{y},192,{h},0"), "Other, Other (2), Marker"),
    "OpenViBE": ("Time:8Hz,Epoch,C3,C4,Event Id,Event Date\n" + lines("{n},{h},{x},{y},,"), "Event Date"),
}


@pytest.mark.parametrize("log", LOGS)
def test_only_the_samples_of_a_log_are_read_and_the_rest_is_named(tmp_path, log):
    text, note = LOGS[log]
    recordings, notes, skipped = read(tmp_path / "a.txt", text)
    assert (len(recordings), skipped) == (1, [])
    assert_allclose(samples(recordings), [X, Y], rtol=1e-6)
    assert note in notes


def test_a_row_that_is_cut_short_is_named_and_a_row_of_gaps_stays(tmp_path):
    recordings, notes, _ = read(tmp_path / "a.csv", with_row(PLAIN, "19.5,,") + "60,1.5")
    assert (recordings[0].length, recordings[0].missing) == (62, (1, 2))
    assert "1 row fewer cells (first: row 63)" in notes


def test_many_malformed_rows_are_bad_examples(tmp_path):
    assert len(read(tmp_path / "a.csv", PLAIN + "1,2,3,4\n" * 9)[2]) == 9


def test_a_table_without_a_header_asks_for_the_roles_of_words_and_ids(tmp_path):
    path = write(tmp_path / "a.txt", lines("12,walk{h},9000000000{n:02},{x},{y};"))
    for options in ({}, {"label_column": "1"}):
        with pytest.raises(UserError, match=r"no header.*0: 12, 1: walk0.*--channels"):
            read(path, **options)
    for options in ({"channels": ("3", "4")}, {"channels": ("3,4",)}, {"group": "0"}):
        recordings, _, _ = read(path, label_column="1", **options)
        assert [each.label for each in recordings] == ["walk0", "walk1"]
        assert_allclose(samples(recordings), [X, Y], rtol=1e-6)


def test_a_column_that_may_be_a_class_gets_a_warning_and_motion_capture_stays(tmp_path):
    recordings, notes, _ = read(tmp_path / "a.csv", "marker_x,battery_voltage,code\n" + lines("{x},{y},{h}"))
    assert recordings[0].channels == ("marker_x", "battery_voltage", "code")
    assert "look like classes or ids, and are read as signals: code." in notes


def test_a_marker_is_read_when_the_user_or_a_saved_model_asks_for_it(tmp_path):
    path = write(tmp_path / "a.csv", "x,Marker\n" + lines("{x},{h}"))
    assert read(path)[0][0].channels == ("x",)
    assert read(path, channels=("x", "Marker"))[0][0].channels == ("x", "Marker")
    (recording,) = read_recordings([str(path)], RecordingOptions(), "test", ("x", "Marker")).recordings
    assert recording.signal.read()[1].sum() == 30


def test_sensors_that_take_turns_get_channels_of_their_own(tmp_path):
    (recording,), _, _ = read(tmp_path / "a.csv", "time,sensor,x,y\n" + lines("{n},ACC,{x},{y}\n{n},GYRO,{y},7.5"))
    assert recording.channels == ("ACC x", "ACC y", "GYRO x", "GYRO y")
    assert_allclose(recording.signal.read(), [X, Y, Y, np.full(60, 7.5)], rtol=1e-6)


def test_a_wide_table_keeps_other_numbers_out_of_its_samples(tmp_path):
    recordings, notes, _ = read(tmp_path / "a.csv", "age,t0,t1,t2,label\n40,1,3,2,a\n50,4,6,5,b\n", layout="rows")
    assert_array_equal(samples(recordings), [[1, 3, 2, 4, 6, 5]])
    assert "age, label (label)" in notes


def test_tables_about_the_recordings_are_none_themselves(tmp_path):
    write(tmp_path / "plan.csv", "trial_id,label,cue\n" + "".join(f"{n},up,{X[n]}\n" for n in range(5)))
    write(tmp_path / "participants.tsv", "name\thand\nann\tleft\n")
    write(tmp_path / "Metadata.csv", "version,device\n3,phone\n")
    write(tmp_path / "s1_events.tsv", "onset\tduration\n1.5\t2\n0.5\t3\n")
    write(tmp_path / "s1_up.csv", PLAIN)
    write(tmp_path / "s2_down.csv", "time,x,y,z\n" + lines("{n},{x},{y},{x}"))
    recordings, notes, skipped = read(tmp_path, label_pattern=r"_(\w+)")
    assert ([each.label for each in recordings], skipped) == (["up", "down"], [])
    for name in ("plan.csv", "participants.tsv", "Metadata.csv", "s1_events.tsv", "absent elsewhere: z."):
        assert name in notes


def write_edf(path, signals):
    edfio = pytest.importorskip("edfio")
    file, signal = (edfio.Bdf, edfio.BdfSignal) if path.suffix == ".bdf" else (edfio.Edf, edfio.EdfSignal)
    file([signal(data, 60, label=name, physical_dimension=unit) for name, unit, data in signals]).write(path)
    return path


def test_repeated_names_stay_distinct(tmp_path):
    write_edf(tmp_path / "a.edf", [("T8", "uV", X), ("T8 (2)", "uV", Y), ("T8", "uV", -X)])
    np.savez(tmp_path / "a.npz", X=np.stack([X, Y, -X]), channels=["T8", "T8 (2)", "T8"], age=60)
    write(tmp_path / "a.csv", "T8,T8 (2),T8\n" + "".join(f"{x},{y},{-x}\n" for x, y in zip(X, Y, strict=True)))
    for name in ("a.edf", "a.npz", "a.csv"):
        (recording,), notes, _ = read(tmp_path / name)
        assert recording.channels == ("T8", "T8 (2)", "T8 (3)")
        assert_allclose(recording.signal.read(), [X, Y, -X], atol=1e-3)
        assert ("Arrays ignored: age." in notes) == (name == "a.npz")


def test_edf_units_are_converted_in_any_spelling_or_named(tmp_path):
    units = {"mv": 1e3, "MV": 1e3, "Volts": 1e6, "UV": 1, "degC": 1, "": 1}
    path = write_edf(tmp_path / "a.edf", [(f"c{n}", unit, X) for n, unit in enumerate(units)])
    (recording,), notes, _ = read(path)
    assert_allclose(recording.signal.read() / np.c_[list(units.values())], [X] * 6, atol=1e-3)
    assert notes.splitlines()[0].startswith("c4 is in degC")
    assert notes.splitlines()[1].startswith("warning: c5 has no unit")


def test_triggers_of_any_name_are_no_inputs(tmp_path):
    pulses, counter = np.repeat([0.0, 3, 0], 20), np.arange(60.0) % 32
    others = [("Status", "", pulses), ("STI 014", "", pulses), ("TRIG1", "", pulses), ("COUNTER", "", counter)]
    (recording,), notes, _ = read(write_edf(tmp_path / "a.bdf", [("Cz", "uV", X), *others]))
    assert recording.channels == ("Cz",)
    assert "Status, STI 014, TRIG1, COUNTER" in notes


@pytest.mark.parametrize(
    ("name", "flag", "value"),
    [
        *(("a.bdf", "label_column", "Status"), ("a.bdf", "time_column", "t"), ("a.ts", "label_column", "0")),
        *(("a.ts", "layout", "long"), ("a.npz", "id_column", ("id",)), ("a.npz", "label_column", "kind")),
        *(("a.npz", "decimal", "comma"), ("a.csv", "axes", "tc"), ("a.csv", "label_column", "kind")),
        *(("a.csv", "labels", ("y.npy",)), ("a.csv", "label_pattern", "-(.+)-")),
    ],
)
def test_a_flag_that_cannot_apply_is_refused_by_name(tmp_path, name, flag, value):
    write_edf(tmp_path / "a.bdf", [("Cz", "uV", X), ("Status", "", Y)])
    write(tmp_path / "a.ts", "@data\n1,2,3:a\n")
    write(tmp_path / "a.csv", PLAIN)
    np.savez(tmp_path / "a.npz", X=X)
    with pytest.raises(UserError, match=f"^--{flag} "):
        read(tmp_path / name, **{flag: value})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.ts", "@targetLabel true\n@data\n1,2,3:70\n2,1,3:82\n"),
        ("a.csv", "x,target\n" + lines("{x},{y}")),
        ("a_TRAIN.tsv", lines("{x}\t1\t{y}\t3")),
    ],
    ids=["ts", "long", "rows"],
)
def test_regression_targets_are_not_trained_on_as_classes(tmp_path, capsys, name, text):
    path = write(tmp_path / name, text)
    samestep(["inspect", "finetune", str(path), "--window", "3", "--sheet", str(tmp_path / "sheet.png")])
    shown = capsys.readouterr().out
    assert "the model is a regressor" in shown and "; targets from" in shown and "; classes" not in shown
    assert min(each.length for each in read(path)[0]) >= 3


def test_numbers_without_a_header_are_no_archive_once_a_column_has_a_role(tmp_path):
    path = write(tmp_path / "a.csv", lines("7{h},{n},{x},{y}"))
    assert "each row is read as a class and a recording" in read(path)[1]
    assert_allclose(samples(read(path, id_column=("0",), time_column="1")[0]), [X, Y], rtol=1e-6)


@pytest.mark.parametrize(
    "row",
    ["", ",,", "time,x,y", "# paused", "19.5, 1 , 2", '19.5,"1",2', "19.5,1", "19.5,1,2,3", "19.5,,", "19.5,nan,n/a"],
)
def test_a_large_log_is_read_as_a_small_one_is(tmp_path, monkeypatch, row):
    path = write(tmp_path / "a.csv", "%Recorder\n" + with_row(PLAIN, row))
    small, notes, skipped = read(path)
    monkeypatch.setattr("samestep.readers.series.tables.logs._LARGE", 0)
    large, *rest = read(path)
    assert_array_equal(samples(large), samples(small))
    assert rest == [notes, skipped]
