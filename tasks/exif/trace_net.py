"""A small network for the traces that cameras leave. Importing this lets transformers' AutoModel load it.

Noise, sharpening and compression change a pixel by a level or two, and the scene by a hundred. A general network needs
millions of photos to look past the scene, so this one is handed each pixel's difference from its neighbours.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndNoAttention

# About how many of a byte's levels make one unit of the normalised pixels.
_LEVELS = 68


class TraceConfig(PreTrainedConfig):  # type: ignore[misc]
    model_type = "samestep_traces"
    hidden_sizes: list[int] | tuple[int, ...] = (32, 64, 128)


class TraceNet(PreTrainedModel):  # type: ignore[misc]
    config_class = TraceConfig
    main_input_name = "pixel_values"

    def __init__(self, config: TraceConfig) -> None:
        super().__init__(config)
        widths = config.hidden_sizes
        stages = [nn.Conv2d(6, widths[0], 4, stride=2), *(nn.Conv2d(a, b, 3, 2, 1) for a, b in pairwise(widths))]
        self.stages = nn.ModuleList(
            nn.Sequential(down, nn.ReLU(), nn.Conv2d(width, width, 1), nn.ReLU())
            for down, width in zip(stages, widths, strict=True)
        )
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Conv2d) and module.bias is not None:
            nn.init.kaiming_normal_(module.weight, nonlinearity="relu")
            nn.init.zeros_(module.bias)

    def forward(self, pixel_values: Tensor) -> BaseModelOutputWithPoolingAndNoAttention:
        hidden = _with_residuals(pixel_values).contiguous(memory_format=torch.channels_last)
        for stage in self.stages:
            hidden = stage(hidden)
        return BaseModelOutputWithPoolingAndNoAttention(last_hidden_state=hidden, pooler_output=hidden.mean((2, 3)))


def _with_residuals(pixels: Tensor) -> Tensor:
    """[patches, 6, side - 2, side - 2]: the colours, and the fine detail of green, red - green and blue - green."""
    pixels = pixels.contiguous()
    inner = pixels[..., 1:-1, 1:-1]
    around = pixels[..., :-2, 1:-1] + pixels[..., 2:, 1:-1] + pixels[..., 1:-1, :-2] + pixels[..., 1:-1, 2:]
    red, green, blue = ((inner - around / 4) * _LEVELS).unbind(1)
    detail = torch.stack([green, red - green, blue - green], 1)
    # On a logarithmic scale, so that an edge does not drown the noise beside it.
    return torch.cat([inner * COLOUR, detail.abs().log1p().copysign(detail)], 1)


COLOUR = 0.25
AutoConfig.register(TraceConfig.model_type, TraceConfig)
AutoModel.register(TraceConfig, TraceNet)
