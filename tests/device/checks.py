"""What must hold on any accelerator, checked in this process. Each check returns what it measured, or raises."""

import io
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from functools import cached_property, partial
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from samestep.cli import main
from samestep.engine import engine
from samestep.engine.devices import has_flash_attention
from samestep.tasks.common.attention import packed_attention, sequence_bounds
from tests.device.child import reset_accelerate
from tests.support.commands import RELEASED
from tests.support.paths import ROOT
from tests.support.processes import free_port
from tests.support.runs import assert_identical, logged

# The largest relative difference in a loss or a gradient norm.
TOLERANCES = {"no": 1e-3, "bf16": 5e-2, "fp16": 1e-2}
FP32 = ("--mixed_precision", "no")
COMMANDS = {
    "contrastive": ["search run data/pictures red", "classify run data/pictures/000.png --labels red blue --top 2"],
    "exif": ["splice run data/photos/simulated_alder_000.jpg --out found --strides 3"],
    "vlm": ["caption run data/examples/000.png data/examples/001.png --num_beams 2 --max_new_tokens 3"],
    "finetune": ["predict run data/recordings/slow"],
    "mesh": ["sample run --out drawn --count 2 --max_faces 2"],
}


class Skipped(Exception):
    """This machine lacks what the check needs."""


def accelerator():
    return torch.accelerator.current_accelerator(check_available=True)


def command(*words, status=0):
    """Run `samestep WORDS` as a new process would, and return what it printed."""
    output, ended = io.StringIO(), 0
    try:
        with mock.patch.dict(os.environ), redirect_stdout(output), redirect_stderr(output):
            main([str(word) for word in words])
    except SystemExit as stop:
        ended = stop.code
    finally:
        reset_accelerate()
    assert ended == status, f"samestep {words[0]} ended with {ended}:\n{output.getvalue()}"
    return output.getvalue()


def difference(folder, reference, tolerance):
    worst = 0.0
    for name in ("train/loss", "train/grad_norm", "val/loss"):
        found, expected = logged(folder, name), logged(reference, name)
        assert expected, f"{name} was not logged"
        assert found == pytest.approx(expected, rel=tolerance), f"{name} is {found}, and should be {expected}"
        worst = max(worst, *(abs(found[step] / expected[step] - 1) for step in expected))
    return f"differs by {worst:.0e}"


@contextmanager
def linear_outputs():
    """The types that linear layers give on the accelerator while they train."""
    found = set()

    def note(layer, inputs, output):
        is_linear = isinstance(getattr(layer, "base_layer", layer), torch.nn.Linear)  # a fused LoRA layer calls none
        if is_linear and output.requires_grad and not output.is_cpu:
            found.add(output.dtype)

    with torch.nn.modules.module.register_module_forward_hook(note):
        yield found


@contextmanager
def growing_loss_scale():
    """The usual scale overflows for more steps than these runs have. This one doubles at each, so a resume needs it."""
    scalers, make = [], torch.amp.GradScaler

    def scaler(device):
        scalers.append(make(device, init_scale=64, growth_interval=1))
        return scalers[-1]

    with mock.patch("torch.amp.GradScaler", scaler):
        yield scalers


class Case:
    """A training script's tiny case: three steps, with dropout."""

    def __init__(self, task, folder, flags=None):
        self.task, self.folder = task, folder
        if flags is None:
            case = import_module(f"tests.cases.{task}")
            self.task = getattr(case, "TASK", task)
            flags = [*case.flags(folder), *case.DROPOUT, *(["--val_answers", 2] if task == "vlm" else [])]
        self.flags = ["--batch_size", 7, "--max_steps", 3, "--log_every", 1, "--no_tf32", *FP32, *flags]

    def train(self, name, *flags, status=0, workers=("--num_workers", 0)):
        words = ["train", self.task, *self.flags, *workers, "--checkpoint_dir", self.folder / name, *flags]
        self.output = command(*words, status=status)
        device = "cpu" if "ACCELERATE_USE_CPU" in os.environ else accelerator().type
        assert f"on 1 {device} process" in self.output, self.output
        return self.folder / name

    @cached_property
    def on_cpu(self):
        with mock.patch.dict(os.environ, ACCELERATE_USE_CPU="true"):
            return self.train("cpu")

    @cached_property
    def in_fp16(self):
        with linear_outputs() as types, growing_loss_scale() as scalers:
            return self.train("fp16", "--mixed_precision", "fp16", "--deterministic"), types, scalers


def fp32_takes_the_steps_of_the_cpu(case):
    """With the device's own defaults for the micro-batch and the loader workers."""
    return difference(case.train("fp32", workers=()), case.on_cpu, TOLERANCES["no"])


def micro_batches_take_the_same_steps(case):
    run = case.train("micro", "--micro_batch_size", 4, "--gradient_checkpointing")
    return difference(run, case.on_cpu, TOLERANCES["no"])


def bf16_is_used_and_stays_close(case):
    with linear_outputs() as types:
        run = case.train("bf16", "--mixed_precision", "bf16")
    assert torch.bfloat16 in types, f"linear layers gave {types}"
    return difference(run, case.on_cpu, TOLERANCES["bf16"])


def fp16_scales_its_loss_and_stays_close(case):
    run, types, (scaler,) = case.in_fp16
    assert torch.float16 in types, f"linear layers gave {types}"
    assert scaler.get_scale() == 64 * 2**3, f"the loss scale is {scaler.get_scale()}"
    return difference(run, case.on_cpu, TOLERANCES["fp16"])


