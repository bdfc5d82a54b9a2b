"""Before the first step: check a user's model, and act on what was found."""

from contextlib import nullcontext, suppress

from torch import nn

from samestep.engine.checkpoints.state import State
from samestep.engine.checks.beginning import as_in_first_step, can_begin
from samestep.engine.checks.passes import Passes
from samestep.engine.checks.same_step import NothingToCompare, examine
from samestep.engine.checks.sample import Sample
from samestep.engine.data.order import UNCUT
from samestep.engine.devices import empty_cache
from samestep.engine.distributed.backends import is_sharded
from samestep.engine.distributed.collectives import all_gather_objects, failing_together
from samestep.engine.distributed.launch import precision_in_use
from samestep.engine.memory.dry_run import DryRun
from samestep.engine.modules import batch_norms
from samestep.engine.optim.schedule import LearningRate
from samestep.engine.protocols import CountsUnits, PlansWindow, implements, is_verified
from samestep.engine.randomness.step import StepRandomness
from samestep.engine.traits import Traits, set_traits, traits_of
from samestep.utils.errors import UserError
from samestep.utils.logger import Logger
from samestep.utils.memory import is_out_of_memory
from samestep.utils.options import TrainOptions
from samestep.utils.outages import Outage

_LARGE = 2 * 10**8  # parameters
_MOST_SAMPLES = 8


def check_model(args: TrainOptions, state: State, dry_run: DryRun, learning_rate: LearningRate, logger: Logger) -> str:
    """Give the model its traits. A resumed run keeps those that it began with. Returns why it could not be checked."""
    module, failure = dry_run.backend.module, ""
    stored = Traits.from_json(state.traits) if state.traits else None
    if batch_norms(module):
        traits = Traits(is_checked=True, mixes="BatchNorm uses the statistics of its micro-batch")
        traits = stored if stored and stored.mixes == traits.mixes else traits
    elif is_verified(module) or implements(module, PlansWindow) or args.batch_size == 1:
        traits = Traits()
    elif stored and not stored.miscounts and stored.has_count == implements(module, CountsUnits):
        traits = stored
    else:
        # A sharded model's passes take collectives, so there the other processes cannot be told of an outage.
        with nullcontext() if is_sharded(module) else failing_together(logger.accelerator, "read the data"):
            traits, failure = _examined(args, dry_run, logger)
            if failure and can_begin(module, learning_rate):
                with as_in_first_step(dry_run, learning_rate):
                    traits, failure = _examined(args, dry_run, logger)
        traits, failure = all_gather_objects(logger.accelerator, (traits, failure))[0]
    set_traits(module, traits)
    dry_run.source.keeps_size = bool(traits.mixes)
    dry_run.source.keys_collate = traits.keys_collate
    return failure


def _examined(args: TrainOptions, dry_run: DryRun, logger: Logger) -> tuple[Traits, str]:
    """Every process runs the same passes, in case the model has collectives."""
    module, accelerator = dry_run.backend.module, logger.accelerator
    randomness = StepRandomness(args.with_values(native_dropout=False), module, logger)
    is_mixed = precision_in_use(accelerator) != "no"
    size, autocasts = _sample_size(args, module), is_mixed and is_sharded(module)

    def of_sample(number: int) -> Traits:
        sample = Sample.of(dry_run.source, args.seed, size, accelerator.device, number)
        return examine(Passes(sample, randomness, dry_run, autocasts)) if sample.size > 1 else Traits()

    def of_telling_sample() -> Traits:
        """Where labels are rare, a sample may have none."""
        for number in range(_MOST_SAMPLES - 1):
            with suppress(NothingToCompare):
                return of_sample(number)
        return of_sample(_MOST_SAMPLES - 1)

    while True:
        try:
            return of_telling_sample(), ""
        except Outage:  # or the run would go on without what the check finds
            raise
        except Exception as error:  # a real fault shows again in the first step, with its traceback
            failure, is_too_large = " ".join(repr(error).split())[:200], is_out_of_memory(error)
        empty_cache(accelerator.device)
        if is_too_large and size > 2:
            size = (size + 1) // 2
        elif is_mixed and not autocasts:
            autocasts = True
        else:
            return Traits(), failure


def _sample_size(args: TrainOptions, module: nn.Module) -> int:
    """A large model may have no room for many more examples than its micro-batch has."""
    is_large = is_sharded(module) or sum(each.numel() for each in module.parameters()) > _LARGE
    has_room = not is_large or (isinstance(args.micro_batch_size, int) and args.micro_batch_size > 2)
    if not has_room:
        return 3
    return 7 if args.batch_size >= 7 else 5


def act_on_traits(args: TrainOptions, state: State, dry_run: DryRun, failure: str, logger: Logger) -> None:
    """Once the micro-batch size is known."""
    module, source, size = dry_run.backend.module, dry_run.source, state.micro_batch_size
    traits = traits_of(module)
    is_one_unit = source.units_per_step(args.batch_size) == 1 or not source.makes_batches
    is_cut = state.processes > 1 or size < args.batch_size or not is_one_unit
    if traits.miscounts and is_cut:
        raise UserError(traits.miscounts)
    if failure and is_cut:
        logger.warn(f"the engine could not check that micro-batches leave the step as it is: {failure}")
    if traits.mixes:
        kept = "The loader's batches stay as they are" if size == UNCUT else f"It stays {size}"
        idle = source.units_per_step(args.batch_size) if size == UNCUT else -(-args.batch_size // size)
        advice = " There are fewer micro-batches than processes, so some are idle." * (idle < state.processes)
        logger.warn(
            f"{traits.mixes}, so the step depends on the micro-batch size, which is a hyperparameter of this model. "
            f"{kept}, with the same micro-batches on any number of processes.{advice}"
        )
