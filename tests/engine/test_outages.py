"""A user's own data that fails for a while or hangs, and loader workers that die."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch

from samestep.engine import build_optimizer, do_train, make_loader, start_run
from samestep.utils.script import run_script
from tests.engine import toy
from tests.support.crash import fault_campaign
from tests.support.processes import FSDP, Job
from tests.support.runs import assert_identical


class Faulty(toy.Data):
    """From its 30th read in a process, or in validation from its first, on the last rank and as $FAULT says."""

    def __getitem__(self, index):
        example = super().__getitem__(index)  # which draws random numbers, as a second attempt must too
        fault, is_val = os.environ.get("FAULT", ""), len(self) == 7
        if "crash" in fault and index == 5 and not is_val and torch.utils.data.get_worker_info():
            os.kill(os.getpid(), signal.SIGKILL)
        is_last_rank = toy.rank() == int(os.environ.get("WORLD_SIZE", 1)) - 1
        if not is_last_rank or is_val != ("validation" in fault) or len(self.reads) < (1 if is_val else 30):
            return example
        if "stall" in fault:
            Path(os.environ["MARK"]).touch()
            time.sleep(600)
        if "lasting" in fault or ("passing" in fault and len(self.reads) == 30):
            raise FileNotFoundError("the mount has gone")
        return example


class Stream(torch.utils.data.IterableDataset):
    def __init__(self):
        self.data = Faulty(23, 0, 0.1)

    def __iter__(self):
        return (self.data[index] for index in range(23))


def main(args):
    accelerator, logger = start_run(args)
    model, data = toy.Model(args), Stream() if os.environ.get("STREAM") else Faulty(23, 0, 0.1)
    loaders = {"train": make_loader(data), "test": [make_loader(Faulty(7, 100))]}
    do_train(args, model, accelerator, build_optimizer(args, model), loaders, {}, logger)


def start(folder, processes=1, workers=0, **env):
    flags = toy.flags(folder, num_workers=workers, max_steps=9)
    env = {"SAMESTEP_RETRY_SECONDS": "0.1", "MARK": str(folder.with_name("stalled")), **env}
    return Job(run_script, main, toy.Options, flags, processes=processes, env=env)


def assert_resumes_identically(stopped, folder, **settings):
    assert "Traceback" not in stopped.output and stopped.output.count("and saved") == 1, stopped.output
    start(folder / "run", **settings).finish()
    start(folder / "calm", **settings).finish()
    assert_identical(folder / "run", folder / "calm")


@pytest.mark.parametrize("stream", ["", pytest.param("yes", marks=pytest.mark.slow)])
def test_a_passing_os_error_changes_nothing(tmp_path, stream):
    start(tmp_path / "run", FAULT="passing", STREAM=stream).finish()
    start(tmp_path / "calm", STREAM=stream).finish()
    assert_identical(tmp_path / "run", tmp_path / "calm")


@pytest.mark.slow
@pytest.mark.parametrize("env", [{}, FSDP], ids=["ddp", "fsdp"])
def test_an_outage_in_one_ranks_validation_stops_all_with_its_message(tmp_path, env):
    job = start(tmp_path / "run", 2, FAULT="lasting, validation", TORCHELASTIC_ERROR_FILE=str(tmp_path / "0/e"), **env)
    assert job.wait(60) == [1, 1]
    assert job.output.count("error: ") == job.output.count("the mount has gone") == 1, job.output
    assert_resumes_identically(job, tmp_path, processes=2, **env)


@pytest.mark.parametrize(
    ("fault", "processes", "workers"),
    [
        ("stall", 1, 1),
        pytest.param("stall", 1, 0, marks=pytest.mark.slow),
        pytest.param("stall", 2, 1, marks=pytest.mark.slow),
        pytest.param("stall, validation", 2, 1, marks=pytest.mark.slow),
    ],
)
def test_ctrl_c_saves_and_stops_while_the_data_hangs(tmp_path, fault, processes, workers):
    job = start(tmp_path / "run", processes, workers, FAULT=fault)
    while job.running and not (tmp_path / "stalled").exists():
        time.sleep(0.01)
    time.sleep(0.3)  # for the steps that the worker was ahead
    job.send(signal.SIGINT)
    assert job.wait(30) == [130] * processes, job.output
    assert_resumes_identically(job, tmp_path, processes=processes)


def test_workers_that_keep_dying_stop_the_run_with_one_message(tmp_path):
    job = start(tmp_path / "run", workers=2, FAULT="crash")
    assert job.wait(60) == [1]
    assert "error: A loader worker was killed by SIGKILL, 3 times in a row" in job.output
    assert "Traceback" not in job.output
    start(tmp_path / "run").finish()
    start(tmp_path / "calm").finish()
    assert_identical(tmp_path / "run", tmp_path / "calm")


def test_a_run_survives_each_kind_of_fault_bit_identical(tmp_path):
    kinds = ["long outage", "killed worker", "short outage", "full disk"]
    assert [each.stopped for each in fault_campaign("contrastive", tmp_path, "one", kinds, 0)] == [
        True,
        False,
        False,
        True,
    ]
