"""The crash campaign: SIGKILL runs at random moments, run the same command again, and compare the bits at the end."""

import itertools
import os
import random
import signal
import time
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Literal

from samestep.utils.errors import RunError
from tests.support.processes import FSDP, Job, samestep

Launch = Literal["one", "ddp", "fsdp", "bitwise"]


@dataclass
class Kill:
    step: int  # the last one logged
    inside_save: bool  # a half-written checkpoint or model was left behind


def campaign(task: str, folder: Path, launch: Launch, kills: int, seed: int) -> list[Kill]:
    """Raises unless the killed run ends as one that was left alone. Every second kill waits for a save to begin.

    With --bitwise, the calm run has one process, and the other two, three, one and so on.
    With --folds, steps count on from one fold to the next, and some kills come between two folds.
    """
    case, chance, steps = import_module(f"tests.cases.{task}"), random.Random(seed), 8 * kills
    script, runs = getattr(case, "TASK", task), getattr(case, "RUNS", 1)
    flags = [*case.flags(folder), *case.DROPOUT, "--batch_size", 7, "--micro_batch_size", 2, "--num_workers", 1]
    flags += ["--max_steps", steps, "--max_epoch", steps, "--save_every", 2, "--keep_checkpoints", 2]
    flags += ["--log_every", 1, "--eval_every_iteration", 7]
    flags += ["--bitwise"] if launch == "bitwise" else []
    counts = itertools.cycle({"one": [1], "bitwise": [1, 2, 3]}.get(launch, [2]))
    env = FSDP if launch == "fsdp" else None
    calm, killed = (folder / f"{name}-{launch}" for name in ("calm", "killed"))

    def start(run: Path) -> Job:
        return samestep("train", script, *flags, "--checkpoint_dir", run, processes=next(counts), env=env)

    start(calm).finish()
    done: list[Kill] = []
    for number in range(kills):
        newest, job = _newest_checkpoint(killed), start(killed)
        target = max(newest, done[-1].step if done else 0) + chance.randint(1, 4)
        target = max(target, steps * (runs * (number + 1) // (kills + 1)))  # the end of a fold
        while job.running and _last_step(killed) < target:
            time.sleep(0.002)
        if number % 2:
            _freeze_inside_save(job, killed)
        else:
            time.sleep(chance.uniform(0, 0.02))
        job.send(signal.SIGKILL)
        if -signal.SIGKILL not in job.wait():
            raise RunError(f"{task} ended before it could be killed:\n{job.output}")
        done.append(Kill(_last_step(killed), _is_saving(killed)))
        if _newest_checkpoint(killed) < newest or "damaged" in job.output:
            raise RunError(f"{task} lost a checkpoint:\n{job.output}")
    start(killed).finish()
    compared = ("model/**/*.*", "best/**/*.*", "metrics.jsonl", "results.json", "*_groups.csv")
    for path in [path for run in _runs(calm) for pattern in compared for path in run.glob(pattern)]:
        if path.read_bytes() != (killed / path.relative_to(calm)).read_bytes():
            raise RunError(f"{task}, {launch}: {path.relative_to(calm)} differs after {done}.")
    return done


def _freeze_inside_save(job: Job, run: Path) -> None:
    while job.running:
        if _is_saving(run):
            job.send(signal.SIGSTOP)
            time.sleep(0.05)
            if _is_saving(run):
                return
            job.send(signal.SIGCONT)
        time.sleep(0.0005)


def _runs(run: Path) -> list[Path]:
    return [*(run / "folds" / name for name in _names(run / "folds")), run]


def _is_saving(run: Path) -> bool:
    folders = [folder for each in _runs(run) for folder in (each, each / "checkpoints")]
    return any(name.endswith(".tmp") for folder in folders for name in _names(folder))


def _names(folder: Path) -> list[str]:
    return os.listdir(folder) if folder.exists() else []  # noqa: PTH208 (polled thousands of times a second)


def _newest_checkpoint(run: Path) -> int:
    saved = [_names(each / "checkpoints") for each in _runs(run)]
    return sum(max((int(name[5:]) for name in names if name.startswith("step-")), default=0) for names in saved)


def _last_step(run: Path) -> int:
    logs = [each / "metrics.jsonl" for each in _runs(run)]
    return sum(each.read_text().count("train/loss") for each in logs if each.exists())
