"""The micro-batch size of a run: as asked, or else on a GPU one that fits in memory."""

import contextlib
import gc
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from accelerate.utils import recursively_apply

from samestep.engine.checkpoints.state import State
from samestep.engine.data.loading import StepBatch
from samestep.engine.data.order import UNCUT, Item, Position
from samestep.engine.devices import MeasuresMemory, empty_cache, memory_meter
from samestep.engine.distributed.backends import Backend, is_sharded
from samestep.engine.distributed.collectives import all_gather_objects
from samestep.engine.memory.activations import counting_saved, host_memory
from samestep.engine.memory.dry_run import DryRun
from samestep.engine.modules import batch_norms
from samestep.engine.traits import traits_of
from samestep.utils.errors import UserError
from samestep.utils.logger import Logger
from samestep.utils.memory import is_out_of_memory
from samestep.utils.options import TrainOptions
from samestep.utils.outages import Outage

# The part of a device's memory that is left for fragmentation. A resumed run asks for less, so that a little more
# use by other programs does not change its size, and with it the order of its sums.
_MARGIN, _MARGIN_ON_RESUME = 0.06, 0.02


def choose_micro_batch(args: TrainOptions, state: State, dry_run: DryRun, logger: Logger) -> int:
    accelerator, source, asked = dry_run.backend.accelerator, dry_run.source, args.micro_batch_size
    traits = traits_of(dry_run.backend.module)
    # In these cases the micro-batches are those of a single process.
    processes = 1 if args.bitwise or traits.mixes else accelerator.num_processes
    share = math.ceil(args.batch_size / processes)
    if args.bitwise and asked == "auto":
        raise UserError("--bitwise needs one --micro_batch_size on every machine. Give a number in place of auto.")
    if traits.mixes and asked == "auto":
        raise UserError(f"{traits.mixes}, so the micro-batch size changes the step. Give a number in place of auto.")
    if source.items_are_batches and asked is not None and (asked == "auto" or asked < (source.batch_size or 1)):
        raise UserError(f"The loader's items are batches already, so --micro_batch_size {asked} cannot cut them.")
    # The loader's own batches stay as they are, unless there are too few for every process to get one.
    uncut = source.items_are_batches or (source.makes_batches and source.units_per_step(args.batch_size) >= processes)
    searches_unasked = (
        asked is None and accelerator.device.type != "cpu" and traits.can_be_cut and not (uncut or args.bitwise)
    )
    if asked == "auto" or searches_unasked:
        is_resumed = bool(state.step) and state.processes == processes
        search = Search(dry_run, share, _MARGIN_ON_RESUME if is_resumed else _MARGIN, bool(args.ema_decay))
        most = min(share, state.micro_batch_size) if is_resumed else share
        return search.largest(most) if asked == "auto" else _default(search, most, logger)
    share = UNCUT if uncut else share
    return share if asked is None else min(share, asked)


def _default(search: "Search", most: int, logger: Logger) -> int:
    """Nobody asked for this search, so it never ends a run: the first step will show any real fault."""
    if not search.is_possible or search.dry_run.may_use_up_data:
        return most
    search.forgives = True
    try:
        size = search.run(most, bisect=False)
    except Exception as error:
        if isinstance(error, Outage) or is_sharded(search.backend.module):  # the others are inside a collective
            raise
        size, search.fault = 0, repr(error)
    if not size and search.fault is not None:
        size = most
        logger.warn(
            f"No micro-batch size could be tried, so all examples go at once. The dry run raised {search.fault}."
        )
    size = min(all_gather_objects(search.backend.accelerator, max(1, size)))
    if size < most:
        logger.log_messages(f"{most} examples at once do not fit in the device's memory. The step stays the same.")
    return size


