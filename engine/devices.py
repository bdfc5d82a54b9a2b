"""What differs between kinds of device: their settings, their arithmetic and their memory."""

import ctypes
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from samestep.engine import internals
from samestep.engine.protocols import implements
from samestep.utils.memory import is_out_of_memory

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's names
# Their CUDA kernels add with atomics, so they raise in deterministic mode: see the list in the docstring of
# torch.use_deterministic_algorithms. Vision transformers resize their position embeddings with the first two.
_UNREPEATABLE = (
    "upsample_bicubic2d_backward",
    "_upsample_bicubic2d_aa_backward",
    "_upsample_bilinear2d_aa_backward",
    "_adaptive_avg_pool2d_backward",
)


class MeasuresMemory(Protocol):
    """torch.cuda and torch.xpu, but not torch.mps."""

    def mem_get_info(self, device: torch.device) -> tuple[int, int]:
        """Free and total bytes."""

    def memory_reserved(self, device: torch.device) -> int: ...

    def memory_allocated(self, device: torch.device) -> int: ...

    def max_memory_allocated(self, device: torch.device) -> int: ...

    def reset_peak_memory_stats(self, device: torch.device) -> None: ...


class _NamesDevices(Protocol):
    def get_device_name(self, device: torch.device) -> str: ...


class _CachesMemory(Protocol):
    def empty_cache(self) -> None: ...


class _KnowsBf16(Protocol):
    def is_bf16_supported(self, including_emulation: bool) -> bool: ...


def memory_meter(device: torch.device) -> MeasuresMemory | None:
    module = torch.get_device_module(device)
    return module if implements(module, MeasuresMemory) else None


def free_memory(meter: MeasuresMemory, device: torch.device) -> int:
    """With what the allocator has reserved and does not use."""
    return meter.mem_get_info(device)[0] + meter.memory_reserved(device) - meter.memory_allocated(device)


def device_name(device: torch.device) -> str:
    module = torch.get_device_module(device)
    return module.get_device_name(device) if implements(module, _NamesDevices) else device.type


def empty_cache(device: torch.device) -> None:
    if implements(module := torch.get_device_module(device), _CachesMemory):
        module.empty_cache()


def has_float64(device: torch.device) -> bool:
    """Apple's MPS refuses even an empty tensor of it."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def has_bf16(device: torch.device) -> bool:
    """In its hardware. Emulated, it is slower than float32."""
    if device.type == "cpu":
        return internals.cpu_has_bf16()
    module = torch.get_device_module(device)
    return implements(module, _KnowsBf16) and module.is_bf16_supported(including_emulation=False)


def computing_dtype(like: Tensor) -> torch.dtype:
    """What a matrix product or attention over this tensor would be computed in, given autocast."""
    is_cast = not like.is_meta and torch.is_autocast_enabled(like.device.type) and like.dtype != torch.float64
    return torch.get_autocast_dtype(like.device.type) if is_cast else like.dtype


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def has_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type != "cpu" and dtype in (torch.bfloat16, torch.float16) and _runs_flash_attention(device, dtype)


@cache
def _runs_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    """That depends on the card and on how torch was built, so it is tried."""
    tokens = torch.zeros(1, 1, 8, dtype=dtype, device=device)
    bounds = torch.arange(2, dtype=torch.int32, device=device)
    try:
        varlen_attn(tokens, tokens, tokens, bounds, bounds, 1, 1)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return False
    return True


def allow_tf32(allowed: bool) -> None:
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    torch.backends.cudnn.allow_tf32 = allowed


def avoid_planned_attention() -> None:
    """On an H100 or a B200, torch prefers cuDNN's attention, which builds a plan for each new shape.

    Its cache is keyed by the batch size and both lengths (MHACacheKeyWrapper in aten/src/ATen/native/cudnn/MHA.cpp),
    and here nearly every micro-batch, and every generated token, has new ones. The other kernels take any shape.
    Image towers of one input size turn it on again for their own layers.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


@contextmanager
def full_float32(device: torch.device) -> Iterator[None]:
    """Neither autocast nor TF32, whose 10-bit mantissa ruins a distance that is a difference of large products."""
    before = "highest" if device.type == "cpu" else torch.get_float32_matmul_precision()
    if before != "highest":
        torch.set_float32_matmul_precision("highest")
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        if before != "highest":
            torch.set_float32_matmul_precision(before)


@contextmanager
def repeatable_resizing(device: torch.device) -> Iterator[None]:
    """Compute on the host those gradients of resizing and pooling that have no deterministic GPU kernel."""
    with internals.scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # torch warns of each kernel that is replaced
            for name in _UNREPEATABLE if device.type != "cpu" else ():
                operator = getattr(torch.ops.aten, name).default
                torch.library.register_kernel(operator, device.type, partial(_on_host, operator), lib=library)
        yield


def _on_host(operator: Any, gradient: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    on_host = [each.cpu() if isinstance(each, Tensor) else each for each in args]
    result: Tensor = operator(gradient.cpu(), *on_host, **kwargs)
    return result.to(gradient.device)


def keep_freed_memory() -> None:
    """glibc hands a step's activations back to the system, which then has to clear each page again in the next step."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        for size in (32 << 20, 128 << 20):  # before version 2.35 it refuses the second
            mallopt(_M_MMAP_THRESHOLD, size)
        mallopt(_M_TRIM_THRESHOLD, -1)  # never
