"""How a step's tensors travel: from a loader worker to its rank in one buffer, and on to the device."""

import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import Tensor

from samestep.engine import internals

_ALIGNMENT = 16  # bytes of the widest dtype
# Below this many bytes, the worker's pipe is quicker than handing over shared memory.
_PIPE_LIMIT = 1 << 16


@dataclass
class Packed:
    """Any value, with the bytes of all its tensors in one buffer.

    torch would send each tensor as a file descriptor of its own. A step of many micro-batches then passes `ulimit -n`
    in the worker's queue thread, which drops the step and leaves the run waiting for it.
    """

    skeleton: bytes
    buffer: Tensor | bytearray

    @classmethod
    def of(cls, value: object) -> "Packed":
        packer = _Packer(value)
        buffer = _allocate(packer.size)
        target = _as_tensor(buffer)
        for start, part in packer.parts:
            target[start : start + len(part)] = part
        return cls(packer.file.getvalue(), buffer)

    def unpack(self, copy: Callable[[Tensor], Tensor] = Tensor.clone) -> Any:
        """The tensors are copies, so that one which a model keeps does not keep the buffer's descriptor open."""
        return _Unpacker(self, copy).load()

    def pin_memory(self) -> Any:
        """The DataLoader calls this in its pinning thread."""
        return self.unpack(Tensor.pin_memory)


def packed_size(value: object) -> int | None:
    """The bytes that a worker would send. None if it could not: pickle refuses, or a tensor is on a device."""
    try:
        packer = _Packer(value, host_only=True)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError):
        return None
    return packer.size + packer.file.tell()


class _Packer(ForkingPickler):
    def __init__(self, value: object, host_only: bool = False) -> None:
        self.file, self.host_only = io.BytesIO(), host_only
        super().__init__(self.file)
        self.parts: list[tuple[int, Tensor]] = []  # where each tensor's bytes go, and the bytes
        self.size = 0
        self.dump(value)

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return None
        if self.host_only and not value.is_cpu:
            raise pickle.PicklingError("A forked process cannot use its parent's device.")
        is_plain = type(value) is Tensor and value.is_cpu and value.layout == torch.strided
        if not is_plain or value.is_nested or value.is_quantized or value.is_conj() or value.requires_grad:
            return None
        # The strides stay as they are, since kernels choose their order of summation by them.
        shape, strides = tuple(value.shape), value.stride()
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if value.numel() else 0
        part, start = value.as_strided((span,), (1,)).view(torch.uint8), self.size
        self.parts.append((start, part))
        self.size += len(part) + -len(part) % _ALIGNMENT
        return start, len(part), value.dtype, shape, strides


class _Unpacker(pickle.Unpickler):
    def __init__(self, packed: Packed, copy: Callable[[Tensor], Tensor]) -> None:
        super().__init__(io.BytesIO(packed.skeleton))
        self.buffer, self.copy = _as_tensor(packed.buffer), copy

    def persistent_load(self, described: Any) -> Tensor:
        start, size, dtype, shape, strides = described
        flat = self.copy(self.buffer[start : start + size].view(dtype))
        return flat.as_strided(shape, strides).detach()


def _allocate(size: int) -> Tensor | bytearray:
    if size > _PIPE_LIMIT:
        try:
            return internals.shared_bytes(size)
        except RuntimeError:  # /dev/shm is full. Docker gives it 64 MB unless told otherwise.
            pass
    return bytearray(max(size, 1))


def _as_tensor(buffer: Tensor | bytearray) -> Tensor:
    return buffer if isinstance(buffer, Tensor) else torch.frombuffer(buffer, dtype=torch.uint8)


def to_device(batch: Any, device: torch.device) -> Any:
    return batch if device.type == "cpu" else recursively_apply(lambda t: t.to(device, non_blocking=True), batch)


class Uploader:
    """Copies batches to a GPU on a stream of its own, so that the copy runs beside the step before it.

    This is the pattern of "CUDA streams" in torch's notes on CUDA semantics. Other devices copy on their one queue.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def start(self, batches: list[Any]) -> list[Any]:
        if self.stream is None:
            return list(to_device(batches, self.device))
        with torch.cuda.stream(self.stream):
            return list(to_device(batches, self.device))

    def finish(self, batches: list[Any]) -> None:
        """Make later kernels wait for the copy. The host does not wait."""
        if self.stream is not None:
            compute = torch.cuda.current_stream(self.device)
            compute.wait_stream(self.stream)
            # The allocator would otherwise give their memory to the next copy while kernels still read it.
            recursively_apply(lambda tensor: tensor.record_stream(compute) or tensor, batches)
