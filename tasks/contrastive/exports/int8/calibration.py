"""How far each layer's rounding moves a tower's embeddings, and so which layers stay in floating point.

One backward pass measures all layers. Each adds its rounding error, times a factor of zero, to its output. The gradient
of a random projection of the embedding by that factor is what the error would do to the projection, and its mean square
is the squared distance by which the embedding would move.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from samestep.tasks.common.inference import batches
from samestep.tasks.contrastive.exports.int8.rounding import Rounded, round_product, round_weight

_BATCH = 4
_MOST_IN_FLOAT = 0.5  # of a tower's weights. Beyond that, an export would be int8 only in name
_WEIGHTED = (functional.linear, functional.conv2d, functional.embedding)  # each takes its weight second


@dataclass
class Layer:
    key: str  # by which the graph's copy of its weight is found
    rounded: Rounded
    error: float  # the mean squared distance that its rounding moves an embedding, over the embeddings' variance

    @property
    def size(self) -> int:
        return self.rounded.integers.numel()

    @property
    def is_product(self) -> bool:
        """Whether it computes in integers too."""
        return self.rounded.smoothing is not None


def weight_key(weight: np.ndarray) -> str:
    return f"{weight.shape} {xxhash.xxh3_128_hexdigest(np.ascontiguousarray(weight).data)}"


def measure_layers(
    embed: Callable[[list[Any]], Tensor], inputs: Sequence[Any], in_integers: bool, most: int = 16
) -> list[Layer]:
    """`embed` runs a tower on some of the `inputs`. With `in_integers`, linear layers round their inputs too.

    All inputs give the channels' ranges, and `most` of them the errors, which take three times as long.
    """
    with torch.no_grad(), _Ranges() as ranges:
        variance = float(torch.cat([embed(batch) for batch in batches(inputs, _BATCH)]).var(0).sum())
    rounded = {weight: ranges.round(weight, in_integers) for weight in ranges.weights}
    squares, random = torch.zeros(len(rounded)), torch.Generator().manual_seed(0)
    for batch in batches(inputs[:most], _BATCH):
        with torch.enable_grad(), _Errors(rounded, len(batch)) as errors:
            vectors = embed(batch)
        (effects,) = torch.autograd.grad(vectors, errors.factors, torch.randn(vectors.shape, generator=random))
        squares += effects.square().sum(1)
    shares = (squares / len(inputs[:most]) / max(variance, 1e-12)).tolist()
    return [
        Layer(weight_key(each.detach().numpy()), rounded[each], share)
        for each, share in zip(rounded, shares, strict=True)
    ]


def choose_layers(layers: Sequence[Layer], allowed: float) -> list[Layer]:
    """Those to round, so that their errors sum to `allowed`. The ones that do most harm for their size are left out."""
    error, chosen, room = sum(each.error for each in layers), [], {True: 0.0, False: 0.0}
    for layer in layers:  # or a large table would leave room for all the products
        room[layer.is_product] += _MOST_IN_FLOAT * layer.size
    for layer in sorted(layers, key=lambda each: -each.error / each.size):
        if error > allowed and layer.size <= room[layer.is_product]:
            error -= layer.error
            room[layer.is_product] -= layer.size
        else:
            chosen.append(layer)
    return chosen


def _weight_of(function: Any, args: Sequence[Any]) -> Tensor | None:
    is_layer = function in _WEIGHTED and len(args) > 1 and isinstance(args[1], torch.nn.Parameter)
    return args[1] if is_layer else None


class _Ranges(TorchFunctionMode):
    """Finds the layers that run, and for the linear ones the greatest magnitude and the mean of each input channel."""

    def __init__(self) -> None:
        super().__init__()
        self.weights: dict[Tensor, list[tuple[Tensor, Tensor]]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if (weight := _weight_of(func, args)) is not None:
            seen = self.weights.setdefault(weight, [])
            if func is functional.linear:
                rows = args[0].reshape(-1, weight.shape[1])
                seen.append((rows.abs().amax(0), rows.mean(0)))
        return func(*args, **kwargs or {})

    def round(self, weight: Tensor, in_integers: bool) -> Rounded:
        if not (in_integers and self.weights[weight]):
            return round_weight(weight.detach())
        peaks, means = map(torch.stack, zip(*self.weights[weight], strict=True))
        return round_product(weight.detach(), peaks.amax(0), means.mean(0))


class _Errors(TorchFunctionMode):
    def __init__(self, rounded: dict[Tensor, Rounded], count: int) -> None:
        super().__init__()
        self.rounded, self.places = rounded, {weight: place for place, weight in enumerate(rounded)}
        self.factors = torch.zeros(len(rounded), count, requires_grad=True)  # [layers, inputs]

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        if (weight := _weight_of(func, args)) is None or weight not in self.rounded:
            return output
        with torch.no_grad():
            error = self._rounded_output(func, args, kwargs or {}) - output
        factors = self.factors[self.places[weight]]
        factors = factors[:1] if len(output) % len(factors) else factors  # a table of positions serves all inputs
        return output + (error.reshape(len(factors), -1) * factors[:, None]).view(output.shape)

    def _rounded_output(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        inputs, weight, *others = args
        rounded = self.rounded[weight]
        if func is functional.embedding:
            return rounded.integers[inputs] * rounded.scales[inputs]
        if rounded.smoothing is None:
            return func(inputs, rounded.weight(), *others, **kwargs)
        bias = others[0] if others else kwargs.get("bias")
        return rounded.product(inputs) + (0 if bias is None else bias)
