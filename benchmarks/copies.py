"""How many copies of photos are found, how many distinct images are merged, and what that costs.

python benchmarks/copies.py FOLDER...
"""

import io
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from tyro.conf import Positional

from samestep.readers.images.checks import ImageFacts, check_image
from samestep.readers.images.copies import find_copies
from samestep.readers.images.files import ImageRef, find_images, open_image
from samestep.utils.options import OptionGroup
from samestep.utils.script import run_script

_TREATED = 60


@dataclass
class Options(OptionGroup):
    """Search folders of distinct images for copies, and then make copies and look for those."""

    folders: Positional[tuple[str, ...]]


def saved(image: Image.Image, format: str = "JPEG", **settings: int) -> ImageRef:
    file = io.BytesIO()
    image.save(file, format, **settings)
    return ImageRef("", "", data=file.getvalue())


def resized(image: Image.Image, factor: float, resample: int = Image.Resampling.BICUBIC) -> Image.Image:
    return image.resize((round(image.width * factor), round(image.height * factor)), resample)


def recoloured(image: Image.Image) -> Image.Image:
    """The middle third, with its hue turned by 60 degrees."""
    box = (image.width // 3, image.height // 3, 2 * image.width // 3, 2 * image.height // 3)
    hue, *rest = image.crop(box).convert("HSV").split()
    changed = image.copy()
    changed.paste(Image.merge("HSV", [hue.point(lambda value: (value + 43) % 256), *rest]).convert("RGB"), box)
    return changed


TREATMENTS: dict[str, Callable[[Image.Image], ImageRef]] = {
    "JPEG 90": lambda image: saved(image, quality=90),
    "JPEG 50": lambda image: saved(image, quality=50),
    "WebP 75": lambda image: saved(image, "WEBP", quality=75, method=0),
    "x0.75, JPEG 75": lambda image: saved(resized(image, 0.75, Image.Resampling.LANCZOS), quality=75),
    "x0.5, JPEG 75": lambda image: saved(resized(image, 0.5), quality=75),
    "x1.25, PNG": lambda image: saved(resized(image, 1.25, Image.Resampling.BILINEAR), "PNG", compress_level=0),
    "recoloured (no copy)": lambda image: saved(recoloured(image), quality=90),
}


def copies_among(images: list[ImageRef]) -> tuple[list[list[ImageRef]], float, float]:
    """The pairs, and the seconds of the check and of the search."""
    start = time.process_time()
    checked = {facts.id: (facts, image) for image in images if isinstance(facts := check_image(image), ImageFacts)}
    middle = time.process_time()
    distinct = [image for _, image in checked.values()]
    looks = np.array([list(facts.look) for facts, _ in checked.values()], np.uint8)
    pairs = find_copies(np.array(list(checked)), looks, distinct.__getitem__)
    return [[distinct[place] for place in pair] for pair in pairs], middle - start, time.process_time() - middle


def main(args: Options) -> None:
    for folder in args.folders:
        images = [ImageRef.of(path) for path in find_images([Path(folder)])]
        pairs, check, search = copies_among(images)
        print(f"{folder}: {len(images):,} images, {len(pairs)} pairs; check {check:.2f} s, search {search:.2f} s")
        for pair in pairs[:5]:
            print("   ", *(Path(each.name).name for each in pair))
        opened = [(each, open_image(each)) for each in images[:: -(-len(images) // _TREATED)]]
        for name, treat in TREATMENTS.items():
            found = sum(len(copies_among([each, treat(image)])[0]) for each, image in opened)
            print(f"  {name}: {found} of {len(opened)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["SAMESTEP_CACHE"]:
        run_script(main, Options)
