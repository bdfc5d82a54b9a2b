"""Making the Accelerator, and making sure that it is the one that was asked for."""

import atexit
import contextlib
import os
import sys
import time
import warnings
from datetime import timedelta
from pathlib import Path
from typing import Any
from weakref import WeakSet

import psutil
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs, DistributedType, InitProcessGroupKwargs, PartialState
from accelerate.commands.config.config_args import default_config_file
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers
from accelerate.utils import FullyShardedDataParallelPlugin, is_torch_version

from samestep.engine import internals
from samestep.engine.devices import allow_tf32, avoid_planned_attention, has_bf16, keep_freed_memory
from samestep.engine.distributed.collectives import all_gather_objects
from samestep.utils.cores import usable_cores
from samestep.utils.errors import UserError, require
from samestep.utils.options import LoggingOptions, SpeedOptions, TrainOptions
from samestep.utils.text.yaml_files import load_yaml

# The others wait while the first process checks a large data set. `limit_waiting` then shortens this.
_PATIENCE = InitProcessGroupKwargs(timeout=timedelta(hours=6))
_started: WeakSet[Accelerator] = WeakSet()  # a script that makes its own Accelerator keeps its own timeout


def make_accelerator(args: TrainOptions, began_in_fp32: bool) -> Accelerator:
    """Join the other processes, and set this one up for its device."""
    device = torch.accelerator.current_accelerator(check_available=True)
    on_cpu = device is None or _asked("CPU")
    device = torch.device("cpu") if device is None or on_cpu else device
    precision = resolve_precision(args.mixed_precision, device, began_in_fp32)
    if _asked("FSDP"):
        check_fsdp_support()
    if _asked("DEEPSPEED"):
        accelerator = _with_deepspeed(args, precision, on_cpu)
    else:
        ddp = DistributedDataParallelKwargs(
            find_unused_parameters=True, broadcast_buffers=False, gradient_as_bucket_view=True
        )
        accelerator = Accelerator(
            cpu=on_cpu, mixed_precision=precision, log_with=_trackers(args), kwargs_handlers=[ddp, _PATIENCE]
        )
        if _asked("FSDP") and accelerator.num_processes > 1:
            _use_fsdp(accelerator)
    if dist.is_initialized():
        atexit.register(_leave_group)
        _started.add(accelerator)
        _set_timeout(max(_PATIENCE.timeout, timedelta(minutes=args.collective_timeout_minutes)))
    if accelerator.device.type == "cpu":
        if args.speedups:
            keep_freed_memory()
        _use_all_cores()
    else:
        allow_tf32(args.tf32)
        avoid_planned_attention()
    _quieten(accelerator)
    check_launch(accelerator, args, precision)
    return accelerator


def join_processes(on_cpu: bool) -> Accelerator:
    """For a command that trains nothing, and shares its work among the launcher's processes."""
    on_cpu = on_cpu or _asked("CPU") or torch.accelerator.current_accelerator(check_available=True) is None
    accelerator = Accelerator(cpu=on_cpu, mixed_precision="no", kwargs_handlers=[_PATIENCE])
    atexit.register(_leave_group)
    if on_cpu:
        _use_all_cores()
    _quieten(accelerator)
    return accelerator


def limit_waiting(accelerator: Accelerator, args: SpeedOptions) -> None:
    """Once the data is ready, a process that keeps the others waiting has hung. One that dies is noticed at once."""
    if accelerator in _started:
        all_gather_objects(accelerator, None)  # waits for the slowest, which may still be reading
        _set_timeout(timedelta(minutes=args.collective_timeout_minutes))


def _set_timeout(timeout: timedelta) -> None:
    """Of the collectives that start from now on."""
    for group in internals.process_groups():
        group.set_timeout(timeout)


def check_launch(accelerator: Accelerator, args: SpeedOptions, precision: str | None = None) -> None:
    """Accelerate falls back in silence from what it cannot do."""
    processes = accelerator.num_processes
    asked = int(os.environ.get("WORLD_SIZE") or _launcher_number("num_processes") or processes)
    if asked != processes:
        raise UserError(
            f"{asked} processes were asked for, but this run has {processes}. For CPU processes, launch with "
            "--config_file accelerate_configs/cpu_2_processes.yaml and without --cpu; a script of your own also "
            "needs Accelerator(cpu=True)."
        )
    for name, kind in (("FSDP", DistributedType.FSDP), ("DeepSpeed", DistributedType.DEEPSPEED)):
        if _asked(name.upper()) and accelerator.distributed_type != kind:
            raise UserError(f"{name} was asked for, but is not in use. It needs several processes and start_run().")
    if accelerator.distributed_type == DistributedType.FSDP:
        check_fsdp_support()
    if accelerator.distributed_type == DistributedType.FSDP and not accelerator.is_fsdp2:
        raise UserError("samestep needs FSDP version 2. Set fsdp_version: 2, as accelerate_configs/fsdp2.yaml does.")
    if accelerator.mixed_precision == "fp16" and accelerator.device.type == "cpu":
        raise UserError("fp16 needs a GPU; a CPU would run fp32 without saying so. Use --mixed_precision bf16 or no.")
    if precision is None and args.mixed_precision not in (None, "auto", precision_in_use(accelerator)):
        raise UserError(
            f"--mixed_precision is {args.mixed_precision}, but the Accelerator uses {precision_in_use(accelerator)}. "
            "Pass it on: Accelerator(mixed_precision=args.mixed_precision)."
        )


