"""A saved model, set up to examine photos: its localiser, its settings, and its calibration for those."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm import tqdm

from samestep.readers.exif.photos import Photo
from samestep.readers.images.files import open_image
from samestep.tasks.exif.building import load_embedder
from samestep.tasks.exif.embedding import PatchEmbedder
from samestep.tasks.exif.localization import calibration
from samestep.tasks.exif.localization.calibration import Calibration, Settings
from samestep.tasks.exif.localization.paper import STRIDES, Finding, localise
from samestep.tasks.exif.localization.weighted import WeightedFinding, localise_weighted
from samestep.tasks.exif.options import ExifOptions
from samestep.utils.errors import BadExample, UserError
from samestep.utils.logger import Logger
from samestep.utils.saved import find_model, read_model_config, saved_model

Pixels = NDArray[np.uint8]
_HELD_OUT = "held out from training"
# With ten times the photos that a rate needs, more change the threshold little, and each costs a thousand patches.
_AMPLE = 10


@dataclass
class Finder:
    model: Path
    embed: PatchEmbedder
    settings: Settings
    batch_size: int = 64

    def read(self, photo: Path) -> Pixels:
        picture, side = open_image(photo), self.settings.patch_size
        if min(picture.size) < side:
            reason = f"is {picture.width}x{picture.height}, smaller than a patch of {side} pixels; lower --patch_size"
            raise BadExample(str(photo), reason)
        return np.asarray(picture)

    def examine(self, pixels: Pixels) -> Finding | WeightedFinding:
        method = localise_weighted if self.settings.localiser == "weighted" else localise
        return method(pixels, self.embed, self.settings.patch_size, self.settings.strides, self.batch_size)

    @property
    def calibration_file(self) -> Path:
        return calibration.calibration_file(self.model)

    def calibrations(self) -> list[Calibration]:
        """Those of these weights, at any settings."""
        saved = calibration.read_calibrations(self.calibration_file)
        return [each for each in saved if each.settings.weights_sha256 == self.settings.weights_sha256]

    def calibration(self) -> Calibration | None:
        return next((each for each in self.calibrations() if each.settings == self.settings), None)

    def calibrate(self, photos: Sequence[Path], rate: float, source: str) -> tuple[Calibration, list[BadExample]]:
        """Save the scores of untouched photos with the model. Also returns the photos that could not be used."""
        calibration.check_enough(len(photos), rate)
        scores, sides, unusable = {}, [], []
        for photo in tqdm(photos, desc="Calibrating", unit=" photos", delay=2, leave=False, disable=None):
            try:
                pixels = self.read(photo)
            except BadExample as bad:
                unusable.append(bad)
                continue
            # A copy is no further evidence, and would make the threshold look better founded than it is.
            if (digest := _sha256([pixels])) not in scores:
                scores[digest] = self.examine(pixels).score
                sides.append(max(pixels.shape[:2]))
        try:
            calibration.check_enough(len(scores), rate)
        except UserError as error:
            raise UserError(f"{error} Copies count once." + (f" Left out: {unusable[0]}" if unusable else "")) from None
        made = Calibration(self.settings, rate, tuple(sorted(scores.values())), (min(sides), max(sides)), source)
        calibration.save_calibration(self.calibration_file, made)
        return made, unusable


def load_finder(
    name: str,
    device: str | None = None,
    localiser: str | None = None,
    patch_size: int | None = None,
    strides: int = STRIDES,
    mixed_precision: str = "no",
    batch_size: int = 64,
) -> Finder:
    """`name` is a run folder, a saved model or the authors' checkpoint. What is None is the model's own."""
    embed, folder = load_embedder(name, patch_size, device, mixed_precision == "bf16"), saved_model(name)
    localiser = localiser or ("weighted" if folder and read_model_config(folder).get("agreement") else "paper")
    tensors = (tensor for part in (embed.tower, embed.head) for _, tensor in sorted(part.state_dict().items()))
    weights = _sha256(tensor.cpu().to(torch.float32).numpy() for tensor in tensors)
    settings = Settings(weights, localiser, embed.tower.preprocessing.height, strides, mixed_precision)
    return Finder(folder or Path(name).expanduser(), embed, settings, batch_size)


def calibrate_run(args: ExifOptions, photos: Sequence[Photo], logger: Logger) -> None:
    """Calibrate the model that `samestep splice RUN` uses. One that has a calibration keeps it."""
    if not logger.accelerator.is_main_process:
        return
    rate = args.false_alarm_rate
    count = max(args.calibration_photos, _AMPLE * calibration.photos_needed(rate))
    paths = [Path(photo.image.path) for photo in sorted(photos, key=lambda photo: photo.facts.id)[:count]]
    try:
        calibration.check_enough(len(paths), rate)
        finder = load_finder(str(find_model(logger.folder)), str(logger.accelerator.device))
        made = finder.calibration() or finder.calibrate(paths, rate, _HELD_OUT)[0]
        if made.source == _HELD_OUT:
            made = replace(made, false_alarm_rate=rate)
            calibration.save_calibration(finder.calibration_file, made)
        logger.log_messages(f"Calibrated {made.describe()}.")
    except UserError as error:
        logger.log_messages(f"Not calibrated: {error} `samestep splice RUN --calibrate FOLDER` does it later.")


def _sha256(arrays: Iterable[NDArray[np.generic]]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
