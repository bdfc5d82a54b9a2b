"""torch's random functions, keyed by example as dropout is: diffusion noise, a VAE's samples, masks, and the like.

torch's own function runs first, which checks the arguments and allocates the result. Its values are then replaced.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from samestep.engine import internals
from samestep.engine.calling import StandIns, call_site
from samestep.engine.randomness import dropout
from samestep.engine.randomness.dropout_masks import Layout, next_hashes, passing_micro_batch
from samestep.engine.randomness.generators import is_seeded_by_engine
from samestep.engine.randomness.seeding import derive_seed
from samestep.engine.traits import traits_of

# From the hashes, the result and the call's own arguments to the values.
Fill = Callable[..., Tensor]


def _uniform(hashes: Tensor, like: Tensor) -> Tensor:
    """Strictly between 0 and 1."""
    bits, dtype = (52, torch.float64) if like.dtype == torch.float64 else (23, torch.float32)
    return (hashes >> 64 - bits).to(dtype).add_(0.5).mul_(2.0**-bits).add_(0.5)


def _rand(hashes: Tensor, result: Tensor, *_: Any, **__: Any) -> Tensor:
    return _uniform(hashes, result).clamp_(max=1 - torch.finfo(result.dtype).eps / 2)  # or bf16 would round to 1


def _randn(hashes: Tensor, result: Tensor, *_: Any, **__: Any) -> Tensor:
    return _uniform(hashes, result).mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))


def _normal(hashes: Tensor, result: Tensor, mean: Any = 0.0, std: Any = 1.0, *_: Any, **__: Any) -> Tensor:
    return torch.as_tensor(_randn(hashes, result) * std + mean)


def _between(hashes: Tensor, result: Tensor, low: float = 0.0, to: float = 1.0, **named: Any) -> Tensor:
    start: float = named.get("from", low)
    return _rand(hashes, result) * (to - start) + start


def _exponential(hashes: Tensor, result: Tensor, lambd: float = 1.0, **_: Any) -> Tensor:
    return _uniform(hashes, result).log_().div_(-lambd)


def _randint(hashes: Tensor, result: Tensor, *positional: Any, **named: Any) -> Tensor:
    numbers = [int(each) for each in positional if not isinstance(each, tuple | list)]
    *lows, high = [*numbers, named["high"]] if "high" in named else numbers
    low = lows[0] if lows else named.get("low", 0)
    return torch.as_tensor((hashes ^ hashes >> 32) % (high - low) + low)


def _bernoulli(hashes: Tensor, result: Tensor, input: Any = 0.5, p: Any = None, **_: Any) -> Tensor:
    return torch.as_tensor(_uniform(hashes, result) < (input if p is None else p))


def _inverse_cdf(hashes: Tensor, result: Tensor, input: Tensor, *_: Any, **__: Any) -> Tensor:
    sums = input.to(torch.promote_types(input.dtype, torch.float32)).cumsum(-1)
    return torch.searchsorted(sums, _uniform(hashes.view_as(result), sums) * sums[..., -1:])


def _permutation(hashes: Tensor, *_: Any, **__: Any) -> Tensor:
    return hashes.argsort()


def _after_first(fill: Fill) -> Fill:
    """For a method, or a `_like` function, whose first argument only gives the shape."""
    return lambda hashes, result, *positional, **named: fill(hashes, result, *positional[1:], **named)


# Those without a fill have no simple inverse, and are drawn one example at a time.
_FUNCTIONS: dict[Any, Fill | None] = {
    **dict.fromkeys((torch.rand, torch.rand_like), _rand),
    **dict.fromkeys((torch.randn, torch.randn_like), _randn),
    torch.randint: _randint,
    torch.randint_like: _after_first(_randint),
    torch.normal: _normal,
    torch.bernoulli: _bernoulli,
    torch.multinomial: _inverse_cdf,
    torch.randperm: _permutation,
    **dict.fromkeys((torch.poisson, torch.binomial, internals.GAMMA, internals.DIRICHLET)),
}
_METHODS: dict[str, Fill | None] = {
    "uniform_": _after_first(_between),
    "normal_": _after_first(_normal),
    "exponential_": _after_first(_exponential),
    "bernoulli_": _after_first(_bernoulli),
    "bernoulli": _bernoulli,
    "multinomial": _inverse_cdf,
    **dict.fromkeys(("random_", "geometric_", "cauchy_", "log_normal_")),
}
_ORIGINAL_METHODS = {name: getattr(Tensor, name) for name in _METHODS}


class KeyedNoise:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.seen: dict[str, set[tuple[int, ...]]] | None = None  # if a dict, it gets each call site's shapes
        self.stand_ins = StandIns(module, {each: self._keyed(each, fill) for each, fill in _FUNCTIONS.items()}, torch)
        self.methods = {name: self._keyed(_ORIGINAL_METHODS[name], fill) for name, fill in _METHODS.items()}

    @contextmanager
    def in_place(self) -> Iterator[None]:
        outer = {name: vars(Tensor)[name] for name in self.methods if name in vars(Tensor)}
        for name, method in self.methods.items():
            setattr(Tensor, name, method)
        try:
            with self.stand_ins.in_place():
                yield
        finally:
            for name in self.methods:
                delattr(Tensor, name)
            for name, method in outer.items():
                setattr(Tensor, name, method)

    def _keyed(self, original: Callable[..., Tensor], fill: Fill | None) -> Callable[..., Tensor]:
        def keyed(*positional: Any, **named: Any) -> Tensor:
            with internals.without_torch_function():
                return self._draw(original, fill, positional, named)

        uncompiled: Callable[..., Tensor] = torch.compiler.disable(keyed)
        return uncompiled

    def _draw(self, original: Callable[..., Tensor], fill: Fill | None, positional: Any, named: Any) -> Tensor:
        result = original(*positional, **named)
        generator = named.pop("generator", None)
        is_plain = result.layout == torch.strided and not (result.is_meta or result.is_complex()) and result.numel()
        if (
            not is_plain
            or internals.is_traced(result)
            or (generator is not None and not is_seeded_by_engine(generator))
        ):
            return result
        shape = tuple(result.shape)
        if fill is _inverse_cdf:
            has_replacement = positional[2] if len(positional) > 2 else named.get("replacement")
            fill = fill if has_replacement or shape[-1] == 1 else None
            shape = shape[1:] if fill and len(shape) == 2 and shape[0] == 1 else shape  # samples of one distribution

        shared = traits_of(self.module).shared_draws
        site = call_site() if shared or self.seen is not None else ""
        if self.seen is not None:
            self.seen.setdefault(site, set()).add(shape)
        is_shared = site in shared or not shape or fill is _permutation
        hashes = next_hashes(shape if fill else shape[:1], result.device, is_shared)
        if hashes is None:
            dropout.unkeyed.setdefault(dropout.calling_layer(), f"torch.{original.__name__}")
            return result
        if fill is None:
            values = _one_at_a_time(original, hashes, result, positional, named)
            if not original.__name__.endswith("_"):
                return values  # a gamma sample has a gradient
        else:
            with torch.no_grad():
                values = fill(hashes, result, *positional, **named)
        result.detach().copy_(values)
        return result


@cache
def _noise_without_model() -> KeyedNoise:
    return KeyedNoise(nn.Identity())


@contextmanager
def keyed_collation(keys: list[int], seed: int, micro_batch: int) -> Iterator[None]:
    """For a collate function that draws for each example, as masked language modelling's does."""
    layout = Layout(torch.tensor(keys), shared_key=derive_seed(seed, micro_batch))
    with _noise_without_model().in_place(), passing_micro_batch(layout, seed, micro_batch):
        yield


def _one_at_a_time(
    original: Callable[..., Tensor], hashes: Tensor, result: Tensor, positional: Any, named: Any
) -> Tensor:
    """On the host, from a generator for each row."""
    first = positional[0]
    is_one_draw = not result.ndim or (
        first.ndim == 1 and original.__name__ in ("multinomial", internals.DIRICHLET.__name__)
    )
    rows, generator = [], torch.Generator()
    for row, seed in enumerate(hashes.flatten()[: 1 if is_one_draw else None].tolist()):
        own = [
            (each if is_one_draw else each[row]).cpu().clone() if isinstance(each, Tensor) else each
            for each in positional
        ]
        rows.append(original(*own, **named, generator=generator.manual_seed(seed >> 32 & 0xFFFFFFFF)))
    return (rows[0] if is_one_draw else torch.stack(rows)).to(result.device)
