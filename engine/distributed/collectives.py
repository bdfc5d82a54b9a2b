"""What the processes tell each other."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor

from samestep.engine.devices import has_float64
from samestep.utils.errors import RunError, UserError, is_disk_full

T = TypeVar("T")


def all_reduce(accelerator: Accelerator, tensor: Tensor) -> Tensor:
    """Sum over processes, in place."""
    if accelerator.num_processes > 1:
        dist.all_reduce(tensor)
    return tensor


def wide_float(device: torch.device) -> torch.dtype:
    """The type that sums are made in."""
    return torch.float64 if has_float64(device) else torch.float32


def all_gather_objects(accelerator: Accelerator, value: T) -> list[T]:
    return list(gather_object([value])) if accelerator.num_processes > 1 else [value]


def gather_rows(accelerator: Accelerator, local: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, int]]:
    """Join each tensor's rows over processes, however many each has. Also gives where this process's rows start."""
    if accelerator.num_processes == 1:
        return local, dict.fromkeys(local, 0)
    mine = torch.tensor([[len(rows) for rows in local.values()]], device=accelerator.device)
    counts = accelerator.gather(mine).T.tolist()  # [tensor, process]
    joined, starts = {}, {}
    for (name, rows), sizes in zip(local.items(), counts, strict=True):
        padded = torch.cat([rows, rows.new_zeros(max(sizes) - len(rows), *rows.shape[1:])])
        parts = accelerator.gather(padded).split(max(sizes)) if any(sizes) else [padded] * len(sizes)
        joined[name] = torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])
        starts[name] = sum(sizes[: accelerator.process_index])
    return joined, starts


@contextmanager
def failing_together(accelerator: Accelerator, doing: str) -> Iterator[None]:
    """All processes enter. A known error in one is raised in all, so that none waits for the others."""
    failure: Exception | None = None
    try:
        yield
    except (UserError, RunError) as error:
        failure = error
    except Exception as error:
        failure = disk_failure(error, doing)
        if failure is None:
            raise
    for each in all_gather_objects(accelerator, failure):
        if each is not None:
            raise each


def on_all_ranks(accelerator: Accelerator, action: Callable[[], T], doing: str) -> T:
    """Run `action` everywhere and return the main process's result. If it fails anywhere, it fails everywhere."""
    with failing_together(accelerator, doing):
        result = action()
    return all_gather_objects(accelerator, result)[0]


def on_main(accelerator: Accelerator, action: Callable[[], T], doing: str) -> T:
    """Run `action` on the main process while the others wait for its result or its error."""
    return on_all_ranks(accelerator, lambda: [action()] if accelerator.is_main_process else [], doing)[0]


def disk_failure(error: Exception, doing: str) -> RunError | None:
    """safetensors and torch.save each wrap the system's error in one of their own."""
    text = str(error).partition("\n")[0]
    if is_disk_full(error):
        cause, fix = f"the disk is full or a size limit was reached ({text})", "Free some space"
    elif isinstance(error, OSError):
        cause, fix = text, "Fix that"
    else:
        return None
    return RunError(f"Could not {doing}: {cause}. Earlier checkpoints are intact. {fix}, then run the same command.")
