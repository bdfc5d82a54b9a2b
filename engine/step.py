"""One optimizer step."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from samestep.engine.data.loading import Loaded, to_device
from samestep.engine.distributed.backends import Backend
from samestep.engine.distributed.collectives import all_reduce
from samestep.engine.modules import RunningStatistics
from samestep.engine.plans import Window, losses_of, weighted_mean, wide_float


@dataclass
class Outcome:
    """Equal on all processes."""

    losses: dict[str, float]
    grad_norm: float
    votes: dict[str, float]  # summed over processes

    @property
    def finite(self) -> bool:
        return math.isfinite(self.grad_norm)


def take_step(backend: Backend, loaded: Loaded, clip: float, votes: dict[str, float]) -> Outcome:
    """Run the window and update the weights. `votes` ride along with the losses, in the step's one trip to the host."""
    accelerator = backend.accelerator
    statistics = RunningStatistics(backend.module)
    backend.begin_step(clip)
    if loaded.batches:
        losses = _run_window(backend, loaded)
        norm = backend.gradient_norm()
    else:  # no process could read any of the step's examples
        losses, norm = {"loss": torch.tensor(math.nan)}, torch.tensor(math.nan)

    kind = {"dtype": wide_float(accelerator.device), "device": accelerator.device}
    summed = torch.cat(
        [*(loss.to(**kind).view(1) for loss in losses.values()), torch.tensor([*votes.values()], **kind)]
    )
    grad_norm, *values = torch.cat([norm.to(**kind).view(1), all_reduce(accelerator, summed)]).tolist()
    outcome = Outcome(dict(zip(losses, values, strict=False)), grad_norm, {})
    outcome.votes = dict(zip(votes, values[len(losses) :], strict=True))

    if loaded.batches:
        backend.end_step(outcome.finite)
    if not outcome.finite:
        statistics.restore()
    return outcome


def _run_window(backend: Backend, loaded: Loaded) -> dict[str, Tensor]:
    accelerator = backend.accelerator
    batches = to_device(loaded.batches, accelerator.device)
    window = Window(backend.model, backend.module, batches, [len(each) for each in loaded.numbers], accelerator)
    with accelerator.autocast():
        closures = getattr(backend.module, "plan_window", weighted_mean)(window)

    # The window's length is known, so `accumulate` must not guess it from the end of a loader.
    accelerator.gradient_state.plugin_kwargs.update(num_steps=len(closures), sync_with_dataloader=False)
    accelerator.step = 0
    totals: dict[str, Tensor] = {}
    for closure in closures:
        with accelerator.accumulate(backend.model):
            with accelerator.autocast():
                outputs = closure()
            losses = losses_of({"loss": outputs} if isinstance(outputs, Tensor) else outputs)
            # Backward runs even on NaN: a process that skips it leaves the others waiting. A non-finite loss
            # spoils the gradient on purpose, so that the reduced norm tells every process to skip the step.
            factor = torch.where(losses["loss"].isfinite(), backend.loss_factor(len(closures)), math.nan)
            accelerator.backward(losses["loss"] * factor)
        totals |= {name: totals.get(name, 0) + loss.detach() for name, loss in losses.items()}
    return totals
