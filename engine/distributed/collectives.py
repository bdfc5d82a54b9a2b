"""What the processes tell each other."""

import errno
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import gather_object
from safetensors import SafetensorError
from torch import Tensor

from samestep.utils.errors import RunError, UserError

T = TypeVar("T")


def all_reduce(accelerator: Accelerator, tensor: Tensor) -> Tensor:
    """Sum over processes, in place."""
    if accelerator.num_processes > 1:
        dist.all_reduce(tensor)
    return tensor


def all_gather_objects(accelerator: Accelerator, value: T) -> list[T]:
    return list(gather_object([value])) if accelerator.num_processes > 1 else [value]


def gather_rows(accelerator: Accelerator, local: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, int]]:
    """Join each tensor's rows over processes, however many each has. Also gives where this process's rows start."""
    if accelerator.num_processes == 1:
        return local, dict.fromkeys(local, 0)
    mine = torch.tensor([[len(rows) for rows in local.values()]], device=accelerator.device)
    counts = accelerator.gather(mine).T.tolist()  # [tensor, process]
    whole, starts = {}, {}
    for (name, rows), sizes in zip(local.items(), counts, strict=True):
        padded = torch.cat([rows, rows.new_zeros(max(sizes) - len(rows), *rows.shape[1:])])
        parts = accelerator.gather(padded).split(max(sizes))
        whole[name] = torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])
        starts[name] = sum(sizes[: accelerator.process_index])
    return whole, starts


def on_all_ranks(accelerator: Accelerator, action: Callable[[], T], doing: str) -> T:
    """Run `action` everywhere and return the main process's result. If it fails anywhere, it fails everywhere."""
    outcome: T | Exception
    try:
        outcome = action()
    except (UserError, RunError) as error:
        outcome = error
    except (OSError, SafetensorError, RuntimeError) as error:
        failure = disk_failure(error, doing)
        if failure is None:
            raise
        outcome = failure
    outcomes = all_gather_objects(accelerator, outcome)
    for each in outcomes:
        if isinstance(each, Exception):
            raise each
    assert not isinstance(outcomes[0], Exception)
    return outcomes[0]


def on_main(accelerator: Accelerator, action: Callable[[], T], doing: str) -> T:
    """Run `action` on the main process while the others wait for its result or its error."""
    return on_all_ranks(accelerator, lambda: [action()] if accelerator.is_main_process else [], doing)[0]


def disk_failure(error: Exception, doing: str) -> RunError | None:
    """safetensors and torch.save each wrap the system's error in one of their own."""
    text = str(error).partition("\n")[0]
    signs = (
        "No space left",
        "File too large",
        "quota exceeded",
        "file write failed",
        "unexpected pos",
        "iostream error",
    )
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or any(sign in text for sign in signs):
        cause, mend = f"the disk is full or a size limit was reached ({text})", "Free some space"
    elif isinstance(error, OSError):
        cause, mend = text, "Mend that"
    else:
        return None
    return RunError(f"Could not {doing}: {cause}. Earlier checkpoints are intact. {mend}, then run the same command.")
