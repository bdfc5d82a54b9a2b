"""Recognising a failed allocation, and saying which options would help."""

import errno
import os
import re
from dataclasses import fields
from typing import Any

from samestep.utils.options import rules_of

# Only a GPU's own allocator raises a class of its own. cuBLAS, cuDNN, MPS and a CPU give a RuntimeError, and NumPy
# at times a ValueError.
_ON_DEVICE = ("out of memory", "_STATUS_ALLOC_FAILED")
_ON_HOST = ("can't allocate memory", "not enough memory", "size calculation overflowed", "array is too big")


def is_out_of_memory(error: BaseException) -> bool:
    return _is_on_device(error) or _is_on_host(error)


def _is_on_device(error: BaseException) -> bool:
    by_text = isinstance(error, RuntimeError) and any(sign in str(error) for sign in _ON_DEVICE)
    return by_text or type(error).__name__ == "OutOfMemoryError"  # by name, so that torch need not be imported


def _is_on_host(error: BaseException) -> bool:
    by_text = isinstance(error, RuntimeError | ValueError) and any(sign in str(error) for sign in _ON_HOST)
    return by_text or isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM


def explain_out_of_memory(error: BaseException, args: Any) -> str:
    """`args` are the command's options, or their class if they could not be read."""
    on_device = _is_on_device(error)
    place = " on the GPU" if on_device else ""
    if (processes := int(os.environ.get("WORLD_SIZE", "1"))) > 1:
        place += f" in process {os.environ.get('RANK')} of {processes}"
    amount = re.search(r"allocate ([\d.]+ \w+)", str(error))
    message = f"Out of memory{place}" + (f": {amount[1]} could not be allocated." if amount else ".")

    options = {field.name: getattr(args, field.name, None) for field in fields(args)}
    if "micro_batch_size" in options:
        message += _for_training(options, on_device, processes)
    elif on_device and "device" in options:
        message += " --device cpu uses the machine's own memory."
    sizes = [f"--{name}" for name, rule in rules_of(args).items() if rule.is_size]
    if on_device and "--num_workers" in sizes:
        sizes.remove("--num_workers")
    if sizes:
        message += f" Memory grows with {', '.join(sizes)}."
    return message


def _for_training(options: dict[str, Any], on_device: bool, processes: int) -> str:
    """Only what is not in use already."""
    size = options["micro_batch_size"]
    is_sharded = os.environ.get("ACCELERATE_USE_FSDP", "").lower() in ("1", "true")
    is_fp32 = options.get("mixed_precision") == "no"
    lower = f"--micro_batch_size {(size + 1) // 2}" if isinstance(size, int) else "a lower --micro_batch_size"
    keeping = {
        lower: size != 1,
        "--gradient_checkpointing": not options.get("gradient_checkpointing"),
        "launching with accelerate_configs/fsdp2.yaml": on_device and processes > 1 and not is_sharded,
    }
    changing = {
        "--mixed_precision bf16": on_device and is_fp32,
        "--lora_rank 16": options.get("lora_rank") == 0,
        "--load_in_4bit": options.get("load_in_4bit") is False,
        "--freeze image": options.get("freeze") == "none",
    }
    text = ""
    for effect, choices in (("keep the step", keeping), ("change the step", changing)):
        if helping := [choice for choice, helps in choices.items() if helps]:
            text += f" To save memory and {effect}: {', '.join(helping)}."
    return text
