"""How a layer's weights and inputs become 8-bit integers.

Weights have a scale for each output. Inputs get one for each token as the model runs, so that no input is clipped,
and a vector does not depend on its batch. A transformer's inputs have a few channels that are far larger than the rest.
SmoothQuant (Xiao et al., 2023) moves half of that difference into the weights, by factors from calibration.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

LEVELS = 127
TINY_SCALE = 1e-12  # for a row of zeros


@dataclass
class Rounded:
    """Without `smoothing`, only the weights are integers, and the layer computes in floating point."""

    integers: Tensor  # int8 [outputs, ...]
    scales: Tensor  # [outputs, 1, ...]
    smoothing: Tensor | None = None  # [inputs], to multiply them by
    correction: Tensor | None = None  # [outputs], to add: what the weights' rounding takes from the mean output

    def weight(self) -> Tensor:
        return self.integers * self.scales

    def product(self, inputs: Tensor) -> Tensor:
        """What the graph computes, without the layer's own bias."""
        assert self.smoothing is not None and self.correction is not None
        smooth = inputs * self.smoothing
        steps = smooth.abs().amax(-1, keepdim=True).clamp(min=TINY_SCALE) / LEVELS
        return ((smooth / steps).round() * steps) @ self.weight().T + self.correction


def round_weight(weight: Tensor) -> Rounded:
    peaks = weight.abs().amax(tuple(range(1, weight.ndim)), keepdim=True)
    return _rounded(weight, peaks)


def round_product(weight: Tensor, input_peaks: Tensor, input_means: Tensor) -> Rounded:
    """For a linear layer, from the greatest magnitude and the mean of each of its input channels."""
    # A channel that was nearly silent in calibration may not be so on other data.
    input_peaks = input_peaks.clamp(min=max(0.1 * float(input_peaks.median()), 1e-6))
    weight_peaks = weight.abs().amax(0)
    smoothing = (weight_peaks.clamp(min=max(0.1 * float(weight_peaks.median()), 1e-6)) / input_peaks).sqrt()
    smooth = weight / smoothing
    # Without VNNI, x86 adds two neighbouring products in 16 bits, which saturates if the weights sum to over 128.
    # Keeping to that costs less than the usual cure, weights of 7 bits.
    pairs = smooth + torch.nn.functional.pad(smooth[:, 1:], (0, 1))
    rounded = _rounded(smooth, torch.maximum(smooth.abs(), pairs.abs()).amax(1, keepdim=True))
    rounded.smoothing, rounded.correction = smoothing, (smooth - rounded.weight()) @ (input_means * smoothing)
    return rounded


def _rounded(weight: Tensor, peaks: Tensor) -> Rounded:
    scales = peaks.clamp(min=TINY_SCALE) / LEVELS
    return Rounded((weight / scales).round().to(torch.int8), scales)
