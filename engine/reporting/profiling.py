"""`--profile`: a PyTorch profiler trace of a few steps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from samestep.utils.logger import Logger

_STEPS = 3


@contextmanager
def profiling(logger: Logger, steps_left: int) -> Iterator[Callable[[], None]]:
    """Yields what to call after each step. The first steps, which compile and fill caches, are left out."""
    folder = logger.folder / "profile"
    name = f"process-{logger.accelerator.process_index}"

    def write(profiler: torch.profiler.profile) -> None:
        folder.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(folder / f"{name}.json"))
        key = "self_cpu_time_total" if logger.accelerator.device.type == "cpu" else "self_device_time_total"
        (folder / f"{name}.txt").write_text(profiler.key_averages().table(sort_by=key, row_limit=30), "utf-8")
        logger.log_messages(f"The profiler's trace and its table of operators are in {folder}.")

    skipped = max(0, min(2, steps_left - _STEPS))
    schedule = torch.profiler.schedule(wait=skipped // 2, warmup=skipped - skipped // 2, active=_STEPS, repeat=1)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=write) as profiler:
        yield profiler.step
