"""From the splits of images and captions to data loaders."""

from typing import Any

from accelerate import Accelerator

from samestep.tasks.common.dual_encoder.data import Pairs
from samestep.tasks.common.dual_encoder.loaders import pair_loader
from samestep.tasks.contrastive.model import ContrastiveModel
from samestep.utils.logger import Logger


def make_loaders(
    args: Any, splits: Any, model: ContrastiveModel, accelerator: Accelerator, logger: Logger
) -> list[Any]:
    """For training, validation and test. Each is None where there is no such data, or no use for it."""
    preprocessing = model.image_tower.preprocessing
    min_area, flip = args.min_crop_area if "crop" in args.augment else 1.0, "flip" in args.augment

    def loader(examples: Any, name: str, *augmentation: Any) -> Any:
        if examples is None:
            return None
        return pair_loader(Pairs(examples, preprocessing, *augmentation), name, model, accelerator, logger)

    return [
        loader(None if args.test_only else splits.train, "training", min_area, flip),
        loader(None if args.test_only and splits.test is not None else splits.val, "validation"),
        loader(splits.test, "test"),
    ]
