"""The engine shards each step itself, so every process must see the same data in the same order."""

import itertools
from collections.abc import Iterator, Mapping

from accelerate import Accelerator

from samestep.engine.data.order import IterableStream, LoaderSpec, Step
from samestep.engine.digests import describe_values
from samestep.engine.distributed.collectives import all_gather_objects
from samestep.utils.errors import UserError

_FIX = "Give every process all of the data, and seed what is drawn at random alike: the engine shards each step itself."


def check_same_data(accelerator: Accelerator, fingerprints: Mapping[str, str]) -> None:
    first, *others = all_gather_objects(accelerator, dict(fingerprints))
    for name in first:
        if any(other.get(name) != first[name] for other in others):
            raise UserError(f"The {name} differs between the processes. {_FIX}")


def checked_stream(accelerator: Accelerator, source: LoaderSpec, steps: Iterator[Step]) -> Iterator[Step]:
    """An IterableDataset that shards or shuffles itself shows that only in what it yields."""
    if accelerator.num_processes == 1 or not isinstance(source.dataset, IterableStream):
        return steps
    first = list(itertools.islice(steps, 1))
    name = f"stream of {type(source.dataset.dataset).__name__}"
    check_same_data(accelerator, {name: describe_values([step.items for step in first])})
    return itertools.chain(first, steps)
