import pytest
import torch
from torch.nn.functional import cross_entropy

from samestep.tasks.vlm.objectives import cross_entropy as loss
from samestep.tasks.vlm.objectives.cross_entropy import Head, plain_cross_entropy, summed_cross_entropy


def inputs(dtype):
    torch.manual_seed(0)
    tensors = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((9, 6), (300, 6), (300,))]
    return *tensors, torch.tensor([0, 127, 128, 255, 256, 299, 5, 5, 200])  # both sides of each slice's edge


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(loss, "CPU_SLICE", 1)


@pytest.mark.parametrize("kept", [0, 1 << 20])
@pytest.mark.parametrize(("scale", "cap"), [(1.0, None), (0.5, None), (0.5, 2.0)])
def test_sliced_loss_and_gradients_equal_plain_autograd(monkeypatch, kept, scale, cap):
    monkeypatch.setattr(loss, "KEPT_LOGITS", kept)
    hidden, weight, bias, targets = inputs(torch.float64)
    logits = (hidden @ weight.T + bias) * scale
    expected = cross_entropy(logits if cap is None else cap * (logits / cap).tanh(), targets)
    head = Head(weight, bias, scale, cap)
    losses = [expected, *(f(hidden, targets, head) / len(targets) for f in (plain_cross_entropy, summed_cross_entropy))]
    expected, plain, sliced = ([each, *torch.autograd.grad(each, (hidden, weight, bias))] for each in losses)
    torch.testing.assert_close([sliced, sliced], [expected, plain])


def test_bf16_gives_what_autocast_gives():
    hidden, weight, _, targets = inputs(torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        expected = cross_entropy(torch.nn.functional.linear(hidden, weight).float(), targets, reduction="sum")
        ours = summed_cross_entropy(hidden, targets, Head(weight))
    torch.testing.assert_close(ours, expected)
    grads = [torch.autograd.grad(each, (hidden, weight)) for each in (ours, expected)]
    torch.testing.assert_close(*grads, atol=0.03, rtol=0.02)


def test_many_logits_are_not_kept_for_the_backward_pass(monkeypatch):
    monkeypatch.setattr(loss, "KEPT_LOGITS", 9 * 300 - 1)
    hidden, weight, _, targets = inputs(torch.float32)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.numel()), lambda _: None):
        summed_cross_entropy(hidden, targets, Head(weight, cap=2.0))
    assert sum(saved) == hidden.numel() + weight.numel() + 2 * len(targets)


@pytest.mark.skipif(not hasattr(torch.nn.functional, "linear_cross_entropy"), reason="needs torch 2.13")
@pytest.mark.parametrize("learns", [True, False])
def test_many_logits_go_to_torchs_own_loss_with_the_plain_result(monkeypatch, learns):
    monkeypatch.setattr(loss, "KEPT_LOGITS", 4 * 300)
    monkeypatch.setattr(loss._CrossEntropy, "apply", None)
    hidden, weight, _, targets = inputs(torch.float32)
    head, leaves = Head(weight.requires_grad_(learns), scale=0.5), [hidden, weight][: 1 + learns]
    found, expected = (each(hidden, targets, head) for each in (summed_cross_entropy, loss.plain_cross_entropy))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found / 3, leaves), torch.autograd.grad(expected / 3, leaves))
