"""The memory that autograd's graphs take: counting it, doing without it, and how much of it a run can spare."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from accelerate import DistributedType
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from samestep.engine.devices import memory_meter
from samestep.engine.distributed.backends import Backend
from samestep.utils.logger import Logger
from samestep.utils.options import TrainOptions


@dataclass
class Saved:
    size: int = 0  # in bytes


@contextlib.contextmanager
def counting_saved(module: nn.Module, limit: int | None = None) -> Iterator[Saved]:
    """What forward passes save for backward, apart from the parameters. More than `limit` raises MemoryError."""
    saved, counted = Saved(), {each.untyped_storage().data_ptr() for each in module.parameters()}

    def count(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided and (storage := tensor.untyped_storage()).data_ptr() not in counted:
            counted.add(storage.data_ptr())
            saved.size += storage.nbytes()
        if limit is not None and saved.size > limit:
            raise MemoryError
        return tensor.detach()

    with saved_tensors_hooks(count, lambda tensor: tensor):
        yield saved


def saving_nothing() -> saved_tensors_hooks:
    """As lean as `no_grad`, but with the kernels, and so the rounding, of a pass that keeps its graph."""
    return saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing)


def graph_memory(args: TrainOptions, backend: Backend, logger: Logger) -> int | None:
    """Bytes for the graphs that the gradient cache keeps. None where a forward pass cannot wait for its backward."""
    asked, accelerator = args.graph_memory_gb, backend.accelerator
    if (
        args.bitwise
        or args.compile
        or accelerator.distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED)
    ):
        if asked:
            logger.warn("--graph_memory_gb does nothing with --bitwise, --compile, FSDP or DeepSpeed.")
        return None
    if asked is not None:
        return int(asked * 2**30)
    device = accelerator.device
    meter = memory_meter(device)
    # Under activation checkpointing, what is saved says little about what the backward pass needs.
    if args.gradient_checkpointing or (meter is None and device.type != "cpu"):
        return 0
    free = meter.mem_get_info(device)[0] if meter else host_memory()
    # Half of the rest is left for the backward pass's temporaries.
    return max(0, free - backend.gradient_bytes - backend.state_bytes(bool(args.ema_decay))) // 2


def host_memory() -> int:
    """This process's share of what is available."""
    available = int(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError):  # a container's limit, where there is one
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        available = min(available, limit - psutil.Process().memory_info().rss)
    return available // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
