"""Making a run's model: from its training windows and, where there is one, a saved model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from samestep.engine.toolkit import MANIFEST, deferring_weights
from samestep.readers.series.clock import usual_rate
from samestep.readers.series.events import Events
from samestep.readers.series.preprocessing import Preprocessing
from samestep.readers.series.recording import listed
from samestep.readers.series.targets import target_moments
from samestep.readers.series.windows import Windows
from samestep.tasks.series.card import Card
from samestep.tasks.series.data import FEATURES, Examples
from samestep.tasks.series.filter_bank import FilterBank, Filters, principal_components
from samestep.tasks.series.model import Classifier, MaskedAutoencoder, Regressor, SeriesModel
from samestep.tasks.series.montage import load_encoder
from samestep.tasks.series.new_data import usual_stretch
from samestep.tasks.series.options import SeriesOptions
from samestep.tasks.series.saving import load
from samestep.tasks.series.signals import Visible, moments
from samestep.tasks.series.splits import classes_of
from samestep.utils.errors import UserError
from samestep.utils.logger import Logger

_TOKENS = 16
_SIZES = ("patch", "width", "layers", "heads")
_STEM_SAMPLES = 1 << 19  # of all channels, from which the stem takes its statistics
_MOST_DESCRIBED = 2048  # windows
_MOST_CACHED = 1 << 28  # numbers


def is_only_scored(args: SeriesOptions) -> bool:
    """A checkpoint holds weights alone, so its model is first built as for training."""
    return args.test_only and not (args.test_ckpt and (Path(args.test_ckpt).expanduser() / MANIFEST).exists())


def scored_model(source: Path, labelled: bool) -> SeriesModel:
    model = load(source)
    if isinstance(model, Classifier) != labelled:
        kind, script = ("a pre-trained model", "pretrain") if labelled else ("a fine-tuned model", "finetune")
        raise UserError(f"{source} holds {kind}. Score it with: samestep train {script} --test_only")
    return model


def build_autoencoder(
    args: SeriesOptions, train: Windows, source: Path | None, logger: Logger, feature_weight: float
) -> MaskedAutoencoder:
    with deferring_weights(args):
        start = load(source) if source else None
        model = MaskedAutoencoder(_describe(args, train, start, logger), args.dropout, feature_weight)
        model.starts_trained = isinstance(start, MaskedAutoencoder) and start.card.channels == model.card.channels
        if start and model.starts_trained:
            model.load_state_dict({name: start.state_dict()[name] for name in model.state_dict()})
        else:
            _start_encoder(model, train, start)
        return model


def build_classifier(
    args: SeriesOptions,
    train: Windows,
    source: Path | None,
    logger: Logger,
    landmarks: int,
    class_weights: Sequence[str],
    frozen_steps: int,
) -> Classifier:
    """The heads are always new. With `landmarks` it is a model of release 0.1, which `fit_bank` completes."""
    with deferring_weights(args):
        start = load(source) if source else None
        card = _describe(args, train, start, logger)
        card = replace(card, bank_length=int(train.lengths.max()), landmarks=min(landmarks, len(train)))
        card = replace(card, stretch=0 if card.events.window else usual_stretch(train.recordings))
        kind: type[Classifier] = Classifier
        if train.recordings[0].regression:
            kind, card = Regressor, replace(card, target=target_moments(train))
        else:
            card = replace(card, classes=tuple(classes_of(train.recordings)))
        model = kind(card, args.dropout, _class_weights(class_weights, Examples(train, card)), frozen_steps)
        model.starts_trained = False
        _start_encoder(model, train, start)
        return model


@torch.no_grad()
def feature_targets(model: SeriesModel, train: Windows, seed: int, device: torch.device) -> dict[int, Tensor]:
    """What `fitting.filter_targets` gives, as runs of release 0.1 had it."""
    chosen = np.sort(np.random.default_rng(seed).permutation(len(train))[:_MOST_DESCRIBED]).tolist()
    window = look(model, Examples(train, model.card), chosen)
    bank = Filters(len(model.card.channels), int(train.lengths.max()))
    features = bank.adapt(window.values, window.inside, seed, device)
    return dict(zip(chosen, principal_components(features, FEATURES), strict=True))


@torch.no_grad()
def fit_bank(model: SeriesModel, bank: FilterBank, train: Windows, seed: int, device: torch.device) -> Tensor | None:
    """Fit the bank, and return its output for the training windows if that is small enough to keep."""
    examples = Examples(train, model.card)
    # Classes take turns, so that a rare one keeps all of its windows.
    order = np.random.default_rng(seed).permutation(len(train))
    labels, turns = examples.labels[train.owners[order]], np.zeros(len(train), int)
    for label in np.unique(labels):
        turns[labels == label] = np.arange(np.sum(labels == label))
    chosen = np.sort(order[np.argsort(turns, kind="stable")[: len(bank.landmarks)]])
    window = look(model, examples, chosen.tolist())
    own = bank.fit(window.values, window.inside, seed, device).cpu()
    for part in (model.scaling, bank):  # the rest may be sharded on its way there
        part.to(device)
    return own if len(chosen) == len(train) else bank_similarities(model, bank, train)


@torch.no_grad()
def bank_similarities(model: SeriesModel, bank: FilterBank, windows: Windows) -> Tensor | None:
    """The bank has no parameters and sees no augmentation, so a window goes through it once in a run."""
    if not 0 < len(windows) * len(bank.landmarks) <= _MOST_CACHED:
        return None
    examples, similarities = Examples(windows, model.card), torch.empty(len(windows), len(bank.landmarks))
    for indices in torch.from_numpy(np.argsort(windows.lengths, kind="stable")).split(128):
        window = look(model, examples, indices.tolist())
        similarities[indices] = bank(window.values, window.inside).cpu().to(similarities.dtype)
    return similarities


def look(model: SeriesModel, examples: Examples, indices: Sequence[int]) -> Visible:
    batch = examples.batch(indices)
    # In chunks, because interpolating gaps takes several times the memory of the values.
    pieces = zip(batch["values"].split(64), batch["lengths"].split(64), strict=True)
    seen = [model.see(values, lengths=lengths) for values, lengths in pieces]
    return Visible(*map(torch.cat, zip(*seen, strict=True)))


def _describe(args: SeriesOptions, train: Windows, start: SeriesModel | None, logger: Logger) -> Card:
    if not len(train):
        raise UserError("A checkpoint holds only weights. To score one, add the run's --train_data, or its --config.")
    first = train.recordings[0]
    mean, std = map(tuple, moments(train.recordings))
    given = {name: value for name in _SIZES if (value := getattr(args, name)) is not None}
    patch = -(-int(np.quantile(train.lengths, 0.9)) // _TOKENS)
    card = replace(Card(first.channels, mean, std, patch), **given)
    if start is not None:
        for name, value in given.items():
            if value != (own := getattr(start.card, name)):
                raise UserError(f"--{name} is {value}, but --pretrained_weights has {own}. Leave the option out.")
        card = replace(card, **{name: getattr(start.card, name) for name in _SIZES})
    if start is not None and start.card.channels == card.channels:
        shifts, ratios = np.subtract(mean, start.card.mean) / start.card.std, np.divide(std, start.card.std)
        if (np.abs(shifts) < 3).all() and (np.abs(np.log10(ratios)) < 1).all():
            card = replace(card, mean=start.card.mean, std=start.card.std)
        else:
            logger.warn("the data's scale is far from that of pre-training (other units?), so it is normalised anew.")
    if card.width % card.heads:
        raise UserError(f"--width {card.width} must be a multiple of --heads {card.heads}.")
    selected = args.channels or (start.card.selected if start else ())
    card = replace(card, preprocessing=first.preprocessing or Preprocessing(), events=Events.of(args).portable)
    return replace(card, window=train.window, stride=train.stride, rate=usual_rate(train.recordings), selected=selected)


def _start_encoder(model: SeriesModel, train: Windows, start: SeriesModel | None) -> None:
    if start is not None:
        load_encoder(model.encoder, model.card, start.encoder, start.card)
        return
    count = np.clip(_STEM_SAMPLES // (len(model.card.channels) * train.lengths.max()), 8, 128)
    indices = np.unique(np.linspace(0, len(train) - 1, count).astype(int))
    model.encoder.stem.fit(look(model, Examples(train, model.card), indices.tolist()))


def _class_weights(given: Sequence[str], examples: Examples) -> list[float]:
    classes = examples.card.classes
    if given and not classes:
        raise UserError("--class_weights does not apply to numeric targets. Remove it, or add --targets classes.")
    if tuple(given) == ("balanced",):
        counts = np.bincount(examples.labels[examples.windows.owners])
        return list((len(examples) / (len(classes) * counts)).tolist())
    weights = dict.fromkeys(classes, 1.0)
    for each in given:
        name, _, number = each.rpartition("=")
        try:
            weights[name] = float(number) if name in weights else 0.0
        except ValueError:
            weights[name] = 0.0
        if not 0 < weights[name] < float("inf"):
            raise UserError(
                f"--class_weights {each}: write balanced, or CLASS=WEIGHT with a weight above 0, "
                f"such as {classes[0]}=2. The classes are {listed(classes)}."
            )
    return list(weights.values())
