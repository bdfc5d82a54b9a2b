"""Features of how the channels vary together: covariances in the tangent space, and spectra.

None has parameters. Their buffers may be on any device, but they compute on the host in float64: the work is many
small eigendecompositions, which accelerators do slowly or not at all.
"""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from samestep.tasks.series.config import ModelConfig

SHRINKAGE = 0.02
TAPER = 0.125  # of a window, at each end
_MOST_COMPONENTS = 32  # the tangent space grows with their square
FLOOR = 1e-10  # power, where a channel's variance is 1
_FURTHEST = 12.0  # a logarithm: a dead channel must not outweigh everything else
CHUNK = 64  # windows


def host(tensor: Tensor) -> Tensor:
    return tensor.cpu().double()


def matrix_function(matrices: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Of symmetric matrices, through their eigenvalues."""
    values, vectors = torch.linalg.eigh(matrices)
    return (vectors * function(values)[..., None, :]) @ vectors.mT  # type: ignore[no-any-return]


def shrunk(covariances: Tensor) -> Tensor:
    """Positive definite, even after an average reference or with fewer samples than channels."""
    level = covariances.diagonal(0, -2, -1).mean(-1)[..., None, None]
    return (1 - SHRINKAGE) * covariances + (SHRINKAGE * level + FLOOR) * torch.eye(covariances.shape[-1])


def whitening(covariances: Tensor) -> Tensor:
    """M^-1/2, where M is the log-Euclidean mean over the first axis."""
    return matrix_function(matrix_function(covariances, torch.log).mean(0), lambda values: (-values / 2).exp())


def tangent_vectors(covariances: Tensor, whitener: Tensor) -> Tensor:
    """The upper triangle of log(M^-1/2 C M^-1/2), with the norm of that matrix."""
    whitened = whitener @ covariances @ whitener
    logs = matrix_function(whitened, lambda values: values.clamp(min=FLOOR).log().clamp(-_FURTHEST, _FURTHEST))
    rows, columns = torch.triu_indices(*logs.shape[-2:])
    return (logs[..., rows, columns] * torch.where(rows == columns, 1, math.sqrt(2))).flatten(1)


def band_edges(config: ModelConfig, length: int, ratio: float, narrowest: int) -> list[int]:
    """Bins of a Fourier transform of `length`: each edge is `ratio` times the one before, or `narrowest` more.

    The bands keep to --band. What a filter has left outside it is tiny, but a logarithm would make it count.
    """
    low, high = (each * length / config.rate for each in config.preprocessing.band or (0, 0)) if config.rate else (0, 0)
    last = min(length // 2, math.floor(high) if high else length)
    first, edges = min(max(1, math.ceil(low)), last), [last + 1]
    while (edge := min(round(edges[-1] / ratio), edges[-1] - narrowest)) >= first + narrowest / 2:
        edges.append(edge)
    return [first, *reversed(edges)]


def loudness(signals: Tensor) -> Tensor:
    """[windows, 1, 1]: the root mean square, and never 0."""
    return signals.norm(dim=(1, 2), keepdim=True) / math.sqrt(signals[0].numel()) + math.sqrt(FLOOR)  # type: ignore[no-any-return]


def centred_chunks(values: Tensor, inside: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Chunks of the windows without their means, on the host, each with its lengths [windows, 1, 1]."""
    for part, within in zip(values.cpu().split(CHUNK), inside.cpu()[:, None].split(CHUNK), strict=True):
        part, lengths = part.double(), within.sum(2, keepdim=True)
        yield (part - part.sum(2, keepdim=True) / lengths) * within, lengths


def _fourier(signals: Tensor, lengths: Tensor, length: int) -> Tensor:
    """[windows, channels, pieces, bins], whose squares sum to the power. A longer window is cut into pieces."""
    signals = pad(signals, (0, -signals.shape[2] % length)).unflatten(2, (-1, length))
    spans = (lengths - length * torch.arange(signals.shape[2])).clamp(1, length)[..., None]
    place = (torch.arange(length, dtype=torch.float64) + 0.5) / spans
    taper = (torch.minimum(place, 1 - place) / TAPER).clamp(0, 1).mul(math.pi / 2).sin().square()
    return torch.fft.rfft(signals * taper) / (lengths[..., None] * length / 2).double().sqrt()  # type: ignore[no-any-return]


class Spatial(nn.Module):
    """Starts from the channels or, where they are many, from their first principal components."""

    components: Tensor
    size: int

    def __init__(self, config: ModelConfig, length: int) -> None:
        super().__init__()
        self.length, self.count = length, min(len(config.channels), _MOST_COMPONENTS)
        self.register_buffer("components", torch.eye(self.count, len(config.channels)))

    def adapt(self, values: Tensor, inside: Tensor, seed: int, device: torch.device) -> Tensor:
        """Set the buffers from these windows, without their labels, and return their features."""
        self._choose_components(values, inside)
        return self.forward(values, inside)  # type: ignore[no-any-return]

    def _choose_components(self, values: Tensor, inside: Tensor) -> None:
        if self.count < values.shape[1]:
            each = ((part / loudness(part)).transpose(0, 1).flatten(1) for part, _ in centred_chunks(values, inside))
            self.components.copy_(torch.linalg.eigh(sum(part @ part.T for part in each))[1][:, -self.count :].T)

    def signals(self, values: Tensor, inside: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        components = host(self.components)
        return ((components @ part, lengths) for part, lengths in centred_chunks(values, inside))


class Covariances(Spatial):
    """The channels' covariance in each half-octave band, in the tangent space at the training windows' mean."""

    whitener: Tensor

    def __init__(self, config: ModelConfig, length: int) -> None:
        super().__init__(config, length)
        # A band needs about as many Fourier coefficients as there are channels, and has two for each bin.
        self.edges = band_edges(config, length, math.sqrt(2), max(4, math.ceil(self.count / 2)))
        self.size = (len(self.edges) - 1) * math.comb(self.count + 1, 2)
        self.register_buffer("whitener", torch.eye(self.count).repeat(len(self.edges) - 1, 1, 1))

    def forward(self, values: Tensor, inside: Tensor) -> Tensor:
        return tangent_vectors(self.covariances(values, inside), host(self.whitener))

    def adapt(self, values: Tensor, inside: Tensor, seed: int, device: torch.device) -> Tensor:
        self._choose_components(values, inside)
        covariances = self.covariances(values, inside)
        self.whitener.copy_(whitening(covariances))
        return tangent_vectors(covariances, host(self.whitener))

    def covariances(self, values: Tensor, inside: Tensor) -> Tensor:
        """[windows, bands, channels, channels]"""
        parts = []
        for signals, lengths in self.signals(values, inside):
            coefficients = torch.view_as_real(_fourier(signals, lengths, self.length))
            bands = [coefficients[:, :, :, low:high].flatten(2) for low, high in pairwise(self.edges)]
            parts.append(torch.stack([band @ band.mT for band in bands], 1))
        return shrunk(torch.cat(parts))


class Spectra(nn.Module):
    """Each channel's log power in quarter-octave bands, standardised: as it is, and against the channels' mean."""

    centre: Tensor
    spread: Tensor

    def __init__(self, config: ModelConfig, length: int) -> None:
        super().__init__()
        self.length, self.edges = length, band_edges(config, length, 2**0.25, 2)
        self.rereferences = len(config.channels) > 2
        self.size = (len(self.edges) - 1) * len(config.channels) * (1 + self.rereferences)
        self.register_buffer("centre", torch.zeros(self.size))
        self.register_buffer("spread", torch.ones(self.size))

    def forward(self, values: Tensor, inside: Tensor) -> Tensor:
        return ((self._log_powers(values, inside) - host(self.centre)) / host(self.spread)).clamp(-_FURTHEST, _FURTHEST)

    def adapt(self, values: Tensor, inside: Tensor, seed: int, device: torch.device) -> Tensor:
        logs = self._log_powers(values, inside)
        self.centre.copy_(logs.mean(0))
        self.spread.copy_(logs.std(0, correction=0) + 0.05)
        return self.forward(values, inside)

    def _log_powers(self, values: Tensor, inside: Tensor) -> Tensor:
        parts = []
        for signals, lengths in centred_chunks(values, inside):
            coefficients = torch.view_as_real(_fourier(signals, lengths, self.length))
            views = [coefficients, coefficients - coefficients.mean(1, keepdim=True)][: 1 + self.rereferences]
            power = torch.cat([each.square().sum((2, 4)) for each in views], 1)
            parts.append(torch.cat([power[..., low:high].sum(2) for low, high in pairwise(self.edges)], 1))
        return (torch.cat(parts) + FLOOR).log()


class RelativeSpectra(Spectra):
    """The same less each channel's mean over the bands, so that an electrode's gain drops out."""

    def _log_powers(self, values: Tensor, inside: Tensor) -> Tensor:
        logs = torch.unflatten(super()._log_powers(values, inside), 1, (len(self.edges) - 1, -1))
        return (logs - logs.mean(1, keepdim=True)).flatten(1)
