"""How many loader workers a run gets, and what it says when they are too few."""

import multiprocessing
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import psutil
import torch

from samestep.engine.data.order import LoaderSpec
from samestep.engine.data.transfer import packed_size
from samestep.engine.protocols import LoadsSlowly, implements
from samestep.utils.cores import choose_workers, cores_of_rank
from samestep.utils.logger import Logger
from samestep.utils.options import SpeedOptions

# A worker holds the step that it is making and two that are ready. All of them may take half of the free memory.
_STEPS_HELD, _MEMORY_SHARE = 3, 0.5
_FEWEST_STEPS, _FEWEST_SECONDS = 5, 3.0  # of waiting, before a run is judged


def asked_workers(args: SpeedOptions, source: LoaderSpec) -> int | None:
    """By --num_workers, or else by the user's own DataLoader. None leaves the choice to the engine."""
    return (source.num_workers or None) if args.num_workers is None else args.num_workers


def default_workers(device: torch.device, dataset: object, first_step: Sequence[object] = ()) -> int:
    """Nobody asked for these, so there are none where they might fail, and no more than memory holds."""
    # Any other start method runs the user's script again, and needs a data set that can be pickled.
    can_fork = sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) in (None, "fork")
    can_start = can_fork and not multiprocessing.current_process().daemon
    loads_slowly = implements(dataset, LoadsSlowly) and dataset.loads_slowly
    workers = choose_workers(None, device.type, loads_slowly) if can_start else 0
    size = packed_size(first_step) if workers else None
    if size is None:
        return 0
    room = _MEMORY_SHARE * psutil.virtual_memory().available / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return min(workers, int(room / (_STEPS_HELD * size)))


@dataclass
class Starvation:
    """Warns once of a run that spends most of its time waiting for data."""

    workers: int
    logger: Logger
    steps: int = 0
    at_start: tuple[float, float] = (0.0, 0.0)  # the first step also waits for the workers to start
    has_warned: bool = False

    def check(self, waiting: float, working: float) -> None:
        """After each step, with the seconds so far."""
        self.steps += 1
        if self.steps == 1:
            self.at_start = waiting, working
        waiting, working = waiting - self.at_start[0], working - self.at_start[1]
        # Workers deliver in bursts, a step each, so it takes a few rounds to judge them.
        is_known = self.steps >= max(_FEWEST_STEPS, 3 * self.workers) and waiting >= _FEWEST_SECONDS
        if is_known and waiting > working / 2 and not self.has_warned:
            self.has_warned = True
            self.logger.warn(f"{waiting / working:.0%} of the time goes to waiting for data. {self._advice()}")

    def _advice(self) -> str:
        cores = cores_of_rank()
        useful = max(1, cores - 1)
        if self.workers < useful:
            return f"Try --num_workers {useful}: this process has {cores} CPU cores, and {self.workers} loader workers."
        return (
            f"The loader workers already use this process's {cores} CPU cores. If those are busy, give the job more, "
            "or store the data nearer the size that the model takes. If they are idle, the storage is slow: raise "
            "--num_workers, or copy the data to a local disk."
        )
