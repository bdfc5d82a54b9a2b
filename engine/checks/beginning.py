"""A model whose forward pass needs what its `begin_step` sets is checked as it will be in the first step."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from samestep.engine.memory.dry_run import DryRun
from samestep.engine.memory.no_trace import Attributes
from samestep.engine.optim.schedule import LearningRate
from samestep.engine.protocols import BeginsStep, implements


def can_begin(module: nn.Module, learning_rate: LearningRate) -> bool:
    """`begin_step` may step a scheduler that the engine was not given, and so could not put back."""
    return implements(module, BeginsStep) and not learning_rate.scheduled_elsewhere()


@contextmanager
def as_in_first_step(dry_run: DryRun, learning_rate: LearningRate) -> Iterator[None]:
    """Afterwards the model, the objects that it holds, the optimizers and the schedulers are as they were."""
    module, optimizers = dry_run.backend.module, learning_rate.optimizers
    assert implements(module, BeginsStep)
    values = (each for layer in dry_run.backend.module.modules() for each in vars(layer).values())
    held = [each for each in values if hasattr(each, "__dict__") and not isinstance(each, nn.Module | Tensor)]
    owners = [Attributes(each) for each in (*held, *optimizers.all, *learning_rate.schedulers)]
    groups = [(group, dict(group)) for group in optimizers.param_groups]
    learns = [(each, each.requires_grad) for each in dry_run.backend.module.parameters()]
    try:
        with dry_run.restoring() as trace:
            with trace.watching:
                module.begin_step(1, learning_rate.schedule.total_steps)
            yield
    finally:
        for owner in owners:
            owner.restore()
        for group, before in groups:
            group.clear()
            group.update(before)
        for parameter, requires_grad in learns:
            parameter.requires_grad_(requires_grad)
