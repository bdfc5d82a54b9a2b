"""Features that do not tell left from right. People differ in how lopsided their EEG is, and few states are."""

import torch
from torch import Tensor, nn

from samestep.readers.series.signal.electrodes import mirrored
from samestep.tasks.series.closed_form.spatial import Spatial, Spectra
from samestep.tasks.series.closed_form.within import Rhythms
from samestep.tasks.series.config import ModelConfig

SYMMETRIC = "symmetric_"


def has_sides(config: ModelConfig) -> bool:
    return mirrored(config.channels) != list(range(len(config.channels)))


class Symmetric(nn.Module):
    """The mean of a measure of the window, and of the window with each electrode and its twin swapped."""

    def __init__(self, measure: Spatial | Spectra | Rhythms, config: ModelConfig) -> None:
        super().__init__()
        self.measure, self.size, self.twins = measure, measure.size, mirrored(config.channels)

    def forward(self, values: Tensor, inside: Tensor) -> Tensor:
        return _mean_of_halves(self.measure(*self._with_mirror_images(values, inside)))

    def adapt(self, values: Tensor, inside: Tensor, seed: int, device: torch.device) -> Tensor:
        return _mean_of_halves(self.measure.adapt(*self._with_mirror_images(values, inside), seed, device))

    def _with_mirror_images(self, values: Tensor, inside: Tensor) -> tuple[Tensor, Tensor]:
        values = values.cpu()  # where these measures compute
        return torch.cat([values, values[:, self.twins]]), inside.repeat(2, 1)


def _mean_of_halves(features: Tensor) -> Tensor:
    return torch.unflatten(features, 0, (2, -1)).mean(0)
