"""What a CPU can show of the GPU path, by counting calls."""

import json
import os
import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from packaging.version import Version
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from samestep.engine import build_optimizer, do_train, engine, make_loader
from samestep.engine.data.loading import StepBatch
from samestep.engine.distributed import fsdp, on_demand
from samestep.engine.reporting import progress
from samestep.engine.weights.deferred import Deferred
from samestep.utils import Logger
from samestep.utils.errors import UserError
from samestep.utils.options import TrainOptions
from tests.engine import toy
from tests.support.processes import FSDP, Job
from tests.support.runs import assert_same_steps, logged


def count_reductions(folder):
    args = toy.Options(checkpoint_dir=folder, micro_batch_size=1, max_steps=2)
    accelerator, model, calls = Accelerator(cpu=True), toy.Model(args), []
    model, optimizer = accelerator.prepare(model, build_optimizer(args, model))
    model.register_comm_hook(None, lambda _, bucket: calls.append(1) or allreduce_hook(dist.group.WORLD, bucket))
    do_train(
        args, model, accelerator, optimizer, {"train": make_loader(toy.Data(23, 0))}, {}, Logger(folder, accelerator)
    )
    print(f"reductions={len(calls)}", flush=True)


def test_gradients_are_reduced_once_a_step(tmp_path):
    assert Job(count_reductions, str(tmp_path), processes=2).finish().count("reductions=2") == 2


def test_the_optimizer_is_fused():
    assert build_optimizer(TrainOptions(), torch.nn.Linear(2, 2)).defaults["fused"]


def test_the_loader_can_pin_every_tensor_of_a_step(monkeypatch):
    from torch.utils.data._utils.pin_memory import pin_memory

    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: "pinned")
    loaded = StepBatch(0, None, 2, [{"x": torch.ones(1), "more": [torch.ones(1), 3]}] * 2)
    assert pin_memory(loaded).batches == [{"x": "pinned", "more": ["pinned", 3]}] * 2


def train_with_a_scaler(folder):
    """fp16 itself needs a GPU, but its loss scaling does not. The model has a frozen layer."""
    args = toy.Options(checkpoint_dir=folder, fault="nan_gradient", fault_steps=(4,), micro_batch_size=4)
    accelerator, logger = toy.start_run(args)
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    accelerator.unscale_gradients = lambda: accelerator.scaler.unscale_(accelerator._optimizers[0].optimizer)
    model = toy.Model(args)
    loaders = {"train": make_loader(toy.Data(23, 0)), "test": [make_loader(toy.Data(7, 100))]}
    do_train(args, model, accelerator, build_optimizer(args, model), loaders, {}, logger)
    print(f"scale={accelerator.scaler.get_scale()}", flush=True)


@pytest.mark.parametrize("launch", [{}, {"processes": 2, "env": FSDP}], ids=["one", "fsdp"])
def test_loss_scaling_keeps_the_step_and_backs_off_after_an_overflow(tmp_path, launch):
    output = Job(train_with_a_scaler, str(tmp_path / "scaled"), **launch).finish()
    assert output.count("scale=512") == launch.get("processes", 1)
    toy.train(tmp_path / "plain", fault="nan_gradient", fault_steps=(4,), micro_batch_size=4)
    assert_same_steps(tmp_path / "scaled", tmp_path / "plain", 1e-5)


def train_noting_dtypes(folder):
    seen = set()

    def note(layer, inputs):
        if layer.training and isinstance(layer, torch.nn.Linear | torch.nn.LayerNorm):
            seen.add(f"{type(layer).__name__} {list(layer.weight.shape)} {layer.weight.dtype}")

    torch.nn.modules.module.register_module_forward_pre_hook(note)
    toy.train(folder, mixed_precision="bf16", micro_batch_size=3)
    os.write(1, "\n".join(["", *sorted(seen), ""]).encode())  # in one piece, or the ranks' lines would run together


@pytest.mark.slow
def test_fsdp_gathers_the_blocks_linear_layers_in_bf16_and_takes_the_step_of_ddp(tmp_path):
    output = Job(train_noting_dtypes, tmp_path / "fsdp", processes=2, env=FSDP).finish()
    assert {"Linear [8, 8] torch.bfloat16", "LayerNorm [8] torch.float32"} <= set(output.splitlines())
    assert "Linear [8, 8] torch.float32" not in output
    Job(train_noting_dtypes, tmp_path / "ddp", processes=2).finish()
    assert_same_steps(tmp_path / "fsdp", tmp_path / "ddp", 1e-5)


