"""The closed-form fits before a run's first step. Their cost is bounded, and their results are kept in the cache."""

import math
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch
from safetensors.torch import load, save
from torch import Tensor, nn

from samestep.engine.toolkit import describe_values
from samestep.readers.io.cache import cached
from samestep.readers.series.signal.recording import Array
from samestep.readers.series.signal.windows import Windows
from samestep.tasks.common.towers.embedding_cache import arithmetic
from samestep.tasks.series import saving
from samestep.tasks.series.building import look
from samestep.tasks.series.closed_form.cv_groups import CvGroups, choose_windows, groups_of, has_groups
from samestep.tasks.series.closed_form.evoked import MOST_RESPONSES
from samestep.tasks.series.closed_form.filter_bank import Filters, principal_components
from samestep.tasks.series.closed_form.fixed_heads import Features, FixedHeads, pretrained_features
from samestep.tasks.series.closed_form.mix import Mix, prior_share
from samestep.tasks.series.closed_form.ridge import Sample, independent_examples
from samestep.tasks.series.closed_form.within import SYMMETRIC, has_sides
from samestep.tasks.series.config import ModelConfig
from samestep.tasks.series.data import FEATURES, WindowDataset
from samestep.tasks.series.inference.applying import over_windows
from samestep.tasks.series.model import Classifier, MaskedAutoencoder
from samestep.tasks.series.options import ClassifierOptions, SeriesOptions
from samestep.tasks.series.resuming import Resumed
from samestep.utils.errors import UserError
from samestep.utils.logger import Logger

_POSITIONS = 700  # at which the filters are applied, for each window that a fit may use
_LONG = 1 << 25  # values: reading so many takes a part of the set-up time, so the filters get half as many positions
_LONGEST_RESPONSE = 10  # seconds: a longer window, such as a sleep stage, is no evoked response
_CHANNEL_COST = 1 / 24  # what a channel adds to the cost of a position
_PRETRAINING_WINDOWS = 2048
_HELD_OUT = 0.2  # of the CV groups, from the transformer, while its share is learned
_WEIGHING = 0.6  # of a run of the default length
_MOST_KEPT = 1 << 28  # numbers of a filter bank's output, beyond which each step computes its own
_FILE = "fitted.safetensors"


@torch.no_grad()
def add_fixed_heads(
    args: ClassifierOptions,
    model: Classifier,
    train: Windows,
    source: Path | None,
    logger: Logger,
    resumed: Resumed | None,
    held_out: Windows | None = None,
) -> dict[str, Tensor]:
    """Fit the heads and give them to the model. Returns the columns that its training examples need to weigh them.

    `held_out` is the part of the training data that validates.
    """
    if model.bank is not None and resumed:
        model.bank.load_state_dict(resumed.part("bank"))
        fits_in_memory = len(train) * model.card.landmarks <= _MOST_KEPT
        return {"fixed": torch.from_numpy(over_windows(model.bank_output, model.card, train))} if fits_in_memory else {}

    examples = WindowDataset(train, model.card)
    features = model.card.features or args.features
    pretrained = _pretrained_within(source, model.card, logger) if not features or _has_within(features) else None
    for name in features:
        if _has_within([name]) and not (pretrained or has_groups(train)):
            raise UserError(f"--features {name} needs --group, with at least two groups of several windows each.")
        if name.startswith(SYMMETRIC) and not has_sides(model.card):
            raise UserError(f"--features {name} needs channels that are named in left-right pairs, such as F3 and F4.")
    cv_groups, chosen = CvGroups.of(examples), choose_windows(examples, args.landmarks, args.seed)
    sample = cv_groups.sample(examples, chosen, model.objective.host_class_weights.numpy(), args.seed)
    names = tuple(dict.fromkeys(features or _usual_features(model.card, train, bool(pretrained))))
    length = pretrained.card.within_length if pretrained else model.card.bank_length
    config = replace(model.card, features=names, landmarks=len(chosen), within_length=length * _has_within(names))
    config = _with_bounded_filters(config, train, args.landmarks)
    predictions = torch.zeros(len(train), config.outputs)
    heads, predictions[chosen] = _fitted(model, config, train, chosen, sample, pretrained, args.seed, logger)
    held, weighs = torch.from_numpy(cv_groups.held_out(_HELD_OUT, args.seed)), torch.zeros(len(train), dtype=torch.bool)
    weighs[chosen] = held[chosen] & (sample.judged > 0)
    # Not from --max_steps, so that a run that is extended is the longer run.
    steps = round(_WEIGHING * args.usual_steps(len(train))) if weighs.any() else 0
    prior = prior_share(predictions[chosen][sample.judged > 0], is_pretrained=source is not None)
    logger.log_messages(_describe(heads, config, cv_groups.kind if sample.judged.any() else None))
    model.card = resumed.restored(config) if resumed else config
    if model.card != config:  # the checkpoint's heads were fitted to other windows, and it fills these in
        heads = FixedHeads(model.card)
    model.mix = Mix(heads, independent_examples(sample.cv_groups[weighs[chosen]]), steps, prior)
    refits = bool(resumed.part("mix.refitted")) if resumed else args.refit_heads
    if refits and held_out is not None:
        _add_refitted_heads(args, model, train, held_out, pretrained, logger)
    return {"held": held, "weighs": weighs, "fixed": predictions}


