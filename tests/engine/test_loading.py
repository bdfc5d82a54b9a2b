"""Loader workers: how many there are, how a step leaves them, and what happens when the data cannot be read."""

import os
import resource
import time
from collections import namedtuple

import pytest
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

from samestep.engine import build_optimizer, do_eval, do_train, internals, make_loader, start_run
from samestep.engine.data import transfer, workers
from samestep.engine.data.loading import load_steps
from samestep.engine.data.order import LoaderSpec, Position
from samestep.engine.data.transfer import Packed
from samestep.utils import Logger, cores
from samestep.utils.options import TrainOptions
from samestep.utils.script import run_script
from tests.device.child import on_pretend_device, reset_accelerate
from tests.engine import toy
from tests.support.processes import Job
from tests.support.runs import assert_identical, logged

Point = namedtuple("Point", "x y")


def loaded_steps(loader, batch_size, micro_batch_size, num_workers):
    source = LoaderSpec(loader)
    steps = source.steps(0, batch_size, Position(), training=False)
    return load_steps(source, steps, Accelerator(cpu=True), 0, micro_batch_size, num_workers)


def load_with_few_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    values = torch.arange(4096 * 8).view(4096, 8)
    steps = loaded_steps(make_loader(TensorDataset(*[values] * 8)), 1024, 16, 2)
    kept = [batch for loaded in steps for batch in loaded.batches]  # as an evaluation may keep them
    assert len(kept) == 256
    assert all(torch.equal(torch.cat(column), values) for column in zip(*kept, strict=True))


def test_a_step_of_hundreds_of_tensors_passes_a_low_limit_on_open_files():
    assert Job(load_with_few_descriptors).wait(60) == [0]


@pytest.mark.parametrize("shared_memory_is_full", [False, True])
def test_a_step_arrives_with_its_types_values_and_strides(monkeypatch, shared_memory_is_full):
    def refuse(size):
        raise RuntimeError("unable to allocate shared memory(shm) for file </torch_1>: No space left on device (28)")

    if shared_memory_is_full:
        monkeypatch.setattr(internals, "shared_bytes", refuse)
    grid = torch.randn(200, 300)
    tensors = [grid > 0, grid[0, :3].bfloat16(), grid.T, grid[5:9, ::7], grid[3, 4], grid[:0], grid[0].expand(2, -1)]
    tensors += [torch.arange(3), torch.ones(2, dtype=torch.complex128), torch.ones(0, 3, dtype=torch.uint8)]
    packed = Packed.of({"point": Point(tensors, "words"), "parameter": torch.nn.Parameter(grid)})
    assert isinstance(packed.buffer, bytearray) == shared_memory_is_full
    arrived = packed.unpack()
    assert arrived["point"].y == "words" and arrived["parameter"].requires_grad
    for sent, got in zip(tensors, arrived["point"].x, strict=True):
        assert torch.equal(sent, got) and (sent.dtype, sent.stride()) == (got.dtype, got.stride())


@pytest.mark.parametrize(
    ("machine", "ranks", "device", "expected"),
    [
        (96, 8, "cuda", 11),
        (224, 8, "cuda", 16),
        (2, 1, "mps", 1),
        (4, 8, "cuda", 0),
        (2, 1, "cpu", 0),
        (32, 1, "cpu", 4),
    ],
)
def test_the_default_number_of_workers_follows_the_cores_and_the_device(monkeypatch, machine, ranks, device, expected):
    monkeypatch.setattr(cores, "usable_cores", lambda: machine)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert cores.choose_workers(None, device) == expected
    assert cores.choose_workers(0, device) == 0


