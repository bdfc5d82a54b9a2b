"""Tokens, images and FLOPs a second."""

import re
from importlib import import_module
from unittest import mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from samestep.engine.reporting.throughput import peak_flops
from tests.device.checks import command
from tests.device.child import on_pretend_device, reset_accelerate
from tests.engine import toy
from tests.support import pretend_device
from tests.support.processes import Job


def speeds(folder):
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    tags = [tag for tag in events.Tags()["scalars"] if tag.startswith("speed/")]
    return {tag.removeprefix("speed/"): [each.value for each in events.Scalars(tag)] for tag in tags}


def for_each_example(folder, name):
    found = speeds(folder)
    return [rate / examples for rate, examples in zip(found[name], found["examples_per_second"], strict=True)]


@on_pretend_device
def test_mfu_counts_forward_and_backward_products_once_even_where_they_are_recomputed(tmp_path):
    pretend_device.rules.name = "NVIDIA A100-SXM4-80GB"
    # Two FLOPs for each token and parameter, in forward and for each gradient. The first block's input needs none.
    flops = 6 * 2 * (4 * 8 + 2 * 8 * 8 + 3 * 8 * 8 + 3 * 8)
    for name, options in (("kept", {}), ("recomputed", {"gradient_checkpointing": True, "micro_batch_size": 3})):
        toy.train(tmp_path / name, max_steps=3, **options)
        reset_accelerate()
        assert for_each_example(tmp_path / name, "mfu") == pytest.approx([flops / 312e12] * 3, rel=1e-5, abs=0)
    assert re.search(r"examples/s  MFU [\d.]+%", (tmp_path / "kept/train.log").read_text())
    assert not re.search("speed|mfu", (tmp_path / "kept/metrics.jsonl").read_text())


def train_counting_tokens(folder):
    with mock.patch.object(toy.Model, "count_work", lambda _, batch: {"tokens": batch["mask"].numel()}, create=True):
        toy.train(folder, max_steps=3, micro_batch_size=1)


def test_tokens_are_those_of_all_processes_without_fillers_and_a_cpu_has_no_mfu(tmp_path):
    assert re.search(r"examples/s  [\d,]+ tokens/s", Job(train_counting_tokens, tmp_path, processes=2).finish())
    assert for_each_example(tmp_path, "tokens_per_second") == pytest.approx([6] * 3, rel=1e-5)
    assert "mfu" not in speeds(tmp_path)


@pytest.mark.parametrize(
    ("task", "name", "least", "most"),
    [
        pytest.param("exif", "images", 2, 2, marks=pytest.mark.slow),  # --patches_per_photo
        pytest.param("vlm", "images", 1, 1, marks=pytest.mark.slow),
        ("pretrain", "tokens", 3, 8),  # up to 61 samples in patches of 8
        ("mesh", "faces", 4, 32),
    ],
)
def test_each_kind_of_model_counts_its_own_work(task, name, least, most, tmp_path):
    flags = import_module(f"tests.cases.{task}").flags(tmp_path)
    output = command("train", task, *flags, "--batch_size", 4, "--max_steps", 1, "--checkpoint_dir", tmp_path / "run")
    assert re.search(r"examples/s  [\d,]+ (tokens|images)/s", output)
    (count,) = for_each_example(tmp_path / "run", f"{name}_per_second")
    assert least <= round(count, 3) <= most


@pytest.mark.parametrize(
    ("name", "peak"),
    [("NVIDIA H100 80GB HBM3", 989e12), ("NVIDIA H100 PCIe", 756e12), ("NVIDIA RTX A1000", None), ("mps", None)],
)
def test_an_unknown_card_is_not_taken_for_a_known_one(name, peak):
    assert peak_flops(name) == peak
