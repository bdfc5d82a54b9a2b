"""A run that is resumed keeps the options that it began with."""

from dataclasses import FrozenInstanceError, dataclass

import pytest
import yaml

from samestep.utils.errors import UserError
from samestep.utils.options.parsing import parse_options
from tests.engine import toy
from tests.support.runs import assert_identical, logged


@dataclass
class LaterRelease(toy.Options):
    """Other defaults for an option that may not change, one that is reported, and one that is free."""

    batch_size: int = 4
    schedule: str = "linear"
    log_every: int = 2


def train(kind, folder, **options):
    toy.main(parse_options(kind, toy.flags(folder, **options)))


def test_changed_defaults_do_not_reach_a_run_that_is_resumed(tmp_path, capsys):
    toy.train(tmp_path / "whole")
    toy.train(tmp_path / "resumed")
    train(LaterRelease, tmp_path / "resumed", start_epoch=1)
    assert "--batch_size 10, --schedule cosine, --log_every 1." in capsys.readouterr().out
    assert_identical(tmp_path / "resumed", tmp_path / "whole")


def test_starting_again_takes_the_new_defaults(tmp_path):
    toy.train(tmp_path)
    train(LaterRelease, tmp_path, start_epoch=0)
    assert list(logged(tmp_path, "train/loss")) == list(range(2, 19, 2))  # three epochs of six steps


def test_the_folder_alone_continues_a_run_and_a_flag_still_wins(tmp_path):
    options = {"seed": 3, "base_lr": 0.02, "schedule": "constant", "dropout": 0.1}
    toy.train(tmp_path / "whole", max_epoch=4, **options)
    toy.train(tmp_path / "longer", max_epoch=2, **options)
    toy.train(tmp_path / "longer", max_epoch=4)
    assert_identical(tmp_path / "longer", tmp_path / "whole")
    with pytest.raises(UserError, match="--seed was 3 and is now 0"):
        toy.train(tmp_path / "longer", seed=0)


def test_a_new_length_in_epochs_replaces_one_in_steps(tmp_path):
    toy.train(tmp_path, max_steps=2)
    toy.train(tmp_path, max_epoch=2)
    assert max(logged(tmp_path, "train/loss")) == 6


def test_what_one_command_did_is_not_done_again(tmp_path):
    toy.train(tmp_path, max_epoch=2, profile=True)
    toy.train(tmp_path, max_epoch=3)
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["profile"] is False


def test_a_run_that_never_saved_a_step_keeps_nothing(tmp_path):
    assert toy.start(tmp_path, fault="error", fault_steps=(1,)).wait() == [1]
    toy.train(tmp_path)
    assert len(logged(tmp_path, "train/loss")) == 9


def test_options_cannot_be_changed_once_they_are_resolved():
    with pytest.raises(FrozenInstanceError):
        toy.Options().batch_size = 3
