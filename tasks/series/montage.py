"""Starting from an encoder that was trained on other channels: a subset of them, more of them, or another montage."""

import torch

from samestep.readers.series.signal.channels import find_channel
from samestep.tasks.series.config import Card
from samestep.tasks.series.encoder import Encoder


@torch.no_grad()
def load_encoder(encoder: Encoder, card: Card, source: Encoder, source_card: Card) -> None:
    """Only the first layers know channels. A channel keeps its weights there, and a new one keeps its random start."""
    weights, channels = source.state_dict(), len(card.channels)
    if card.channels != source_card.channels:
        places = (find_channel(name, source_card.channels) for name in card.channels)
        shared = {own: other for own, other in enumerate(places) if other is not None}
        own, other = list(shared), list(shared.values())
        # A filter sums over the channels. This keeps the variance of its response, which later layers expect.
        gain = (len(source_card.channels) / channels) ** 0.5

        kernels = encoder.stem.kernels.unflatten(1, (channels, -1)).clone()  # [dilations, channels, taps, filters]
        kernels[:, own] = gain * weights["stem.kernels"].unflatten(1, (len(source_card.channels), -1))[:, other]
        weights["stem.kernels"] = kernels.flatten(1, 2)

        samples = encoder.from_samples.weight.unflatten(1, (2, channels, -1)).clone()  # [width, 2, channels, patch]
        samples[:, :, own] = gain * weights["from_samples.weight"].unflatten(1, (2, -1, card.patch))[:, :, other]
        weights["from_samples.weight"] = samples.flatten(1)
    encoder.load_state_dict(weights)
