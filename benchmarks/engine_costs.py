"""What the engine itself costs: against a bare loop, on two processes, and to save, to resume and to start."""

import itertools
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.harness import BenchOptions, Clock, compare, spread, train
from samestep.cli import TASKS
from samestep.utils.options import TrainOptions
from samestep.utils.script import run_script
from tests.support.processes import Job


@dataclass
class Options(BenchOptions):
    width: int = 1024
    """Of the model's six linear layers. With the batch size, it sets the step's length."""
    batch_size: int = 256
    steps: int = 3
    """Turns are short and many, since the difference is smaller than a machine's drift."""
    pairs: int = 80
    own_dataset: bool = False
    """Only a Dataset class of the user's own, whose examples are seeded and read one by one, and no TensorDataset."""


def make_task(width: int, examples: int, own_dataset: bool = False) -> tuple[Any, Any]:
    import torch
    from torch import nn
    from torch.utils.data import TensorDataset

    class Model(nn.ModuleDict):
        def forward(self, batch: Any) -> Any:
            return {"loss": nn.functional.mse_loss(self["layers"](batch[0]), batch[1])}

    class Own(TensorDataset):
        pass

    torch.manual_seed(0)
    layers = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(width, width), nn.GELU())))
    return Model({"layers": layers}), (Own if own_dataset else TensorDataset)(*torch.randn(2, examples, width))


def engine(options: Options, clock: Clock) -> None:
    from torch.utils.data import DataLoader

    from samestep.engine import build_optimizer, start_run

    args = TrainOptions(batch_size=options.batch_size, **clock.run_options())
    accelerator, _ = start_run(args)
    model, data = make_task(options.width, 16 * options.batch_size, options.own_dataset)
    train(clock, args, model, accelerator, build_optimizer(args, model), DataLoader(data))


def bare_loop(options: Options, clock: Clock) -> None:
    import torch

    model, data = make_task(options.width, 16 * options.batch_size, options.own_dataset)
    optimizer = torch.optim.AdamW(model.to(options.device).parameters(), 5e-4, fused=True)
    for batch in itertools.chain.from_iterable(itertools.repeat(torch.utils.data.DataLoader(data, options.batch_size))):
        with torch.autocast(options.device, torch.bfloat16, enabled=options.precision == "bf16"):
            loss = model([each.to(options.device) for each in batch])["loss"]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        clock.tick(loss.item(), options.batch_size)


def bare_loop_keeping_memory(options: Options, clock: Clock) -> None:
    """With the allocator set as `start_run` sets it, so that this gain does not hide the engine's own cost."""
    from samestep.engine.devices import keep_freed_memory

    keep_freed_memory()
    bare_loop(options, clock)


def timed_run(folder: str, width: int, batch_size: int, steps: int, save_every: int | None = None) -> None:
    """Prints the seconds from calling `do_train` to the start of each step."""
    from samestep.engine import build_optimizer, do_train, make_loader, start_run

    args = TrainOptions(
        checkpoint_dir=folder, batch_size=batch_size, max_steps=steps, save_every=save_every, save_every_epochs=0
    )
    accelerator, logger = start_run(args)
    model, data = make_task(width, max(20_000 // width * batch_size, 16 * batch_size))
    times, optimizer = [], build_optimizer(args, model)
    began = time.perf_counter()
    model.begin_step = lambda *_: times.append(time.perf_counter() - began)
    do_train(args, model, accelerator, optimizer, {"train": make_loader(data)}, {}, logger)
    logger.log_messages("times", *times)


def step_starts(folder: Path, *settings: int, processes: int = 1) -> list[float]:
    output = Job(timed_run, str(folder), *settings, processes=processes).finish()
    return [float(word) for word in output.rpartition("times")[2].split()]


def two_processes(folder: Path, pairs: int) -> str:
    def seconds(pair: int, processes: int) -> float:
        starts = step_starts(folder / f"{pair}-{processes}", 1024, 2048, 4, processes=processes)
        return starts[-1] - starts[1]

    return spread([seconds(pair, 1) / seconds(pair, 2) for pair in range(pairs)])


def checkpoint_pause(folder: Path, pairs: int) -> str:
    starts = step_starts(folder, 2048, 8, 2 * pairs + 3, 2)[2:]
    lengths = [after - before for before, after in itertools.pairwise(starts)]
    size = sum(path.stat().st_size for path in max(folder.glob("checkpoints/*")).iterdir())
    pauses = [saving - plain for plain, saving in zip(lengths[::2], lengths[1::2], strict=True)]
    return f"{spread(pauses)} s for {size / 1e6:.0f} MB"


def time_to_resume(folder: Path, step: int, pairs: int) -> str:
    """Within one epoch, which is where replaying the loader would cost most."""
    step_starts(folder, 1, 2, step)
    return spread([1000 * step_starts(folder, 1, 2, step + more)[0] for more in range(1, pairs + 1)], 0)


def time_to_help() -> str:
    seconds = []
    for task in TASKS:
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", f"samestep.train.{task}", "--help"], check=True, capture_output=True)
        seconds.append(time.perf_counter() - began)
    return spread(seconds)


def main(options: Options) -> None:
    sides = {"do_train": engine, "bare loop": bare_loop, "bare loop, same allocator": bare_loop_keeping_memory}
    for own in dict.fromkeys((options.own_dataset, True)):
        title = f"An MLP at batch {options.batch_size}, on a {'Dataset of its own' if own else 'TensorDataset'}"
        found = compare(title, replace(options, own_dataset=own), sides, {"do_train": "bare loop"})
    print(
        f"  A bare step takes {spread([1000 * options.batch_size / rate for rate in found['bare loop'].rates], 0)} ms."
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print("\nOn the CPU, with one thread a process; median (range)")
        print(f"  Two processes against one, at batch 2,048: {two_processes(folder, 5)} times as fast", flush=True)
        print(f"  The pause for a checkpoint: {checkpoint_pause(folder / 'saving', 5)}", flush=True)
        for step in (10, 10_000):
            print(f"  Resuming at step {step:,}: {time_to_resume(folder / f'at-{step}', step, 5)} ms", flush=True)
    print(f"  --help: {time_to_help()} s")


if __name__ == "__main__":
    run_script(main, Options)
