import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from samestep.cli import main as samestep
from samestep.readers.series.options import RecordingOptions
from samestep.readers.series.reader import read_recordings
from samestep.readers.series.signal.windows import Windows
from samestep.utils.errors import UserError

NAN = np.nan
SIGNAL = "time,x,y\n0.0,1.5,10\n0.1,2.5,30\n0.2,0.5,20\n"
VALUES = [[1.5, 2.5, 0.5], [10, 30, 20]]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def read(path, **options):
    return read_recordings([str(path)], RecordingOptions(**options)).recordings


def labels(recordings):
    return [each.label for each in recordings]


def test_ts_files_may_have_unequal_lengths_gaps_and_words_for_classes(tmp_path):
    text = "# a comment\n@problemname x\n@CLASSLABEL true up Down\n@data\n1,2,3:4,?,6:up\n7,8:9,10:Down\n"
    first, second = read(write(tmp_path / "a.ts", text))
    assert_array_equal(first.signal.read(), [[1, 2, 3], [4, NAN, 6]])
    assert_array_equal(second.signal.read(), [[7, 8], [9, 10]])
    assert (first.label, second.label) == ("up", "Down")


def test_a_bad_line_of_a_ts_file_costs_only_itself_and_is_named(tmp_path):
    path = write(tmp_path / "a.ts", "@classLabel true a b\n@data\n1,2:a\n1,oops:b\n3,4:b\n5,6\n")
    found = read_recordings([str(path)], RecordingOptions())
    assert labels(found.recordings) == ["a", "b"]
    assert [each.row for each in found.skipped] == [4, 6]


