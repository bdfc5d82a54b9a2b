"""Large fresh tensors on a CPU. The allocator maps those anew at every step, and Linux clears them 4 kB at a time."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor, nn

_LEAST_BYTES = 32 << 20  # smaller blocks are reused: see `keep_freed_memory`


def empty_like(weight: Tensor) -> Tensor:
    """In pages of 2 MB where the system has them, which takes a sixth of the time."""
    is_real = type(weight) in (Tensor, nn.Parameter) and not torch.compiler.is_compiling()
    if is_real and weight.is_cpu and weight.nbytes >= _LEAST_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            memory = mmap.mmap(-1, weight.nbytes, mmap.MAP_PRIVATE)
            memory.madvise(mmap.MADV_HUGEPAGE)
            return torch.frombuffer(memory, dtype=weight.dtype).view(weight.shape).detach()
    return torch.empty_like(weight)
