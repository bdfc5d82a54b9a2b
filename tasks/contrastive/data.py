"""From the splits of images and captions to data loaders."""

from typing import Any

import numpy as np
import xxhash
from accelerate import Accelerator
from torch.utils.data import DataLoader

from samestep.readers.image_text.examples import Examples
from samestep.readers.splits.policy import needed
from samestep.tasks.common.dual_encoder.data import Pairs
from samestep.tasks.common.dual_encoder.loaders import pair_loader, sample_texts
from samestep.tasks.common.towers.unknown_text import check_texts
from samestep.tasks.common.white_level import choose_white
from samestep.tasks.contrastive.classes import Classes, class_names
from samestep.tasks.contrastive.mixture import Mixture
from samestep.tasks.contrastive.model import ContrastiveModel
from samestep.tasks.contrastive.negatives import PairsWithNegatives, without_scored
from samestep.utils.errors import UserError
from samestep.utils.logger import Logger
from samestep.utils.named_sets import by_split


def make_loaders(
    args: Any, splits: Any, model: ContrastiveModel, accelerator: Accelerator, logger: Logger
) -> list[Any]:
    """For training, validation and test. Each is None where there is no such data, or no use for it.

    Named sets give a dict of loaders.
    """
    tower = model.image_tower
    tower.set_white(choose_white(args, tower.preprocessing.white, splits.reader.brightest(splits.train), logger))
    preprocessing = tower.preprocessing
    min_area, flip = args.min_crop_area if "crop" in args.augment else 1.0, "flip" in args.augment
    classes = class_names(splits.as_read.get("train") or splits.train, args.class_template)
    if not args.test_only:
        model.classes = Classes(classes, args.class_template, args.zero_shot_templates)

    def loader(name: str, examples: Any) -> Any:
        check_texts(model.text_tower.tokenizing.tokenizer, sample_texts(examples), name, args, logger)
        settings = (preprocessing, min_area, flip) if name == "train" else (preprocessing,)
        groups = examples.group_ids if args.group_column else None
        if name == "train" and args.negative_column:
            negatives = _usable_negatives(splits, logger)
            pairs: Pairs = PairsWithNegatives(
                examples, negatives, examples.image_ids if groups is None else groups, *settings
            )
        else:
            pairs = Pairs(examples, *settings)
        if name != "train" and examples.kinds == {"label"}:
            pairs.known_classes = classes or model.classes.names
        if groups is not None:
            pairs.group_ids = groups
            pairs.fingerprint += f" {xxhash.xxh3_64_hexdigest(groups.data)}"
        mixture = _mixture(args, splits, logger) if name == "train" and args.data_weights else None
        made = pair_loader(pairs, name, model, accelerator, logger, args.num_workers)
        return DataLoader(made.dataset, sampler=mixture, collate_fn=made.collate_fn) if mixture else made

    return by_split(
        {name: examples and loader(name, examples) for name, examples in needed(splits, args.test_only).items()}
    )


def _usable_negatives(splits: Any, logger: Logger) -> Examples:
    negatives = splits.reader.negatives
    usable = without_scored(negatives, splits.train, [each for name, each in splits.parts.items() if name != "train"])
    images, left_out = np.count_nonzero(usable.widths), len(negatives) - len(usable)
    leaks = f", without {left_out:,} that are validation or test data" if left_out else ""
    logger.log_messages(f"Hard negatives: {len(usable) - images:,} texts and {images:,} images{leaks}")
    return usable


def _mixture(args: Any, splits: Any, logger: Logger) -> Mixture:
    mixture = Mixture(splits.reader.sources_of(splits.train), args.data_weights)
    for source, own, count in zip(args.train_data, mixture.members, mixture.counts, strict=True):
        if count and not len(own):
            raise UserError(f"--data_weights asks for examples of {source}, which has none to train on.")
        logger.log_messages(f"An epoch has {count:,} examples from the {len(own):,} of {source}")
    return mixture