@pytest.mark.parametrize("encoding", ["cp1250", "utf-16"])
def test_recordings_and_their_labels_and_events_are_read_in_the_encoding_that_is_named(tmp_path, encoding):
    files = {
        "a.csv": SIGNAL.replace("x", "łuk"),
        "a.ts": "@data\n1,2:żółw\n",
        "key.csv": "file,label\na.csv,żółw\n",
        "events.csv": "onset,duration,label\n0,0.3,żółw\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding)
    assert labels(read(tmp_path / "a.ts", encoding=encoding)) == ["żółw"]
    for options in ({"labels": (str(tmp_path / "key.csv"),)}, {"events": str(tmp_path / "events.csv")}):
        (recording,) = read(tmp_path / "a.csv", encoding=encoding, **options)
        assert (recording.channels, recording.label) == (("łuk", "y"), "żółw")
    with pytest.raises(UserError, match="--encoding"):
        read(tmp_path / "a.csv")


def test_a_comment_of_a_ts_file_may_be_in_any_encoding(tmp_path):
    (tmp_path / "a.ts").write_text("# at 20 °C\n@data\n1,2:up\n", "cp1252")
    assert labels(read(tmp_path / "a.ts")) == ["up"]


def test_ucr_tsv_has_the_class_first_and_nan_as_padding(tmp_path):
    first, second = read(write(tmp_path / "A_TRAIN.tsv", "-1\t0.5\t0.25\t1\t2\n1.0\t3\t4\tNaN\tNaN\n"))
    assert (first.label, first.length, second.label) == ("-1", 4, "1")
    assert_array_equal(second.signal.read(), [[3, 4]])


@pytest.mark.parametrize("kind", ["npy", "npz"])
@pytest.mark.parametrize("time_last", [True, False])
def test_arrays_are_read_with_time_on_either_axis(tmp_path, kind, time_last):
    values, classes = np.random.default_rng(0).normal(size=(4, 2, 9)).astype("f"), np.array(["a", "b", "a", "c"])
    saved = values if time_last else values.swapaxes(1, 2)
    if kind == "npy":
        np.save(tmp_path / "X.npy", saved)
        np.save(tmp_path / "y.npy", classes)
    else:
        np.savez(tmp_path / "X.npz", X=saved, y=classes)
    recordings = read(tmp_path / f"X.{kind}")
    assert_array_equal([each.signal.read() for each in recordings], values)
    assert labels(recordings) == list(classes)


def test_pickled_arrays_are_refused(tmp_path):
    np.save(tmp_path / "X.npy", np.array([[1.0], [2.0, 3.0]], object))
    with pytest.raises(UserError, match="Python objects"):
        read(tmp_path / "X.npy")


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_a_long_table_is_parted_by_id_and_put_in_time_order(tmp_path, kind):
    rows = [(7, 2, 0.5, "walk"), (8, 0, 4.0, "run"), (7, 1, 2.5, "walk"), (8, 1, 3.0, "run"), (7, 0, 1.5, "walk")]
    names, path = ["id", "timestamp", "x", "label"], tmp_path / f"all.{kind}"
    if kind == "csv":
        write(path, "".join(",".join(map(str, row)) + "\n" for row in [names, *rows]))
    else:
        pq.write_table(pa.table(dict(zip(names, zip(*rows, strict=True), strict=True))), path)
    walk, run = read(path)
    assert (walk.id, walk.label, walk.channels, run.label) == ("7", "walk", ("x",), "run")
    assert_array_equal(walk.signal.read(), VALUES[:1])


def test_a_class_that_changes_parts_a_recording_into_stretches(tmp_path):
    stretches = read(write(tmp_path / "a.csv", "x,label\n1,sit\n3,sit\n2,walk\n5,walk\n4,walk\n"))
    assert [(each.label, each.offset, each.length) for each in stretches] == [("sit", 0, 2), ("walk", 2, 3)]


@pytest.mark.parametrize(
    "text",
    [
        SIGNAL,
        "Zeit;x;y\n0,0;1,5;10\n0,1;2,5;30\n0,2;0,5;20\n",
        'time,x,y\n0,"1,5",10\n1,"2,5",30\n2,"0,5",20\n',
        "\ufeffDate\tx\ty\r\n2024-01-01 10:00\t1.5\t10\r\n2024-01-01 10:01\t2.5\t30\r\n2024-01-01 10:02\t0.5\t20\r\n",
        "time,x,y\ns,m/s^2,uV\n0,1.5,10\n1,2.5,30\n2,0.5,20\nTotal,4.5,60\nEnd of file\n",
        ",x,y\n0,1.5,10\n1,2.5,30\n2,0.5,20\n",
        "Recorded in room 4\n\nElapsed (s),x,y,note\n0,1.5,10,\n1,2.5,30,blink\n2,0.5,20,\n",
    ],
)
def test_times_and_notes_are_not_channels_however_the_table_is_saved(tmp_path, text):
    (recording,) = read(write(tmp_path / "a.csv", text))
    assert recording.channels == ("x", "y")
    assert_array_equal(recording.signal.read(), VALUES)


@pytest.mark.parametrize("ticks", [[0, 20, 40, 60, 80] * 2, [3, 3, 3, 3, 4, 4, 4, 4, 5, 5]])
def test_a_clock_that_starts_again_or_ticks_slowly_is_still_a_clock(tmp_path, ticks):
    (recording,) = read(write(tmp_path / "a.csv", "secs,x\n" + "".join(f"{t},{n % 3}\n" for n, t in enumerate(ticks))))
    assert_array_equal(recording.signal.read(), [np.arange(10) % 3])


def test_a_table_may_hold_a_recording_on_each_row(tmp_path):
    path = write(tmp_path / "beats.csv", "0.5,0.25,0.75,1.5,1.0\n0.1,0.2,0.3,0.4,0.0\n")
    first, second = read(path, layout="rows", label_column="4")
    assert (first.label, second.label) == ("1", "0")
    assert_array_equal(first.signal.read(), [[0.5, 0.25, 0.75, 1.5]])


def test_a_temperature_named_t_is_a_channel(tmp_path):
    (recording,) = read(write(tmp_path / "a.csv", "T,p\n20.1,1\n19.2,3\n23.9,2\n20.3,5\n18.0,4\n"))
    assert recording.channels == ("T", "p")


def test_a_number_that_reads_two_ways_is_not_guessed(tmp_path):
    path = write(tmp_path / "a.csv", 'x,y\n"1,234",1\n"2,500",0\n')
    with pytest.raises(UserError, match="--decimal comma"):
        read(path)
    assert_allclose(read(path, decimal="comma")[0].signal.read()[0], [1.234, 2.5])


def test_classes_come_from_subfolders_a_table_or_a_pattern(tmp_path):
    for name in ("walk/s1-calm-1.csv", "run/s2-alert-1.csv"):
        write(tmp_path / "data" / name, SIGNAL)
    table = write(tmp_path / "key.csv", "file,label,person\nwalk/s1-calm-1.csv,A,p\ns2-alert-1.csv,B,q\n")
    assert labels(read(tmp_path / "data")) == ["run", "walk"]
    by_table = read(tmp_path / "data", labels=(str(table),), group="person")
    assert [(each.label, each.group) for each in by_table] == [("B", "q"), ("A", "p")]
    by_name = read(tmp_path / "data", label_pattern="-([a-z]+)-", group=r"s(\d+)")
    assert [(each.label, each.group) for each in by_name] == [("alert", "2"), ("calm", "1")]


def test_classes_that_differ_only_in_case_are_kept_apart_with_a_warning(tmp_path):
    path = write(tmp_path / "a.csv", "id,x,label\n1,1,walk\n1,3,walk\n2,2,WALK\n2,0,WALK\n")
    found = read_recordings([str(path)], RecordingOptions())
    assert labels(found.recordings) == ["walk", "WALK"]
    assert "warning: WALK and walk count as different classes." in found.notes


def test_a_subjects_folder_may_lie_inside_its_class(tmp_path):
    for name in ("run/s1/a.csv", "walk/s1/a.csv", "walk/s2/a.csv"):
        write(tmp_path / name, SIGNAL)
    found = [(each.label, each.group) for each in read(tmp_path, group="folder")]
    assert found == [("run", "s1"), ("walk", "s1"), ("walk", "s2")]


def test_channels_are_chosen_and_lined_up_by_name(tmp_path):
    write(tmp_path / "a.csv", SIGNAL)
    write(tmp_path / "b.csv", "y,x\n10,1.5\n30,2.5\n20,0.5\n")
    assert_array_equal([each.signal.read() for each in read(tmp_path)], [VALUES, VALUES])
    assert_array_equal([each.signal.read() for each in read(tmp_path, channels=("y",))], [VALUES[1:]] * 2)
    with pytest.raises(UserError, match="no channel 'z'"):
        read(tmp_path, channels=("z",))


def test_edf_is_read_in_microvolts_without_its_trigger_channel(tmp_path):
    edfio = pytest.importorskip("edfio")
    wave = np.sin(np.arange(200) / 5)
    signals = [("Fp1", "uV", wave), ("Fp2", "mV", wave / 1000), ("Status", "", wave)]
    edf = [edfio.EdfSignal(data, 100, label=name, physical_dimension=unit) for name, unit, data in signals]
    edfio.Edf(edf).write(tmp_path / "a.edf")
    (recording,) = read(tmp_path / "a.edf")
    assert (recording.channels, recording.rate) == (("Fp1", "Fp2"), 100)
    assert_allclose(recording.signal.read(), [wave, wave], atol=1e-3)


@pytest.mark.parametrize("kind", ["npy", "csv"])
def test_long_recordings_are_mapped_and_their_windows_are_views(tmp_path, kind):
    values, path = np.random.default_rng(0).normal(size=(12_000, 2)).astype("f"), tmp_path / f"long.{kind}"
    np.save(path, values) if kind == "npy" else np.savetxt(path, values, delimiter=",", header="x,y", comments="")
    windows = Windows(read(path), 100, 10)
    owner = windows.recordings[0].signal.view()
    while not isinstance(owner, np.memmap):
        owner = owner.base
    assert owner.shape == values.shape
    assert len(windows) == (12_000 - 100) // 10 + 1
    assert_array_equal(windows.read(7), values[70:170].T)


def test_a_changed_file_is_not_read_from_the_cache(tmp_path):
    for value in (1.25, 2.25):
        (recording,) = read(write(tmp_path / "a.csv", "x,y\n" + f"{value},0.123456789012\n" * 15_000))
        assert recording.signal.read()[0, 0] == value


def test_a_short_recording_is_one_window_and_an_empty_window_is_none(tmp_path):
    np.save(tmp_path / "a.npy", np.r_[np.ones(4), np.full(5, NAN), np.ones(3)])
    np.save(tmp_path / "b.npy", np.ones(3))
    windows = Windows(read(tmp_path), 4, 4)
    assert list(zip(windows.owners, windows.starts, windows.lengths, strict=True)) == [(0, 0, 4), (0, 8, 4), (1, 0, 3)]


def test_inspect_shows_what_training_would_see(tmp_path, capsys):
    write(tmp_path / "data/walk/a.csv", SIGNAL)
    write(tmp_path / "data/run/b.csv", SIGNAL)
    write(tmp_path / "data/run/c.csv", "")
    samestep(["inspect", "finetune", str(tmp_path / "data"), "--jsonl"])
    out, errors = capsys.readouterr()
    lines = [json.loads(line) for line in out.splitlines()]
    assert [(line["label"], line["length"], line["mean"]) for line in lines] == [
        ("run", 3, [1.5, 20]),
        ("walk", 3, [1.5, 20]),
    ]
    assert "c.csv: is empty" in errors
    samestep(["inspect", "pretrain", str(tmp_path / "data"), "--sheet", str(tmp_path / "sheet.png")])
    assert "2 training recordings with 2 channels (x, y)" in capsys.readouterr().out
    assert (tmp_path / "sheet.png").exists()