@dataclass
class Search:
    """Tries forward and backward on the longest examples."""

    dry_run: DryRun
    share: int  # one process's examples in a step
    margin: float
    averages: bool  # whether the run keeps an EMA
    forgives: bool = False  # whether a size that raises any other error than a lack of memory is merely too large
    fault: str | None = None  # the last such error

    @property
    def backend(self) -> Backend:
        return self.dry_run.backend

    @property
    def device(self) -> torch.device:
        return torch.device(self.backend.accelerator.device)

    @property
    def is_possible(self) -> bool:
        return not is_sharded(self.backend.module) or memory_meter(self.device) is not None

    def largest(self, most: int) -> int:
        if not self.is_possible:
            raise UserError("Under FSDP, --micro_batch_size auto needs a GPU that reports its memory. Give a number.")
        found = min(all_gather_objects(self.backend.accelerator, self.run(most, bisect=True)))
        if found == 0:
            raise UserError("Not even one example fits in memory. Try --gradient_checkpointing, bf16 or LoRA.")
        return found

    def run(self, most: int, bisect: bool) -> int:
        """0 if nothing fits. Halving alone takes few trials, and its result seldom depends on what else is running."""
        items, meter = self._longest(most), memory_meter(self.device)
        smallest = 2 if batch_norms(self.backend.module) else 1
        sizes = [len(items)]
        while sizes[-1] > smallest:
            sizes.append(math.ceil(sizes[-1] / 2))
        try:
            with self.dry_run.restoring():
                if is_sharded(self.backend.module) and meter is not None:
                    good = self._predict(items, sizes[::-1], meter)
                else:
                    good = next((size for size in sizes if self._fits(items[:size])), 0)
                    bad = min((size for size in sizes if size > good), default=good)
                    while bisect and good and good + 1 < bad:
                        size = (good + bad) // 2
                        good, bad = (size, bad) if self._fits(items[:size]) else (good, size)
        finally:
            empty_cache(self.device)
            if meter is not None:
                meter.reset_peak_memory_stats(self.device)
        return most if good == len(items) else good

    def _longest(self, count: int) -> list[Item]:
        if self.dry_run.source.lengths is None:
            return next(self.dry_run.source.steps(self.dry_run.seed, count, Position(), training=False)).items[:count]
        return [(index, index) for index in np.argsort(self.dry_run.source.lengths)[::-1][:count].tolist()]

    def _fits(self, items: list[Item]) -> bool:
        try:
            loaded = self.dry_run.load(items)
            # With gradient accumulation, the gradients are there from the start, and a pass adds to them.
            accumulates = len(items) < self.share
            with self._limited(self._reserve(loaded, accumulates)):
                self.dry_run.run(loaded, keeps_gradients=not accumulates)
            return True
        except Exception as error:
            if isinstance(error, Outage) or not (self.forgives or is_out_of_memory(error)):
                raise
            self.fault = None if is_out_of_memory(error) else repr(error)
        gc.collect()  # only now has the error let go of the activations
        empty_cache(self.device)
        return False

    def _predict(self, items: list[Item], sizes: list[int], meter: MeasuresMemory) -> int:
        """FSDP does not survive a failed allocation, so a size is taken only if the smaller ones say that it fits."""
        room = meter.mem_get_info(self.device)[0] + meter.memory_reserved(self.device)
        meter.reset_peak_memory_stats(self.device)
        last_size, last_peak = 0, meter.max_memory_allocated(self.device)
        for size, larger in pairwise(sizes):
            loaded = self.dry_run.load(items[:size])
            self.dry_run.run(loaded)
            peak = meter.max_memory_allocated(self.device)
            per_example = (peak - last_peak) / (size - last_size)
            needed = peak + per_example * (larger - size) + self._reserve(loaded, accumulates=True)
            if not all(all_gather_objects(self.backend.accelerator, needed <= room)):
                return size
            last_size, last_peak = size, peak
        return sizes[-1]

    def _reserve(self, loaded: StepBatch, accumulates: bool) -> int:
        """Bytes that a real step adds: the optimizer's state, earlier gradients, and the examples of two steps."""
        state = self.backend.state_bytes(self.averages)
        if self.device.type == "cpu":  # where only what autograd saves is counted
            return state + self.backend.gradient_bytes
        state += accumulates * self.backend.gradient_bytes
        sizes: list[int] = []
        recursively_apply(lambda tensor: sizes.append(tensor.numel() * tensor.element_size()), loaded.batches)
        meter = memory_meter(self.device)
        margin = int(self.margin * meter.mem_get_info(self.device)[1]) if meter else 0
        return state + 2 * sum(sizes) * self.share // loaded.examples + margin

    @contextlib.contextmanager
    def _limited(self, reserve: int) -> Iterator[None]:
        if self.device.type != "cpu":
            ballast = torch.empty(reserve, dtype=torch.uint8, device=self.device)
            yield
            del ballast
            return

        # Linux kills a process that runs out of memory, so count what autograd keeps and stop in time. Half is left
        # for the backward pass's own temporaries.
        with counting_saved(self.backend.module, limit=(host_memory() - reserve) // 2):
            yield
