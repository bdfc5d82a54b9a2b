"""Features that follow a person's state and not the person: what varies within groups, and what is symmetric.

People differ in how lopsided their EEG is, and few states are. Neither kind needs labels.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from samestep.readers.series.signal.electrodes import mirrored
from samestep.tasks.series.closed_form.ridge import Sample
from samestep.tasks.series.closed_form.spatial import FLOOR, Covariances, Spatial, Spectra, host
from samestep.tasks.series.config import ModelConfig

_SIZE = 64
_DAMPED = 10  # principal components
SYMMETRIC = "symmetric_"


class Rhythms(nn.Module):
    """`Covariances` and `Spectra` side by side, with the same variance in all."""

    gains: Tensor

    def __init__(self, config: ModelConfig, length: int) -> None:
        super().__init__()
        self.covariances, self.spectra = Covariances(config, length), Spectra(config, length)
        self.size = self.covariances.size + self.spectra.size
        self.register_buffer("gains", torch.ones(2))

    def forward(self, values: Tensor, inside: Tensor) -> Tensor:
        return self._joined([each(values, inside) for each in (self.covariances, self.spectra)])

    def adapt(self, values: Tensor, inside: Tensor, seed: int, device: torch.device) -> Tensor:
        parts = [each.adapt(values, inside, seed, device) for each in (self.covariances, self.spectra)]
        self.gains.copy_(torch.stack([(part.var(0, correction=0).sum() + 1e-3).rsqrt() for part in parts]))
        return self._joined(parts)

    def _joined(self, parts: list[Tensor]) -> Tensor:
        return torch.cat([part * gain for part, gain in zip(parts, host(self.gains), strict=True)], 1)


class WithinGroups(nn.Module):
    """The directions in which a person's windows differ from each other, more than people differ. Needs no labels.

    What a person is doing can only show in those. The largest principal components, which mostly tell people apart,
    are damped first, and then each direction is weighted by its variance within groups.
    """

    directions: Tensor
    size = _SIZE

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("directions", torch.zeros(features, _SIZE))

    def forward(self, features: Tensor) -> Tensor:
        return features @ host(self.directions)

    def learn(self, features: Tensor, sample: Sample) -> None:
        centred = (features - features.mean(0)) / math.sqrt(len(features))
        variances, vectors = (each.flip(-1)[..., : 4 * _SIZE] for each in torch.linalg.eigh(centred @ centred.T))
        variances = variances.clamp(min=FLOOR)
        damping = (variances + variances[: _DAMPED + 1][-1] + 1e-4 * variances[0]).rsqrt()
        axes = centred.T @ vectors * (damping / variances.sqrt())
        scores = centred @ axes
        groups = sample.groups.unique(return_inverse=True)[1]
        means = torch.zeros(int(groups.max()) + 1, scores.shape[1]).double().index_add_(0, groups, scores)
        deviations = scores - (means / groups.bincount()[:, None])[groups]
        within, directions = (each.flip(-1)[..., :_SIZE] for each in torch.linalg.eigh(deviations.T @ deviations))
        self.directions.copy_(pad(axes @ (directions * within), (0, _SIZE - len(within))))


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
