"""--ema_decay, against a plain loop over the weights that each step left."""

import shutil
from argparse import Namespace

import pytest
import torch
from accelerate import Accelerator
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, default_collate

from samestep.engine import do_test, do_train, make_loader, start_run
from samestep.utils import Logger
from tests.engine import toy
from tests.engine.test_launches import FSDP, ZERO
from tests.support.runs import assert_identical, assert_same_steps, logged, tensors

DECAY = 0.6  # the warmup reaches it at the fourth step
OPTIONS = {"ema_decay": DECAY, "save_every": 1, "keep_checkpoints": 0, "fault": "nan_loss", "fault_steps": (5,)}


def averaged(history):
    average = history[0]
    for t, weights in enumerate(history):
        decay = min(DECAY, 1 - (1 + t) ** (-2 / 3))
        average = {name: decay * average[name].double() + (1 - decay) * weights[name].double() for name in weights}
    return average


def raw(folder, step):
    return load_file(folder / f"checkpoints/step-{step:08d}/model.safetensors")


def assert_holds(model, expected):
    saved = load_file(model / "model.safetensors")
    torch.testing.assert_close({name: saved[name].double() for name in expected}, expected, rtol=0, atol=1e-6)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    toy.train(folder, **OPTIONS)
    return folder


def test_the_average_is_evaluated_and_exported_and_a_skipped_step_does_not_count(whole, tmp_path):
    assert_holds(whole / "model", averaged([raw(whole, step) for step in range(1, 10) if step != 5]))
    model = toy.Model(toy.Options()).eval()
    model.load_state_dict(load_file(whole / "model/model.safetensors"))
    loss = model(default_collate(list(toy.Data(7, 100))))["loss"].item()
    assert logged(whole, "val/loss")[9] == pytest.approx(loss, rel=1e-6)
    toy.train(tmp_path, **OPTIONS | {"ema_decay": 0})
    assert logged(tmp_path, "train/loss") == logged(whole, "train/loss")
    assert logged(tmp_path, "val/loss")[9] != pytest.approx(loss, rel=1e-4)


def test_a_rewound_run_and_a_restored_best_model_are_bit_identical(whole, tmp_path):
    copy = shutil.copytree(whole, tmp_path / "copy")
    toy.train(copy, start_epoch=1, **OPTIONS)
    assert_identical(copy, whole)
    shutil.rmtree(copy / "best")
    toy.train(copy, **OPTIONS)
    assert_identical(copy, whole)


def test_accelerate_opens_a_checkpoint_with_the_raw_weights_and_test_ckpt_scores_the_average(whole, tmp_path):
    checkpoint = whole / "checkpoints/step-00000006"
    args = toy.Options(checkpoint_dir=str(tmp_path), test_only=True, test_ckpt=str(checkpoint))
    accelerator, logger = start_run(args)
    model = toy.Model(args)
    results = do_test(args, model, accelerator, make_loader(toy.Data(7, 100)), logger, load=None)
    assert results["test/loss"] == logged(whole, "val/loss")[6]
    accelerator.prepare(model)
    accelerator.load_state(checkpoint, strict=False)
    assert torch.equal(model.head.weight, raw(whole, 6)["head.weight"])


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.BatchNorm1d(4), nn.Linear(4, 1).bfloat16()
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))

    def forward(self, batch):
        return {"loss": self.head(self.norm(batch["x"][:, 0]).bfloat16()).float().square().mean()}


def test_a_plain_namespace_averages_buffers_and_bf16_weights_in_float32(tmp_path):
    model, accelerator, history = Normed(), Accelerator(cpu=True), []

    def note(event):
        if event.kind == "step":
            history.append({name: each.clone() for name, each in model.state_dict().items()})

    args, loaders = Namespace(max_steps=6, ema_decay=DECAY), {"train": DataLoader(toy.Data(24, 0), batch_size=8)}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    do_train(args, model, accelerator, optimizer, loaders, {}, Logger(tmp_path, accelerator), callbacks=note)
    expected, saved = averaged(history), load_file(tmp_path / "model/model.safetensors")
    assert_holds(tmp_path / "model", {name: expected[name] for name in ("norm.running_mean", "norm.running_var")})
    kept = torch.load(tmp_path / "checkpoints/step-00000006/ema.bin")["head.weight"]
    torch.testing.assert_close(kept, expected["head.weight"].float())
    assert saved["mask"].tolist() == [0, -torch.inf]
    assert saved["norm.num_batches_tracked"] == 6
    torch.testing.assert_close(model.state_dict(), history[-1], rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("env", [{}, FSDP, ZERO], ids=["ddp", "fsdp", "zero"])
def test_the_average_moves_between_several_processes_and_one(whole, tmp_path, env):
    toy.start(tmp_path / "run", 2, env, micro_batch_size=2, **OPTIONS).finish()
    one = shutil.copytree(tmp_path / "run", tmp_path / "one")
    two = shutil.copytree(tmp_path / "run", tmp_path / "two")
    toy.start(two, 2, env, micro_batch_size=2, start_epoch=1, **OPTIONS).finish()
    assert_identical(two, tmp_path / "run")
    toy.train(one, start_epoch=2, **OPTIONS)
    assert_same_steps(one, whole, 1e-4)
    for folder in (one, two):
        torch.testing.assert_close(tensors(folder / "model"), tensors(whole / "model"), rtol=0, atol=1e-5)


@pytest.mark.slow
def test_bitwise_runs_with_muon_and_the_average_export_the_same_bytes_on_one_process_and_two(tmp_path):
    options = {"bitwise": True, "micro_batch_size": 2, "optimizer": "muon", "ema_decay": DECAY, "eval_on_start": True}
    toy.start(tmp_path / "one", **options).finish()
    toy.start(tmp_path / "two", 2, **options).finish()
    files = [
        path.relative_to(tmp_path / "one") for name in ("model", "best") for path in (tmp_path / "one" / name).iterdir()
    ]
    assert len(files) == 6
    for file in files:
        assert (tmp_path / "one" / file).read_bytes() == (tmp_path / "two" / file).read_bytes(), file
