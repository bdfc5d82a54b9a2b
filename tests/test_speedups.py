"""`--no_speedups` changes no step, in any task."""

from importlib import import_module

import pytest
import torch

import samestep
from samestep.cli import TASKS, main
from samestep.tasks.common.dual_encoder import building, loss
from samestep.tasks.common.speedups import huge_pages, lora_update, tied_lookup, winograd
from samestep.tasks.vlm import loss as vlm_loss
from samestep.tasks.vlm import model as vlm_model
from tests.contrastive.test_towers import save_image_tower
from tests.runs import assert_same_steps, lines

SPEEDUPS = {
    "class token": (building, "finish_only_class_token"),
    "winograd": (winograd._Convolution, "apply"),
    "infonce": (loss._InfoNce, "apply"),
    "sigmoid": (loss._Sigmoid, "apply"),
    "last mlp": (vlm_model, "last_mlp_only_at"),
    "tied lookup": (tied_lookup._TiedLookup, "apply"),
    "slices": (vlm_loss._CrossEntropy, "apply"),
    "lora": (lora_update, "_updated_in_place"),
}
EXPECTED = {
    "contrastive": {"class token", "infonce"},
    "contrastive --loss sigmoid": {"class token", "sigmoid"},
    "contrastive --lora_rank 2": {"class token", "infonce", "lora"},
    "exif": {"class token", "infonce"},
    "vlm": {"last mlp", "tied lookup", "slices"},
}
LOWER_IS_BETTER = ("loss", "perplexity", "bits_per_face")


@pytest.fixture
def used(monkeypatch):
    names = set()

    def watch(name, function):
        return lambda *args: names.add(name) or function(*args)

    for name, (owner, attribute) in SPEEDUPS.items():
        monkeypatch.setattr(owner, attribute, watch(name, getattr(owner, attribute)))
    return names


@pytest.mark.parametrize("case", dict.fromkeys([*TASKS, *EXPECTED]))
def test_the_plain_code_takes_the_same_steps_and_continues_a_fast_run(case, used, tmp_path, capsys):
    task, *more = case.split()
    flags = import_module(f"benchmarks.cases.{task}").flags(tmp_path)

    def train(name, *words):
        shared = ["--batch_size", 7, "--micro_batch_size", 4, "--max_steps", 4, "--log_every", 1]
        main(["train", task, *flags, *more, *map(str, [*shared, "--checkpoint_dir", tmp_path / name, *words])])
        return tmp_path / name

    plain = train("plain", "--no_speedups")
    assert used == set()
    fast = train("fast")
    assert used == EXPECTED.get(case, set())
    assert_same_steps(fast, plain, 1e-4)
    train("fast", "--no_speedups", "--max_steps", 5)
    assert "Resuming" in capsys.readouterr().out

    # These runs also show which metrics each task reports.
    directions = samestep.load(fast).metric_directions
    for name in (name[4:] for line in lines(fast) for name in line if name.startswith("val/")):
        if not name.startswith(("ap50_", "ap_")):  # the data names these, one for each class
            assert directions[name] == ("min" if name.endswith(LOWER_IS_BETTER) else "max")


@pytest.mark.parametrize("speedups", ["--speedups", "--no_speedups"])
def test_the_switch_governs_winograd_in_training_and_in_a_model_loaded_for_the_test(
    speedups, used, tmp_path, monkeypatch
):
    monkeypatch.setattr(winograd, "_LEAST_CHANNELS", 1)
    monkeypatch.setattr(winograd, "_pays", lambda inputs: len(inputs) > 1)  # a new tower tries one image
    flags = [*import_module("benchmarks.cases.contrastive").flags(tmp_path), "--test_data", tmp_path / "pictures"]
    flags += ["--image_model", save_image_tower("resnet", tmp_path / "resnet"), "--checkpoint_dir", tmp_path / "run"]
    main(["train", "contrastive", *map(str, flags), "--max_steps", "1", speedups])
    assert ("winograd" in used) == (speedups == "--speedups")


def test_the_output_layers_gradient_is_the_same_in_huge_pages_and_outlives_the_next(monkeypatch):
    monkeypatch.setattr(huge_pages, "_LEAST_BYTES", 1)
    weight, targets = torch.randn(300, 8, requires_grad=True), torch.tensor([3, 299, 0])
    batches = torch.randn(2, 3, 8)

    def gradients(loss_of):
        return [torch.autograd.grad(loss_of(each, targets, vlm_loss.Head(weight)), weight)[0] for each in batches]

    found = gradients(vlm_loss.summed_cross_entropy)
    assert not found[0].untyped_storage().resizable()  # so torch did not allocate it
    torch.testing.assert_close(found, gradients(vlm_loss.plain_cross_entropy))


def test_large_memory_is_used_again_only_when_no_view_of_it_is_left(monkeypatch):
    monkeypatch.setattr(huge_pages, "_LEAST_BYTES", 1)
    weight = torch.empty(300, 8)
    row = huge_pages.empty_like(weight).fill_(1)[5]
    other = huge_pages.empty_like(weight).fill_(2)
    assert row.tolist() == [1] * 8
    del row
    assert huge_pages.empty_like(weight).unique().tolist() == [1]  # fresh memory would hold zeros
    assert huge_pages.empty_like(torch.empty(400, 8)).count_nonzero() == 0
    assert other.unique().tolist() == [2]
