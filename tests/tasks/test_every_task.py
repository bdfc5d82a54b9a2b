"""The two promises, for each training script: the same step however it is split, and wherever the run was stopped."""

import json
from importlib import import_module

import pytest

import samestep as package
from samestep.cli import TASKS
from tests.engine.test_launches import FSDP, ZERO
from tests.support import pretend_device
from tests.support.commands import mostly_slow
from tests.support.crash import campaign
from tests.support.processes import Job, samestep
from tests.support.runs import assert_same_steps

CASES = [*TASKS, "catalogue", "mesh_points", "regression", "epochs", "detection", "distillation", "dpo", "kto", "simpo"]


@pytest.fixture(scope="module", params=mostly_slow(CASES, *TASKS))
def task(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    case = import_module(f"tests.cases.{request.param}")
    flags, script = case.flags(folder), getattr(case, "TASK", request.param)

    def train(name, *more, processes=1, env=None):
        # No case's examples divide by seven, so each epoch ends in a short batch.
        words = ["--batch_size", 7, "--max_steps", 8, "--log_every", 1, "--checkpoint_dir", folder / name, *more]
        output = samestep("train", script, *flags, *case.DROPOUT, *words, processes=processes, env=env).finish()
        assert f"on {processes} cpu process" in output
        return folder / name

    train.name, train.folder, train.flags, train.alone = request.param, folder, flags, train("alone")
    train.script = script
    return train


@pytest.mark.parametrize("processes", mostly_slow([2, 3], 2))
def test_processes_with_uneven_micro_batches_take_the_same_step_as_one_with_dropout_on(task, processes):
    run = task(f"split-{processes}", "--micro_batch_size", 2, processes=processes)
    assert_same_steps(run, task.alone, 1e-4)
    assert "not tied to an example" not in (run / "train.log").read_text()


@pytest.mark.parametrize("task", mostly_slow(CASES, "contrastive", "vlm"), indirect=True)
def test_gradient_checkpointing_and_loader_workers_keep_the_step(task):
    run = task("lean", "--micro_batch_size", 2, "--gradient_checkpointing", "--num_workers", 1)
    assert_same_steps(run, task.alone, 1e-4)


@pytest.mark.parametrize("task", mostly_slow(CASES, "contrastive", "vlm"), indirect=True)
@pytest.mark.parametrize("env", [FSDP, pytest.param(ZERO, marks=pytest.mark.slow)], ids=["fsdp", "zero"])
def test_shards_take_the_same_step_and_export_an_ordinary_model(task, env):
    run = task(next(iter(env)), "--micro_batch_size", 3, processes=2, env=env)
    assert_same_steps(run, task.alone, 1e-4)
    shapes = [{k: v.shape for k, v in package.load(each / "model").state_dict().items()} for each in (run, task.alone)]
    assert shapes[0] == shapes[1]


@pytest.mark.parametrize("launch", mostly_slow(["one", "ddp", "fsdp"], "one"))
def test_kills_at_random_moments_lose_nothing(task, launch):
    assert campaign(task.name, task.folder, launch, kills=2, seed=0)[-1].inside_save


@pytest.mark.slow
def test_a_bitwise_run_that_is_killed_and_resumed_on_other_process_counts_ends_bit_identical(task):
    """Two processes are killed and three resume, against one that is left alone."""
    assert len(campaign(task.name, task.folder, "bitwise", kills=1, seed=0)) == 1


@pytest.mark.slow
def test_a_streamed_run_that_is_killed_ends_bit_identical(tmp_path):
    assert campaign("streaming", tmp_path, "ddp", kills=2, seed=0)[-1].inside_save


def watch(task, words):
    """Train, and print each step's host synchronisations, and how many graphs were compiled and broken."""
    import torch
    from torch._dynamo.testing import CompileCounter
    from torch._dynamo.utils import counters

    from samestep.cli import main
    from samestep.engine import engine

    if "--compile" not in words:
        pretend_device.install()
    backend, compile_module, take_step, steps = CompileCounter(), torch.nn.Module.compile, engine.take_step, []
    torch.nn.Module.compile = lambda module, dynamic, mode: compile_module(module, dynamic=dynamic, backend=backend)

    def counted(*args):
        pretend_device.waits.clear()
        outcome = take_step(*args)
        steps.append((list(pretend_device.waits.elements()), backend.frame_count, list(counters["graph_break"])))
        return outcome

    engine.take_step = counted
    main(["train", task, *map(str, words)])
    print("watched", json.dumps(steps), flush=True)


def watched(task, name, *more):
    words = [*task.flags, "--batch_size", 7, "--max_steps", 12, "--eval_every_iteration", 99, *more]
    output = Job(watch, task.script, [*words, "--checkpoint_dir", task.folder / name]).finish()
    return json.loads(output.rpartition("watched")[2])


@pytest.mark.parametrize("task", mostly_slow(CASES, "contrastive"), indirect=True)
def test_a_step_synchronises_with_the_host_once_however_many_micro_batches_it_has(task):
    steps = watched(task, "reads", "--micro_batch_size", 2, "--max_steps", 3, "--dropout", 0.1)
    assert [[wait.partition(":")[0] for wait in waits] for waits, _, _ in steps] == [
        ["to host reporting/step_result.py"]
    ] * 3


@pytest.mark.slow
def test_compiling_breaks_no_graph_and_new_lengths_need_no_new_one(task):
    steps = watched(task, "compiled", "--micro_batch_size", 4, "--compile")
    if task.name == "catalogue":  # --patch_dropout draws between two graphs
        assert ["_Drop._choose" in reason for reason in steps[-1][2]] == [True]
        assert steps[-1][1] == steps[len(steps) // 2][1]
        return
    assert steps[-1][2] == []
    # At most two towers, each with and without gradients, and for one row or several. The lengths are many more.
    assert 0 < steps[-1][1] <= 6
