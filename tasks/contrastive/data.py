"""From the splits of images and captions to data loaders."""

from typing import Any

from accelerate import Accelerator

from samestep.readers.split_names import split_word
from samestep.readers.splits import needed
from samestep.tasks.common.dual_encoder.data import Pairs
from samestep.tasks.common.dual_encoder.loaders import pair_loader
from samestep.tasks.contrastive.model import ContrastiveModel
from samestep.utils.logger import Logger
from samestep.utils.named_sets import by_split


def make_loaders(
    args: Any, splits: Any, model: ContrastiveModel, accelerator: Accelerator, logger: Logger
) -> list[Any]:
    """For training, validation and test. Each is None where there is no such data, or no use for it.

    Named sets give a dict of loaders.
    """
    preprocessing = model.image_tower.preprocessing
    min_area, flip = args.min_crop_area if "crop" in args.augment else 1.0, "flip" in args.augment

    def loader(name: str, examples: Any) -> Any:
        pairs = Pairs(examples, preprocessing, min_area, flip) if name == "train" else Pairs(examples, preprocessing)
        return pair_loader(pairs, split_word(name), model, accelerator, logger, args.num_workers)

    return by_split(
        {name: examples and loader(name, examples) for name, examples in needed(splits, args.test_only).items()}
    )
