"""`make test-gpu`, and through it every training script and command, on the pretend device without float64."""

import re
from unittest import mock

import pytest

from samestep.engine.distributed.backends import Backend
from samestep.utils.script import run_script
from tests.device import checks, report
from tests.support.commands import mostly_slow
from tests.support.processes import Job


def make_test_gpu(*flags):
    run_script(report.main, report.Options, flags)


@pytest.mark.parametrize("task", mostly_slow(report.CASES, "mesh"))
def test_each_precision_micro_batches_a_resume_and_the_commands_agree_with_the_cpu(task):
    skip = [] if task == "contrastive" else ["fp32"]  # the micro-batches are in fp32 too
    output = Job(make_test_gpu, "--pretend", "--no_float64", "--tasks", task, "--skip", *skip).finish()
    assert re.search(r"torch \S+, accelerate \S+, transformers \S+\nPython .+\n1 x Pretend device", output)
    expected = ["fp32", "micro-batches", "bf16", "fp16", "resume", *["commands"] * (task in checks.COMMANDS)]
    expected += ["packing"] * (task == "mesh")
    assert re.findall(rf"^{task} +(\S+) +passed", output, re.M) == expected[len(skip) :]


def with_a_wrong_gradient():
    """Where there are micro-batches, they are averaged."""
    only = {"micro-batches": checks.micro_batches_take_the_same_steps}
    with (
        mock.patch.object(Backend, "_averaged_over", lambda *_: 1.0),
        mock.patch.object(checks, "checks_of", lambda _: only),
    ):
        make_test_gpu("--pretend", "--tasks", "mesh")


@pytest.mark.slow
def test_a_wrong_step_fails_and_the_report_shows_the_numbers():
    job = Job(with_a_wrong_gradient)
    assert job.wait() == [1]
    assert re.search("^mesh +micro-batches +FAILED", job.output, re.M)
    assert re.search(r"train/grad_norm is \{1: [\d.]+, .+ and should be \{1: ", job.output)


def test_without_an_accelerator_it_says_so():
    job = Job(make_test_gpu)
    assert job.wait() == [2]
    assert "finds no accelerator, so nothing was checked" in job.output


@pytest.mark.slow
@pytest.mark.parametrize("config", ["multi_gpu", "fsdp2"])
@pytest.mark.parametrize("task", ["contrastive", "vlm"])
def test_the_checks_of_two_devices_pass_on_two_cpu_processes(task, config, tmp_path):
    assert "differs by" in checks.two_processes_take_the_same_steps(config, checks.Case(task, tmp_path))
