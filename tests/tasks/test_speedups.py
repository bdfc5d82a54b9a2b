"""`--no_speedups` changes no step, in any task."""

from importlib import import_module

import pytest
import torch

import samestep
from samestep.cli import TASKS, main
from samestep.tasks.common.dual_encoder import building, loss
from samestep.tasks.common.speedups import huge_pages, onednn_linear, tied_lookup
from samestep.tasks.vlm import model as vlm_model
from samestep.tasks.vlm.objectives import cross_entropy as vlm_loss
from tests.support.commands import mostly_slow
from tests.support.runs import assert_same_steps, lines

SPEEDUPS = {
    "class token": (building, "finish_only_class_token"),
    "onednn": (onednn_linear._Linear, "apply"),
    "infonce": (loss._InfoNce, "apply"),
    "sigmoid": (loss._Sigmoid, "apply"),
    "last mlp": (vlm_model, "last_mlp_only_at"),
    "tied lookup": (tied_lookup._TiedLookup, "apply"),
    "slices": (vlm_loss._CrossEntropy, "apply"),
}
EXPECTED = {
    "contrastive": {"class token", "infonce"},
    "contrastive --loss sigmoid": {"class token", "sigmoid"},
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


@pytest.mark.parametrize("case", mostly_slow(dict.fromkeys([*TASKS, *EXPECTED]), *EXPECTED))
def test_the_plain_code_takes_the_same_steps_and_continues_a_fast_run(case, used, tmp_path, capsys):
    task, *more = case.split()
    flags = import_module(f"tests.cases.{task}").flags(tmp_path)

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


@pytest.fixture
def onednn_everywhere(monkeypatch):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(onednn_linear, "_is_faster_here", lambda: True)
    monkeypatch.setattr(onednn_linear, "_LEAST_WIDTH", 1)
    monkeypatch.setattr(onednn_linear, "_LEAST_ROWS", 6)  # more than the one image that a new tower tries


@pytest.mark.parametrize("task", mostly_slow(["contrastive", "vlm", "mesh"], "contrastive"))
def test_the_switch_governs_onednn_in_training_and_in_a_model_loaded_for_the_test(
    task, used, onednn_everywhere, tmp_path
):
    flags = [*import_module(f"tests.cases.{task}").flags(tmp_path), "--max_steps", 2, "--log_every", 1]
    flags += ["--batch_size", 7, *(["--test_data", tmp_path / "pictures"] if task == "contrastive" else [])]
    for name in ("no_speedups", "speedups"):
        main(["train", task, *map(str, [*flags, f"--{name}", "--checkpoint_dir", tmp_path / name])])
        assert ("onednn" in used) == (name == "speedups")
    assert_same_steps(tmp_path / "speedups", tmp_path / "no_speedups", 1e-4)


@pytest.mark.parametrize("frozen", [None, "inputs", "weight"])
@pytest.mark.parametrize("bias", [True, False])
def test_onednn_gives_the_outputs_and_gradients_of_float64(frozen, bias, used, onednn_everywhere):
    layer, inputs = torch.nn.Linear(24, 40, bias), torch.randn(7, 3, 24).transpose(0, 1)
    layer.weight.requires_grad_(frozen != "weight")
    inputs.requires_grad_(frozen != "inputs")
    leaves = [each for each in (inputs, *layer.parameters()) if each.requires_grad]
    onednn_linear.use_onednn(layer, True)
    expected = torch.nn.functional.linear(*(each.double() for each in (inputs, *layer.parameters()))).float()
    found = layer(inputs)
    assert used == {"onednn"}
    torch.testing.assert_close(found, expected)
    for reduce in (torch.sum, lambda outputs: outputs.sin().sum()):  # the first's gradient has strides of 0
        gradients = (torch.autograd.grad(reduce(each), leaves, retain_graph=True) for each in (found, expected))
        torch.testing.assert_close(*gradients)


def test_onednn_takes_the_few_rows_of_generation(onednn_everywhere):
    layer, states = torch.nn.Linear(24, 40), torch.randn(2, 5, 24)
    expected = layer(states[:, -1:])
    onednn_linear.use_onednn(layer, True)
    with torch.no_grad(), torch.profiler.profile(acc_events=True) as profiler:
        torch.testing.assert_close(layer(states[:, -1:]), expected)
    assert "mkldnn::_linear_pointwise" in {event.name for event in profiler.events()}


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