def evaluate_with_free_memory(folder, free):
    """Prints whether evaluation got weights that are all-gathered at each use."""
    meter = SimpleNamespace(
        mem_get_info=lambda _: (free[toy.rank()], 0), memory_reserved=lambda _: 0, memory_allocated=lambda _: 0
    )
    fsdp.memory_meter, on_demand.SMALLEST = lambda _: meter, 1
    forward, kinds = toy.Model.forward, set()

    def noting(model, batch):
        kinds.update([] if model.training else [isinstance(model.blocks[0][0].weight, Deferred)])
        return forward(model, batch)

    toy.Model.forward = noting
    toy.train(folder, max_steps=2)
    print("on demand:", *kinds, flush=True)


@pytest.mark.slow
def test_fsdp_gathers_the_model_once_for_an_evaluation_if_it_fits_on_every_rank(tmp_path):
    for name, free in (("roomy", [10**6, 10**6]), ("cramped", [10**6, 1000])):
        output = Job(evaluate_with_free_memory, tmp_path / name, free, processes=2, env=FSDP).finish()
        assert output.count(f"on demand: {name == 'cramped'}") == 2
    assert_same_steps(tmp_path / "roomy", tmp_path / "cramped", 1e-6)


def test_fsdp_is_refused_by_name_on_an_older_torch(tmp_path, monkeypatch):
    monkeypatch.setattr("accelerate.utils.versions.torch_version", Version("2.12.1"))
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    with pytest.raises(UserError, match=r"FSDP needs torch 2\.13"):
        toy.train(tmp_path)


def test_profile_writes_a_trace_of_whole_steps(tmp_path):
    toy.start(tmp_path, profile=True).finish()
    events = json.loads((tmp_path / "profile" / "process-0.json").read_text())["traceEvents"]
    assert sum(event["name"] == "Optimizer.step#AdamW.step" for event in events) == 3


@pytest.mark.slow
def test_compiling_keeps_the_step(tmp_path):
    toy.start(tmp_path / "compiled", compile=True, micro_batch_size=4).finish()
    toy.train(tmp_path / "eager")
    assert_same_steps(tmp_path / "compiled", tmp_path / "eager", 1e-4)


def on_a_terminal(folder):
    import pty
    import sys
    import termios

    reader, writer = pty.openpty()
    termios.tcsetwinsize(writer, (24, 120))
    with os.fdopen(writer, "w") as sys.stdout:
        toy.train(folder)
    os.write(1, os.read(reader, 1 << 16))


def test_progress_is_a_bar_on_a_terminal_and_plain_lines_elsewhere(tmp_path):
    figures = r"loss [\d.]+  lr \S+  [\d,.]+ examples/s  [\d.]+ GB"
    assert re.search(rf"1/9 \|.+\| {figures}", Job(on_a_terminal, tmp_path / "bar").finish())
    assert re.search(rf"^step 1/9  {figures}$", toy.start(tmp_path / "lines").finish(), re.M)


def test_the_time_left_does_not_count_the_slow_first_step(tmp_path, monkeypatch, capsys):
    clock, take_step = [0], engine.take_step

    def timed(run, loaded):
        clock[0] += 2 if clock[0] else 60
        return take_step(run, loaded)

    monkeypatch.setattr(engine, "take_step", timed)
    monkeypatch.setattr(progress, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    toy.train(tmp_path)
    assert re.search(r"^step 6/9 .+ GB  00:06 left$", capsys.readouterr().out, re.M)


def test_two_processes_make_one_wandb_run_with_every_loss(tmp_path):
    homes = {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "CACHE", "DATA")}
    toy.start(
        tmp_path, 2, homes | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}, report_to="wandb"
    ).finish()
    (path,) = tmp_path.glob("wandb/offline-*/*.wandb")
    recorded = path.read_bytes()
    assert [str(loss).encode() in recorded for loss in logged(tmp_path, "train/loss").values()] == [True] * 9


def test_wandb_gets_the_step_as_a_metric_since_its_own_cannot_go_back(tmp_path):
    with mock.patch("wandb.init") as init, mock.patch("wandb.config", mock.Mock()):
        toy.train(tmp_path, report_to="wandb", max_steps=2)
    init().define_metric.assert_called_once_with("*", step_metric="step")
    calls = [each for each in init().log.call_args_list if "train/loss" in each.args[0]]
    assert [(each.args[0]["step"], each.kwargs["step"]) for each in calls] == [(1, None), (2, None)]
