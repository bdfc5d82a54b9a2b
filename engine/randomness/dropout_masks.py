"""Dropout masks as a function of the seed, the step, the layer, the example and the position within it.

A layer is known by its number among the dropout calls of a scope, which is a micro-batch or a tower within one. The
CPU generator's seed names that place. So whatever restores the generator to run something again, as activation
checkpointing and the gradient cache do, gets the same masks again without knowing of them.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from samestep.engine.randomness.seeding import derive_seed

# Along its last axis, a mask is a window on a fixed pool of random values. That is one copy where a generator would
# draw each value, and padding on the right cannot change it.
_POOL_BITS, _WINDOW = 22, 1 << 16
_POOL = 1 << _POOL_BITS
_SMALL = 1 << 16  # up to which NumPy, with its cheaper calls, is the faster on a CPU
# The offsets of this many dropout calls are computed at once, or of fewer if they would be more than that many numbers.
_CALLS_AT_ONCE, _OFFSETS_AT_ONCE = 32, 1 << 18


@dataclass
class Layout:
    """Which example each row of an activation belongs to or, with `positions`, each token."""

    keys: Tensor  # [examples]
    positions: Tensor | None = None  # [rows, tokens], within the token's own example
    owners: Tensor | None = None  # [rows, tokens], into `keys`. Default: the examples follow each other in one row
    copies: int = 1  # a tensor may hold the rows so many times, one set after the other
    shared_key: int = 0  # for what is drawn once for all examples
    hashes: dict[object, Tensor] = field(default_factory=dict)
    latest: dict[object, tuple[range, Tensor]] = field(default_factory=dict)  # for each shape: calls and their offsets

    @property
    def rows(self) -> int:
        return len(self.keys if self.positions is None else self.positions)

    @cached_property
    def starts(self) -> Tensor:
        """[rows, tokens]: where in its row each token's example begins."""
        assert self.positions is not None
        return torch.arange(self.positions.shape[1], device=self.positions.device) - self.positions

    @cached_property
    def stacked(self) -> "Layout":
        """Of a tensor that holds all `copies`. Each has keys of its own."""
        keys = torch.cat([self.keys + copy * _odd("copy") % 2**62 for copy in range(self.copies)])
        if self.positions is None:
            return Layout(keys)
        owners = torch.cat([self._owners() + copy * len(self.keys) for copy in range(self.copies)])
        return Layout(keys, self.positions.repeat(self.copies, 1), owners)

    def arrange(self, shape: Sequence[int]) -> "tuple[Layout, list[int], int | None] | None":
        """The layout of a tensor, its shape with the rows as an axis of their own, and its token axis if it is packed.

        None if its first axis is not the batch.
        """
        if not shape or not shape[0] or shape[0] % self.rows:
            return None
        if self.copies > 1 and shape[0] % (self.rows * self.copies) == 0:
            return self.stacked.arrange(shape)
        inner = [self.rows, shape[0] // self.rows, *shape[1:]]
        tokens = None if self.positions is None else self.positions.shape[1]
        token_axis = next((axis for axis in range(len(inner) - 1, 0, -1) if inner[axis] == tokens), None)
        return None if token_axis is None and self.rows != len(self.keys) else (self, inner, token_axis)

    def hashed(self, shape: Sequence[int], device: torch.device, token_axis: int | None) -> Tensor:
        """A 64-bit hash of the example and the coordinates, for each index of `shape`, which begins with the rows."""
        name = _name_of(shape, token_axis), device
        if name not in self.hashes:
            keys = self.keys.to(device, non_blocking=True)
            total = _along(keys, shape, 0) if token_axis is None else _along(keys[self._owners()], shape, token_axis)
            # Axes count from the end, so that merging the batch with the heads or the tokens changes nothing.
            for axis in _varying(shape, token_axis):
                places = self.positions if axis == token_axis else torch.arange(shape[axis], device=device)
                assert places is not None
                total = total.add(_along(places, shape, axis), alpha=_odd("axis", len(shape) - axis))
            self.hashes[name] = _mix(total).flatten()
        return self.hashes[name]

    def offsets(self, shape: Sequence[int], device: torch.device, token_axis: int | None, place: "_Place") -> Tensor:
        """Into the pool, for each index of `shape`. Neighbouring calls share the kernels that compute them."""
        name = (_name_of(shape, token_axis), device, place.step_seed, place.scope)
        if name not in self.latest or place.calls not in self.latest[name][0]:
            hashes = self.hashed(shape, device, token_axis)
            count = max(1, min(_CALLS_AT_ONCE, _OFFSETS_AT_ONCE // hashes.numel()))
            first = place.calls - place.calls % count
            calls = range(first, first + count)
            factors = torch.tensor([_odd(place.step_seed, place.scope, call) for call in calls])
            # Multiply and shift: the product's top bits are a universal hash.
            products = factors.to(device, non_blocking=True)[:, None] * hashes
            products >>= 64 - _POOL_BITS
            self.latest[name] = calls, products.bitwise_and_(_POOL - 1)
        calls, offsets = self.latest[name]
        return offsets[place.calls - calls.start].view(*shape)

    def _owners(self) -> Tensor:
        if self.owners is not None:
            return self.owners
        assert self.positions is not None
        return ((self.positions == 0).cumsum(1) - 1).clamp(max=len(self.keys) - 1)


def _varying(shape: Sequence[int], token_axis: int | None) -> list[int]:
    """The axes after the rows along which a hash changes."""
    return [axis for axis in range(1, len(shape)) if shape[axis] > 1 or axis == token_axis]


def _name_of(shape: Sequence[int], token_axis: int | None) -> object:
    """Equal for the shapes that have the same hashes."""
    return tuple((len(shape) - axis, shape[axis], axis == token_axis) for axis in _varying(shape, token_axis))


@dataclass(frozen=True)
class _Place:
    layout: Layout
    step_seed: int
    scope: str
    calls: int = 0


_places: dict[int, _Place] = {}  # by the seed that the CPU generator has there


def _go_to(place: _Place, *path: int | str) -> None:
    seed = derive_seed(*path)
    _places[seed] = place
    torch.default_generator.manual_seed(seed)


def _here() -> tuple[int, _Place | None]:
    seed = torch.default_generator.initial_seed()
    return seed, _places.get(seed)


def begin_micro_batch(layout: Layout, step_seed: int, *path: int | str) -> None:
    """`path` tells this micro-batch from the step's others."""
    _go_to(_Place(layout, step_seed, ""), step_seed, *path)


def end_step() -> None:
    _places.clear()


@contextmanager
def passing_micro_batch(layout: Layout, step_seed: int, *path: int | str) -> Iterator[None]:
    """One that is no part of the step, if a step is running."""
    outer = dict(_places)
    begin_micro_batch(layout, step_seed, *path)
    try:
        yield
    finally:
        _places.clear()
        _places.update(outer)


def example_keys() -> Tensor | None:
    """One for each example of the micro-batch, on the host. None where dropout is not keyed, as in evaluation."""
    place = _here()[1]
    return None if place is None else place.layout.keys


@contextmanager
def dropout_keys(
    scope: str, keys: Tensor | None = None, positions: Tensor | None = None, owners: Tensor | None = None
) -> Iterator[None]:
    """For a part of a model whose first axis is not the micro-batch's examples, in their order.

    `keys` has an int64 for each input that identifies it, by default the examples'. Packed or left-padded rows also
    need `positions`, and `owners` unless they are one row of the inputs in order. `scope` names the part.
    """
    seed, outer = (0, None) if torch.compiler.is_compiling() else _here()
    if outer is None:
        yield
        return
    layout = Layout(outer.layout.keys if keys is None else keys, positions, owners)
    _go_to(_Place(layout, outer.step_seed, f"{outer.scope}/{scope}"), seed, scope)
    try:
        yield
    finally:
        _go_to(outer, seed, "after", scope)


def _next_call() -> _Place | None:
    seed, place = _here()
    if place is not None:
        _go_to(_Place(place.layout, place.step_seed, place.scope, place.calls + 1), seed, "next")
    return place


def next_hashes(shape: Sequence[int], device: torch.device, is_shared: bool) -> Tensor | None:
    """For the next draw of noise: an int64 for each element, whose top bits are uniform. None if it cannot be keyed.

    A shared draw is the same in every micro-batch.
    """
    place = _next_call()
    if place is None:
        return None
    shared = Layout(torch.tensor([place.layout.shared_key])), [1, *shape], None
    if (arranged := shared if is_shared else place.layout.arrange(shape)) is None:
        return None
    layout, inner, token_axis = arranged
    hashes = layout.hashed(inner, device, token_axis).to(device)
    return (hashes * _odd(place.step_seed, place.scope, place.calls)).view(tuple(shape))


def next_offsets(shape: Sequence[int], device: torch.device) -> Tensor | None:
    """Where in the pool each row of the next dropout call's mask begins. None if the first axis is not the batch."""
    place, leading = _next_call(), list(shape[:-1])
    if place is None or (arranged := place.layout.arrange(leading)) is None:
        return None
    layout, inner, token_axis = arranged
    offsets = layout.offsets(inner, device, token_axis, place)
    # A model that computes its own attention weights drops them along the keys, which begin where the example does.
    if token_axis is not None and len(shape) == 4 and shape[-1] == shape[-2] == inner[token_axis]:
        offsets = (offsets - _along(layout.starts, inner, token_axis)) % _POOL
    return offsets.view(leading)


def keep_mask(offsets: Tensor, width: int, p: float) -> Tensor:
    """[*offsets.shape, width], false at a fraction `p` of the places."""
    if width > _WINDOW:
        starts = range(0, width, _WINDOW)
        shifts = {at: at * _odd("window") % _POOL for at in starts}
        return torch.cat([keep_mask((offsets + shifts[at]) % _POOL, min(_WINDOW, width - at), p) for at in starts], -1)
    threshold = min(round(p * 2**16), 2**16 - 1) - 2**15
    if offsets.is_cpu and offsets.numel() * width <= _SMALL:
        return torch.from_numpy(_host_windows()[offsets.numpy(), :width] >= threshold)
    return _windows(_pool_of_masks(offsets.device, threshold), offsets, width)


def random_order(rows: int, count: int, device: torch.device) -> Tensor:
    """[rows, count]: a permutation for each row, keyed like a mask, or else from torch's generator."""
    offsets = next_offsets([rows, count], device)
    values = torch.rand(rows, count, device=device) if offsets is None else _windows(_pool(device), offsets, count)
    return values.argsort(dim=1, stable=True)


def _windows(pool: Tensor, offsets: Tensor, width: int) -> Tensor:
    return pool.unfold(0, width, 1).index_select(0, offsets.flatten()).view(*offsets.shape, width)


@lru_cache(maxsize=8)
def _pool_of_masks(device: torch.device, threshold: int) -> Tensor:
    """So that a mask is one kernel, a gather."""
    return _pool(device) >= threshold


@cache
def _host_windows() -> np.ndarray:
    return np.lib.stride_tricks.sliding_window_view(_pool(torch.device("cpu")).numpy(), _WINDOW)


@cache
def _pool(device: torch.device) -> Tensor:
    """It wraps around. NumPy has frozen RandomState's stream, so an upgrade cannot change the masks."""
    values = np.frombuffer(np.random.RandomState(0).bytes(2 * _POOL), "<i2")
    return torch.from_numpy(np.concatenate([values, values[:_WINDOW]])).to(device, non_blocking=True)


def _along(values: Tensor, shape: Sequence[int], axis: int) -> Tensor:
    """For broadcasting over `shape`: a vector along `axis`, or a matrix along the rows and `axis`."""
    sizes = [1] * len(shape)
    sizes[0] = len(values) if values.ndim == 2 else 1
    sizes[axis] = values.shape[-1]
    return values.reshape(sizes)


def _odd(*name: int | str) -> int:
    return (derive_seed(*name) << 1 | 1) - 2**63


def _mix(values: Tensor) -> Tensor:
    """Xor-shifts and multiplications. The shift of a signed integer is arithmetic, so its top bits are masked off."""
    values = values + _odd("mix")  # or the first example's first row would hash to 0 in every layer and step
    for turn in range(2):
        values = (values ^ (values >> 32) & 0xFFFFFFFF) * _odd("mix", turn)
    return values ^ (values >> 32) & 0xFFFFFFFF
