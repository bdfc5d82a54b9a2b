"""Large fresh tensors on a CPU. The allocator maps those anew at every step, and Linux clears them 4 kB at a time."""

import mmap
import weakref
from collections import deque
from contextlib import suppress

import torch
from torch import Tensor, nn

_LEAST_BYTES = 32 << 20  # smaller blocks are reused by any allocator that `keep_freed_memory` can set
_spare: deque[mmap.mmap] = deque(maxlen=1)  # the memory of the last of these tensors that was freed


def empty_like(weight: Tensor) -> Tensor:
    """In the last step's memory, or else in pages of 2 MB where the system has them."""
    is_real = type(weight) in (Tensor, nn.Parameter) and not torch.compiler.is_compiling()
    if is_real and weight.is_cpu and weight.nbytes >= _LEAST_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            memory = _memory(weight.nbytes)
            lent = memoryview(memory)  # lives as long as the tensor's storage
            weakref.finalize(lent, _spare.append, memory)
            return torch.frombuffer(lent, dtype=weight.dtype).view(weight.shape).detach()
    return torch.empty_like(weight)


def _memory(size: int) -> mmap.mmap:
    if _spare and len(memory := _spare.pop()) == size:
        return memory
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
