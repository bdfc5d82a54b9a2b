"""What the user sees while a run goes: a bar on a terminal, plain lines anywhere else."""

import math
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import psutil
from tqdm import tqdm

from samestep.engine.data.loading import StepBatch
from samestep.engine.devices import memory_meter
from samestep.engine.reporting.step_result import StepResult
from samestep.engine.reporting.throughput import Throughput
from samestep.utils.logger import Logger

_SECONDS_BETWEEN_LINES = 10


def format_metrics(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in metrics.items())


class Progress:
    def __init__(self, logger: Logger, throughput: Throughput) -> None:
        self.logger, self.throughput = logger, throughput
        # Counts and seconds: since the first step, which compiles and warms up, and since the trackers last heard.
        self.settled: Counter[str] = Counter()
        self.recent: Counter[str] = Counter()
        self.bar: Any = None
        self.examples = 0
        self.working = self.waiting = 0.0  # seconds inside steps, and seconds of those spent waiting for data

    def start(self, step: int, total: int) -> None:
        self.first, self.total = step, total
        self.began = self.warmed_up = self.last_shown = time.perf_counter()
        self.bar = tqdm(
            total=total,
            initial=step,
            file=sys.stdout,
            disable=not (self.logger.is_main and sys.stdout.isatty()),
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

    def update(self, step: int, loaded: StepBatch, result: StepResult) -> None:
        now, examples = time.perf_counter(), int(result.counts.examples)
        self.examples += examples
        self.working += now - self.step_began
        work = self.throughput.work(loaded, examples) | {"seconds": now - self.step_began}
        if step == self.first + 1:
            self.warmed_up = now
        if step == self.first + 2:
            self.settled.clear()
        self.settled.update(work)
        self.recent.update(work)
        pause = _SECONDS_BETWEEN_LINES if self.bar.disable else 0.2
        if self.logger.is_main and (now - self.last_shown >= pause or step in (self.first + 1, self.total)):
            self.last_shown = now
            lr = result.lrs.get("lr", math.nan)
            text = f"loss {result.loss:.4f}  lr {lr:.2e}  {self._speed()}  {self._memory():.1f} GB"
            if timed := step - self.first - 1:  # the first step is many times slower than the others
                text += f"  {tqdm.format_interval((now - self.warmed_up) / timed * (self.total - step))} left"
            if self.bar.disable:
                self.logger.log_messages(f"step {step}/{self.total}  {text}")
            else:
                self.bar.n = step
                self.bar.set_description_str(text)

    def speeds(self) -> dict[str, float]:
        """For the trackers: the rates since the last call."""
        rates = self.throughput.rates(self.recent)
        self.recent.clear()
        named = {name if name == "mfu" else f"{name}_per_second": rate for name, rate in rates.items()}
        named["data_wait_share"] = self.waiting / self.working
        return {f"speed/{name}": value for name, value in named.items()}

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
        if self.examples:
            took = tqdm.format_interval(time.perf_counter() - self.began)
            self.logger.log_messages(
                f"{self.examples:,} examples in {took}, {self.examples / self.working:,.1f} a second while training; "
                f"{self.waiting / self.working:.0%} of that time went to waiting for data."
            )

    def _speed(self) -> str:
        rates = self.throughput.rates(self.settled)
        examples, mfu = rates.pop("examples"), rates.pop("mfu", None)
        parts = [f"{examples:,.1f} examples/s", *(f"{rate:,.0f} {name}/s" for name, rate in rates.items())][:2]
        return "  ".join(parts if mfu is None else [*parts, f"MFU {mfu:.1%}"])

    def _memory(self) -> float:
        device = self.logger.accelerator.device
        meter = memory_meter(device)
        used = meter.max_memory_allocated(device) if meter else psutil.Process().memory_info().rss
        return float(used / 2**30)
