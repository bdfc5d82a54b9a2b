"""A step that runs out of memory is taken again in smaller micro-batches, which leaves it the same step."""

import gc
from dataclasses import dataclass

from samestep.engine.data.loading import Loaded, StepReader, to_device
from samestep.engine.devices import empty_cache
from samestep.engine.memory.dry_run import Trial
from samestep.engine.randomness.seeding import borrowed_globals
from samestep.utils.logger import Logger
from samestep.utils.memory import is_out_of_memory
from samestep.utils.options import TrainOptions


@dataclass
class Retry:
    """Only that step is cut anew. The run keeps its micro-batch size, so nothing of this is in a checkpoint."""

    args: TrainOptions
    trial: Trial
    logger: Logger

    def is_possible(self, error: Exception, loaded: Loaded) -> bool:
        # Whether memory runs out depends on other programs too, and other micro-batches round differently.
        wants_same_bits = self.args.bitwise or self.args.deterministic
        can_be_cut = _largest(loaded) > 1 and not self.trial.source.makes_batches
        return is_out_of_memory(error) and can_be_cut and self.trial.backend.can_begin_again and not wants_same_bits

    def in_halves(self, loaded: Loaded) -> Loaded | None:
        """The same examples in micro-batches of half the size. None if the failed attempt has changed the model."""
        assert loaded.step is not None
        trial, accelerator = self.trial, self.trial.backend.accelerator
        trial.backend.zero_grad()
        loaded.on_device = []
        gc.collect()
        empty_cache(accelerator.device)

        size = (_largest(loaded) + 1) // 2
        reader = StepReader(trial.source, trial.seed, accelerator.num_processes, accelerator.process_index, size)
        with borrowed_globals(accelerator.device):
            if trial.changes_model(trial.load(loaded.step.items[-2:])):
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


def _largest(loaded: Loaded) -> int:
    return max(map(len, loaded.numbers))


def _numbers(loaded: Loaded) -> list[int]:
    return [number for numbers in loaded.numbers for number in numbers]
