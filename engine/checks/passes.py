"""Forward and backward passes on a sample, which leave no trace, and a short vector of what each gave."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from samestep.engine import internals
from samestep.engine.calling import call_model
from samestep.engine.checks.observing import Observer
from samestep.engine.checks.sample import Sample
from samestep.engine.counting import handling_losses
from samestep.engine.devices import full_float32
from samestep.engine.distributed.backends import is_sharded
from samestep.engine.distributed.bitwise import Alone
from samestep.engine.distributed.collectives import all_gather_objects
from samestep.engine.memory.dry_run import DryRun
from samestep.engine.memory.no_trace import leaving_no_trace
from samestep.engine.plans import weighted_mean
from samestep.engine.protocols import Window, losses_of
from samestep.engine.randomness.step import StepRandomness
from samestep.engine.traits import Traits, set_traits, traits_of

_VALUES_KEPT = 4096  # of each parameter's gradient, so that a large model needs no second copy of it


@dataclass
class Passes:
    sample: Sample
    randomness: StepRandomness
    dry_run: DryRun | None  # without one, the vector is the loss and not its gradient
    autocasts: bool = False  # float32 tells a small fault from rounding, so only for a model that cannot do without
    sizes: Sequence[int] = ()  # of the pieces, if they are not the usual ones

    @property
    def piece_sizes(self) -> list[int]:
        """Uneven, and of at least two examples where there are enough: many a model cannot take one."""
        size = self.sample.size
        return list(self.sizes) or ([2, 2, size - 4] if size > 6 else [2, size - 2] if size > 4 else [1, size - 1])

    def with_piece_twice(self, index: int) -> "Passes":
        """Its pieces are two copies of that one, and up to two of the other examples."""
        start = sum(self.piece_sizes[:index])
        piece = range(start, start + self.piece_sizes[index])
        others = [at for at in range(self.sample.size) if at not in piece][:2]
        order = [*piece, *piece, *others]
        sample = replace(self.sample, order=order, size=len(order))
        return replace(self, sample=sample, sizes=[len(piece), len(piece), len(others)])

    def observe(self, traits: Traits) -> tuple[Observer, Tensor]:
        """The whole sample, as a plain loop would run it."""
        with self._running([self.sample.size], traits, step=0, is_audited=True) as (window, forward):
            observer = Observer(window.batches[0])
            with observer, forward(0), handling_losses(window.module, observer.note):
                loss = losses_of(window.model(window.batches[0]))["loss"]
            return observer, self._vector(loss)

    def plainly(self, sizes: Sequence[int], traits: Traits, step: int = 0, measure: Any = None) -> list[Any]:
        """Each piece by itself, without any weight. `measure` gets the outputs, in place of the vector."""
        found = []
        with self._running(sizes, traits, step) as (window, forward):
            for index, batch in enumerate(window.batches):
                with forward(index):
                    outputs = window.model(batch)
                found.append(measure(outputs) if measure else self._vector(losses_of(outputs)["loss"]))
        return found

    def as_trained(self, traits: Traits, step: int = 0) -> list[Tensor]:
        """Each piece's part of the step, as the engine would take it with these traits."""
        vectors = []
        with self._running(self.piece_sizes, traits, step) as (window, forward):
            plan = replace(window, model=self.randomness.module, running=forward)
            for index, closure in enumerate(weighted_mean(plan)):
                with forward(index):
                    losses: Any = closure()
                vectors.append(self._vector(losses["loss"]))
        return vectors

    @contextmanager
    def _running(
        self, sizes: Sequence[int], traits: Traits, step: int, is_audited: bool = False
    ) -> Iterator[tuple[Window, Any]]:
        """Yields the pieces, and the context in which to run the forward pass of the one with a given index."""
        randomness, module, loaded = self.randomness, self.randomness.module, self.sample.cut(sizes)
        accelerator: Any = Alone(randomness.logger.accelerator)
        with ExitStack() as stack:
            stack.callback(set_traits, module, traits_of(module))
            set_traits(module, traits)
            trace = stack.enter_context(leaving_no_trace(module, self.sample.device))
            if isinstance(module, FSDPModule):
                stack.callback(module.reset_iter_state)  # some of these passes fail, or have no backward pass
            stack.enter_context(randomness.in_place())
            if not self.autocasts:
                stack.enter_context(internals.without_own_autocast(module))
                stack.enter_context(full_float32(self.sample.device))
            autocast = self.dry_run.autocast if self.dry_run else accelerator.autocast

            @contextmanager
            def forward(index: int) -> Iterator[None]:
                precision = autocast() if self.autocasts else ExitStack()
                with precision, randomness.of_micro_batch(-step, loaded, is_audited, index), trace.watching:
                    yield

            model: Callable[..., Any] = partial(call_model, module, module)
            yield Window(model, module, loaded.on_device, list(sizes), accelerator, loaded.batches), forward

    def _vector(self, loss: Tensor) -> Tensor:
        if self.dry_run is None:
            return loss.detach().cpu().double().view(1)
        backend, kept = self.dry_run.backend, dict[int, Tensor]()

        def keep(number: int, gradient: Tensor) -> None:
            kept[number] = kept.get(number, 0) + thinned(gradient)

        parameters = backend.trainable
        has_shards = is_sharded(backend.module)
        try:
            with ExitStack() as hooks:
                for number, parameter in enumerate(() if has_shards else parameters):
                    hooks.enter_context(parameter.register_hook(partial(keep, number)))
                self.dry_run.backward(loss, keeps_gradients=has_shards)
            for number, parameter in enumerate(parameters if has_shards else ()):
                if parameter.grad is not None:
                    keep(number, parameter.grad)
        finally:
            backend.zero_grad()
        vector = torch.cat(
            [kept[number] if number in kept else thinned(each) * 0 for number, each in enumerate(parameters)]
        )
        # Ranks that judged by their own shards could disagree, and go on to different collectives.
        return torch.cat(all_gather_objects(backend.accelerator, vector)) if has_shards else vector


def thinned(gradient: Tensor) -> Tensor:
    """Evenly spaced values. The stride is odd, so that it does not keep to one column of a matrix."""
    local = gradient.to_local() if isinstance(gradient, DTensor) else gradient.to_dense()
    values = local.detach().flatten()[:: local.numel() // _VALUES_KEPT | 1].cpu()
    return (torch.view_as_real(values).flatten() if values.is_complex() else values).double()