def check_fsdp_support() -> None:
    """Before 2.13 it cannot reduce-scatter a block of which some rank has left a parameter unused."""
    if not is_torch_version(">=", "2.13.0"):
        raise UserError(
            f"FSDP needs torch 2.13 or later, and this is {torch.__version__}. Upgrade torch, or launch with "
            "accelerate_configs/multi_gpu.yaml (DDP) or deepspeed_zero2.yaml."
        )


def precision_in_use(accelerator: Accelerator) -> str:
    if accelerator.distributed_type == DistributedType.DEEPSPEED:
        config = accelerator.state.deepspeed_plugin.deepspeed_config
        if config.get("torch_autocast", {}).get("enabled"):
            return "bf16"
    return str(accelerator.mixed_precision)


def launcher_command() -> list[str]:
    """The `accelerate launch` command line, if that is what started this process."""
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process().parent()
        words = parent.cmdline() if parent else []
        for index, word in enumerate(words[:3]):
            if Path(word).name.startswith("accelerate") and "launch" in " ".join(words[index : index + 2]):
                return list(words[index:] if words[index - 1] != "-m" else words)
    return []


def _launcher_flag(name: str) -> str:
    """Its value, or "" without it."""
    words = [part for word in launcher_command() for part in (word.split("=", 1) if word[:2] == "--" else [word])]
    flags = [word.replace("-", "_").removeprefix("__") for word in words[:-1]]
    return words[flags.index(name) + 1] if name in flags else ""


def _launcher_number(name: str) -> int | None:
    return int(value) if (value := _launcher_flag(name)).isdigit() else None


def _asked(feature: str) -> bool:
    return os.environ.get(f"ACCELERATE_USE_{feature}", "").lower() in ("1", "true")


def resolve_precision(asked: str | None, device: torch.device, began_in_fp32: bool = False) -> str:
    """What --mixed_precision means on this device: no, bf16 or fp16."""
    asked = asked or _launcher_precision()
    if asked is None:
        asked = "no" if device.type == "cpu" or began_in_fp32 else "auto"
    if asked != "auto":
        return asked
    return "bf16" if has_bf16(device) else "no"


def _launcher_precision() -> str | None:
    """`accelerate launch` passes on "no" also where neither its flags nor its configuration file name a precision."""
    passed = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if passed != "no" or not launcher_command() or _launcher_flag("mixed_precision"):
        return passed
    file = Path(_launcher_flag("config_file") or default_config_file)
    settings = load_yaml(file.read_bytes(), file) if file.is_file() else {}
    return None if settings.get("mixed_precision") is None else passed


def _trackers(args: LoggingOptions) -> list[str] | None:
    names = [name for name in args.report_to if name not in ("tensorboard", "none")]
    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise UserError(f"--report_to {name}: Accelerate's trackers are {', '.join(LOGGER_TYPE_TO_CLASS)}.")
        if name not in map(str, get_available_trackers()):
            raise UserError(f"--report_to {name} needs its package. Run: pip install {name}")
    return names or None


def _use_fsdp(accelerator: Accelerator) -> None:
    state = accelerator.state
    if accelerator.distributed_type == DistributedType.MULTI_CPU:  # where Accelerate would run DDP instead
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        state.fsdp_plugin = FullyShardedDataParallelPlugin()
    # Its policy would round norms and embeddings too, and so change the step. `Fsdp` rounds only what autocast does.
    state.fsdp_plugin.mixed_precision_policy = None
    # Every process has built the whole model already.
    state.fsdp_plugin.cpu_ram_efficient_loading = False
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"


def _with_deepspeed(args: LoggingOptions, precision: str, on_cpu: bool) -> Accelerator:
    if precision == "fp16":
        raise UserError("With DeepSpeed, use --mixed_precision bf16 or no.")
    if on_cpu:
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    deepspeed = require("deepspeed", "deepspeed", "This launch")
    if on_cpu:
        internals.disable_shared_memory_op(deepspeed)
        PartialState(cpu=True, timeout=_PATIENCE.timeout)
    accelerator = Accelerator(mixed_precision="no", log_with=_trackers(args), kwargs_handlers=[_PATIENCE])
    # DeepSpeed's own bf16 mode casts the weights. Autocast keeps them in fp32, as every other launch does.
    config: dict[str, Any] = accelerator.state.deepspeed_plugin.deepspeed_config
    config["torch_autocast"] = {"enabled": precision == "bf16", "dtype": "bfloat16", "lower_precision_safe_modules": []}
    return accelerator


def _use_all_cores() -> None:
    """Unasked, `accelerate launch` gives each process one thread, which suits GPUs. Share out the cores instead."""
    if not launcher_command() or _launcher_number("num_cpu_threads_per_process"):
        return
    with contextlib.suppress(psutil.Error):
        asked = psutil.Process().parent().environ().get("OMP_NUM_THREADS", "")
        share = usable_cores(physical=True) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        torch.set_num_threads(max(1, int(asked) if asked.isdigit() else share))


def _leave_group() -> None:
    # After an error the others may be inside a collective, and waiting for them would hang.
    if dist.is_initialized() and not hasattr(sys, "last_value") and dist.get_backend() == "gloo":
        dist.destroy_process_group()
        # FSDP's device mesh keeps gloo's threads alive. One that frees its last tensors once Python has begun to shut
        # down aborts the process, so they get a moment to do that.
        time.sleep(0.2)


def _quieten(accelerator: Accelerator) -> None:
    warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # Accelerate cannot pass its successor
    if not accelerator.is_main_process:
        warnings.simplefilter("ignore")
