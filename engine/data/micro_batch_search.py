"""The micro-batch size of a run, and for `--micro_batch_size auto` the largest that fits in memory."""

import contextlib
import copy
import gc
import math
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
import torch
from accelerate import DistributedType
from accelerate.utils.memory import should_reduce_batch_size
from torch import Tensor

from samestep.engine.data.loading import StepReader, to_device
from samestep.engine.data.order import UNCUT, Position, Source, Step
from samestep.engine.distributed.backends import Backend, copy_into
from samestep.engine.distributed.collectives import all_gather_objects
from samestep.engine.modules import batch_norms, layers_with_extra_state
from samestep.engine.plans import losses_of
from samestep.engine.state import State
from samestep.utils.errors import UserError
from samestep.utils.options import TrainOptions


def choose_micro_batch(args: TrainOptions, state: State, backend: Backend, source: Source) -> int:
    processes, asked = backend.accelerator.num_processes, args.micro_batch_size
    processes = 1 if args.bitwise else processes  # then the micro-batches are those of a single process
    share = math.ceil(args.batch_size / processes)
    if args.bitwise and asked == "auto":
        raise UserError("--bitwise needs one --micro_batch_size on every machine. Give a number in place of auto.")
    if source.items_are_batches and asked is not None and (asked == "auto" or asked < (source.batch_size or 1)):
        raise UserError(f"The loader's items are batches already, so --micro_batch_size {asked} cannot cut them.")
    if asked == "auto":
        # A resumed run keeps the size that it had for as long as that fits, so that its sums keep their order.
        share = min(share, state.micro_batch_size) if state.step and state.processes == processes else share
        return largest_micro_batch(backend, source, args.seed, share)
    # The loader's own batches stay as they are, unless there are too few for every process to get one.
    if source.items_are_batches or (source.makes_batches and source.units_per_step(args.batch_size) >= processes):
        share = UNCUT
    return share if asked is None else min(share, asked)


def largest_micro_batch(backend: Backend, source: Source, seed: int, share: int) -> int:
    """Try forward and backward on the longest examples: double until it fails, then bisect."""
    accelerator, module = backend.accelerator, backend.module
    if accelerator.distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED):
        raise UserError("--micro_batch_size auto cannot try sizes under FSDP or DeepSpeed. Give a number.")
    items = next(source.steps(seed, share, Position(), training=False)).items
    if source.lengths is not None:
        items = [(index, index) for index in np.argsort(source.lengths)[::-1][:share].tolist()]
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    layers = layers_with_extra_state(module).values()
    extra_states = [copy.deepcopy(layer.get_extra_state()) for layer in layers]

    def fits(size: int) -> bool:
        batches = StepReader(source, seed, 1, 0, size).load(Step(0, items[:size], Position())).batches
        try:
            with _memory_limit(backend), accelerator.no_sync(backend.model):
                for batch in to_device(batches, accelerator.device):
                    with accelerator.autocast():
                        loss = losses_of(module(batch))["loss"]
                    loss.backward()
        except (MemoryError, RuntimeError) as error:
            if not isinstance(error, MemoryError | torch.OutOfMemoryError) and not should_reduce_batch_size(error):
                raise
            return False
        return True

    good, bad = 0, len(items) + 1
    size = min(len(items), 2 if batch_norms(module) else 1)
    while good + 1 < bad:
        good, bad = (size, bad) if fits(size) else (good, size)
        size = min(2 * good, len(items)) if bad > len(items) else (good + bad) // 2
        backend.zero_grad()
        if bad <= len(items):
            gc.collect()
            if accelerator.device.type == "cuda":
                torch.cuda.empty_cache()
    for buffer, value in buffers:
        copy_into(buffer, value)
    for layer, extra_state in zip(layers, extra_states, strict=True):
        layer.set_extra_state(extra_state)
    found = min(all_gather_objects(accelerator, good))
    if found == 0:
        raise UserError("Not even one example fits in memory. Try --gradient_checkpointing, bf16, or a smaller model.")
    return found


@contextlib.contextmanager
def _memory_limit(backend: Backend) -> Iterator[None]:
    """Leave room for what a real step adds: two moments and an accumulated gradient for each weight."""
    reserve = 3 * sum(each.numel() * each.element_size() for each in backend.trainable)
    device = backend.accelerator.device
    if device.type != "cpu":
        margin = torch.cuda.mem_get_info(device)[1] // 20 if device.type == "cuda" else 0
        ballast = torch.empty(reserve + margin, dtype=torch.uint8, device=device)
        yield
        del ballast
        return

    # Linux kills a process that runs out of memory, so count what autograd keeps and stop in time. Half is left
    # for the backward pass's own temporaries.
    left = (_available_memory() // int(os.environ.get("LOCAL_WORLD_SIZE", "1")) - reserve) // 2
    counted = {each.untyped_storage().data_ptr() for each in backend.module.parameters()}

    def count(tensor: Tensor) -> Tensor:
        nonlocal left
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in counted:
            counted.add(storage.data_ptr())
            left -= storage.nbytes()
        if left < 0:
            raise MemoryError
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        yield


def _available_memory() -> int:
    available = int(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError):  # a container's limit, where there is one
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        available = min(available, limit - psutil.Process().memory_info().rss)
    return available
