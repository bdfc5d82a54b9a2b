"""The default micro-batch, and what is said when memory runs out."""

import gc
import os
import re
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from torch import nn

from samestep.engine import do_eval
from samestep.engine.memory import micro_batch_search
from samestep.engine.optim.optimizers import Optimizers
from samestep.tasks.vlm.options import VlmOptions
from samestep.utils.script import run_script
from tests.device.child import on_pretend_device, reset_accelerate
from tests.engine import toy
from tests.engine.test_launches import FSDP, ZERO
from tests.support import pretend_device
from tests.support.processes import Job
from tests.support.runs import assert_identical, assert_same_steps

MB = 2**20


class Hungry(toy.Model):
    """Holds a megabyte for each example."""

    def forward(self, batch):
        held = batch["x"].new_empty(len(batch["x"]), MB, dtype=torch.uint8)
        return super().forward(batch) | {"held": torch.tensor(len(held))}


def train(folder, capacity=None, **options):
    """Returns the micro-batch size."""
    pretend_device.rules.capacity = int((capacity or 1024) * MB)
    try:
        toy.train(folder, mixed_precision="no", **options)
    finally:
        reset_accelerate()
    return int(re.findall(r"micro-batches of (\d+)", (folder / "train.log").read_text())[-1])


@on_pretend_device
def test_the_default_micro_batch_fits_keeps_the_step_and_survives_a_resume(tmp_path):
    toy.Model = Hungry
    assert train(tmp_path / "roomy") == 10
    assert train(tmp_path / "auto", 4.5, micro_batch_size="auto") == 4
    assert train(tmp_path / "cramped", 4.5) == 3
    assert "10 examples at once do not fit" in (tmp_path / "cramped/train.log").read_text()
    assert_same_steps(tmp_path / "cramped", tmp_path / "roomy", 1e-4)

    # With more memory the size stays, and so it does with a little less, where a new run would take a smaller one.
    for capacity, step in ((4.5, 2), (1024, 5)):
        with pytest.raises(SystemExit):
            train(tmp_path / "stopped", capacity, fault="SIGTERM", fault_steps=(step,))
    assert train(tmp_path / "stopped", 3.15) == 3
    assert_identical(tmp_path / "stopped", tmp_path / "cramped")
    assert train(tmp_path / "new", 3.15, max_steps=1) == 2
    assert train(tmp_path / "stopped", 2.5, max_epoch=4) == 2


class Restless(toy.Model):
    """Changes itself in every way that a forward pass can."""

    def __init__(self, args):
        super().__init__(args)
        self.norm, self.average = nn.BatchNorm1d(6), nn.Linear(4, 8).requires_grad_(False)
        self.register_buffer("queue", torch.zeros(1))
        self.calls, self.history, self.generator = 0, [], torch.Generator().manual_seed(0)

    def forward(self, batch):
        if self.training:
            with torch.no_grad():
                self.frozen.weight.data.mul_(0.9)
                torch._foreach_add_([self.frozen.bias], 0.1)
                self.average.weight.data = 0.5 * self.average.weight.data + 0.1
                self.head.weight.mul_(0.99)
            self.queue, self.calls = self.queue + 1, self.calls + 1
            self.history.append(float(torch.rand((), generator=self.generator)))
        shift = self.calls + sum(self.history) + self.queue + self.average.weight.sum()
        return super().forward(batch | {"x": self.norm(batch["x"]) + 0.01 * shift})


@on_pretend_device
def test_the_search_and_the_count_of_flops_leave_no_trace(tmp_path):
    toy.Model = Restless
    train(tmp_path / "given", micro_batch_size=10, dropout=0.2)
    pretend_device.rules.name = "NVIDIA H200"
    train(tmp_path / "searched", dropout=0.2)
    log = (tmp_path / "searched/train.log").read_text()
    assert "MFU" in log
    assert "could be tried" not in log
    assert_identical(tmp_path / "searched", tmp_path / "given")


