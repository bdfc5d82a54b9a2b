"""Pictures to the bytes that a tower takes. They are normalised later, on the device."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from samestep.readers.images.depth import EACH_ITS_OWN, Levels

IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


@dataclass(frozen=True)
class Preprocessing:
    """Resize the shorter side to `shorter_side` and crop the centre or, where that is None, squash to fit."""

    height: int
    width: int
    shorter_side: int | None = None
    resample: int = Image.Resampling.BICUBIC.value
    mean: tuple[float, ...] = IMAGENET[0]
    std: tuple[float, ...] = IMAGENET[1]
    white: Levels = EACH_ITS_OWN  # for decoding images of more than 8 bits

    @classmethod
    def of(cls, processor: Any) -> "Preprocessing":
        """What a transformers image processor does."""
        size, crop = (_sides(getattr(processor, name, None)) for name in ("size", "crop_size"))
        edge = size.get("shortest_edge")
        height, width = size.get("height", edge or 224), size.get("width", edge or 224)
        if share := getattr(processor, "crop_pct", None):  # ResNet and ConvNeXt
            edge = int(height / share) if height < 384 else None
        elif getattr(processor, "do_center_crop", False) and crop:
            edge = edge or (height if height != crop["height"] else None)
            height, width = crop["height"], crop["width"]
        normalises = getattr(processor, "do_normalize", False)
        mean, std = (processor.image_mean, processor.image_std) if normalises else (0.0, 1.0)
        mean, std = (tuple(np.broadcast_to(each, 3).tolist()) for each in (mean, std))
        return cls(height, width, edge, int(processor.resample), mean, std)

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Preprocessing":
        white = Levels(*values.get("white", ()))
        return replace(cls(**values), mean=tuple(values["mean"]), std=tuple(values["std"]), white=white)

    def resized(self, size: int | None) -> "Preprocessing":
        if size is None:
            return self
        edge = self.shorter_side and round(self.shorter_side * size / min(self.height, self.width))
        return replace(self, height=size, width=size, shorter_side=edge)

    def processor_settings(self) -> dict[str, Any]:
        """A preprocessor_config.json with which transformers does the same."""
        sides = {"height": self.height, "width": self.width}
        return {
            "image_processor_type": "CLIPImageProcessor",
            "size": {"shortest_edge": self.shorter_side} if self.shorter_side else sides,
            "do_center_crop": self.shorter_side is not None,
            "crop_size": sides,
            "resample": self.resample,
            "image_mean": self.mean,
            "image_std": self.std,
        }

    def needed_side(self, min_area: float = 1.0) -> int:
        """The shorter side below which a decoded picture would lose detail."""
        return math.ceil((self.shorter_side or max(self.height, self.width)) / math.sqrt(min_area))

    def __call__(self, picture: Image.Image) -> np.ndarray:
        """uint8 [3, height, width]"""
        if self.shorter_side is None:
            return _channels_first(picture.resize((self.width, self.height), self.resample))
        shorter = min(picture.size)
        width, height = (int(self.shorter_side * side / shorter) for side in picture.size)
        left, top = (width - self.width) // 2, (height - self.height) // 2
        box = (left, top, left + self.width, top + self.height)
        if max(width, height) > 16 * self.shorter_side:  # a thin strip would be enlarged to gigabytes first
            scale = shorter / self.shorter_side
            right, bottom = np.minimum(np.array(box[2:]) * scale, picture.size).tolist()
            region = (max(0, left * scale), max(0, top * scale), right, bottom)
            return _channels_first(picture.resize((self.width, self.height), self.resample, region))
        return _channels_first(picture.resize((width, height), self.resample).crop(box))

    def augmented(self, picture: Image.Image, min_area: float, flip: bool) -> np.ndarray:
        """A random crop of at least `min_area` of the view, and perhaps its mirror image. Uses NumPy's generator."""
        if min_area < 1:
            box = self._random_box(*picture.size, min_area)
            pixels = _channels_first(picture.resize((self.width, self.height), self.resample, box))
        else:
            pixels = self(picture)
        return pixels[:, :, ::-1] if flip and np.random.random() < 0.5 else pixels

    def _random_box(self, width: float, height: float, min_area: float) -> tuple[float, float, float, float]:
        fit = min(width / self.width, height / self.height)
        across, down = (width, height) if self.shorter_side is None else (self.width * fit, self.height * fit)
        for_area, for_stretch, for_left, for_top = np.random.random(4).tolist()
        side, stretch = math.sqrt(min_area + (1 - min_area) * for_area), math.exp(-0.14 + 0.28 * for_stretch)
        across, down = min(across * side * stretch, width), min(down * side * (1 / stretch), height)
        left, top = for_left * (width - across), for_top * (height - down)
        return left, top, min(left + across, width), min(top + down, height)


def _sides(size: Any) -> dict[str, int]:
    if isinstance(size, int):
        return {"height": size, "width": size}
    return {name: side for name, side in dict(size or {}).items() if side}


def _channels_first(picture: Image.Image) -> np.ndarray:
    return np.asarray(picture).transpose(2, 0, 1)
