"""The scripts in examples/ take the same steps in any split, and resume exactly after a kill."""

import os
import signal
import sys
from runpy import run_path

import pytest

from samestep.engine import engine
from tests.support import pretend_device
from tests.support.commands import mostly_slow
from tests.support.paths import ROOT
from tests.support.processes import FSDP, Job
from tests.support.runs import assert_identical, assert_same_steps, logged

FLAGS = ["--batch_size", 23, "--max_steps", 6, "--log_every", 1, "--save_every", 2]


def run(script, words, killed_at=None, pretends=False):
    take_step = engine.take_step

    def until_killed(run, loaded):
        if run.state.step == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return take_step(run, loaded)

    if pretends:
        pretend_device.install()
    engine.take_step, sys.argv = until_killed, [script, *map(str, words)]
    run_path(script, run_name="__main__")


@pytest.fixture(scope="module", params=sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def example(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param.stem)

    def start(name, *more, killed_at=None, pretends=False, **launch):
        words = [*FLAGS, "--checkpoint_dir", folder / name, *more]
        return Job(run, str(request.param), words, killed_at, pretends, **launch)

    assert "warning" not in start("whole").finish()
    start.folder = folder
    return start


LAUNCHES = {"one": {}, "ddp": {"processes": 2}, "fsdp": {"processes": 2, "env": FSDP}, "device": {"pretends": True}}


@pytest.mark.parametrize("launch", mostly_slow(LAUNCHES, "one"))
def test_another_split_takes_the_same_steps(example, launch):
    flags = ["--micro_batch_size", 5, "--mixed_precision", "no"]
    assert "warning" not in example(launch, *flags, **LAUNCHES[launch]).finish()
    assert_same_steps(example.folder / launch, example.folder / "whole", 1e-4)


def test_a_killed_run_ends_bit_identical(example):
    assert example("killed", killed_at=4).wait() == [-signal.SIGKILL]
    assert "Resuming from" in example("killed").finish()
    assert_identical(example.folder / "killed", example.folder / "whole")


@pytest.mark.slow
def test_compiled_it_takes_the_same_steps(example):
    example("compiled", "--compile", "--micro_batch_size", 12).finish()
    assert_same_steps(example.folder / "compiled", example.folder / "whole", 1e-3)


@pytest.mark.slow
def test_it_learns(example):
    example("long", "--max_steps", 300, "--save_every", 300, "--eval_on_start").finish()
    first, *_, last = logged(example.folder / "long", "val/loss").values()
    assert last < first / 2
