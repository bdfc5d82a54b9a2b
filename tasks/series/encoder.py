"""The transformer encoder. A token is one patch of all channels, described by a stem of learned filters."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool2d, pad, scaled_dot_product_attention

from samestep.readers.series.signal.channels import find_channel
from samestep.tasks.series.config import ModelConfig
from samestep.tasks.series.signals import Visible

TAPS, _DILATIONS = 9, 4


class Stem(nn.Module):
    """Filters at four dilations. A patch is described by the mean and the peak of each one's rectified response."""

    gain: Tensor
    centre: Tensor
    spread: Tensor

    def __init__(self, channels: int, patch: int, filters: int) -> None:
        super().__init__()
        self.patch = patch
        self.dilations = [round(each) for each in np.geomspace(1, max(2, patch), _DILATIONS).tolist()]
        kernels = torch.randn(_DILATIONS, math.ceil(filters / _DILATIONS), channels, TAPS) / (channels * TAPS) ** 0.5
        kernels[:, ::2] -= kernels[:, ::2].mean(3, keepdim=True)  # half start blind to the signal's level
        self.kernels = nn.Parameter(kernels.flatten(2).mT.contiguous())  # [dilations, channels * taps, filters]
        self.filters = _DILATIONS * kernels.shape[1]
        self.bias = nn.Parameter(torch.zeros(self.filters))
        self.register_buffer("gain", torch.ones(_DILATIONS, 1, kernels.shape[1]))
        self.register_buffer("centre", torch.zeros(2 * self.filters))
        self.register_buffer("spread", torch.ones(2 * self.filters))

    def forward(self, window: Visible) -> Tensor:
        """[batch, tokens, 2 * filters]"""
        samples = window.inside.unflatten(1, (-1, self.patch)).sum(2, keepdim=True)  # [batch, tokens, 1]
        responses = self._responses(window).relu_().view(_DILATIONS, *samples.shape[:2], self.patch, -1)
        # As channels-last images one pixel wide, for which pooling is vectorised.
        peaks = max_pool2d(responses.flatten(0, 2)[:, :, None].permute(0, 3, 1, 2), (self.patch, 1))
        means = responses.sum(3) / samples.clamp(min=1)
        features = torch.cat([means, peaks.view_as(means)]).permute(1, 2, 0, 3).flatten(2)
        return ((features + 0.1).log() - self.centre) / self.spread

    @torch.no_grad()
    def fit(self, window: Visible) -> None:
        """Standardise once, on training windows: BatchNorm's good start, with no dependence on the batch."""
        responses = self._responses(window)[:, window.inside.flatten()]
        self.gain.copy_(1 / (responses.std(1, correction=0, keepdim=True) + 1e-3))
        typical = responses.gather(1, torch.randint(responses.shape[1], self.gain.shape))
        self.bias.copy_(-0.5 * (self.gain * typical).flatten())
        features = self(window)[window.inside[:, :: self.patch]]
        self.centre.copy_(features.mean(0))
        self.spread.copy_(features.std(0, correction=0) + 0.05)

    def _responses(self, window: Visible) -> Tensor:
        """[dilations, batch * time, filters], and 0 after a window's end.

        One matrix product: with few channels it is faster than a convolution, and it adds the bias as well.
        """
        values, taps = window.values.mT, []
        for dilation in self.dilations:
            reach = TAPS // 2 * dilation
            around = pad(values, (0, 0, reach, reach)).unfold(1, 2 * reach + 1, 1)[..., ::dilation]
            taps.append(pad(around.flatten(2), (0, 1), value=1.0))
        weights = torch.cat([self.kernels * self.gain, self.bias.view_as(self.gain)], 1)
        return torch.stack(taps).mul_(window.inside[..., None]).flatten(1, 2) @ weights


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens: Tensor, present: Tensor) -> Tensor:
        parts = self.qkv(self.attention_norm(tokens)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(parts[0], parts[1], parts[2], present[:, None, None])
        tokens = tokens + self.dropout(self.out(attended.transpose(1, 2).flatten(2)))
        return tokens + self.dropout(self.mlp(self.mlp_norm(tokens)))  # type: ignore[no-any-return]


class PatchTransformer(nn.Module):
    """Positions are sinusoids, so no weight depends on the window's length."""

    def __init__(self, config: ModelConfig, dropout: float = 0.0) -> None:
        super().__init__()
        self.patch, channels = config.patch, len(config.channels)
        self.stem = Stem(channels, config.patch, config.width)
        self.from_stem = nn.Linear(2 * self.stem.filters, config.width)
        self.from_samples = nn.Linear(2 * channels * config.patch, config.width, bias=False)
        nn.init.zeros_(self.from_samples.weight)
        self.blocks = nn.ModuleList(Block(config.width, config.heads, dropout) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.width)

    def forward(self, window: Visible) -> tuple[Tensor, Tensor]:
        """Tokens [batch, tokens, width], and which of them are not padding. Time must be a multiple of the patch."""
        gaps = window.inside[:, None] & ~window.seen
        samples = torch.cat([window.values, gaps], 1).unflatten(2, (-1, self.patch)).transpose(1, 2).flatten(2)
        tokens = self.from_stem(self.stem(window)) + self.from_samples(samples) / self.patch**0.5
        tokens = tokens + 0.5 * _positions(tokens)
        present = window.inside[:, :: self.patch]
        for block in self.blocks:
            tokens = block(tokens, present)
        return self.norm(tokens), present


@torch.no_grad()
def load_encoder(
    encoder: PatchTransformer, config: ModelConfig, source: PatchTransformer, source_config: ModelConfig
) -> None:
    """Only the first layers know channels. A shared channel keeps its weights there, and a new one starts anew."""
    weights, channels = source.state_dict(), len(config.channels)
    if config.channels != source_config.channels:
        places = (find_channel(name, source_config.channels) for name in config.channels)
        shared = {own: other for own, other in enumerate(places) if other is not None}
        own, other = list(shared), list(shared.values())
        # A filter sums over the channels. This keeps the variance of its response, which later layers expect.
        gain = (len(source_config.channels) / channels) ** 0.5

        kernels = encoder.stem.kernels.unflatten(1, (channels, -1)).clone()  # [dilations, channels, taps, filters]
        kernels[:, own] = gain * weights["stem.kernels"].unflatten(1, (len(source_config.channels), -1))[:, other]
        weights["stem.kernels"] = kernels.flatten(1, 2)

        samples = encoder.from_samples.weight.unflatten(1, (2, channels, -1)).clone()  # [width, 2, channels, patch]
        samples[:, :, own] = gain * weights["from_samples.weight"].unflatten(1, (2, -1, config.patch))[:, :, other]
        weights["from_samples.weight"] = samples.flatten(1)
    encoder.load_state_dict(weights)


def pooled(tokens: Tensor, present: Tensor) -> Tensor:
    """[batch, 2 * width]: the mean and the maximum over each window's own tokens."""
    present = present[..., None]
    return torch.cat([(tokens * present).sum(1) / present.sum(1), tokens.masked_fill(~present, -torch.inf).amax(1)], 1)


def _positions(tokens: Tensor) -> Tensor:
    _, count, width = tokens.shape
    rates = 100 ** -torch.linspace(0, 1, (width + 1) // 2, device=tokens.device)
    angles = torch.arange(count, device=tokens.device)[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], 1)[:, :width]
