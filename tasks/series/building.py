"""Making a run's model: from its training windows and, where there is one, a saved model."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from samestep.engine.toolkit import deferring_weights
from samestep.readers.series.signal.clock import usual_rate
from samestep.readers.series.signal.events import Events
from samestep.readers.series.signal.preprocessing import SignalProcessing
from samestep.readers.series.signal.recording import Recording
from samestep.readers.series.signal.windows import Windows
from samestep.readers.series.targets import target_moments
from samestep.tasks.series.config import ModelConfig
from samestep.tasks.series.data import WindowDataset
from samestep.tasks.series.encoder import load_encoder
from samestep.tasks.series.model import Classifier, MaskedAutoencoder, Regressor, SeriesModel
from samestep.tasks.series.options import ClassifierOptions, SeriesOptions
from samestep.tasks.series.resuming import Resumed, tested_checkpoint
from samestep.tasks.series.saving import load
from samestep.tasks.series.signals import Visible, moments
from samestep.tasks.series.splits import classes_of
from samestep.tasks.series.units import usual_levels
from samestep.utils.errors import UserError
from samestep.utils.logger import Logger
from samestep.utils.text.phrases import listed

_TOKENS = 16
_SIZES = ("patch", "width", "layers", "heads")
_STEM_SAMPLES = 1 << 19  # of all channels, from which the stem takes its statistics


def is_only_scored(args: SeriesOptions) -> bool:
    """A checkpoint holds weights alone, so its model is first built as for training."""
    return args.test_only and not tested_checkpoint(args)


def scored_model(source: Path, labelled: bool) -> SeriesModel:
    model = load(source)
    if isinstance(model, Classifier) != labelled:
        kind, script = ("a pre-trained model", "pretrain") if labelled else ("a fine-tuned model", "finetune")
        raise UserError(f"{source} holds {kind}. Score it with: samestep train {script} --test_only")
    return model


def build_autoencoder(
    args: SeriesOptions, train: Windows, source: Path | None, logger: Logger, feature_weight: float
) -> tuple[MaskedAutoencoder, Resumed | None]:
    with deferring_weights(args):
        start = load(source) if source else None
        config = _describe(args, train, start, logger)
        if resumed := _resumed(args, config):
            within_length = int(train.lengths.max()) if resumed.part("for_fixed_heads") else 0
            config = resumed.restored(replace(config, within_length=within_length))
        model = MaskedAutoencoder(config, args.dropout, feature_weight)
        model.starts_trained = isinstance(start, MaskedAutoencoder) and start.card.channels == config.channels
        if start and model.starts_trained:
            trained = {name: each for name, each in start.state_dict().items() if "for_fixed_heads" not in name}
            model.load_state_dict(model.state_dict() | trained)
        else:
            _start_encoder(model, train, start)
        return model, resumed


def build_classifier(
    args: ClassifierOptions, train: Windows, source: Path | None, logger: Logger
) -> tuple[Classifier, Resumed | None]:
    """The heads of `source` are never used."""
    with deferring_weights(args):
        start = load(source) if source else None
        config = replace(_describe(args, train, start, logger), bank_length=int(train.lengths.max()))
        config = replace(config, stretch=0 if config.events.window else _usual_stretch(train.recordings))
        config = replace(config, keeps_signal=args.keep_signal)
        if train.recordings[0].regression:
            config = replace(config, target=target_moments(train))
        else:
            config = replace(config, classes=tuple(classes_of(train.recordings)))
        if resumed := _resumed(args, config):
            config = resumed.restored(config)
        kind = Regressor if config.target else Classifier
        class_weights = _class_weights(args.class_weights, WindowDataset(train, config))
        model = kind(config, args.dropout, class_weights, args.freeze_steps)
        model.starts_trained = False
        _start_encoder(model, train, start)
        return model, resumed


def _resumed(args: SeriesOptions, derived: ModelConfig) -> Resumed | None:
    """With other channels or more classes, the model is built as for a new run, and the engine says what differs."""
    resumed = Resumed.find(args, labelled=bool(derived.outputs))
    return resumed if resumed and resumed.fits(derived) else None


def look(model: SeriesModel, examples: WindowDataset, indices: Sequence[int]) -> Visible:
    batch = examples.batch(indices)
    # In chunks, because interpolating gaps takes several times the memory of the values.
    pieces = zip(batch["values"].split(64), batch["lengths"].split(64), strict=True)
    seen = [model.see(values, lengths=lengths) for values, lengths in pieces]
    return Visible(*map(torch.cat, zip(*seen, strict=True)))


def _describe(args: SeriesOptions, train: Windows, start: SeriesModel | None, logger: Logger) -> ModelConfig:
    if not len(train):
        raise UserError("A checkpoint holds only weights. To score one, add the run's --train_data, or its --config.")
    first = train.recordings[0]
    mean, std = map(tuple, moments(train.recordings))
    given = {name: value for name in _SIZES if (value := getattr(args, name)) is not None}
    patch = -(-int(np.quantile(train.lengths, 0.9)) // _TOKENS)
    config = replace(ModelConfig(first.channels, mean, std, patch), **given)
    if start is not None:
        for name, value in given.items():
            if value != (own := getattr(start.card, name)):
                raise UserError(f"--{name} is {value}, but --pretrained_weights has {own}. Leave the option out.")
        config = replace(config, **{name: getattr(start.card, name) for name in _SIZES})
    if start is not None and start.card.channels == config.channels:
        shifts, ratios = np.subtract(mean, start.card.mean) / start.card.std, np.divide(std, start.card.std)
        if (np.abs(shifts) < 3).all() and (np.abs(np.log10(ratios)) < 1).all():
            config = replace(config, mean=start.card.mean, std=start.card.std)
        else:
            logger.warn("the data's scale is far from that of pre-training (other units?), so it is normalised anew.")
    if config.width % config.heads:
        raise UserError(f"--width {config.width} must be a multiple of --heads {config.heads}.")
    config = replace(config, levels=usual_levels(config, train))
    selected = args.channels or (start.card.selected if start else ())
    config = replace(config, preprocessing=first.preprocessing or SignalProcessing(), events=Events.of(args).portable)
    return replace(
        config, window=train.window, stride=train.stride, rate=usual_rate(train.recordings), selected=selected
    )


def _usual_stretch(recordings: Sequence[Recording]) -> int:
    """Pieces between gaps are no stretches of one class, since they share their recording's class."""
    labels = defaultdict(set)
    for each in recordings:
        labels[each.file, each.id].add(None if each.targets else each.label)
    lengths = [each.length for each in recordings if len(labels[each.file, each.id]) > 1]
    return int(np.median(lengths)) if lengths else 0


def _start_encoder(model: SeriesModel, train: Windows, start: SeriesModel | None) -> None:
    if start is not None:
        load_encoder(model.encoder, model.card, start.encoder, start.card)
        return
    count = np.clip(_STEM_SAMPLES // (len(model.card.channels) * train.lengths.max()), 8, 128)
    indices = np.unique(np.linspace(0, len(train) - 1, count).astype(int))
    model.encoder.stem.fit(look(model, WindowDataset(train, model.card), indices.tolist()))


def _class_weights(given: Sequence[str], examples: WindowDataset) -> list[float]:
    classes = examples.config.classes
    if given and not classes:
        raise UserError("--class_weights does not apply to numeric targets. Remove it, or add --targets classes.")
    if tuple(given) == ("balanced",):
        counts = np.bincount(examples.labels, minlength=len(classes)).clip(min=1)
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