def _add_refitted_heads(
    args: ClassifierOptions,
    model: Classifier,
    train: Windows,
    held_out: Windows,
    pretrained: MaskedAutoencoder | None,
    logger: Logger,
) -> None:
    """They depend on no step, so they are fitted at once, and every checkpoint has them."""
    everything = Windows([*train.recordings, *held_out.recordings], train.window, train.stride)
    examples = WindowDataset(everything, model.card)
    chosen = choose_windows(examples, args.landmarks, args.seed)
    sample = CvGroups.of(examples).sample(examples, chosen, model.objective.host_class_weights.numpy(), args.seed)
    config = replace(model.card, landmarks=len(chosen), before_refit=model.card.head_sizes)
    model.refitted_card = config = _with_bounded_filters(config, everything, args.landmarks)
    assert model.mix is not None
    model.mix.refitted, _ = _fitted(model, config, everything, chosen, sample, pretrained, args.seed, logger)
    logger.log_messages(
        f"The saved model gets fixed heads that are fitted to the held-out data too, {len(chosen):,} windows in all. "
        "Validation scores the ones above. --no_refit_heads saves those."
    )


def _fitted(
    model: Classifier,
    config: ModelConfig,
    windows: Windows,
    chosen: Array,
    sample: Sample,
    pretrained: MaskedAutoencoder | None,
    seed: int,
    logger: Logger,
) -> tuple[FixedHeads, Tensor]:
    """The heads of `config`, and their held-out predictions for the `chosen` windows."""
    heads = FixedHeads(config)
    for name, head in zip(config.features, heads.each(), strict=True):
        if pretrained and name in pretrained.for_fixed_heads:
            head.features = deepcopy(cast(Features, pretrained.for_fixed_heads[name]))
            head.features.is_pretrained = True

    def fit() -> Tensor:
        window = look(model, WindowDataset(windows, config), chosen.tolist())
        return heads.fit(window, sample, seed, logger.accelerator.device)

    inputs = [*vars(sample).values(), *(pretrained.state_dict().values() if pretrained else ())]
    return heads, _kept(heads, fit, (config, windows.fingerprint, seed), inputs, logger)


@torch.no_grad()
def add_within(args: SeriesOptions, model: MaskedAutoencoder, train: Windows, logger: Logger) -> None:
    """Learn what varies within the groups, for a head of the fine-tuned model."""
    if len(model.card.channels) < 2 or not has_groups(train):
        return
    examples = WindowDataset(train, model.card)
    chosen = choose_windows(examples, _PRETRAINING_WINDOWS, args.seed)
    groups = torch.from_numpy(groups_of(train)[chosen])
    sample = Sample(torch.zeros(len(chosen), 1), torch.ones(len(chosen)), groups, groups, groups)
    model.card = replace(model.card, within_length=int(train.lengths.max()))
    model.for_fixed_heads = within = pretrained_features(model.card)

    def fit() -> Tensor:
        window = look(model, examples, chosen.tolist())
        for features in within.values():
            cast(Features, features).fit(window, sample, args.seed, logger.accelerator.device)
        return torch.zeros(())

    _kept(within, fit, (model.card, train.fingerprint, args.seed), [groups], logger)
    logger.log_messages(f"Learned what varies within groups from {len(chosen):,} windows.")


