"""The run's length and its learning rate: warmup and a --schedule, or the user's own schedulers."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from accelerate.scheduler import AcceleratedScheduler
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from samestep.engine import internals
from samestep.engine.optim.optimizers import Optimizers, needs_arguments, unwrap_optimizer
from samestep.engine.protocols import Scheduler, implements
from samestep.utils.errors import UserError
from samestep.utils.logger import Logger
from samestep.utils.options import OptimizationOptions
from samestep.utils.text.phrases import counted

# How much of the way from the final learning rate to the peak is left, as the decay goes from 0 to 1.
_DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
    "constant": lambda progress: 1.0,
    "wsd": lambda progress: 1 - progress,
}
# These can be extended, so their default warmup must not depend on the run's length: an epoch, up to this many steps.
_OPEN_ENDED, _OPEN_ENDED_WARMUP = ("constant", "wsd"), 100


@dataclass(frozen=True)
class Schedule:
    """Linear warmup, then a decay. A function of the step, since a prepared scheduler advances once per process."""

    base_lr: float
    warm_lr: float
    final_lr: float
    warm_steps: int
    total_steps: int
    kind: str = "cosine"
    stable_until: int | None = None  # under wsd, the last step before the decay

    @classmethod
    def of(
        cls, args: OptimizationOptions, steps_per_epoch: int | None, lengths: Iterable[Any] | None = None
    ) -> "Schedule":
        """`lengths` gives the steps of each epoch, where they differ."""
        epochs = args.default_epochs if args.max_epoch is None and args.max_steps is None else args.max_epoch
        total = args.max_steps
        if epochs is not None and steps_per_epoch is not None:
            counted = epochs if total is None else min(epochs, total)
            by_epoch = epochs * steps_per_epoch if lengths is None else sum(itertools.islice(lengths, counted))
            total = by_epoch if total is None else min(total, by_epoch)
        if total is None:
            raise UserError("The stream does not say how long it is, and the schedule needs to know. Add --max_steps.")
        if total == 0 or steps_per_epoch == 0:
            cause = "the training data has less than one batch" if steps_per_epoch == 0 else "its length is 0"
            raise UserError(f"This run would take no step: {cause}. Check --max_epoch, --max_steps and --batch_size.")
        warm = args.warm_lr_iters
        if warm is None and args.warm_lr_epochs is not None:
            if steps_per_epoch is None:
                raise UserError("--warm_lr_epochs needs a stream that says how long it is. Use --warm_lr_iters.")
            warm = round(args.warm_lr_epochs * steps_per_epoch)
        if warm is None and args.schedule in _OPEN_ENDED:
            warm = min(steps_per_epoch or _OPEN_ENDED_WARMUP, _OPEN_ENDED_WARMUP)
        base = args.base_lr
        warm_steps = total // 20 if warm is None else warm
        stable_until = total - max(1, round(args.decay_fraction * total)) if args.schedule == "wsd" else None
        warm_lr, final_lr = min(args.warm_lr, base), min(args.final_lr, base)
        return cls(base, warm_lr, final_lr, warm_steps, total, args.schedule, stable_until)

    def rate(self, step: int) -> float:
        """Step 1 runs at `warm_lr`, the step after warm-up at `base_lr`, and the last one at `final_lr`."""
        done, peak = step - 1, self.base_lr
        if done < self.warm_steps:
            peak = self.warm_lr + (self.base_lr - self.warm_lr) * done / self.warm_steps
        start = self.warm_steps + 1 if self.stable_until is None else self.stable_until
        if step < start:
            return peak
        progress = (step - start) / max(1, self.total_steps - start)
        return self.final_lr + (peak - self.final_lr) * _DECAYS[self.kind](progress)

    def describe_decay(self) -> str:
        if self.stable_until is None:
            return "constant" if self.kind == "constant" else f"{self.kind} decay to {self.final_lr:g}"
        return (
            f"constant until step {self.stable_until:,}, then linear decay to {self.final_lr:g}. That step's "
            "checkpoint is kept: with a higher --max_steps or --max_epoch, the run goes on from it"
        )


class LearningRate:
    """Follows the schedule or, if the user gave any, leaves the optimizers to their schedulers."""

    def __init__(self, schedule: Schedule, optimizers: Optimizers, schedulers: Any, logger: Logger) -> None:
        self.schedule, self.optimizers, self.logger = schedule, optimizers, logger
        given = schedulers if isinstance(schedulers, list | tuple) else [] if schedulers is None else [schedulers]
        self.schedulers = [self._checked(each) for each in given]
        self.on_plateau = [each for each in self.schedulers if isinstance(each, ReduceLROnPlateau)]
        peaks = [_initial_lr(group) for group in self._groups()]
        self.reference = schedule.base_lr if schedule.base_lr and schedule.base_lr in peaks else first_positive(peaks)
        self._used: list[float] = []
        if not self.schedulers:
            note_lr_scales(self._groups(), self.reference)

    def set_for_step(self, step: int) -> None:
        if self.schedulers:
            return
        groups = self._groups()
        if any(float(group["lr"]) != used for group, used in zip(groups, self._used, strict=False)):
            self.logger.warn_once(
                "the learning rate was changed between steps, and the schedule sets it again. "
                "To control it, pass scheduler= to do_train, or set it in the model's begin_step."
            )
        note_lr_scales(groups, self.reference)  # of a group that was added since
        for group in groups:
            value = self.schedule.rate(step) * group["lr_scale"]
            group["lr"] = group["lr"].fill_(value) if isinstance(group["lr"], Tensor) else value

    def in_use(self) -> dict[str, float]:
        """`lr` is that of the group at --base_lr, or else of the first that learns. Others that differ are numbered."""
        groups = self._groups()
        self._used = [float(group["lr"]) for group in groups]
        at_base = [lr for lr, group in zip(self._used, groups, strict=True) if group.get("lr_scale") == 1]
        main = at_base[0] if at_base else first_positive(self._used)
        others = {f"lr_group_{index}": lr for index, lr in enumerate(self._used) if lr != main}
        return {"lr": main, **others} if groups else {}

    def after_step(self) -> None:
        """Also after a skipped step, so that the learning rate stays a function of the step."""
        for scheduler in self.schedulers:
            if scheduler not in self.on_plateau:
                scheduler.step()

    def after_evaluation(self, criterion: float) -> None:
        for scheduler in self.on_plateau:
            scheduler.step(criterion)

    def check(self, direction: str | None, may_step_by_itself: bool) -> None:
        """`direction` is the criterion's, if there is validation data."""
        for optimizer in self.scheduled_elsewhere():
            message = (
                f"{type(optimizer).__name__} has a learning rate scheduler that do_train was not given and "
                "cannot step. Pass it as do_train(..., scheduler=scheduler), or leave it out."
            )
            if not may_step_by_itself:
                raise UserError(message)
            self.logger.warn(message)
        for scheduler in self.on_plateau:
            if scheduler.mode != direction:
                wanted = f"mode='{direction}' for this --criterion" if direction else "validation data"
                raise UserError(f"ReduceLROnPlateau is stepped with the criterion, and so needs {wanted}.")
        self.check_length()

    def scheduled_elsewhere(self) -> list[Any]:
        """The optimizers that have a scheduler which the engine was not given."""
        ours = [unwrap_optimizer(each.optimizer) for each in self.schedulers]
        return [each for each in self.optimizers.all if internals.has_scheduler(each) and each not in ours]

    def check_length(self) -> None:
        for scheduler in self.schedulers:
            if (last := getattr(scheduler, "total_steps", math.inf)) < self.schedule.total_steps:
                raise UserError(
                    f"{type(scheduler).__name__} ends after {last:,} steps, and this run has "
                    f"{self.schedule.total_steps:,}. It is stepped once per optimizer step: make the two agree."
                )

    def describe(self) -> str:
        if self.schedulers:
            when = {False: "each optimizer step", True: "each evaluation"}
            named = [
                f"{type(each).__name__}, stepped after {when[each in self.on_plateau]}" for each in self.schedulers
            ]
            return f"Learning rate: {'; '.join(named)}. The options for warmup and --schedule do not apply."
        schedule = self.schedule
        steps = counted(schedule.warm_steps, "step")
        warm_up = f"linear warmup over {steps} to" if schedule.warm_steps else "starts at"
        replaced = f" (in place of the optimizer's {self.reference:g})" if self.reference != schedule.base_lr else ""
        return f"Learning rate: {warm_up} {schedule.base_lr:g}{replaced}, then {schedule.describe_decay()}."

    def _groups(self) -> list[dict[str, Any]]:
        """Some optimizers choose their own learning rate, and have None."""
        return [group for group in self.optimizers.param_groups if group.get("lr") is not None]

    def _checked(self, given: Any) -> Any:
        scheduler = given.scheduler if isinstance(given, AcceleratedScheduler) else given
        name = type(scheduler).__name__
        is_on_plateau = isinstance(scheduler, ReduceLROnPlateau)
        if not implements(scheduler, Scheduler) or (needs_arguments(scheduler.step) and not is_on_plateau):
            raise UserError(f"scheduler= takes torch's schedulers, not a {name}. LambdaLR makes one of a function.")
        if not any(unwrap_optimizer(scheduler.optimizer) is each for each in self.optimizers.all):
            raise UserError(f"The {name} belongs to another optimizer than the one that do_train was given.")
        return scheduler


def peak_lr(optimizers: Optimizers) -> float:
    return first_positive(_initial_lr(group) for group in optimizers.param_groups if group.get("lr") is not None)


def first_positive(rates: Iterable[float]) -> float:
    return next(filter(None, rates), 0.0)


def note_lr_scales(groups: list[dict[str, Any]], reference: float) -> None:
    """Groups keep the ratios of the learning rates that they were given."""
    for group in groups:
        if "lr_scale" not in group or "initial_lr" not in group:
            group["initial_lr"] = _initial_lr(group)
            group.setdefault("lr_scale", group["initial_lr"] / reference if reference else 1.0)


def _initial_lr(group: dict[str, Any]) -> float:
    return float(group.get("initial_lr", group["lr"]))