def a_stopped_run_resumes_exactly(case):
    flags, take_step = ("--mixed_precision", "fp16", "--deterministic"), engine.take_step

    def stop_in_second(run, loaded):
        if run.state.step == 2:
            signal.raise_signal(signal.SIGTERM)
        return take_step(run, loaded)

    with growing_loss_scale() as scalers:
        with mock.patch.object(engine, "take_step", stop_in_second):
            case.train("stopped", *flags, status=128 + signal.SIGTERM)
        run = case.train("stopped", *flags)
    assert "Resuming from" in case.output, case.output
    assert scalers[-1].get_scale() == 64 * 2**3, f"the loss scale is {scalers[-1].get_scale()}"
    assert_identical(run, case.in_fp16[0])
    return "bit-identical"


def commands_print_what_they_do_on_the_cpu(case):
    def printed(line, device):
        with chdir(shutil.copytree(RELEASED / case.task, case.folder / f"{line.split()[0]}-{device}")):
            parts = re.split(r"(-?\d+\.\d+(?:e-\d+)?)", command(*line.split(), "--device", device, *FP32))
        return [float(part) if index % 2 else part for index, part in enumerate(parts)]

    for line in COMMANDS[case.task]:
        found, expected = printed(line, accelerator().type), printed(line, "cpu")
        assert any(expected), f"{line} printed nothing"
        assert found == pytest.approx(expected, abs=5e-3), f"{line} printed {found}, and on the CPU {expected}"
    return ", ".join(line.split()[0] for line in COMMANDS[case.task])


def cuda_graphs_take_the_same_steps(case):
    """A graph is replayed from the third time that its shapes occur, which for meshes have other bounds each time."""
    if accelerator().type != "cuda":
        raise Skipped("needs CUDA")
    longer = Case(case.task, case.folder / "longer", [*case.flags, "--max_steps", 12, "--eval_every_iteration", 99])
    run = longer.train("graphs", "--micro_batch_size", 4, "--compile", "--compile_mode", "reduce-overhead")
    return difference(run, longer.on_cpu, 10 * TOLERANCES["no"])


def packed_attention_is_that_of_each_sequence(case):
    """FlashAttention's one call against float32 on the CPU, with heads of a width that has to be padded."""
    device, lengths = accelerator(), [5, 200, 1, 37]
    if not has_flash_attention(device, torch.bfloat16):
        raise Skipped("needs FlashAttention")
    inputs = torch.randn(3, 1, 2, sum(lengths), 20, generator=torch.Generator().manual_seed(0)).bfloat16()
    for is_causal in (False, True):
        ours, plain = inputs.to(device).requires_grad_(), inputs.float().requires_grad_()
        with torch.autocast(device.type, torch.bfloat16):
            bounds = sequence_bounds(lengths, device)
            found, _ = packed_attention(SimpleNamespace(is_causal=is_causal), *ours, scaling=0.3, **bounds)
        parts = [
            scaled_dot_product_attention(*each, is_causal=is_causal, scale=0.3) for each in plain.split(lengths, 3)
        ]
        expected = torch.cat(parts, 2).transpose(1, 2)
        for output in (found, expected):
            output.float().sin().sum().backward()
        torch.testing.assert_close(found.float().cpu(), expected, rtol=0.05, atol=0.05)
        torch.testing.assert_close(ours.grad.float().cpu(), plain.grad, rtol=0.05, atol=0.1)
    return "outputs and gradients agree"


def two_processes_take_the_same_steps(config, case):
    folder, launcher = case.folder / config, [sys.executable, "-m", "accelerate.commands.launch"]
    settings = ["--config_file", ROOT / f"accelerate_configs/{config}.yaml", "--num_processes", 2]
    script = ["-m", f"samestep.train.{case.task}", *case.flags, "--micro_batch_size", 3, "--checkpoint_dir", folder]
    words = [*launcher, *settings, "--main_process_ip", "127.0.0.1", "--main_process_port", free_port(), *script]
    done = subprocess.run(list(map(str, words)), text=True, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"on 2 \w+ processes", done.stdout), done.stdout
    return difference(folder, case.on_cpu, TOLERANCES["no"])


def _on_two_devices(config, case):
    if torch.get_device_module(accelerator()).device_count() < 2:
        raise Skipped("needs two devices")
    return two_processes_take_the_same_steps(config, case)


def checks_of(task):
    """By the name that the report gives each."""
    checks = {
        "fp32": fp32_takes_the_steps_of_the_cpu,
        "micro-batches": micro_batches_take_the_same_steps,
        "bf16": bf16_is_used_and_stays_close,
        "fp16": fp16_scales_its_loss_and_stays_close,
        "resume": a_stopped_run_resumes_exactly,
    }
    if task in COMMANDS:
        checks["commands"] = commands_print_what_they_do_on_the_cpu
    if task == "mesh":
        checks["packing"] = packed_attention_is_that_of_each_sequence
    if task in ("contrastive", "mesh"):  # two towers and a gradient cache; sequence packing
        checks["CUDA graphs"] = cuda_graphs_take_the_same_steps
    if task in ("contrastive", "vlm", "kto"):
        checks |= {"DDP": partial(_on_two_devices, "multi_gpu"), "FSDP2": partial(_on_two_devices, "fsdp2")}
    return checks
