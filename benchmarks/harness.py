"""Paired timing. Each side trains in a process of its own, and they take turns, so that drift hits all alike.

A side is a function `side(options, clock)` at the top of a module. It sets up, and then calls
`clock.tick(loss, examples)` after each step, for ever: the harness ends it.
Ours goes through `do_train` with `train(clock, ...)`.
"""

import os
import platform
import re
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass, field, replace
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Literal

from samestep.utils.errors import RunError, UserError
from samestep.utils.options import TrainOptions

Side = Callable[[Any, "Clock"], object]


@dataclass
class BenchOptions:
    device: Literal["cpu", "cuda"] = "cpu"
    """Where all sides run."""
    threads: int = 2
    """CPU threads of each side."""
    precision: Literal["no", "bf16"] = "no"
    """Mixed precision of all sides."""
    pairs: int = 5
    """Timed turns of each side."""
    steps: int = 2
    """Steps in a turn."""
    warm_up: int = 1
    """Steps before the first turn."""


class Clock:
    def __init__(self, options: BenchOptions, driver: Connection, folder: Path) -> None:
        self.options, self.driver = options, driver
        self.folder = folder  # for scratch files
        self.losses: list[Any] = []  # sides whose batches differ first add the loss of one batch that they share
        self.flops = 0.0  # of an example, where a benchmark counts them
        self.first_step = 0.0  # seconds from the side's start to that step's end, likewise
        self.baseline = 0  # bytes that the side's peak memory leaves out
        self.left, self.examples = max(1, options.warm_up), 0
        self.began, self.began_cpu = time.perf_counter(), time.process_time()

    def tick(self, loss: Any, examples: int = 1) -> None:
        """A loss that is a tensor is read only after the turn, so that a side need not wait for its device."""
        self.losses.append(loss)
        self.left, self.examples = self.left - 1, self.examples + examples
        if self.left:
            return
        if self.options.device == "cuda":
            sys.modules["torch"].cuda.synchronize()
        seconds, cpu = time.perf_counter() - self.began, time.process_time() - self.began_cpu
        peak = peak_bytes(self.options.device) - self.baseline
        rates, losses = ([self.examples / seconds], [self.examples / cpu]), [*map(float, self.losses)]
        self.driver.send(asdict(Timings(*rates, losses, peak, self.flops, self.first_step)))
        self.driver.recv()
        self.left, self.examples = self.options.steps, 0
        self.began, self.began_cpu = time.perf_counter(), time.process_time()

    def run_options(self) -> dict[str, Any]:
        """For a script's `Options(...)`: a run that never ends, evaluates or saves, at a constant rate."""
        never = 10**9
        return {
            "checkpoint_dir": str(self.folder / "run"),
            "mixed_precision": self.options.precision,
            "max_steps": never,
            "warm_lr_iters": 0,
            "eval_every_iteration": never,
            "save_every_epochs": 0,
            "save_every_minutes": 0,
            "log_every": 1,
        }


def peak_bytes(device: str = "cpu") -> int:
    if device == "cuda":
        return int(sys.modules["torch"].cuda.max_memory_allocated())
    with suppress(OSError):  # getrusage would count what the parent held before exec
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def train(clock: Clock, args: Any, model: Any, accelerator: Any, optimizer: Any, loader: Any) -> None:
    """`do_train`, with a tick after each step. `args` must have been made with `clock.run_options()`."""
    from samestep.engine import do_train
    from samestep.utils import Logger

    class TickingLogger(Logger):
        """Sees every step's loss, and writes as often as a run does by default."""

        def log_scalars(self, scalars: Mapping[str, Any], *more: Any, **named: Any) -> None:
            if self.step % TrainOptions.log_every == 0:
                super().log_scalars(scalars, *more, **named)
            clock.tick(scalars["loss"], args.batch_size)

        def track(self, values: Mapping[str, float], step: int) -> None:
            if step % TrainOptions.log_every == 0:
                super().track(values, step)

    do_train(args, model, accelerator, optimizer, {"train": loader}, {}, TickingLogger(clock.folder, accelerator))


class OutOfTime(Exception):
    pass


@dataclass
class Timings:
    rates: list[float] = field(default_factory=list)  # examples a second, in each turn
    cpu_rates: list[float] = field(default_factory=list)  # the same by CPU time, which a busy machine distorts less
    losses: list[float] = field(default_factory=list)  # of every step, from the first
    peak_bytes: int = 0
    flops: float = 0.0
    first_step: float = 0.0


