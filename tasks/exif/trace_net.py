"""A small network for the traces that cameras leave. Importing this lets transformers' AutoModel load it.

Noise, sharpening and compression change a pixel by a level or two, and the scene by a hundred. A general network needs
millions of photos to look past the scene, so this one sees only each pixel's difference from its neighbours.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndNoAttention

# About how many of a byte's levels make one unit of the normalised pixels.
_LEVELS = 68
# Restores the variance that centring takes from a ReLU's output: 1 / sqrt(1 - 1 / pi).
_GAIN = 1.2


class TraceConfig(PreTrainedConfig):  # type: ignore[misc]
    model_type = "samestep_traces"
    hidden_sizes: list[int] | tuple[int, ...] = (32, 64, 128)


class CentredConv(nn.Conv2d):
    """Filters that sum to zero. Without BatchNorm, the mean that ReLUs add would make all patches look alike."""

    def forward(self, hidden: Tensor) -> Tensor:
        weight = self.weight - self.weight.mean((1, 2, 3), keepdim=True)
        return nn.functional.conv2d(hidden, _GAIN * weight, self.bias, self.stride, self.padding)


class TraceNet(PreTrainedModel):  # type: ignore[misc]
    config_class = TraceConfig
    main_input_name = "pixel_values"

    def __init__(self, config: TraceConfig) -> None:
        super().__init__(config)
        widths = config.hidden_sizes
        halvers = [nn.Conv2d(3, widths[0], 4, stride=2), *(CentredConv(a, b, 3, 2, 1) for a, b in pairwise(widths))]
        self.stages = nn.ModuleList(
            nn.Sequential(halve, nn.ReLU(inplace=True), CentredConv(width, width, 1), nn.ReLU(inplace=True))
            for halve, width in zip(halvers, widths, strict=True)
        )
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Conv2d) and module.bias is not None:
            nn.init.kaiming_normal_(module.weight, nonlinearity="relu")
            nn.init.zeros_(module.bias)

    def forward(self, pixel_values: Tensor) -> BaseModelOutputWithPoolingAndNoAttention:
        hidden = _fine_detail(pixel_values).contiguous(memory_format=torch.channels_last)
        for stage in self.stages:
            hidden = stage(hidden)
        return BaseModelOutputWithPoolingAndNoAttention(last_hidden_state=hidden, pooler_output=hidden.mean((2, 3)))


def _fine_detail(pixels: Tensor) -> Tensor:
    """[patches, 3, side - 2, side - 2], of green, red - green and blue - green."""
    pixels = pixels.contiguous()
    around = pixels[..., :-2, 1:-1] + pixels[..., 2:, 1:-1] + pixels[..., 1:-1, :-2] + pixels[..., 1:-1, 2:]
    red, green, blue = ((pixels[..., 1:-1, 1:-1] - around / 4) * _LEVELS).unbind(1)
    detail = torch.stack([green, red - green, blue - green], 1)
    # On a logarithmic scale, so that an edge does not drown the noise beside it.
    return detail.abs().log1p().copysign(detail)


AutoConfig.register(TraceConfig.model_type, TraceConfig)
AutoModel.register(TraceConfig, TraceNet)
