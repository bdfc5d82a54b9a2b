"""A tensor that holds no memory, and reads or computes its values whenever an operation needs them.

A meta tensor has no values at all, so a model made of those could not be checked, measured or fingerprinted before it
is sharded. A model made of these is an ordinary model that has one weight in memory at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import EllipsisType
from typing import Any, cast

import torch
from torch import Tensor, nn

from samestep.engine import internals

Rows = slice | EllipsisType
Read = Callable[[Rows], Tensor]  # gives a new tensor each time, of any dtype
View = Callable[[Tensor], Tensor]

_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


@dataclass
class _Contents:
    """What a tensor and its views share."""

    read: Read
    layout: Tensor  # on the meta device
    device: torch.device
    kept: Tensor | None = None  # once something has written to it


class Deferred(Tensor):
    contents: _Contents
    view_of: View | None

    __torch_function__ = internals.NO_TORCH_FUNCTION

    def __new__(cls, contents: _Contents, view_of: View | None = None) -> "Deferred":
        tensor = internals.tensor_without_storage(cls, _viewed(view_of, contents.layout), contents.device)
        tensor.contents, tensor.view_of = contents, view_of
        return cast(Deferred, tensor)

    def read(self, rows: Rows = ..., dtype: torch.dtype | None = None) -> Tensor:
        """An ordinary tensor. From a file, only `rows` are read."""
        contents, dtype = self.contents, dtype or self.dtype
        if contents.kept is None and self.view_of is None:
            return contents.read(rows).to(contents.device, dtype)
        base = Deferred(contents).read() if contents.kept is None else contents.kept
        return _viewed(self.view_of, base)[rows].to(dtype)

    def keep(self) -> Tensor:
        """The same, but the values stay in memory, and writing to the result changes them."""
        self.contents.kept = Deferred(self.contents).read()
        return self.read()

    def as_dtype(self, dtype: torch.dtype) -> "Deferred":
        return deferred(
            partial(Deferred(self.contents, self.view_of).read, dtype=dtype), self.shape, dtype, self.device
        )

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, Deferred):
            if func in _ALIASES:
                return Deferred(first.contents, first.view_of)
            if func.is_view and internals.returns_one_tensor(func):
                inner = first.view_of
                return Deferred(first.contents, lambda base: func(_viewed(inner, base), *args[1:], **kwargs))
            if _deferred_write(func, first, args[1:], kwargs):
                return first
        for each in [first] if func.is_view else internals.written_tensors(func, args, kwargs):
            if isinstance(each, Deferred):
                each.keep()
        read_args, read_kwargs = internals.map_arguments(Deferred, cls.read, (args, kwargs))
        return func(*read_args, **read_kwargs)

    # These do not pass through the dispatcher.

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:
            replace_values(self, value)

    def data_ptr(self) -> int:
        return self.keep().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.keep().untyped_storage()

    def numpy(self, *, force: bool = False) -> Any:
        return self.keep().numpy(force=force)

    def tolist(self) -> Any:
        return self.read().tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._like_self(self.read().clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._like_self(self.read()).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred(shape={tuple(self.shape)}, dtype={self.dtype})"

    def _like_self(self, value: Tensor) -> Tensor:
        return nn.Parameter(value, self.requires_grad) if isinstance(self, nn.Parameter) else value


def deferred(read: Read, shape: Any, dtype: torch.dtype, device: torch.device | str = "cpu") -> Deferred:
    return Deferred(_Contents(read, torch.empty(shape, dtype=dtype, device="meta"), torch.device(device)))


def computed(compute: Callable[[], Tensor], shape: Any, dtype: torch.dtype) -> Deferred:
    """In host memory, wherever `compute` works."""
    return deferred(lambda rows: compute()[rows], shape, dtype)


def values_of(tensor: Tensor, rows: Rows = ...) -> Tensor:
    """Of any tensor, deferred or not."""
    return tensor.read(rows) if isinstance(tensor, Deferred) else tensor.detach()[rows]


def replace_values(parameter: Tensor, value: Tensor) -> None:
    """The parameter stays the object that optimizers and tied layers hold, though its type and device change."""
    torch.utils.swap_tensors(parameter, nn.Parameter(value.detach(), parameter.requires_grad))


def _viewed(view_of: View | None, base: Tensor) -> Tensor:
    return base if view_of is None else view_of(base)


def _deferred_write(func: Any, target: Deferred, args: Any, kwargs: dict[str, Any]) -> bool:
    """Initialising and loading a weight overwrite all of it, so they can wait. Says whether `func` is one of those."""
    contents = target.contents
    if contents.kept is not None or target.view_of is not None or contents.device.type != "cpu":
        return False
    if func is torch.ops.aten.copy_.default:
        source = args[0]
        is_plain = isinstance(source, Deferred) and source.view_of is None and source.contents.kept is None
        if is_plain and source.shape == target.shape:
            contents.read = source.contents.read
            return True
    elif func in (torch.ops.aten.uniform_.default, torch.ops.aten.normal_.default) and not kwargs.get("generator"):
        state = torch.get_rng_state()

        def draw(generator: torch.Generator | None) -> Tensor:
            drawn: Tensor = func(torch.empty_like(contents.layout, device="cpu"), *args, generator=generator)
            return drawn

        draw(None)  # later weights must get the numbers that they would get after this one
        contents.read = lambda rows: draw(torch.Generator().set_state(state))[rows]
        return True
    return False
