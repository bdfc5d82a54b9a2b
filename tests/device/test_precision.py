"""Which precision a run gets unasked, and what TF32 may touch."""

import os
import re
from unittest import mock

import pytest
import torch
import yaml

from samestep.engine.checkpoints import run_folder
from samestep.engine.devices import allow_tf32
from samestep.engine.distributed import launch
from samestep.engine.optim.muon import orthogonalize
from samestep.tasks.common.dual_encoder import loss
from samestep.tasks.common.dual_encoder.model import DualEncoder
from tests.device.child import on_pretend_device, reset_accelerate
from tests.engine import toy
from tests.support import pretend_device
from tests.support.paths import ROOT

DEVICE = pretend_device.NAME


def precision_of(folder, **options):
    toy.train(folder, **{"max_steps": 1} | options)
    reset_accelerate()
    return re.findall(r"mixed precision: (\w+)", (folder / "train.log").read_text())[-1]


@on_pretend_device
def test_a_gpu_gets_bf16_where_it_has_it_and_a_run_keeps_the_precision_that_it_began_with(tmp_path):
    assert precision_of(tmp_path / "new") == "bf16"
    assert precision_of(tmp_path / "new", max_steps=2) == "bf16"
    with mock.patch.dict(os.environ, ACCELERATE_USE_CPU="true"):
        assert precision_of(tmp_path / "cpu") == "no"
    assert precision_of(tmp_path / "cpu", max_steps=2) == "no"
    assert precision_of(tmp_path / "cpu", start_epoch=0) == "bf16"
    pretend_device.rules.ampere = False
    assert precision_of(tmp_path / "older") == "no"


@pytest.mark.parametrize("source", ["format-1", "format-2"])
def test_a_stored_run_that_names_no_precision_was_in_fp32(source):
    assert run_folder.stored_precision(str(ROOT / "tests/released" / source / "mesh/run")) == "no"


@on_pretend_device
def test_the_launchers_no_counts_only_where_the_user_has_said_it(tmp_path):
    (tmp_path / "own config.yaml").write_text('mixed_precision: "no"')
    launches = {
        "bf16": [[], *(["--config_file", str(each)] for each in ROOT.glob("accelerate_configs/*.yaml"))],
        "no": [["--mixed_precision=no"], ["--config_file", str(tmp_path / "own config.yaml")]],
    }
    launch.default_config_file = tmp_path / "none.yaml"
    os.environ["ACCELERATE_MIXED_PRECISION"] = "no"  # as the launcher sets it in each of these cases
    for expected, all_flags in launches.items():
        for number, flags in enumerate(all_flags):
            with mock.patch.object(launch, "launcher_command", return_value=["accelerate", "launch", *flags, "x.py"]):
                assert precision_of(tmp_path / f"{expected}{number}") == expected, flags


def test_no_recipe_fixes_its_micro_batch_size():
    sizes = {yaml.safe_load(each.read_bytes()).get("micro_batch_size") for each in ROOT.glob("recipes/*.yaml")}
    assert sizes <= {None, "auto"}


@pytest.mark.parametrize("most_for_the_plain_loss", [0, 2048])
@on_pretend_device
def test_tf32_puts_no_floor_under_the_loss_of_a_nearly_perfect_batch(most_for_the_plain_loss):
    pretend_device.rules.tf32, loss._PLAIN_ON_A_GPU = True, most_for_the_plain_loss
    allow_tf32(True)
    vectors = torch.nn.functional.normalize(torch.randn(16, 64, generator=torch.Generator().manual_seed(0)))
    rows = {"images": vectors, "texts": vectors, "scale": torch.tensor([100.0])}
    rows |= dict.fromkeys(("image_ids", "text_ids"), torch.arange(16))
    rows = {name: each.to(DEVICE) for name, each in rows.items()}
    found = DualEncoder(*[torch.nn.Identity()] * 4).losses(rows | {"images": rows["images"].requires_grad_()})["loss"]
    found.backward()
    assert abs(found.item()) < 3e-5
    assert rows["images"].grad.abs().max().item() < 1e-4


@on_pretend_device
def test_muon_uses_tf32_unless_the_run_forbids_it():
    pretend_device.rules.tf32 = True
    matrix = torch.randn(24, 40, generator=torch.Generator().manual_seed(0))
    errors = {}
    for allowed in (True, False):
        allow_tf32(allowed)
        errors[allowed] = (orthogonalize(matrix.to(DEVICE)).cpu() - orthogonalize(matrix.double())).abs().max()
    assert errors[False] < 1e-5 < errors[True] < 5e-3
