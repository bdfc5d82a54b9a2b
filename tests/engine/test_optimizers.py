"""--optimizer, --layer_decay and --schedule, against torch's optimizers and plain arithmetic."""

import copy
import shutil
from argparse import Namespace

import pytest
import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader
from transformers import BertConfig, BertModel, OPTConfig, OPTForCausalLM

from samestep.engine import build_optimizer, do_train
from samestep.engine.optim.muon import hidden_matrices
from samestep.utils import Logger, UserError
from samestep.utils.options import TrainOptions
from tests.engine import toy
from tests.engine.test_launches import FSDP, ZERO
from tests.support import pretend_device
from tests.support.processes import Job
from tests.support.runs import assert_identical, assert_same_steps, logged, tensors

SIZES = {"vocab_size": 9, "hidden_size": 4, "num_hidden_layers": 2, "num_attention_heads": 1}


def step_all(*pairs):
    """Three steps of each (model, optimizer), with equal gradients."""
    for step in range(3):
        for model, optimizer in pairs:
            random = torch.Generator().manual_seed(step)
            for each in model.parameters():
                each.grad = torch.randn(each.shape, generator=random).to(each.dtype)
            optimizer.step()


def test_muon_is_the_iteration_on_singular_values_and_adamw_for_the_rest():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Conv2d(3, 4, 2), nn.Linear(4, 9), nn.Linear(9, 2))
    model.to(memory_format=torch.channels_last)
    plain = copy.deepcopy(model).double()
    matrices = {plain[1].weight: 0, plain[2].weight: 0}
    groups = [{"params": [p], "weight_decay": 0.05 * (p.ndim > 1)} for p in plain.parameters() if p not in matrices]
    adamw = torch.optim.AdamW(groups, lr=0.1, betas=(0.9, 0.98), eps=1e-6)

    def step():
        adamw.step()
        for p in matrices:
            matrices[p] = 0.95 * matrices[p] + p.grad
            u, s, v = torch.linalg.svd((p.grad + 0.95 * matrices[p]).flatten(1), full_matrices=False)
            s = s / s.norm()
            for _ in range(5):
                s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
            update = (u * s) @ v
            p.data = p.data * (1 - 0.1 * 0.05) - 0.1 * 0.2 * max(update.shape) ** 0.5 * update.view(p.shape)

    muon = build_optimizer(TrainOptions(optimizer="muon", base_lr=0.1), model)
    step_all((model, muon), (plain, Namespace(step=step)))
    torch.testing.assert_close(model.double().state_dict(), plain.state_dict(), rtol=0, atol=5e-6)


@pytest.mark.parametrize("name", ["sgd", "adamw_8bit"])
def test_sgd_and_8_bit_adamw_are_those_of_their_libraries(name):
    from bitsandbytes.optim import AdamW8bit

    model = nn.Linear(64, 64, bias=False)
    plain = copy.deepcopy(model)
    reference = torch.optim.SGD(plain.parameters(), 0.1, momentum=0.9, weight_decay=0.05)
    if name == "adamw_8bit":
        reference = AdamW8bit(plain.parameters(), 0.1, (0.9, 0.98), 1e-6, 0.05)
    step_all((model, build_optimizer(TrainOptions(optimizer=name, base_lr=0.1), model)), (plain, reference))
    assert torch.equal(model.weight, plain.weight)


class Wide(toy.Model):
    """Large enough to be quantized, and channels-last."""

    def __init__(self, args):
        super().__init__(args)
        self.table, self.conv = nn.Embedding(1024, 4), nn.Conv2d(4, 256, 2).to(memory_format=torch.channels_last)

    def forward(self, batch):
        extra = self.conv(batch["x"].mT.unflatten(2, (2, 3)) + self.table.weight.mean()).square().mean()
        return {"loss": super().forward(batch)["loss"] + extra}


@pytest.mark.parametrize("name", ["sgd", "muon", "adamw_8bit"])
def test_each_optimizer_resumes_bit_identically(tmp_path, monkeypatch, name):
    monkeypatch.setattr(toy, "Model", Wide)
    toy.train(tmp_path / "whole", optimizer=name, layer_decay=0.5)
    toy.train(shutil.copytree(tmp_path / "whole", tmp_path / "again"), optimizer=name, layer_decay=0.5, start_epoch=1)
    assert_identical(tmp_path / "again", tmp_path / "whole")