class Process:
    """It imports these modules, and then waits to be given a side."""

    def __init__(self, options: BenchOptions, imports: Sequence[str] = ()) -> None:
        self.folder = tempfile.TemporaryDirectory()
        self.connection, theirs = Pipe()
        environment = os.environ | {"OMP_NUM_THREADS": str(options.threads), "TOKENIZERS_PARALLELISM": "false"}
        if options.device == "cpu":
            environment |= {"CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": "true"}
        self.process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.harness", self.folder.name, str(theirs.fileno()), *imports],
            pass_fds=[theirs.fileno()],
            env=environment,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        theirs.close()

    def begin(self, options: BenchOptions, side: Side) -> None:
        spec = sys.modules[side.__module__].__spec__
        if spec is None:
            raise UserError("Run a benchmark as a module: python -m benchmarks.NAME")
        with suppress(OSError):  # its first turn says that it has ended
            self.connection.send((spec.name, side.__name__, type(options).__name__, asdict(options)))

    def signal(self, number: int) -> None:
        """To its loader workers too."""
        os.killpg(self.process.pid, number)

    def close(self) -> None:
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                self.signal(signal.SIGKILL)
            self.process.wait()
        self.folder.cleanup()


def take_turns(
    options: BenchOptions,
    sides: Mapping[str, Side],
    deadline: float | None = None,
    process_for: Callable[[BenchOptions], Process] = Process,
) -> dict[str, Timings]:
    """A side that waits is frozen with its loader workers, so that it cannot read ahead in another's time.

    At the `deadline`, by `time.monotonic`, all are ended and `OutOfTime` is raised.
    """
    timings = {name: Timings() for name in sides}
    running: dict[str, Process] = {}

    def turn(name: str, timed: bool) -> None:
        process, before = running[name], timings[name]
        try:
            if timed:
                process.signal(signal.SIGCONT)
                process.connection.send(None)
            if deadline is not None and not process.connection.poll(max(0, deadline - time.monotonic())):
                raise OutOfTime
            found = Timings(**process.connection.recv())
        except (EOFError, OSError):
            raise RunError(f"The side '{name}' ended early; its error is above.") from None
        process.signal(signal.SIGSTOP)
        if timed:
            timings[name] = replace(
                found, rates=before.rates + found.rates, cpu_rates=before.cpu_rates + found.cpu_rates
            )

    with ExitStack() as stack:
        for name, side in sides.items():
            running[name] = stack.enter_context(closing(process_for(options)))
            running[name].begin(options, side)
            turn(name, timed=False)
        for pair in range(options.pairs):
            for name in list(sides)[:: -1 if pair % 2 else 1]:
                turn(name, timed=True)
    return timings


def compare(
    title: str, options: BenchOptions, sides: Mapping[str, Side], same_loss: Mapping[str, str] | None = None
) -> dict[str, Timings]:
    """Print how many times faster the first side is than each other one.

    `same_loss` pairs the sides whose first losses must agree.
    """
    if options.pairs < 1 or options.steps < 1:
        raise UserError("--pairs and --steps must be at least 1.")
    timings = take_turns(options, sides)
    ours = next(iter(timings.values()))
    print(f"\n{title}\n{describe_machine(options)}")
    print(f"  {'':34}{'examples/s':>11}{'peak MB':>9}{'first loss':>12}  speed-up: median (range), by CPU time")
    for name, each in timings.items():
        line = f"  {name:34}{statistics.median(each.rates):11.2f}{each.peak_bytes / 2**20:9.0f}{each.losses[0]:12.5f}"
        if each is not ours:
            by_cpu = statistics.median(a / b for a, b in zip(ours.cpu_rates, each.cpu_rates, strict=True))
            line += f"  {spread([a / b for a, b in zip(ours.rates, each.rates, strict=True)])}, {by_cpu:.2f}"
        print(line, flush=True)
    for one, other in (same_loss or {}).items():
        a, b = timings[one].losses[0], timings[other].losses[0]
        if not abs(a - b) <= (1e-4 if options.precision == "no" else 2e-2) * abs(b):
            raise RunError(f"'{one}' and '{other}' should compute the same loss, but gave {a} and {b}.")
    return timings


def spread(values: list[float], digits: int = 2) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def describe_machine(options: BenchOptions) -> str:
    import torch

    name = platform.processor()
    with suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    name = torch.cuda.get_device_name() if options.device == "cuda" else name
    precision = "fp32" if options.precision == "no" else options.precision
    return f"{name}, {options.threads} threads, {precision}, torch {torch.__version__}, {options.pairs} turns"


def _serve(folder: Path, driver: Connection, imports: Sequence[str]) -> None:
    import torch

    for name in imports:
        import_module(name)
    name, side, kind, values = driver.recv()
    module = import_module(name)
    options = getattr(module, kind)(**values)
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("error: --device cuda needs a GPU, and torch finds none.")
    torch.set_float32_matmul_precision("high" if options.device == "cuda" else "highest")  # TF32 for all alike
    getattr(module, side)(options, Clock(options, driver, folder))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), Connection(int(sys.argv[2])), sys.argv[3:])
