"""Running commands in this process, on copies of the released models and their data."""

import shutil
from unittest import mock

import pytest

from samestep.cli import main
from tests.support.paths import ROOT

RELEASED = ROOT / "tests/released/format-1"


def enter_copy(task, tmp_path, monkeypatch):
    """The working folder then holds `run` and `data`."""
    monkeypatch.chdir(shutil.copytree(RELEASED / task, tmp_path / task))


def refusal(capsys, command):
    with pytest.raises(SystemExit) as stopped:
        main(command.split())
    assert stopped.value.code == 2
    return capsys.readouterr().err


def options_of(command):
    """The dataclass that `samestep COMMAND` parses its arguments into."""
    with mock.patch("samestep.cli.run_script") as run:
        main(command.split())
    return run.call_args.args[1]


def mostly_slow(values, *by_default):
    """Parameters of which only those named run in `make test`, and the others in `make test-slow`."""
    return [pytest.param(each, marks=() if each in by_default else pytest.mark.slow) for each in values]
