"""The files in accelerate_configs/, through the real launcher, on CPU processes over loopback."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from tests.engine import toy
from tests.support.paths import ROOT
from tests.support.processes import FSDP, free_port
from tests.support.runs import assert_identical, assert_same_steps, tensors

OPTIONS = {"noise": 1, "micro_batch_size": 2}
ZERO = {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "2"}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    toy.start(folder, **OPTIONS).finish()
    return folder


def run(command, **env):
    path = f"{Path(sys.executable).parent}{os.pathsep}{env.pop('PATH', '')}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), **env}
    env = {name: value for name, value in env.items() if value is not None}
    done = subprocess.run(command, env=env, cwd=ROOT, text=True, capture_output=True, timeout=300)
    return done.returncode, done.stdout + done.stderr


def launch(*words, folder, threads="1", **options):
    script = ["-m", "tests.engine.toy", *toy.flags(folder, **OPTIONS, **options)]
    return run(
        ["accelerate", "launch", "--main_process_port", str(free_port()), *words, *script], OMP_NUM_THREADS=threads
    )


def assert_like_one_process(folder, alone):
    assert_same_steps(folder, alone, 1e-4)
    torch.testing.assert_close(tensors(folder / "model"), tensors(alone / "model"), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        pytest.param("single", "processes=1 kind=NO sharded=False", marks=pytest.mark.slow),
        ("cpu_2_processes", "processes=2 kind=MULTI_CPU sharded=False"),
        pytest.param("fsdp2", "processes=2 kind=FSDP sharded=True", marks=pytest.mark.slow),
        pytest.param("multi_gpu", "processes=2 kind=MULTI_CPU sharded=False", marks=pytest.mark.slow),
        pytest.param("deepspeed_zero2", "processes=2 kind=DEEPSPEED sharded=False", marks=pytest.mark.slow),
    ],
)
def test_each_config_takes_the_steps_of_one_process(tmp_path, alone, name, expected):
    status, output = launch("--config_file", f"accelerate_configs/{name}.yaml", folder=tmp_path)
    assert status == 0, output
    assert output.count(expected) == 1
    assert_like_one_process(tmp_path, alone)


@pytest.mark.slow
def test_two_machines_started_by_the_slurm_script_resume_a_run(tmp_path, alone):
    stand_ins = {
        "scontrol": "echo 127.0.0.1; echo 127.0.0.1",
        "srun": 'echo "srun $1 $2"; shift 2; SLURM_NODEID=1 "$@" & SLURM_NODEID=0 "$@" && wait $!',
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    toy.start(tmp_path / "run", 2, fault="SIGTERM", fault_steps=(4,), **OPTIONS).wait()
    slurm = {"NNODES": 2, "GPUS_ON_NODE": 1, "JOB_NODELIST": "two", "JOB_ID": free_port(), "CPUS_PER_TASK": 32}
    status, output = run(
        ["bash", "accelerate_configs/slurm.sh", "-m", "tests.engine.toy", *toy.flags(tmp_path / "run", **OPTIONS)],
        PATH=str(tmp_path),
        **{f"SLURM_{name}": str(value) for name, value in slurm.items()},
    )
    assert status == 0, output
    assert "--cpus-per-task=32" in output
    assert "Resuming from" in output
    assert output.count("processes=2 kind=MULTI_CPU") == 1
    assert_like_one_process(tmp_path / "run", alone)


@pytest.mark.slow
def test_the_launcher_does_not_leave_a_cpu_run_with_one_thread(tmp_path):
    cores = min(psutil.cpu_count(logical=False), len(os.sched_getaffinity(0)))
    assert f"threads={cores}\n" in launch(folder=tmp_path, threads=None)[1]


@pytest.mark.slow
def test_two_processes_that_the_launcher_would_make_one_are_refused(tmp_path):
    status, output = launch("--cpu", "--num_processes", "2", folder=tmp_path)
    assert status != 0
    assert "2 processes were asked for, but this run has 1" in output


@pytest.mark.parametrize("env", [FSDP, pytest.param(ZERO, marks=pytest.mark.deepspeed)], ids=["fsdp", "zero"])
class TestSharded:
    def test_a_killed_run_ends_with_the_same_bits(self, tmp_path, env):
        options = OPTIONS | {"dropout": 0.3, "save_every": 2}
        toy.start(tmp_path / "killed", 2, env, fault="SIGKILL", fault_steps=(6,), **options).wait()
        assert "Resuming from" in toy.start(tmp_path / "killed", 2, env, **options).finish()
        toy.start(tmp_path / "whole", 2, env, **options).finish()
        assert_identical(tmp_path / "killed", tmp_path / "whole")

    @pytest.mark.slow
    def test_a_run_moves_between_shards_and_one_process(self, tmp_path, alone, env):
        toy.start(tmp_path, fault="SIGTERM", fault_steps=(2,), **OPTIONS).wait()
        assert toy.start(tmp_path, 3, env, fault="SIGTERM", fault_steps=(5,), **OPTIONS).wait() == [143] * 3
        toy.train(tmp_path, **OPTIONS)
        assert_like_one_process(tmp_path, alone)

    def test_a_nan_on_one_process_skips_the_step_as_it_would_alone(self, tmp_path, env):
        options = OPTIONS | {"fault": "nan_gradient", "fault_steps": (4,)}
        toy.start(tmp_path / "sharded", 2, env, fault_rank=1, **options).finish()
        toy.train(tmp_path / "alone", **options)
        assert_like_one_process(tmp_path / "sharded", tmp_path / "alone")
