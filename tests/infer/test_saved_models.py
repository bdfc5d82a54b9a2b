"""One way to find and open a model, for every task and for a user's own."""

import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import samestep
from samestep.engine import build_optimizer, do_test, do_train, start_run, starting_model
from samestep.tasks.vlm.saving import open_model
from samestep.utils.errors import UserError
from samestep.utils.options import TrainOptions
from samestep.utils.saved import read_model_config, write_model_config
from tests.cases.contrastive import write_towers
from tests.cases.vlm_models import save_paligemma
from tests.support.commands import RELEASED, enter_copy, refusal
from tests.tasks.contrastive.test_towers import save_whole

COMMANDS = json.loads((RELEASED.parent / "printed.json").read_text())


class Line(nn.Linear):
    def forward(self, batch):
        return {"loss": nn.functional.mse_loss(super().forward(batch[0]), batch[1])}


class LineWithCard(Line):
    def export(self, folder):
        save_file(self.state_dict(), folder / "line.safetensors")
        write_model_config(folder, "line", inputs=self.in_features)


def load_line(folder):
    model = Line(3, 1)
    model.load_state_dict(load_file(folder / "model.safetensors"))
    return model


def load_line_with_card(folder):
    model = LineWithCard(read_model_config(folder, "line")["inputs"], 1)
    model.load_state_dict(load_file(folder / "line.safetensors"))
    return model


@dataclass
class Options(TrainOptions):
    train_data: tuple[str, ...] = ("made up",)
    batch_size: int = 8
    max_steps: int = 4


def script(kind, load, **options):
    args = Options(**options)
    accelerator, logger = start_run(args)
    inputs = torch.linspace(-1, 1, 48).view(16, 3)
    loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=8)
    source = starting_model(args)
    model = load(source) if source else kind(3, 1)
    if not args.test_only:
        do_train(
            args, model, accelerator, build_optimizer(args, model), {"train": loader, "test": [loader]}, {}, logger
        )
    return do_test(args, model, accelerator, loader, logger, load=load)["test/loss"]


@pytest.mark.parametrize(
    ("kind", "load", "message"),
    [(LineWithCard, load_line_with_card, "the task 'line'.*load=your_function"), (Line, load_line, "a state dict")],
    ids=["card", "state dict"],
)
def test_a_users_own_model_is_scored_trained_further_and_loaded(kind, load, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loss = script(kind, load, checkpoint_dir="run", base_lr=0.1)
    assert script(kind, load, checkpoint_dir="run", test_only=True) == loss
    assert script(kind, load, checkpoint_dir="scored", test_only=True, test_ckpt="run") == loss
    still = {"base_lr": 0, "warm_lr": 0, "final_lr": 0}
    assert script(kind, load, checkpoint_dir="further", pretrained_weights="run", **still) == loss
    assert script(kind, load, checkpoint_dir="anew", **still) > loss
    loaded = samestep.load("run", load=load)
    assert not loaded.training and torch.equal(loaded.weight, load(Path("run/best")).weight)
    with pytest.raises(UserError, match=message):
        samestep.load("run")


@pytest.mark.parametrize("task", ["planted", "..planted", "common", "mesh.model", ["mesh"]])
def test_a_card_cannot_name_a_module_to_import(task, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    write_model_config(tmp_path, task)
    with pytest.raises(UserError, match="which this samestep does not have"):
        samestep.load(tmp_path)


def test_a_config_cannot_name_code_to_run(tmp_path, monkeypatch):
    enter_copy("mesh", tmp_path, monkeypatch)
    Path("run/best/planted.py").write_text("raise SystemExit")
    Path("run/best/config.json").write_text('{"model_type": "planted", "auto_map": {"AutoConfig": "planted.Config"}}')
    monkeypatch.setattr("builtins.input", lambda _: "y")
    with pytest.raises(UserError, match="could not be loaded"):
        samestep.load("run")


def test_an_adapter_cannot_name_a_module_to_import(tmp_path):
    base = str(save_paligemma(tmp_path / "base", 1))
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": base,
        "megatron_config": {"a": 1},
        "megatron_core": "this",
    }
    (tmp_path / "adapter_config.json").write_text(json.dumps(config | {"target_modules": ["q_proj"]}))
    with pytest.raises(UserError, match="Megatron"):
        open_model(tmp_path)
    assert "this" not in sys.modules


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_refuses_a_bad_device_or_model_in_the_same_words(command, tmp_path, monkeypatch, capsys):
    enter_copy(COMMANDS[command]["task"], tmp_path, monkeypatch)
    arguments = COMMANDS[command]["arguments"].removeprefix("run")
    for device in ("cuda:99", "gpu", "meta"):
        assert f"--device {device} cannot be used" in refusal(capsys, f"{command} run {arguments} --device {device}")
    assert "data holds no samestep model" in refusal(capsys, f"{command} data {arguments}")
    Path("run/best/samestep.json").write_text("{")
    assert "samestep.json is damaged" in refusal(capsys, f"{command} run {arguments}")
    Path("run/best/samestep.json").unlink()
    assert "best has no samestep.json" in refusal(capsys, f"{command} run {arguments}")


def test_load_takes_a_published_model_and_a_pushed_one_by_their_hub_names(tmp_path, monkeypatch):
    enter_copy("contrastive", tmp_path, monkeypatch)
    write_towers(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    published = save_whole("siglip", tmp_path, tmp_path / "siglip")
    for name, folder in (("published", published), ("pushed", "run")):
        repository = tmp_path / f"hub/models--someone--{name}"
        shutil.copytree(published if name == "published" else "run/best", repository / "snapshots" / ("0" * 40))
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text("0" * 40)
        by_name, local = samestep.load(f"someone/{name}", device="cpu"), samestep.load(folder)
        assert not by_name.training and torch.equal(by_name.encode_texts("red"), local.encode_texts("red"))
    for name, message in (("someone/absent", "Hugging Face Hub"), ("run/mistyped", "does not exist")):
        with pytest.raises(UserError, match=message):
            samestep.load(name)
