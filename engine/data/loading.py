"""Turns steps into this process's collated micro-batches, in loader workers if there are any."""

import ctypes
import signal
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    TensorDataset,
    default_collate,
    get_worker_info,
)

from samestep.engine import internals
from samestep.engine.data.order import Item, LoaderSpec, Position, Step, examples_in, micro_batches
from samestep.engine.data.pool import Feed, in_workers
from samestep.engine.data.transfer import Packed, Uploader
from samestep.engine.data.workers import default_workers
from samestep.engine.devices import keep_freed_memory
from samestep.engine.distributed.stopping import unless_stopped
from samestep.engine.protocols import FetchesAhead, Streams, implements
from samestep.engine.randomness.generators import held_generators, seed_held
from samestep.engine.randomness.noise import keyed_collation
from samestep.engine.randomness.seeding import borrowed_globals, derive_seed, host_generators, seed_globals
from samestep.utils.errors import BadExample, RunError, UserError
from samestep.utils.outages import Outage, patiently

Failure = UserError | RunError
_PR_SET_PDEATHSIG = 1


def make_loader(dataset: Any, collate: Callable[[list[Any]], Any] | None = None) -> "DataLoader[Any] | None":
    """Tell the engine what to read and how to collate it. The options decide batch sizes and workers."""
    if dataset is None:
        return None
    is_stream = implements(dataset, Streams) or isinstance(dataset, IterableDataset)
    if is_stream:
        return DataLoader(dataset, collate_fn=collate)
    return DataLoader(dataset, collate_fn=collate, shuffle=True) if len(dataset) else None


@dataclass
class StepBatch:
    """One process's part of a step."""

    epoch: int
    after: Position
    examples: int  # with those that were skipped
    batches: list[Any] = field(default_factory=list)
    numbers: list[list[int]] = field(default_factory=list)  # of each micro-batch's examples; none in a dummy batch
    skipped: list[BadExample] = field(default_factory=list)
    keys: list[list[int]] = field(
        default_factory=list
    )  # for dropout: of each micro-batch's examples, a dummy batch's too
    places: range | None = None  # under --bitwise: of these micro-batches among the step's
    collate_is_random: bool = False  # looked at in the first step
    on_device: list[Any] = field(default_factory=list)  # the batches, until the next step is asked for
    next_failure: Failure | None = None  # why the step after this one could not be loaded
    step: Step | None = None  # what it was loaded from. A loader worker does not send that back

    def pin_memory(self) -> "StepBatch":
        self.batches = recursively_apply(torch.Tensor.pin_memory, self.batches)
        return self


class StepReader(Dataset[Any]):
    def __init__(self, source: LoaderSpec, seed: int, processes: int, rank: int, micro_batch_size: int) -> None:
        self.dataset, self.collate, self.worker_init_fn = source.dataset, source.collate, source.worker_init_fn
        self.seed, self.processes, self.rank, self.micro_batch_size = seed, processes, rank, micro_batch_size
        self.items_are_batches, self.bitwise = source.items_are_batches, source.bitwise
        self.keeps_size, self.tensors = source.keeps_size, _plain_tensors(source)
        self.keys_collate, self.split = source.keys_collate, source.split
        # A stream seeds its own as it is read.
        self.generators = held_generators(self.collate, *([] if source.is_stream else [self.dataset]))

    def __getitem__(self, step: Any) -> StepBatch | Failure:
        if isinstance(step, Failure):
            return step
        try:
            return self.load(step)
        except (UserError, RunError) as error:
            # Raised in a worker, it would reach the user with a traceback folded into its message.
            return error

    def load(self, step: Step) -> StepBatch:
        """Some data sets leave the reading of files to their collate function."""
        return patiently(partial(self._load, step))

    def _load(self, step: Step) -> StepBatch:
        loaded = StepBatch(step.epoch, step.after, 0)
        pieces, loaded.places = micro_batches(
            step, self.processes, self.rank, self.micro_batch_size, self.bitwise, self.keeps_size
        )
        if implements(self.dataset, FetchesAhead):
            self.dataset.fetch_ahead([key for piece in pieces for _, key in piece])
        for piece in pieces:
            if self.tensors and piece:
                numbers, keys = map(list, zip(*piece, strict=True))
                rows = torch.tensor(keys)
                loaded.batches.append([each[rows].contiguous() for each in self.tensors])
                loaded.keys.append(numbers)
                loaded.numbers.append(numbers)
                continue
            examples = list(self.read(piece, step.epoch, loaded.skipped))
            is_dummy = not examples
            if is_dummy:
                # Every process must run forward and backward equally often, so this one runs a dummy batch of weight 0.
                size = 1 if self.items_are_batches else min(2, self.micro_batch_size)
                examples = list(islice(self.read(step.items, step.epoch, []), size))
            numbers = self._add_batch(loaded, examples) if examples else []
            loaded.numbers.append([] if is_dummy else numbers)
        loaded.examples = sum(map(len, loaded.numbers)) + len(loaded.skipped)
        return loaded

    def _add_batch(self, loaded: StepBatch, examples: list[tuple[int, Any]]) -> list[int]:
        """Returns its examples' numbers."""
        numbers, contents = map(list, zip(*examples, strict=True))
        before = host_generators() if loaded.epoch == 0 and loaded.after.step <= 1 else None
        seed = derive_seed(self.seed, "collate", loaded.epoch)
        keying = keyed_collation(numbers, seed, numbers[0]) if self.keys_collate else nullcontext()
        # In a worker, `default_collate` would open a shared-memory file for each tensor of each micro-batch.
        with internals.as_main_process(), keying:
            loaded.batches.append(self.collate(contents[0] if self.items_are_batches else contents))
        if before is not None and not self.items_are_batches:  # those are never cut
            loaded.collate_is_random |= host_generators() != before
        keys = numbers
        if self.items_are_batches:
            numbers = numbers * examples_in(loaded.batches[-1])
            keys = [derive_seed(number, row) for row, number in enumerate(numbers)]
        loaded.keys.append(keys)
        return numbers

    def read(self, items: Iterable[Item], epoch: int, skipped: list[BadExample]) -> Iterator[tuple[int, Any]]:
        for number, key in items:
            try:
                yield number, patiently(partial(self._example, epoch, number, key), f"Example {number} of the data")
            except BadExample as error:
                skipped.append(error)

    def _example(self, epoch: int, number: int, key: Any) -> Any:
        """Each attempt draws the same random numbers."""
        seed_globals(self.seed, "example", epoch, number)
        seed_held(self.generators, self.seed, "example", self.split, epoch, number)
        return self.dataset[key]

    def start_worker(self, worker: int) -> None:
        # A signal to the whole process group must leave the workers alive while the step ends and is saved.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        keep_freed_memory()  # or each image's buffers are paged in anew
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker)