@on_pretend_device
def test_a_model_that_cannot_be_tried_still_trains(tmp_path):
    forward = toy.Model.forward
    pretend_device.rules.name = "NVIDIA H200"
    with mock.patch.object(toy.Model, "forward", lambda model, batch: 1 / model.step and forward(model, batch)):
        assert train(tmp_path, max_steps=1) == 10
    assert "No micro-batch size could be tried" in (tmp_path / "train.log").read_text()


@on_pretend_device
def test_a_size_that_raises_another_error_is_halved_too(tmp_path):
    forward = toy.Model.forward

    def limited(model, batch):
        if len(batch["x"]) > 4:
            raise RuntimeError("CUDA error: invalid configuration argument")
        return forward(model, batch)

    toy.Model.forward = limited
    assert train(tmp_path, max_steps=1) == 3


class Heavy(Hungry):
    """Its weights take 4 MB, and so do their gradients."""

    def __init__(self, args):
        super().__init__(args)
        self.table = nn.Embedding(MB, 1)

    def forward(self, batch):
        outputs = super().forward(batch)
        looked_up = self.table(batch["mask"].long())[..., 0] * batch["mask"]
        return outputs | {"loss": outputs["loss"] + looked_up.sum() / batch["mask"].sum()}


@on_pretend_device
def test_the_search_leaves_room_for_the_optimizer_that_is_used(tmp_path):
    """Of 22.8 MB, 21.4 are within the margin. Weights and gradients take 4 each, and AdamW's state takes 8."""
    toy.Model, sizes = Heavy, {}
    for name in ("sgd", "adamw"):
        with mock.patch.object(Optimizers, "step"):  # whose own temporaries are not those of a fused one
            sizes[name] = train(tmp_path / name, 22.8, optimizer=name, micro_batch_size="auto", max_steps=1)
        gc.collect()
    assert sizes == {"sgd": 10, "adamw": 5}


@pytest.mark.parametrize("name", ["adamw", "sgd", "muon", "adamw_8bit"])
def test_the_state_that_is_reserved_is_what_the_first_step_allocates(name):
    model = nn.Sequential(nn.Embedding(100, 128), nn.Linear(128, 512), nn.Linear(512, 128), nn.Linear(128, 64))
    optimizer = toy.build_optimizer(toy.Options(optimizer=name), model)
    reserved = Optimizers(optimizer).state_bytes()
    model(torch.arange(4)).sum().backward()
    optimizer.step()
    tensors = {each for state in optimizer.state.values() for each in state.values() if torch.is_tensor(each)}
    assert reserved == pytest.approx(sum(each.nbytes for each in tensors), rel=0.04)
    assert Optimizers(optimizer).state_bytes() == 0


class Queue(torch.utils.data.IterableDataset):
    def __init__(self):
        self.examples = iter(toy.Data(23, 0))

    def __iter__(self):
        return self.examples


@on_pretend_device
def test_data_that_can_be_read_only_once_loses_nothing_to_a_trial(tmp_path):
    pretend_device.rules.name = "NVIDIA H200"
    args = toy.Options(checkpoint_dir=str(tmp_path), max_epoch=None, max_steps=2)
    accelerator, logger = toy.start_run(args)
    model, loaders = toy.Model(args), {"train": toy.make_loader(Queue())}
    toy.do_train(args, model, accelerator, toy.build_optimizer(args, model), loaders, {}, logger)
    assert "20 examples in" in (tmp_path / "train.log").read_text()


def test_an_evaluation_that_no_search_has_preceded_takes_few_examples_at_once_under_auto(tmp_path):
    args = toy.Options(checkpoint_dir=str(tmp_path), batch_size=256, micro_batch_size="auto")
    accelerator, logger = toy.start_run(args)
    model, sizes = toy.Model(args), []
    model.is_verified = True
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0]["x"])))
    do_eval(args, model, accelerator, toy.make_loader(toy.Data(20, 0)), logger)
    assert sizes == [8, 8, 4]


