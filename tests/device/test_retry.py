"""A step that runs out of memory after the search."""

from importlib import import_module

import pytest
import torch

from samestep.engine import engine
from tests.device.checks import Case, difference
from tests.device.child import on_pretend_device
from tests.device.test_memory import Restless
from tests.engine import toy
from tests.support.commands import mostly_slow
from tests.support.processes import FSDP, Job
from tests.support.runs import assert_identical, assert_same_steps

RETRIED = "is taken again in micro-batches of"


def cramp(monkeypatch, kind=toy.Model, most=2, in_backward=False, rank=0):
    """In its second step, one rank has room for `most` examples. The failure comes after some gradients were made."""

    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    class Cramped(kind):
        stays_sharded = True

        def forward(self, batch):
            outputs = super().forward(batch)
            if self.training and self.step == 2 and toy.rank() == rank and len(batch["x"]) > most:
                if not in_backward:
                    fail()
                outputs["loss"].backward(retain_graph=True) if rank == 0 else None
                outputs["loss"].register_hook(fail)
            return outputs

    monkeypatch.setattr(toy, "Model", Cramped)


@pytest.mark.parametrize(("in_backward", "workers"), [pytest.param(False, 1, marks=pytest.mark.slow), (True, 0)])
def test_the_step_is_halved_until_it_fits_and_stays_the_same(tmp_path, monkeypatch, capsys, in_backward, workers):
    options = {"dropout": 0.2, "noise": 0.1, "num_workers": workers}
    toy.train(tmp_path / "roomy", **options)
    cramp(monkeypatch, in_backward=in_backward)
    toy.train(tmp_path / "cramped", **options)
    assert f"{RETRIED} 2." in capsys.readouterr().out
    assert_same_steps(tmp_path / "cramped", tmp_path / "roomy", 1e-5)
    toy.train(tmp_path / "resumed", max_steps=9, save_every=1, keep_checkpoints=0, **options)
    toy.train(tmp_path / "resumed", start_epoch=1, **options)
    assert_identical(tmp_path / "resumed", tmp_path / "cramped")


@pytest.mark.parametrize(
    ("kind", "most", "options"),
    [(Restless, 5, {}), (toy.Model, 0, {}), (toy.Model, 5, {"bitwise": True}), (toy.Model, 5, {"deterministic": True})],
    ids=["the model changes itself", "nothing fits", "bitwise", "deterministic"],
)
def test_where_that_is_not_safe_or_cannot_help_the_error_stands(tmp_path, monkeypatch, kind, most, options):
    cramp(monkeypatch, kind, most)
    with pytest.raises(torch.OutOfMemoryError):
        toy.train(tmp_path, **options)


def train_cramped(folder, in_backward, size):
    cramp(pytest.MonkeyPatch(), in_backward=in_backward, rank=1)
    toy.train(folder, dropout=0.2, micro_batch_size=size)


@pytest.mark.parametrize(("in_backward", "size"), [(False, 5), (True, 3)])
def test_one_rank_of_ddp_begins_again_while_the_other_waits(tmp_path, in_backward, size):
    Job(train_cramped, tmp_path / "two", in_backward, size, processes=2).finish()
    toy.train(tmp_path / "one", dropout=0.2)
    assert_same_steps(tmp_path / "two", tmp_path / "one", 1e-5)


@pytest.mark.parametrize(("in_backward", "env"), [(True, {}), (False, FSDP)], ids=["all-reduce", "fsdp"])
def test_a_rank_that_is_inside_a_collective_does_not_begin_again(tmp_path, in_backward, env):
    job = Job(train_cramped, tmp_path, in_backward, 5, processes=2, env=env)
    assert job.wait()[1] == 1
    assert "OutOfMemoryError" in job.output


@pytest.mark.parametrize("task", mostly_slow(["contrastive", "vlm", "mesh"], "contrastive"))
@on_pretend_device
def test_each_kind_of_model_can_begin_again(task, tmp_path):
    case = Case(task, tmp_path, [*import_module(f"tests.cases.{task}").flags(tmp_path), "--dropout", 0.1])
    case.flags += ["--max_steps", 2, *(["--val_answers", 0] if task == "vlm" else [])]
    expected, accumulate = case.on_cpu, engine.accumulate_gradients

    def cramped(run, loaded, *more):
        totals = accumulate(run, loaded, *more)
        if max(map(len, loaded.numbers)) > 4:
            raise torch.OutOfMemoryError
        return totals

    engine.accumulate_gradients = cramped
    difference(case.train("cramped"), expected, 1e-3)
    assert RETRIED in case.output
