"""The crash campaign: harm runs at random moments, run the same command again, and compare the bits at the end."""

import itertools
import os
import random
import shutil
import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Literal

import psutil

from samestep.utils.errors import RunError
from tests.support.processes import FSDP, Job, samestep

Launch = Literal["one", "ddp", "fsdp", "bitwise"]
Kind = Literal["short outage", "long outage", "full disk", "killed worker"]
_RETRY_SECONDS = 1.0
# A fault lasts until the run stops, or has gone this much further. Workers are a few steps ahead of it.
_STEPS_TO_SHOW = {"short outage": 6, "long outage": 8, "full disk": 6, "killed worker": 2}


@dataclass
class Fault:
    kind: Kind
    step: int  # the last one logged before it
    last_step: int  # and before its end
    stopped: bool  # or else the run went on by itself


@dataclass
class Kill:
    step: int  # the last one logged
    inside_save: bool  # a half-written checkpoint or model was left behind


class _Trial:
    """A case's command, with one run that was left alone and one for the faults.

    With --bitwise, the calm run has one process, and the other two, three, one and so on.
    """

    def __init__(self, task: str, data: Path, runs: Path, launch: Launch, steps: int, env: Mapping[str, str]) -> None:
        case = import_module(f"tests.cases.{task}")
        self.name, self.folds = f"{task}, {launch}", getattr(case, "RUNS", 1)
        flags = [*case.flags(data), *case.DROPOUT, "--batch_size", 7, "--micro_batch_size", 2, "--num_workers", 1]
        flags += ["--max_steps", steps, "--max_epoch", steps, "--save_every", 2, "--keep_checkpoints", 2]
        flags += ["--log_every", 1, "--eval_every_iteration", 7]
        flags += ["--bitwise"] if launch == "bitwise" else []
        self._words = ["train", getattr(case, "TASK", task), *flags, "--checkpoint_dir"]
        self._counts = itertools.cycle({"one": [1], "bitwise": [1, 2, 3]}.get(launch, [2]))
        self._env = {**env, **(FSDP if launch == "fsdp" else {})}
        self.calm, self.run = (runs / f"{name}-{launch}" for name in ("calm", "killed"))
        self.start(self.calm).finish()

    def start(self, run: Path | None = None) -> Job:
        return samestep(*self._words, run or self.run, processes=next(self._counts), env=self._env)

    def wait_for_step(self, job: Job, step: int) -> None:
        while job.running and _last_step(self.run) < step:
            time.sleep(0.002)

    def compare(self, after: object) -> None:
        compared = ("model/**/*.*", "best/**/*.*", "metrics.jsonl", "results.json", "skipped.csv", "*_groups.csv")
        for path in [path for run in _runs(self.calm) for pattern in compared for path in run.glob(pattern)]:
            if path.read_bytes() != (self.run / path.relative_to(self.calm)).read_bytes():
                raise RunError(f"{self.name}: {path.relative_to(self.calm)} differs after {after}.")


def campaign(task: str, folder: Path, launch: Launch, kills: int, seed: int) -> list[Kill]:
    """Raises unless the killed run ends as one that was left alone. Every second kill waits for a save to begin.

    With --folds, steps count on from one fold to the next, and some kills come between two folds.
    """
    chance, steps = random.Random(seed), 8 * kills
    trial = _Trial(task, folder, folder, launch, steps, {})
    killed, done = trial.run, list[Kill]()
    for number in range(kills):
        newest, job = _newest_checkpoint(killed), trial.start()
        target = max(newest, done[-1].step if done else 0) + chance.randint(1, 4)
        trial.wait_for_step(job, max(target, steps * (trial.folds * (number + 1) // (kills + 1))))  # the end of a fold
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
    trial.start().finish()
    trial.compare(done)
    return done


def fault_campaign(task: str, folder: Path, launch: Launch, kinds: Sequence[Kind], seed: int) -> list[Fault]:
    """Raises unless the run ends as one that was left alone, and each stop has a message and no traceback.

    An outage takes away the data, the starting models and the cache together, as the loss of a mount does.
    """
    data, chance = folder / "mount", random.Random(seed)
    data.mkdir()
    env = {"SAMESTEP_CACHE": str(data / "cache"), "SAMESTEP_RETRY_SECONDS": str(_RETRY_SECONDS)}
    trial = _Trial(task, data, folder, launch, sum(4 + _STEPS_TO_SHOW[kind] for kind in kinds) + 4, env)
    job, done = trial.start(), list[Fault]()
    for kind in kinds:
        trial.wait_for_step(job, (done[-1].last_step if done else 0) + chance.randint(1, 3))
        time.sleep(chance.uniform(0, 0.02))
        step = _last_step(trial.run)
        if not job.running:
            raise RunError(f"{trial.name} ended before the {kind}, after {done}:\n{job.output}")
        rank = psutil.Process(chance.choice(job.ranks).pid)
        if kind == "killed worker":
            _kill_a_worker(rank, chance)
        if kind == "full disk":
            # The job's own output is a file too, and needs room for the message.
            limit = len(job.output.encode()) + chance.randint(3000, 6000)
            psutil.Process(job.ranks[0].pid).rlimit(psutil.RLIMIT_FSIZE, (limit, limit))
        with _away(data) if kind.endswith("outage") else nullcontext():
            if kind == "short outage":
                time.sleep(chance.uniform(0.1, 0.4) * _RETRY_SECONDS)
            else:
                trial.wait_for_step(job, step + _STEPS_TO_SHOW[kind])
        done.append(Fault(kind, step, _last_step(trial.run), stopped=not job.running))
        if not job.running:
            is_clean = all(job.wait()) and "error: " in job.output and "Traceback" not in job.output
            if not is_clean or kind in ("short outage", "killed worker"):
                raise RunError(f"{trial.name} did not cope with the {kind}:\n{job.output}")
            job = trial.start()
    if "Traceback" in job.finish():
        raise RunError(f"{trial.name} showed a traceback after {done}:\n{job.output}")
    trial.compare(done)
    return done


@contextmanager
def _away(folder: Path) -> Iterator[None]:
    away = folder.rename(folder.with_name("away"))
    try:
        yield
    finally:
        while away.exists():  # The run may make a new, empty cache in its place.
            shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):
                away.rename(folder)


def _kill_a_worker(rank: psutil.Process, chance: random.Random) -> None:
    while rank.is_running():
        with suppress(psutil.NoSuchProcess):
            if workers := [each for each in rank.children() if each.status() != psutil.STATUS_ZOMBIE]:
                return chance.choice(workers).kill()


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
