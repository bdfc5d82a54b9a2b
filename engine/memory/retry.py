"""A step that runs out of memory is taken again in smaller micro-batches, which leaves it the same step."""

import gc
from dataclasses import dataclass

from samestep.engine.data.loading import StepBatch, StepReader
from samestep.engine.data.transfer import to_device
from samestep.engine.devices import empty_cache
from samestep.engine.memory.dry_run import DryRun
from samestep.engine.randomness.seeding import borrowed_globals
from samestep.engine.traits import traits_of
from samestep.utils.logger import Logger
from samestep.utils.memory import is_out_of_memory
from samestep.utils.options import SpeedOptions


@dataclass
class Retry:
    """Only that step is cut anew. The run keeps its micro-batch size, so nothing of this is in a checkpoint."""

    args: SpeedOptions
    dry_run: DryRun
    logger: Logger

    def is_possible(self, error: Exception, loaded: StepBatch) -> bool:
        # Whether memory runs out depends on other programs too, and other micro-batches round differently.
        wants_same_bits = self.args.bitwise or self.args.deterministic
        source = self.dry_run.source
        can_be_cut = (
            _largest(loaded) > 1 and not source.makes_batches and traits_of(self.dry_run.backend.module).can_be_cut
        )
        return is_out_of_memory(error) and can_be_cut and self.dry_run.backend.can_begin_again and not wants_same_bits

    def in_halves(self, loaded: StepBatch) -> StepBatch | None:
        """The same examples in micro-batches of half the size. None if the failed attempt has changed the model."""
        assert loaded.step is not None
        dry_run, accelerator = self.dry_run, self.dry_run.backend.accelerator
        dry_run.backend.zero_grad()
        loaded.on_device = []
        gc.collect()
        empty_cache(accelerator.device)

        size = (_largest(loaded) + 1) // 2
        reader = StepReader(dry_run.source, dry_run.seed, accelerator.num_processes, accelerator.process_index, size)
        with borrowed_globals(accelerator.device):
            if dry_run.changes_model(dry_run.load(loaded.step.items[-2:])):
                return None
            halved = reader.load(loaded.step)
        if sorted(_numbers(halved)) != sorted(_numbers(loaded)):  # a file has changed since it was read
            return None
        halved.step, halved.on_device = loaded.step, to_device(halved.batches, accelerator.device)
        self.logger.warn_once(
            f"a step ran out of memory, and is taken again in micro-batches of {size}. It stays the same step. If the "
            "run is slow, lower --micro_batch_size."
        )
        return halved


def _largest(loaded: StepBatch) -> int:
    return max(map(len, loaded.numbers))


def _numbers(loaded: StepBatch) -> list[int]:
    return [number for numbers in loaded.numbers for number in numbers]
