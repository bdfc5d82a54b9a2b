"""No value of an option ends in a traceback."""

import math
import re
import shutil
from dataclasses import MISSING, fields
from pathlib import Path
from typing import get_type_hints

import numpy as np
import pytest
import torch

from samestep.cli import COMMANDS, TASKS, main
from samestep.readers.exif.options import PhotoTrainOptions
from samestep.tasks.common.inspection import InspectOptions
from samestep.tasks.series.data import span_masks
from samestep.train.mesh import Options
from samestep.utils.errors import UserError
from samestep.utils.options import TrainOptions
from samestep.utils.options.parsing import parse_options
from samestep.utils.script import run_script
from tests.support.commands import options_of
from tests.support.paths import ROOT

WITH_TASK = ("train", "inspect")
EVERY_COMMAND = [
    *(f"{name} {task}" for name in WITH_TASK for task in TASKS),
    *(name for name in COMMANDS if name not in WITH_TASK),
]
NEVER = {"clip_gradient", "save_every_minutes"}
HASHED = {"seed"}  # of any size


def refusal(capsys, run, *arguments):
    with pytest.raises(SystemExit) as stopped:
        run(*arguments)
    error = capsys.readouterr().err
    assert (stopped.value.code, error.count("\n")) == (2, 1)
    return error


@pytest.mark.parametrize("command", EVERY_COMMAND)
def test_every_number_has_an_upper_bound(command):
    options = options_of(command)
    kinds = {name: str(kind) for name, kind in get_type_hints(options).items()}
    required = {each.name: "x" for each in fields(options) if each.default is each.default_factory is MISSING}
    accepted = []
    for name in (each.name for each in fields(options) if each.name not in NEVER | HASHED):
        if found := re.search(r"\b(int|float)\b", kinds[name]):
            value = math.inf if found[1] == "float" else 10**30
            try:
                given = options(**required, **{name: (value, value) if "tuple" in kinds[name] else value})
                if isinstance(given, InspectOptions):  # it leaves training's options to training's checks
                    given.for_training(PhotoTrainOptions if command == "inspect exif" else TrainOptions)
            except UserError as error:
                assert f"--{name}" in str(error) or "fractions" in str(error)
            else:
                accepted.append(name)
    assert accepted == []


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train mesh --warm_lr_epochs inf", "--warm_lr_epochs must be at most 1e+30, not inf."),
        ("train mesh --lr 1e400", "--base_lr must be at most"),
        ("train pretrain --eps 1e300", "--eps must be at most"),
        ("train finetune --batch_size 1e30", "--batch_size must be at most"),
        ("train exif --num_workers 1e12", "--num_workers must be at most 1024"),
        ("train contrastive --image_size 1e6", "--image_size must be at most"),
        ("train vlm --layers 1e9", "--layers must be at most"),
        ("train vlm --length_penalty 1000", "--length_penalty must be at most 50"),
        ("caption run a.png --num_beams 1e9", "--num_beams must be at most"),
        ("sample run --count 1e30", "--count must be at most"),
        ("sample run --out a\0b", "--out has the character '\\x00'"),
        ("train mesh --train_data a \ud800", "--train_data has the character '\\ud800'"),
        ("sample " + "x" * 5000, "too long"),
        ("sample ~nobody_by_this_name/run", "no such user"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_an_absurd_value_gives_one_line_and_status_2(command, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert message in refusal(capsys, main, command.split())
    assert list(tmp_path.iterdir()) == []


def test_values_that_mean_never_still_train(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/released/format-1/mesh", tmp_path / "copy"))
    never = f"--clip_gradient inf --save_every_minutes inf --max_epoch 1e18 --save_every 1e18 --seed {2**70}"
    main(["train", "mesh", "--config", "run/config.yaml", "--checkpoint_dir", "new", *never.split()])
    assert Path("new/results.json").exists()


def test_a_file_name_that_is_not_utf8_is_accepted():
    name = b"caf\xe9".decode(errors="surrogateescape")
    assert parse_options(Options, ["--train_data", name]).train_data == (name,)


def gpu_is_full(args):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of")


@pytest.mark.parametrize(
    "allocate",
    [
        lambda args: bytearray(2**60),
        lambda args: np.empty(2**56),
        lambda args: np.empty((2**40, 2**40)),
        lambda args: torch.empty(2**56),
        lambda args: torch.empty(2**40, 2**40),
        gpu_is_full,
    ],
    ids=["python", "numpy", "numpy overflow", "torch", "torch overflow", "gpu"],
)
def test_a_failed_allocation_names_the_flags_that_help(allocate, capsys):
    message = refusal(capsys, run_script, allocate, Options, [])
    assert message.startswith("error: Out of memory")
    assert all(flag in message for flag in ("--micro_batch_size", "--gradient_checkpointing", "--width"))


def test_any_other_error_keeps_its_traceback():
    with pytest.raises(RuntimeError, match="must match"):
        run_script(lambda args: torch.ones(2) + torch.ones(3), Options, [])


@pytest.mark.parametrize(("ratio", "span"), [(1e-320, 4), (1e-12, 4), (0.5, 1e18)])
def test_a_span_far_longer_than_the_window_hides_all_of_a_channel_or_none(ratio, span):
    masks = span_masks(3, 50, ratio, span)
    assert masks.shape == (3, 50)
    assert (masks == masks[:, :1]).all()