def test_a_cpu_tries_nothing_unasked(tmp_path):
    assert len(toy.train(tmp_path, max_steps=1)[1].reads) == 10


@dataclass
class Meter:
    """A device that holds 100 bytes and a megabyte for each example. The second process's has room for three."""

    peak: int = 100

    def mem_get_info(self, device):
        return (3 if toy.rank() else 9) * MB + 50_000, 0

    def memory_reserved(self, device):
        return 100

    def max_memory_allocated(self, device):
        return self.peak

    def reset_peak_memory_stats(self, device):
        self.peak = 100


def train_in_little_memory(folder, survives_failure):
    meter, forward = Meter(), toy.Model.forward

    def measured(model, batch):
        meter.peak = max(meter.peak, 100 + len(batch["x"]) * MB)
        if len(batch["x"]) * MB > meter.mem_get_info(None)[0]:
            raise torch.OutOfMemoryError if survives_failure else SystemExit("FSDP would not survive this")
        return forward(model, batch)

    toy.Model.forward, micro_batch_search.memory_meter = measured, lambda device: meter
    toy.train(folder, micro_batch_size="auto")


@pytest.mark.parametrize(
    "env", [{}, *(pytest.param(each, marks=pytest.mark.slow) for each in (FSDP, ZERO))], ids=["ddp", "fsdp", "zero"]
)
def test_processes_take_the_size_that_fits_the_smallest_device(env, tmp_path):
    output = Job(train_in_little_memory, tmp_path / "two", env is not FSDP, processes=2, env=env).finish()
    assert "micro-batches of 3 " in output
    toy.train(tmp_path / "one")
    assert_same_steps(tmp_path / "two", tmp_path / "one", 1e-4)


def message(capsys, text, options, flags=""):
    def fail(args):
        raise RuntimeError(text)

    with pytest.raises(SystemExit, match="2"):
        run_script(fail, options, flags.split())
    return capsys.readouterr().err


@pytest.mark.parametrize(
    "text",
    [
        "CUDA error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "MPS backend out of memory (MPS allocated: 9.06 GB). Tried to allocate 1.00 GB on private pool.",
    ],
)
def test_a_full_gpu_names_the_flags_that_are_not_in_use_yet(text, capsys):
    plain = message(capsys, text, VlmOptions, "--micro_batch_size 8 --mixed_precision no")
    assert plain.startswith("error: Out of memory on the GPU")
    assert all(each in plain for each in ("--micro_batch_size 4", "--gradient_checkpointing", "bf16", "--lora_rank 16"))
    assert not any(each in plain for each in ("--num_workers", "fsdp2.yaml"))
    flags = "--micro_batch_size 1 --gradient_checkpointing --lora_rank 4"
    lean = message(capsys, text, VlmOptions, flags)
    assert not any(each in lean for each in ("--micro_batch_size", "--gradient_checkpointing", "bf16", "rank 16"))


def test_a_command_that_fills_the_gpu_names_its_batch_size_and_the_cpu(capsys):
    from samestep.infer.caption import Options

    said = message(capsys, "CUDA out of memory. Tried to allocate 2.00 GiB.", Options, "run a.jpg")
    assert all(each in said for each in ("2.00 GiB", "--batch_size", "--device cpu"))
    assert "--micro_batch_size" not in said


def fill_all_but_the_first(folder):
    def main(args):
        if toy.rank():
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    os.environ["TORCHELASTIC_ERROR_FILE"] = f"{folder}/{toy.rank()}/error.json"  # as torchrun sets it
    with mock.patch("time.sleep"):
        run_script(main, toy.Options, [])


def test_several_processes_that_run_out_of_memory_give_one_message(tmp_path):
    job = Job(fill_all_but_the_first, tmp_path, processes=3)
    assert job.wait() == [0, 2, 2]
    assert re.fullmatch(r"error: Out of memory on the GPU in process [12] of 3: .+fsdp2\.yaml.+\n", job.output)
