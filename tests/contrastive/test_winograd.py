import copy

import pytest
import torch

from samestep.tasks.common.speedups import winograd


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5)])
@pytest.mark.parametrize("shape", [(64, 3, 3), (9, 7, 8), (3, 44, 40)])
def test_the_fast_convolution_has_torchs_outputs_and_gradients(monkeypatch, dtype, tolerance, shape):
    monkeypatch.setattr(winograd, "_LEAST_CHANNELS", 1)
    monkeypatch.setattr(winograd, "_has_fast_products", lambda: True)
    plain = torch.nn.Conv2d(5, 7, 3, padding=1).to(dtype)
    fast = copy.deepcopy(plain)
    winograd.speed_up_convolutions(fast)
    inputs = torch.randn(shape[0], 5, *shape[1:], dtype=dtype, requires_grad=True)

    def results(layer):
        outputs = layer(inputs)
        return outputs, *torch.autograd.grad(outputs.square().sum(), [inputs, *layer.parameters()])

    expected = results(plain)
    monkeypatch.delattr(torch.nn.functional, "conv2d")
    for found, wanted in zip(results(copy.deepcopy(fast)), expected, strict=True):
        assert (found - wanted).norm() < tolerance * wanted.norm()
