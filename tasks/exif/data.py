"""Photos to random patches of their own pixels, paired with their EXIF text."""

from typing import Any

from accelerate import Accelerator

from samestep.readers.exif.photos import Photos
from samestep.readers.exif.reader import PhotoSplits
from samestep.readers.images.files import open_image
from samestep.readers.splits.policy import needed
from samestep.tasks.common.dual_encoder.data import REMEMBERED_BYTES, Pair, Pairs, decoded_bytes
from samestep.tasks.common.dual_encoder.loaders import pair_loader
from samestep.tasks.common.towers.pixels import Preprocessing
from samestep.tasks.common.towers.unknown_text import check_texts
from samestep.tasks.common.white_level import choose_white
from samestep.tasks.exif.cropping import Cropping
from samestep.tasks.exif.model import ExifModel
from samestep.tasks.exif.options import ExifOptions
from samestep.utils.logger import Logger
from samestep.utils.named_sets import by_split

# Evaluation compares a photo's patches with each other. A fixed number keeps runs' scores comparable.
SCORED_PATCHES = 8


class Patches(Pairs):
    """Not resized, rotated or recoloured unless `cropping` asks, since each of those weakens a camera's traces."""

    def __init__(self, photos: Photos, preprocessing: Preprocessing, count: int, cropping: Cropping) -> None:
        super().__init__(photos, preprocessing)
        self.count, self.varies, self.cropping = count, True, cropping
        # Photos that fit in memory are decoded once. Any others are decoded at each step, by loader workers.
        self.loads_slowly = sum(map(decoded_bytes, photos.pixel_counts.tolist())) > REMEMBERED_BYTES

    def __getitem__(self, index: int) -> Pair:
        photos, side = self.examples, self.preprocessing.height
        file, text = photos[index]
        image_id, text_id = int(photos.image_ids[index]), int(photos.text_ids[index])
        image = self._pictures.get(image_id, lambda: open_image(file, white=self.preprocessing.white))
        patches = self.cropping(image, side, self.count)
        text = text if self.text_cache is None else self.text_cache[text_id]
        return Pair(patches.transpose(0, 3, 1, 2), text, image_id, text_id, varies=True)


def make_loaders(
    args: ExifOptions, splits: PhotoSplits, model: ExifModel, accelerator: Accelerator, logger: Logger
) -> list[Any]:
    """For training, validation and test. Each is None where there is no such data, or no use for it.

    Named sets give a dict of loaders.
    """
    model.image_tower.set_white(choose_white(args, model.image_tower.preprocessing.white, splits.peaks, logger))
    preprocessing, aligned = model.image_tower.preprocessing, bool(model.agreement)

    def loader(name: str, photos: Photos) -> Any:
        check_texts(model.text_tower.tokenizing.tokenizer, photos.texts(), name, args, logger)
        if name == "train":
            cropping = Cropping(aligned, args.resave_share, args.resize_share, args.flip)
            patches = Patches(photos, preprocessing, args.patches_per_photo, cropping)
        else:
            patches = Patches(photos, preprocessing, SCORED_PATCHES, Cropping(aligned))
        return pair_loader(patches, name, model, accelerator, logger, args.num_workers)

    return by_split({name: photos and loader(name, photos) for name, photos in needed(splits, args.test_only).items()})