@torch.no_grad()
def filter_targets(args: SeriesOptions, model: MaskedAutoencoder, train: Windows, logger: Logger) -> dict[int, Tensor]:
    """Principal components of a filter bank's features. In a large set, only some windows get them."""
    examples, config, length = WindowDataset(train, model.card), model.card, int(train.lengths.max())
    chosen = choose_windows(examples, _PRETRAINING_WINDOWS, args.seed).tolist()

    def fit() -> Tensor:
        window = look(model, examples, chosen)
        hop = _hop(config, len(chosen), length, _PRETRAINING_WINDOWS * _POSITIONS // 2)
        bank = Filters(len(config.channels), length, hop=hop)
        features = bank.adapt(window.values, window.inside, args.seed, logger.accelerator.device)
        return principal_components(features, FEATURES)

    targets = _kept(nn.Module(), fit, (config, train.fingerprint, args.seed), [], logger)
    return dict(zip(chosen, targets, strict=True))


def _usual_features(config: ModelConfig, train: Windows, is_pretrained: bool) -> list[str]:
    is_spatial, is_locked = len(config.channels) > 1, len(train) == len(train.recordings)
    is_locked = is_locked and not (config.rate and config.bank_length > _LONGEST_RESPONSE * config.rate)
    has_people = is_pretrained or (is_spatial and has_groups(train))
    wanted = {
        "filters": True,
        "slopes": True,
        "spectrum": is_spatial or bool(config.rate),
        "relative": is_spatial or bool(config.rate),
        "covariance": is_spatial,
        "within": has_people,
        **{SYMMETRIC + name: has_people and has_sides(config) for name in ("relative", "covariance", "within")},
        "evoked": is_spatial and is_locked and config.outputs <= MOST_RESPONSES,
        "waveform": is_spatial and is_locked,
    }
    return [name for name, is_wanted in wanted.items() if is_wanted]


def _has_within(features: Sequence[str]) -> bool:
    return any(name.removeprefix(SYMMETRIC) == "within" for name in features)


def _with_bounded_filters(config: ModelConfig, train: Windows, landmarks: int) -> ModelConfig:
    is_long = len(config.channels) * sum(each.length for each in train.recordings) > _LONG
    positions = landmarks * _POSITIONS // (2 if is_long else 1)
    hop = _hop(config, config.landmarks, config.bank_length, positions)
    has_room = _hop(config, 2 * config.landmarks, config.bank_length, positions) == 1
    return replace(config, hop=hop, kernel_groups=ModelConfig.kernel_groups * (2 if has_room else 1))


def _hop(config: ModelConfig, windows: int, length: int, positions: int) -> int:
    cost = windows * length * (1 + _CHANNEL_COST * (len(config.channels) - 1))
    return min(length, math.ceil(cost / positions))


def _pretrained_within(source: Path | None, config: ModelConfig, logger: Logger) -> MaskedAutoencoder | None:
    start = ModelConfig.read(source) if source else None
    if not (source and start and start.within_length) or start.outputs:
        return None
    same = [(each.channels, each.std, each.rate, each.preprocessing.steps) for each in (start, config)]
    if same[0] != same[1]:
        logger.log_messages("The channels, scale or filters differ from pre-training's, so only its encoder is used.")
        return None
    model = saving.load(source)
    return model if isinstance(model, MaskedAutoencoder) else None


def _kept(
    module: nn.Module, fit: Callable[[], Tensor], key: object, inputs: Iterable[Tensor], logger: Logger
) -> Tensor:
    """What `fit` returns, and the buffers that it sets in `module`. One process of a machine fits for all."""

    def make(folder: Path) -> None:
        result = fit()
        tensors = {"result": result, **module.state_dict()}
        (folder / _FILE).write_bytes(save({name: each.contiguous() for name, each in tensors.items()}))

    digests = [describe_values([each.numpy().tobytes()]) for each in inputs]
    folder = cached("features", (key, type(module).__name__, digests, arithmetic(logger.accelerator.device)), make)
    tensors = load((folder / _FILE).read_bytes())
    result = tensors.pop("result")
    module.load_state_dict(tensors)
    return result


def _describe(heads: FixedHeads, config: ModelConfig, held_out: str | None) -> str:
    fitted = f"Fixed heads, fitted to {config.landmarks:,} windows"
    if held_out is None:
        return f"{fitted}, which are too few to hold any out, so they weigh the same: {', '.join(config.features)}."
    *scores, mixed = heads.scores.tolist()
    each = zip(config.features, scores, heads.weights.tolist(), strict=True)
    listing = ", ".join(f"{name} {score:.3f} ({weight:.0%})" for name, score, weight in each)
    score = "R²" if config.target else "Accuracy"
    return f"{fitted}. {score} on a held-out {held_out} (and weight): {listing}; mixed {mixed:.3f}."