def test_only_the_cores_that_the_process_may_use_count(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    assert cores.usable_cores() == 1


class Readers(torch.nn.Module):
    def evaluate(self, evaluation):
        seen = [(batch["reader"], torch.rand(())) for batch in evaluation]
        return {"workers": len({reader for reader, _ in seen} - {os.getpid()}), "drawn": sum(each for _, each in seen)}


def test_workers_start_by_default_unless_refused_or_unusable_and_change_no_result(monkeypatch, tmp_path):
    monkeypatch.setattr(cores, "usable_cores", lambda: 16)
    accelerator = Accelerator(cpu=True)

    def run(args, extra=None, **loader):
        data = DataLoader(range(12), batch_size=2, collate_fn=lambda _: {"reader": os.getpid(), "": extra}, **loader)
        return do_eval(args, Readers(), accelerator, data, Logger(tmp_path, accelerator))

    found = [
        run(TrainOptions(batch_size=2)),
        run(TrainOptions(batch_size=2, num_workers=0)),
        run(TrainOptions(batch_size=2), extra=lambda: "cannot be pickled"),
        run(TrainOptions(batch_size=2), extra=torch.zeros(1, device="meta")),
        run(TrainOptions(batch_size=2), num_workers=1),
        run({}),
    ]
    assert [each["workers"] for each in found] == [2, 0, 0, 0, 1, 0]
    assert len({each["drawn"] for each in found}) == 1


@pytest.mark.parametrize(("machine", "loads_slowly", "expected"), [(2, True, 2), (2, False, 0), (1, True, 0)])
def test_data_that_loads_slowly_gets_workers_on_a_small_cpu(monkeypatch, tmp_path, machine, loads_slowly, expected):
    monkeypatch.setattr(cores, "usable_cores", lambda: machine)
    accelerator, numbers = Accelerator(cpu=True), type("Numbers", (list,), {"loads_slowly": loads_slowly})(range(12))
    data = DataLoader(numbers, batch_size=2, collate_fn=lambda _: {"reader": os.getpid()})
    found = do_eval(TrainOptions(batch_size=2), Readers(), accelerator, data, Logger(tmp_path, accelerator))
    assert found["workers"] == expected


def test_the_next_step_is_on_its_way_to_the_device_before_this_one_runs(monkeypatch):
    events = []
    monkeypatch.setattr(transfer, "to_device", lambda batches, _: events.append(f"copy {batches[0][0]}") or batches)
    for loaded in loaded_steps(make_loader(range(3)), 1, 1, 0):
        events.append(f"run {loaded.on_device[0][0]}")
    assert events == ["copy 0", "copy 1", "run 0", "copy 2", "run 1", "run 2"]


@pytest.mark.parametrize("slow", ["data", "model"])
def test_a_run_that_mostly_waits_for_data_says_what_to_change(monkeypatch, tmp_path, capsys, slow):
    owner, name = (toy.Data, "__getitem__") if slow == "data" else (toy.Model, "forward")
    own = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: time.sleep(0.01) or own(*args))
    monkeypatch.setattr(cores, "usable_cores", lambda: 6)
    monkeypatch.setattr(workers, "_FEWEST_SECONDS", 0.0)
    toy.train(tmp_path, max_steps=8)
    assert capsys.readouterr().out.count("waiting for data. Try --num_workers 5") == (slow == "data")


class Unreachable(toy.Data):
    """From its `lost_after`-th read on, in the last rank's worker."""

    def __getitem__(self, index):
        in_worker = torch.utils.data.get_worker_info() is not None
        if in_worker and toy.rank() == 1 and len(self.reads) >= int(os.environ.get("LOST_AFTER", 10**9)):
            raise ConnectionResetError("the server has gone")
        return super().__getitem__(index)


def train_on_unreachable_data(args):
    accelerator, logger = start_run(args)
    model = toy.Model(args)
    loaders = {"train": make_loader(Unreachable(80, 0)), "test": [make_loader(toy.Data(7, 100))]}
    do_train(args, model, accelerator, build_optimizer(args, model), loaders, {}, logger)


def test_an_error_of_one_ranks_data_saves_the_last_step_on_all_and_the_run_goes_on(tmp_path):
    def start(name, **env):
        flags = toy.flags(tmp_path / name, max_epoch=1, num_workers=1)
        return Job(run_script, train_on_unreachable_data, toy.Options, flags, processes=2, env=env)

    stopped = start("run", LOST_AFTER="17", SAMESTEP_RETRY_SECONDS="0.1")  # 5 examples a step
    assert stopped.wait(90) == [1, 1]
    assert "Stopped at step 3 and saved" in stopped.output and "the server has gone" in stopped.output
    assert "Traceback" not in stopped.output
    assert (tmp_path / "run/skipped.csv").read_text().split() == ["file,row,reason"]
    assert list(logged(tmp_path / "run", "train/loss")) == [1, 2, 3]
    assert "Resuming from" in start("run").finish()
    start("whole").finish()
    assert_identical(tmp_path / "run", tmp_path / "whole")


@on_pretend_device
def test_an_accelerator_gets_workers_by_default_and_takes_the_same_steps(tmp_path):
    cores.usable_cores = lambda: 3
    _, data = toy.train(tmp_path / "default", num_workers=None, noise=1, dropout=0.1)
    reset_accelerate()
    _, all_here = toy.train(tmp_path / "none", noise=1, dropout=0.1)
    assert len(all_here.reads) - len(data.reads) == 3 * 23 - 10  # workers read all but the first step
    assert_identical(tmp_path / "default", tmp_path / "none")


def test_a_tensor_dataset_gives_the_batches_that_reading_it_one_by_one_gives():
    class OneByOne(TensorDataset):
        pass

    tensors = torch.randn(11, 3, 4, 4).contiguous(memory_format=torch.channels_last), torch.arange(11)
    at_once, expected = (list(loaded_steps(DataLoader(kind(*tensors)), 7, 3, 0)) for kind in (TensorDataset, OneByOne))
    assert [len(each.batches) for each in at_once] == [3, 2]
    for found, wanted in zip(at_once, expected, strict=True):
        torch.testing.assert_close(found.batches, wanted.batches, rtol=0, atol=0, check_stride=True)
        assert (found.keys, found.numbers, found.examples) == (wanted.keys, wanted.numbers, wanted.examples)