def test_8_bit_adamw_keeps_the_state_of_embeddings_in_32_bits():
    model = Wide(toy.Options())
    optimizer = build_optimizer(TrainOptions(optimizer="adamw_8bit"), model)
    step_all((model, optimizer))
    kinds = [optimizer.state[each.weight]["state1"].dtype for each in (model.table, model.conv)]
    assert kinds == [torch.float32, torch.uint8]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "env"), [("muon", FSDP), ("muon", {}), ("adamw_8bit", {}), ("sgd", FSDP), ("sgd", ZERO)]
)
def test_two_processes_take_the_steps_of_one_and_resume_bit_identically(tmp_path, name, env):
    options = {"optimizer": name, "layer_decay": 0.5, "schedule": "linear", "eval_on_start": True}
    toy.train(tmp_path / "one", **options)
    toy.start(tmp_path / "two", 2, env, micro_batch_size=2, **options).finish()
    assert_same_steps(tmp_path / "two", tmp_path / "one", 1e-4)
    torch.testing.assert_close(tensors(tmp_path / "two/model"), tensors(tmp_path / "one/model"), rtol=0, atol=1e-5)
    again = shutil.copytree(tmp_path / "two", tmp_path / "again")
    toy.start(again, 2, env, micro_batch_size=2, start_epoch=1, **options).finish()
    assert_identical(again, tmp_path / "two")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "env"), [("adamw_8bit", FSDP), ("muon", ZERO)])
def test_what_cannot_be_sharded_is_refused_by_name(tmp_path, name, env):
    job = toy.start(tmp_path, 2, env, optimizer=name)
    assert job.wait() == [2, 2]
    assert f"--optimizer {name}" in job.output


def test_layer_decay_counts_each_towers_blocks_and_muon_leaves_its_embeddings_and_heads():
    towers = {"a": BertModel(BertConfig(**SIZES, intermediate_size=4)), "b": OPTForCausalLM(OPTConfig(**SIZES))}
    model = nn.ModuleDict({"bridge": nn.Linear(4, 4), **towers, "head": nn.Linear(4, 2)})
    optimizer = build_optimizer(TrainOptions(layer_decay=0.5), model, {"b.": 0.1})
    scales = {each: group["lr_scale"] for group in optimizer.param_groups for each in group["params"]}
    expected = {
        "a.embeddings.word_embeddings": (0.125, False),
        "a.encoder.layer.0.output.dense": (0.25, True),
        "a.encoder.layer.1.output.dense": (0.5, True),
        "a.pooler.dense": (1, True),
        "b.lm_head": (0.0125, False),
        "b.model.decoder.layers.1.fc2": (0.05, True),
        "b.model.decoder.final_layer_norm": (0.1, False),
        "bridge": (1, True),
        "head": (1, False),
    }
    weights = {name: model.get_submodule(name).weight for name in expected}
    assert {name: (scales[each], each in hidden_matrices(model)) for name, each in weights.items()} == expected
    with pytest.raises(UserError, match="--layer_decay finds no layers"):
        build_optimizer(TrainOptions(layer_decay=0.5), nn.Linear(2, 2))


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("linear", [0, 2, 4, 3, 2, 1, 0]), ("constant", [0, 2, 4, 4, 4, 4, 4]), ("wsd", [0, 2, 4, 4, 4, 2, 0])],
)
def test_a_plain_namespace_gets_each_schedule(tmp_path, schedule, expected):
    rates = {"warm_lr": 0, "final_lr": 0, "warm_lr_iters": 2, "decay_fraction": 0.3}
    args = Namespace(max_steps=7, log_every=1, schedule=schedule, **rates)
    model, accelerator = toy.Model(toy.Options()), Accelerator(cpu=True)
    optimizer, loaders = torch.optim.SGD(model.parameters(), 0.04), {"train": DataLoader(toy.Data(9, 0), batch_size=3)}
    do_train(args, model, accelerator, optimizer, loaders, {}, Logger(tmp_path, accelerator))
    assert list(logged(tmp_path, "train/lr").values()) == pytest.approx([each / 100 for each in expected])


def test_an_extended_wsd_run_equals_one_that_was_long_from_the_start(tmp_path, capsys):
    options = {"schedule": "wsd", "decay_fraction": 0.5, "warm_lr_iters": None, "keep_checkpoints": 1, "save_every": 1}
    toy.train(tmp_path / "extended", max_epoch=5, ema_decay=0.9, **options)
    assert "constant until step 7" in capsys.readouterr().out
    toy.train(tmp_path / "extended", max_epoch=14, ema_decay=0.9, **options)
    assert "goes back to step 7" in capsys.readouterr().out
    toy.train(tmp_path / "long", max_epoch=14, ema_decay=0.9, **options)
    assert_identical(tmp_path / "extended", tmp_path / "long")
    assert (tmp_path / "extended/set_aside/1/model").is_dir()


def train_on_the_pretend_device(folder, name):
    pretend_device.install()
    options = {"optimizer": name, "ema_decay": 0.9, "eval_on_start": True, "mixed_precision": "no"}
    toy.train(folder, **options)
    toy.train(folder, start_epoch=1, **options)
    print("waits:", *{wait.split()[-1].partition(":")[0] for wait in pretend_device.waits}, flush=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["muon", "sgd"])
def test_on_a_device_the_steps_and_the_average_are_those_of_the_cpu(tmp_path, name):
    output = Job(train_on_the_pretend_device, tmp_path / "device", name).finish()
    assert "1 pretend process" in output
    assert "muon.py" not in output
    toy.train(tmp_path / "cpu", optimizer=name, ema_decay=0.9, eval_on_start=True)
    assert_same_steps(tmp_path / "device", tmp_path / "cpu", 1e-4)
