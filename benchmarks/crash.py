"""The crash campaign, on every task and launch."""

import itertools
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from samestep.cli import TASKS
from samestep.utils.script import run_script
from tests.support.crash import Fault, Kill, Kind, Launch, campaign, fault_campaign


@dataclass
class Options:
    """Dropout, augmentation, micro-batches and loader workers are all on."""

    kills: int = 50
    """At least this many, spread over the tasks and over the launches."""
    faults: int = 0
    """Likewise, data outages, full disks and killed loader workers."""
    tasks: tuple[str, ...] = (
        *TASKS,
        "folds",
        "catalogue",
        "distillation",
        "mesh_points",
        "streaming",
        "dpo",
        "kto",
        "simpo",
    )
    """Files in tests/cases/."""
    launches: tuple[Launch, ...] = ("one", "ddp", "fsdp", "bitwise")
    """One process; two with DDP or FSDP; or --bitwise on a number that changes from one to three at each restart."""
    seed: int = 0


def main(args: Options) -> None:
    settings = list(itertools.product(args.tasks, args.launches))
    if args.kills:
        kill(args, settings)
    if args.faults:
        inject(args, settings)


def kill(args: Options, settings: list[tuple[str, Launch]]) -> None:
    total: list[Kill] = []
    for number, (task, launch) in enumerate(settings):
        with tempfile.TemporaryDirectory() as folder:
            kills = campaign(task, Path(folder), launch, -(-args.kills // len(settings)), args.seed + number)
        moments = ", ".join(f"{each.step}{'*' * each.inside_save}" for each in kills)
        print(f"{task:12} {launch:8} killed after steps {moments}; identical at the end", flush=True)
        total += kills
    print(f"{len(total)} kills, {sum(each.inside_save for each in total)} inside a save (*); nothing was lost.")


def inject(args: Options, settings: list[tuple[str, Launch]]) -> None:
    total, turns = list[Fault](), itertools.cycle(get_args(Kind))
    for number, (task, launch) in enumerate(settings):
        kinds = list(itertools.islice(turns, -(-args.faults // len(settings))))
        random.Random(args.seed + number).shuffle(kinds)
        with tempfile.TemporaryDirectory() as folder:
            faults = fault_campaign(task, Path(folder), launch, kinds, args.seed + number)
        moments = ", ".join(f"{each.kind} at {each.step}{'*' * each.stopped}" for each in faults)
        print(f"{task:12} {launch:8} {moments}; identical at the end", flush=True)
        total += faults
    for kind in get_args(Kind):
        stops = [each.stopped for each in total if each.kind == kind]
        print(f"{kind}: {len(stops)}, of which {sum(stops)} stopped the run (*)")
    print(f"{len(total)} faults; nothing was lost.")


if __name__ == "__main__":
    run_script(main, Options)
