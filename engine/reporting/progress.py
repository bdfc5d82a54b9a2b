"""What the user sees while a run goes: a bar on a terminal, plain lines anywhere else."""

import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from tqdm import tqdm

from samestep.utils.logger import Logger

_SECONDS_BETWEEN_LINES = 10


def format_metrics(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in metrics.items())


class Progress:
    def __init__(self, logger: Logger) -> None:
        self.logger = logger
        self.bar: Any = None
        self.examples = 0
        self.working = self.waiting = 0.0  # seconds inside steps, and seconds of those spent waiting for data

    def start(self, step: int, total: int) -> None:
        self.first, self.total = step, total
        self.began = self.last_shown = time.perf_counter()
        self.bar = tqdm(
            total=total,
            initial=step,
            file=sys.stdout,
            disable=not (self.logger.speaks and sys.stdout.isatty()),
            dynamic_ncols=True,
            leave=False,
            bar_format="{n_fmt}/{total_fmt} |{bar}| {desc}",
        )

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        """A step begins with this."""
        self.step_began = time.perf_counter()
        yield
        self.waiting += time.perf_counter() - self.step_began

    def update(self, step: int, loss: float, lr: float, examples: int) -> None:
        now = time.perf_counter()
        self.examples += examples
        self.working += now - self.step_began
        pause = _SECONDS_BETWEEN_LINES if self.bar.disable else 0.2
        if self.logger.speaks and (now - self.last_shown >= pause or step in (self.first + 1, self.total)):
            self.last_shown = now
            left = tqdm.format_interval((now - self.began) / (step - self.first) * (self.total - step))
            speed = self.examples / self.working
            text = f"loss {loss:.4f}  lr {lr:.2e}  {speed:,.1f} examples/s  {self._memory():.1f} GB  {left} left"
            if self.bar.disable:
                self.logger.log_messages(f"step {step}/{self.total}  {text}")
            else:
                self.bar.n = step
                self.bar.set_description_str(text)

    def speeds(self) -> dict[str, float]:
        return {
            "speed/examples_per_second": self.examples / self.working,
            "speed/data_wait_share": self.waiting / self.working,
        }

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
        if self.examples:
            took = tqdm.format_interval(time.perf_counter() - self.began)
            self.logger.log_messages(
                f"{self.examples:,} examples in {took}, {self.examples / self.working:,.1f} a second while training; "
                f"{self.waiting / self.working:.0%} of that time went to waiting for data."
            )

    def _memory(self) -> float:
        device = self.logger.accelerator.device
        used = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss
        return float(used / 2**30)