def _plain_tensors(source: LoaderSpec) -> tuple[torch.Tensor, ...]:
    """Those of a TensorDataset whose micro-batches can be taken at once: nothing in it draws, so nothing is seeded."""
    if type(source.dataset) is not TensorDataset or source.collate is not default_collate or source.order.is_custom:
        return ()
    tensors = source.dataset.tensors
    return tensors if not source.items_are_batches and all(each.layout == torch.strided for each in tensors) else ()


def load_steps(
    source: LoaderSpec,
    steps: Iterator[Step],
    accelerator: Accelerator,
    seed: int,
    micro_batch_size: int,
    workers: int | None,
) -> Generator[StepBatch, None, None]:
    """Each step comes once the next is loaded too, so that one's copy to the device overlaps this one's compute.

    Without a number of `workers`, the cores, the device and the first step decide it.
    """
    device = accelerator.device
    reader = StepReader(source, seed, accelerator.num_processes, accelerator.process_index, micro_batch_size)
    uploader = Uploader(device)
    asked_for: deque[Step] = deque()

    def noted() -> Iterator[Step]:
        for step in steps:
            asked_for.append(step)
            yield step

    def fetch() -> StepBatch | Failure | None:
        # Loading here seeds the generators, and loading in a worker does not. The caller must see no difference.
        with borrowed_globals(torch.device("cpu")):
            loaded = unless_stopped(partial(next, results, None))
        if isinstance(loaded, StepBatch):
            loaded.step, loaded.on_device = asked_for.popleft(), uploader.start(loaded.batches)
        return loaded

    with closing(_results(reader, _until_failure(noted()), device, workers)) as results:
        following = fetch()
        while isinstance(following, StepBatch):
            loaded = following
            uploader.finish(loaded.on_device)
            following = fetch()
            loaded.next_failure = following if isinstance(following, Exception) else None
            yield loaded
            loaded.on_device = []  # the caller still holds `loaded` while the step after the next is copied
        if following is not None:
            raise following


def _results(
    reader: StepReader, steps: Iterator[Step | Failure], device: torch.device, workers: int | None
) -> Generator[StepBatch | Failure, None, None]:
    """One loader serves all epochs, so workers start once and read ahead across an epoch's end."""
    start_method = "fork" if workers is None else None
    if workers is None:
        first = [reader[step] for step in islice(steps, 1)]
        workers = default_workers(device, reader.dataset, first)
        yield from first

    def loader(count: int, feed: Feed) -> "DataLoader[Any]":
        return DataLoader(
            reader,
            batch_size=None,
            sampler=feed,
            collate_fn=_packed_in_worker,
            num_workers=count,
            multiprocessing_context=start_method if count else None,
            worker_init_fn=reader.start_worker,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),
        )

    if not workers:
        yield from loader(0, Feed(steps))
        return
    with closing(in_workers(loader, steps, workers)) as results:
        for result in results:
            yield result.unpack() if isinstance(result, Packed) else result


def _packed_in_worker(loaded: Any) -> Any:
    return loaded if get_worker_info() is None else Packed.of(loaded)


def _until_failure(steps: Iterator[Step]) -> Iterator[Step | Failure]:
    """A stream is read far ahead of training. Its error waits in line, so that the steps before it are still taken."""
    try:
        yield from steps
    except (UserError, RunError) as error:
        yield error
    except OSError as error:
        yield Outage(f"The data could not be read ({error!r}). Run the same command again to continue.")
