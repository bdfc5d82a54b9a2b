"""Data that goes away outside the training steps."""

import shutil
from importlib import import_module

import pytest

from samestep.cli import main
from tests.cases.contrastive import write_pictures
from tests.support.commands import mostly_slow
from tests.support.runs import assert_identical, snapshot

# The case, its further flags, and the function before which the data goes.
MOMENTS = {
    "test": ("contrastive", "--test_data {data}/pictures", "samestep.engine.final_test._score"),
    "cache": ("contrastive", "--augment --freeze image", "samestep.tasks.common.dual_encoder.caching.fill_cache"),
    "calibration": ("exif", "--false_alarm_rate 0.5", "samestep.tasks.exif.localization.calibration._measure"),
}


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMESTEP_RETRY_SECONDS", "0")
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))  # a filled one would need no data
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def train(case, data, run, more):
    flags = import_module(f"tests.cases.{case}").flags(data)
    more = f"--max_steps 2 --batch_size 4 --num_workers 0 --checkpoint_dir {data.with_name(run)} {more}"
    main(["train", case, *map(str, flags), *more.format(data=data).split()])


@pytest.mark.parametrize("moment", mostly_slow(MOMENTS, "calibration"))
def test_the_command_stops_with_a_message_and_then_ends_as_if_nothing_had_happened(
    data, tmp_path, monkeypatch, capsys, moment
):
    case, more, target = MOMENTS[moment]
    module, _, name = target.rpartition(".")
    original = getattr(import_module(module), name)

    def without_data(*args, **kwargs):
        data.rename(tmp_path / "away")
        return original(*args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="1"):
        patch.setattr(target, without_data)
        train(case, data, "run", more)
    assert "could not be read" in capsys.readouterr().err
    (tmp_path / "away").rename(data)
    train(case, data, "run", more)
    train(case, data, "calm", more)
    assert_identical(tmp_path / "run", tmp_path / "calm")
    calibrations = [
        [each.read_text() for each in sorted((tmp_path / run).glob("*/calibration.json"))] for run in ("run", "calm")
    ]
    assert calibrations[0] == calibrations[1] and bool(calibrations[0]) == (moment == "calibration")


@pytest.mark.parametrize("lost", mostly_slow(["test/003.png", "pictures/003.png"], "test/003.png"))
def test_a_resumed_run_does_not_take_a_lost_image_for_a_bad_one(data, tmp_path, capsys, lost):
    more = f"--test_data {write_pictures(data / 'test')} --streaming"
    train("contrastive", data, "run", more)
    before = snapshot(tmp_path / "run")
    shutil.move(data / lost, tmp_path)
    with pytest.raises(SystemExit, match="1"):
        train("contrastive", data, "run", f"{more} --max_steps 3")
    assert "were usable when the run began" in capsys.readouterr().err
    assert snapshot(tmp_path / "run") == before
