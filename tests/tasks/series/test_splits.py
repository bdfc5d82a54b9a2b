from unittest.mock import MagicMock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samestep.readers.series.signal.recording import Recording, Signal
from samestep.readers.splits.hold_out import select
from samestep.tasks.series.options import SeriesOptions
from samestep.tasks.series.reader import RecordingReader, load_splits
from samestep.utils.errors import UserError
from tests.cases.finetune import write_recordings
from tests.tasks.series.eeg_files import RATE, signal, write_csv


def recording(number, label, group=None, content=None, offset=None):
    signal = Signal(np.full((3, 1), float(number if content is None else content)))
    made = Recording(signal, ("x",), f"{number}.csv", label=label, group=group, offset=offset)
    made.survey()
    return made


def splits_of(path, logger=None, **options):
    return load_splits(SeriesOptions(train_data=(str(path),), **options), logger or MagicMock(), None, labelled=True)[0]


def hold_out(recordings, fraction, seed):
    reader = RecordingReader(SeriesOptions(val_fraction=fraction, seed=seed), labelled=True)
    held = reader.choose_validation(recordings)
    return select(recordings, ~held), select(recordings, held)


@settings(max_examples=60, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from([None, "p", "q", "r"]), st.integers(0, 30)), min_size=1),
    st.floats(0.05, 0.95),
    st.integers(0, 99),
)
def test_no_recording_subject_or_copy_is_on_both_sides_and_training_keeps_every_class(rows, fraction, seed):
    recordings = [recording(number, *row) for number, row in enumerate(rows)]
    train, val = hold_out(recordings, fraction, seed)
    assert len(train) + len(val) == len(rows)
    for name in ("file", "group", "digest"):
        assert {getattr(each, name) for each in train} & {getattr(each, name) for each in val} <= {None}
    assert {each.label for each in train} == {label for label, _, _ in rows}


def test_validation_has_every_class_that_can_spare_a_recording():
    _, val = hold_out([recording(number, label) for number, label in enumerate("a" * 30 + "bb" + "c")], 0.1, 0)
    assert sorted(each.label for each in val) == ["a", "a", "a", "b"]


def test_the_stretches_of_one_recording_stay_together():
    stretches = [recording(n // 2, "ab"[n % 2], content=n, offset=3 * (n % 2)) for n in range(8)]
    _, val = hold_out(stretches, 0.25, 0)
    assert len(val) == 2 and val[0].file == val[1].file


@pytest.mark.parametrize("group", [None, r"s(\d+)"])
def test_overlapping_windows_never_cross_a_split(tmp_path, group):
    splits = splits_of(write_recordings(tmp_path), window=16, stride=1, val_fraction=0.25, group=group)
    sides = (splits.train, splits.val)
    sources = [{(w.recording(i).group or w.recording(i).file) for i in range(len(w))} for w in sides]
    assert [len(each) for each in sources] == ([6, 2] if group else [24, 8])
    assert not sources[0] & sources[1]
    assert sum(map(len, sides)) == sum(30 + index - 15 for index in range(32))


def test_a_few_dozen_examples_can_all_be_trained_on(tmp_path):
    data = write_recordings(tmp_path)
    assert len(splits_of(data).train) < 32
    assert len(splits_of(data, val_fraction=0).train) == 32
    logger = MagicMock()
    assert len(splits_of(data, logger, test_data=(str(data),)).train) == 32
    assert "32 test recordings" in logger.warn.call_args.args[0]


def test_a_group_that_the_data_lacks_is_refused(tmp_path):
    with pytest.raises(UserError, match="--group subject gives no subject"):
        splits_of(write_recordings(tmp_path, 4), group="subject")


def test_a_column_that_spells_out_the_class_stops_the_run(tmp_path):
    for number in range(6):
        write_csv(tmp_path / "ab"[number % 2] / f"{number}.csv", signal(number, 1), mode=np.full(RATE, number % 2))
    with pytest.raises(UserError, match="channel mode holds the class"):
        splits_of(tmp_path)
    assert "mode" in splits_of(tmp_path, channels=("*",)).train.recordings[0].channels
