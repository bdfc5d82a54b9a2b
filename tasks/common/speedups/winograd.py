"""3 x 3 convolutions with a third of the multiplications. cuDNN has this method, and torch's CPU kernels do not.

Winograd's F(3, 3), as Lavin and Gray apply it: a 5 x 5 tile of the input and the kernel are evaluated at five points
along each axis, multiplied, and interpolated to a 3 x 3 tile of the output. The result is the same to rounding.
"""

from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_POINTS = (0.0, 1.0, -1.0, 2.0)  # and infinity
# With fewer channels or tiles, the transforms cost more than the products save.
_LEAST_CHANNELS, _LEAST_TILES = 128, 64


def speed_up_convolutions(model: nn.Module, enabled: bool = True) -> None:
    """Without `enabled`, the layers get torch's own convolution back."""
    forward = _forward if enabled else nn.Conv2d.forward
    for layer in model.modules():
        if type(layer) is nn.Conv2d and layer.padding_mode == "zeros" and layer.groups == 1:
            plain = (layer.kernel_size, layer.padding, layer.stride, layer.dilation) == ((3, 3), (1, 1), (1, 1), (1, 1))
            if plain and min(layer.in_channels, layer.out_channels) >= _LEAST_CHANNELS:
                layer.forward = partial(forward, layer)  # type: ignore[method-assign]


def _forward(layer: nn.Conv2d, inputs: Tensor) -> Tensor:
    if not torch.compiler.is_compiling() and _pays(inputs):
        outputs: Tensor = _Convolution.apply(inputs, layer.weight)  # type: ignore[no-untyped-call]
        return outputs if layer.bias is None else outputs + layer.bias[:, None, None]
    return nn.Conv2d.forward(layer, inputs)


def _pays(inputs: Tensor) -> bool:
    """Decided from shapes and hardware, never from a timing, so that a resumed run is bit-identical."""
    if inputs.device.type != "cpu" or torch.is_autocast_enabled("cpu") or not _has_fast_products():
        return False
    count, _, height, width = inputs.shape
    tiles = -(-height // 3) * -(-width // 3)
    return count * tiles >= _LEAST_TILES and 9 * tiles < 1.7 * height * width


@cache
def _has_fast_products() -> bool:
    """MKL's matrix products leave AVX-512 unused on AMD's processors, where oneDNN's convolutions use it."""
    about = Path("/proc/cpuinfo")
    amd = about.exists() and "AuthenticAMD" in about.read_text()
    return not (amd and torch.backends.cpu.get_cpu_capability() == "AVX512")


@cache
def _transforms(dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """For the input [25, 25], the kernel [25, 9] and the output [9, 25]."""

    def evaluation(terms: int) -> Tensor:
        rows = [[point**power for power in range(terms)] for point in _POINTS]
        return torch.tensor([*rows, [0.0] * (terms - 1) + [1.0]], dtype=torch.float64)

    along_an_axis = evaluation(5).inverse().T.contiguous(), evaluation(3), evaluation(3).T.contiguous()
    inputs, kernel, outputs = (torch.kron(each, each).to(dtype) for each in along_an_axis)
    return inputs, kernel, outputs


def _mix(matrix: Tensor, planes: Tensor) -> Tensor:
    return (matrix @ planes.flatten(1)).view(-1, *planes.shape[1:])


def _tiles(pictures: Tensor, side: int) -> Tensor:
    """From [count, channels, height, width] to [side * side, tiles, channels], with a tile every three pixels."""
    border, (height, width) = (side - 3) // 2, pictures.shape[2:]
    margins = (0, 0, border, border + -width % 3, border, border + -height % 3)
    pixels = pictures.permute(0, 2, 3, 1)
    pixels = functional.pad(pixels, margins) if any(margins) else pixels
    return pixels.unfold(1, side, 3).unfold(2, side, 3).permute(4, 5, 0, 1, 2, 3).reshape(side**2, -1, pixels.shape[3])


def _pictures(tiles: Tensor, side: int, count: int, height: int, width: int) -> Tensor:
    """The transpose of `_tiles`: where tiles overlap, they are summed."""
    border, rows, columns = (side - 3) // 2, -(-height // 3), -(-width // 3)
    tiles = tiles.view(side, side, count, rows, columns, -1)
    if border:
        pixels = tiles.new_zeros(count, 3 * rows + 2, 3 * columns + 2, tiles.shape[-1])
        for y, x in product(range(side), repeat=2):
            pixels[:, y : y + 3 * rows : 3, x : x + 3 * columns : 3] += tiles[y, x]
    else:
        pixels = tiles.permute(2, 3, 0, 4, 1, 5).reshape(count, 3 * rows, 3 * columns, -1)
    return pixels[:, border : border + height, border : border + width].contiguous().permute(0, 3, 1, 2)


def _pieces(inputs: Tensor) -> int:
    """How many pictures to take at once: enough for long products, and few enough to stay in the cache."""
    return max(1, 9 * 512 // inputs[0, 0].numel())


class _Convolution(torch.autograd.Function):
    """Keeps only what a plain convolution keeps for the backward pass, and transforms it again there."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(inputs, weight)
        for_inputs, for_kernel, for_outputs = _transforms(inputs.dtype)
        kernel = _mix(for_kernel, weight.permute(2, 3, 0, 1).flatten(0, 1))  # [25, out, in]
        parts = []
        for part in inputs.split(_pieces(inputs)):
            products = _mix(for_inputs, _tiles(part, 5)) @ kernel.mT
            parts.append(_pictures(_mix(for_outputs, products), 3, len(part), *part.shape[2:]))
        return torch.cat(parts)

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (inputs, weight), (inputs_wanted, weight_wanted) = context.saved_tensors, context.needs_input_grad
        for_inputs, for_kernel, for_outputs = _transforms(inputs.dtype)
        kernel = _mix(for_kernel, weight.permute(2, 3, 0, 1).flatten(0, 1))
        to_inputs: list[Tensor] = []
        to_kernel: Any = None
        for part, gradient in zip(inputs.split(_pieces(inputs)), upstream[0].split(_pieces(inputs)), strict=True):
            to_products = _mix(for_outputs.T, _tiles(gradient, 3))
            if inputs_wanted:
                to_inputs.append(_pictures(_mix(for_inputs.T, to_products @ kernel), 5, len(part), *part.shape[2:]))
            if weight_wanted:
                factors = to_products.mT, _mix(for_inputs, _tiles(part, 5))
                to_kernel = torch.bmm(*factors) if to_kernel is None else to_kernel.baddbmm_(*factors)
        to_weight = _mix(for_kernel.T, to_kernel).unflatten(0, (3, 3)).permute(2, 3, 0, 1) if weight_wanted else None
        return torch.cat(to_inputs) if inputs_wanted else None, to_weight
