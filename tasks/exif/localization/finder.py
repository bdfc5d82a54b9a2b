"""A saved model, set up to examine photos."""

import hashlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from samestep.readers.exif.options import PAPER_PATCH_SIZE
from samestep.readers.images.files import ImageRef, open_image
from samestep.tasks.common.inference import autocast, pick_device, pick_precision
from samestep.tasks.common.towers.image import ImageTower
from samestep.tasks.exif.building import patch_tower, with_patch_size
from samestep.tasks.exif.localization.paper import Finding, localise
from samestep.tasks.exif.localization.weighted import WeightedFinding, localise_weighted
from samestep.tasks.exif.official_checkpoint import read_checkpoint
from samestep.tasks.exif.options import FinderOptions
from samestep.tasks.exif.saving import load
from samestep.utils.errors import BadExample
from samestep.utils.saved import saved_model

Pixels = NDArray[np.uint8]


@dataclass(frozen=True)
class Settings:
    """All that a photo's score depends on. But for the weights' hash, each is an option of `samestep splice`."""

    weights_sha256: str
    localiser: str
    patch_size: int
    strides: int
    mixed_precision: str

    def flags_unlike(self, other: "Settings") -> str:
        theirs = asdict(other)
        return " ".join(f"--{name} {value}" for name, value in asdict(self).items() if value != theirs[name])


@dataclass
class Finder:
    model: Path
    tower: ImageTower
    head: nn.Module
    settings: Settings
    batch_size: int

    def read(self, photo: Path | ImageRef) -> Pixels:
        image, side = open_image(photo, white=self.tower.preprocessing.white), self.settings.patch_size
        if min(image.size) < side:
            reason = f"is {image.width}x{image.height}, smaller than a patch of {side} pixels; lower --patch_size"
            raise BadExample(photo.path if isinstance(photo, ImageRef) else str(photo), reason)
        return np.asarray(image)

    def examine(self, pixels: Pixels) -> Finding | WeightedFinding:
        method = localise_weighted if self.settings.localiser == "weighted" else localise
        return method(pixels, self.embed, self.settings.patch_size, self.settings.strides, self.batch_size)

    @torch.no_grad()
    def embed(self, patches: Pixels) -> NDArray[np.float32]:
        """From [patches, side, side, 3] to unit vectors, [patches, width]."""
        device = self.tower.mean.device
        with autocast(self.settings.mixed_precision, device):
            vectors = self.head(self.tower(torch.tensor(patches, device=device).permute(0, 3, 1, 2)))
        return nn.functional.normalize(vectors.float(), dim=-1).cpu().numpy()


def load_finder(name: str | Path, args: FinderOptions) -> Finder:
    """From the image side of a run folder, a saved model or the authors' checkpoint."""
    device = pick_device(args.device)
    head: nn.Module
    if path := saved_model(name):
        model = load(path)
        tower, head = model.image_tower, model.image_head
        if args.patch_size:
            tower = with_patch_size(tower, args.patch_size)
        localiser = args.localiser or ("weighted" if model.agreement else "paper")
    else:
        path = Path(name).expanduser()
        resnet, head = read_checkpoint(path).image_tower()
        tower = patch_tower(resnet, args.patch_size or PAPER_PATCH_SIZE)
        localiser = args.localiser or "paper"
    tensors = (tensor for part in (tower, head) for _, tensor in sorted(part.state_dict().items()))
    weights = sha256(tensor.to("cpu", torch.float32).numpy() for tensor in tensors)
    settings = Settings(
        weights, localiser, tower.preprocessing.height, args.strides, pick_precision(args.mixed_precision, device)
    )
    return Finder(path, tower.to(device).eval(), head.to(device).eval(), settings, args.batch_size)


def sha256(arrays: Iterable[NDArray[np.generic]]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
