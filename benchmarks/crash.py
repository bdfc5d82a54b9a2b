"""The crash campaign, on every task and launch."""

import itertools
import tempfile
from dataclasses import dataclass
from pathlib import Path

from samestep.cli import TASKS
from samestep.utils.script import run_script
from tests.support.crash import Kill, Launch, campaign


@dataclass
class Options:
    """Dropout, augmentation, micro-batches and loader workers are all on."""

    kills: int = 50
    """At least this many, spread over the tasks and over the launches."""
    tasks: tuple[str, ...] = (*TASKS, "folds", "catalogue", "mesh_points", "streaming")
    """Files in tests/cases/."""
    launches: tuple[Launch, ...] = ("one", "ddp", "fsdp", "bitwise")
    """One process; two with DDP or FSDP; or --bitwise on a number that changes from one to three at each restart."""
    seed: int = 0


def main(args: Options) -> None:
    settings = list(itertools.product(args.tasks, args.launches))
    total: list[Kill] = []
    for number, (task, launch) in enumerate(settings):
        with tempfile.TemporaryDirectory() as folder:
            kills = campaign(task, Path(folder), launch, -(-args.kills // len(settings)), args.seed + number)
        moments = ", ".join(f"{each.step}{'*' * each.inside_save}" for each in kills)
        print(f"{task:12} {launch:8} killed after steps {moments}; identical at the end", flush=True)
        total += kills
    print(f"{len(total)} kills, {sum(each.inside_save for each in total)} inside a save (*); nothing was lost.")


if __name__ == "__main__":
    run_script(main, Options)
