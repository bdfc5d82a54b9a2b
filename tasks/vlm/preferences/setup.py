"""Before the first step of preference tuning: the checks of its data, and the reference's part."""

from pathlib import Path

from samestep.engine import starting_model
from samestep.engine.toolkit import stored_options
from samestep.readers.image_text.examples import Examples
from samestep.readers.image_text.schema.rows import PAIR, RATED
from samestep.readers.image_text.streaming.streams import Stream
from samestep.readers.splits.names import split_word
from samestep.tasks.vlm.building import build_model
from samestep.tasks.vlm.data.datasets import sample
from samestep.tasks.vlm.data.preferences import PreferenceDataset
from samestep.tasks.vlm.model import VisionLanguageModel
from samestep.tasks.vlm.objectives.preference import Preference
from samestep.tasks.vlm.options import PreferenceOptions, VlmOptions
from samestep.tasks.vlm.preferences.reference import Reference
from samestep.utils.errors import UserError
from samestep.utils.logger import Logger

_MOST_IMBALANCE = 2.0  # of the weights that KTO's two kinds of answers have together


def check_kinds(objective: str, splits: dict[str, Examples | Stream]) -> None:
    """Tables are checked as they are read. This is for folders of captions, classes or boxes."""
    wanted = "answers that are rated good or bad" if objective == "kto" else "chosen and rejected answers"
    for name, examples in splits.items():
        if other := next((each for each in sample(examples, most=None) if each.kind not in (PAIR, RATED)), None):
            raise UserError(
                f"--objective {objective} needs a table of {wanted}, and the {split_word(name)} data has only a text "
                f"for {other.file}. Name such a table, or leave out --objective."
            )


def add_reference(
    datasets: dict[str, PreferenceDataset], model: VisionLanguageModel, args: VlmOptions, logger: Logger
) -> None:
    assert isinstance(model.objective, Preference)
    scores = model.objective.uses_reference
    if args.test_only:
        start = _start_of_tested(model, args, scores)
        if start is None:
            return
        caches = {name: each.cache for name, each in datasets.items()}
        for each in datasets.values() if start.cache_key() != model.cache_key() else ():
            each.cache = None  # it holds the tested model's features
        Reference(start, args, logger).complete(datasets, scores)
        for name, each in datasets.items():
            each.cache = caches[name]
        return
    reference = Reference(model, args, logger)
    if not model.starts_trained:
        logger.warn(
            f"--objective {args.objective} tunes a model that answers already, and this one is new. See --model."
        )
    elif scores:
        reference.check_unchanged()
    if args.objective == "kto":
        _check_balance(datasets["train"], args, logger)
    reference.complete(datasets, scores)


def _start_of_tested(model: VisionLanguageModel, args: VlmOptions, is_needed: bool) -> VisionLanguageModel | None:
    """The model that the options name, or else the one that the tested run began with."""
    tested = starting_model(args)
    if tested is None:
        return model
    stored = stored_options(Path(tested).parent)
    name = args.pretrained_weights or args.model or stored.get("pretrained_weights") or stored.get("model")
    if name is None and is_needed:
        raise UserError(f"--objective {args.objective} compares {tested} with where it began. Name that with --model.")
    if name is None:
        return None
    sizes = {each: getattr(args, each) or stored.get(each) for each in ("image_size", "max_pixels")}
    tuning = {each: stored[each] for each in ("lora_rank", "load_in_4bit", "freeze") if stored.get("load_in_4bit")}
    start = build_model(args.with_values(model=name, **sizes, **tuning))
    start.prompting = model.prompting
    return start


def _check_balance(train: PreferenceDataset, args: PreferenceOptions, logger: Logger) -> None:
    good = int(train.desirable.sum())
    bad = len(train) - good
    counted = f"{good:,} training answers are good and {bad:,} are bad."
    weights = good * args.desirable_weight, bad * args.undesirable_weight
    if max(weights) <= _MOST_IMBALANCE * min(weights):
        logger.log_messages(counted)
    elif not good or not bad:
        logger.warn(f"{counted} KTO learns from the difference between the two kinds, so add some of the other.")
    else:
        fix = f"--undesirable_weight {good / bad:.3g}" if good > bad else f"--desirable_weight {bad / good:.3g}"
        logger.warn(f"{counted} KTO works best where both kinds weigh about the same, as with {fix}.")
