"""Features of windows that are locked to an event, so that a class has a mean response. They compute on the host."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool1d, pad

from samestep.tasks.series.closed_form.ridge import Sample
from samestep.tasks.series.closed_form.spatial import (
    CHUNK,
    FLOOR,
    Spatial,
    host,
    loudness,
    matrix_function,
    shrunk,
    tangent_vectors,
    whitening,
)
from samestep.tasks.series.config import ModelConfig

MOST_RESPONSES = 16  # xDAWN filters, of all classes together
_WAVEFORM_POINTS = 32


class Waveforms(Spatial):
    """The signal at a few points in time, whitened by the window's own covariance so that an artefact is no louder."""

    def __init__(self, config: ModelConfig, length: int) -> None:
        super().__init__(config, length)
        self.points = min(length, _WAVEFORM_POINTS)
        self.size = self.count * self.points

    def forward(self, values: Tensor, inside: Tensor) -> Tensor:
        parts = []
        for signals, lengths in self.signals(values, inside):
            white = matrix_function(shrunk(signals @ signals.mT / lengths), torch.rsqrt) @ signals
            parts.append(adaptive_avg_pool1d(pad(white, (0, self.length - white.shape[2])), self.points).flatten(1))
        return torch.cat(parts)


class Epochs(Spatial):
    """The signals themselves, [windows, channels, length], for `Xdawn`."""

    def forward(self, values: Tensor, inside: Tensor) -> Tensor:
        parts = (signals.float() for signals, _ in self.signals(values, inside))
        return torch.cat([pad(signals, (0, self.length - signals.shape[2])) for signals in parts])


class Xdawn(nn.Module):
    """The covariance of a window with each class's mean response, in the tangent space.

    Both go through spatial filters that maximise a response's share of the signal's power.
    """

    filters: Tensor
    responses: Tensor
    whitener: Tensor

    def __init__(self, epochs: Epochs, outputs: int) -> None:
        super().__init__()
        self.classes = max(2, outputs)
        self.each = max(1, min(4, epochs.count // 2, MOST_RESPONSES // self.classes))
        count = self.classes * self.each
        self.size = math.comb(2 * count + 1, 2)
        self.register_buffer("filters", torch.zeros(count, epochs.count))
        self.register_buffer("responses", torch.zeros(count, epochs.length))
        self.register_buffer("whitener", torch.eye(2 * count))

    def forward(self, epochs: Tensor) -> Tensor:
        return tangent_vectors(self.covariances(epochs), host(self.whitener))

    def learn(self, epochs: Tensor, sample: Sample) -> None:
        members = sample.targets
        if members.shape[1] == 1:  # a numeric target: its high and its low values stand in for two classes
            members = torch.cat([members, -members], 1).relu()
        # Windows that are louder than most count for less: a few blinks would otherwise be the mean response.
        power = loudness(epochs).flatten().square()
        trust = (power.median() / power).clamp(max=1)
        members = (members.float() * trust[:, None]).T
        means = torch.tensordot(members / (members.sum(1, keepdim=True) + FLOOR), epochs, 1).double()
        total = torch.tensordot(trust / trust.sum(), epochs @ epochs.mT, 1).double()
        whitener = matrix_function(shrunk(total), torch.rsqrt)
        white = whitener @ means
        filters = torch.linalg.eigh(white @ white.mT)[1][..., -self.each :].mT @ whitener  # [classes, each, channels]
        filters = filters / filters.norm(dim=2, keepdim=True)
        responses = (filters @ means).flatten(0, 1)
        self.filters.copy_(filters.flatten(0, 1))
        # As loud as a typical window, or the shrinkage would drown them.
        self.responses.copy_(responses * power.median().sqrt() / loudness(responses[:, None])[:, 0])
        self.whitener.copy_(whitening(self.covariances(epochs)))

    def covariances(self, epochs: Tensor) -> Tensor:
        filters, responses, parts = host(self.filters), host(self.responses), []
        for part in epochs.split(CHUNK):
            stacked = torch.cat([responses.expand(len(part), -1, -1), filters @ part.double()], 1)
            parts.append(stacked @ stacked.mT / stacked.shape[2])
        return shrunk(torch.cat(parts))
