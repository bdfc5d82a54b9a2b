"""Folders of photos to examples of EXIF text: which photos can be used, and which tags are written."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray
from tqdm import tqdm

from samestep.readers.exif.metadata import read_tags, to_text
from samestep.readers.exif.options import PhotoOptions
from samestep.readers.exif.tags import TAGS, named_tags
from samestep.readers.images.checks import ImageFacts, check_images, content_id
from samestep.readers.images.files import ImageRef, find_images
from samestep.utils.errors import BadExample, UserError

_CAMERA_TAGS = frozenset(tag.name for tag in TAGS if tag.kind == "camera")
_DATE_TAGS = frozenset(tag.name for tag in TAGS if tag.kind == "date")


class Photo(NamedTuple):
    image: ImageRef
    facts: ImageFacts
    values: dict[str, str]

    @property
    def camera(self) -> str:
        """Its make and model, or nothing where the EXIF names neither."""
        return " ".join(self.values[name] for name in ("Make", "Model") if name in self.values).casefold()


class PhotoText(NamedTuple):
    image: ImageRef
    text: str


class Scan(NamedTuple):
    photos: list[Photo]
    broken: list[BadExample]
    unsuited: list[BadExample]  # without EXIF or too small, which is usual in a collection and no fault


class Photos:
    """Photos with their EXIF text. In Arrow, so that loader workers share one copy."""

    def __init__(self, photos: Sequence[Photo], tags: Sequence[str]) -> None:
        self._paths = pa.array([photo.image.path.encode(errors="surrogateescape") for photo in photos], "large_binary")
        self._texts = pa.array((to_text(photo.values, tags) for photo in photos), "large_string", size=len(photos))
        self.image_ids: NDArray[np.int64] = np.array([photo.facts.id for photo in photos], np.int64)
        self.text_ids: NDArray[np.int64] = np.array([content_id(text.encode()) for text in self.texts()], np.int64)
        self.camera_ids: NDArray[np.int64] = np.array([content_id(each.camera.encode()) for each in photos], np.int64)
        self.pixel_counts = np.array([photo.facts.width * photo.facts.height for photo in photos], np.int64)
        self.fingerprint: str = xxhash.xxh3_128_hexdigest(self.image_ids.tobytes() + self.text_ids.tobytes())

    def __len__(self) -> int:
        return len(self.image_ids)

    def __getitem__(self, index: int) -> PhotoText:
        path = self._paths[index].as_py().decode(errors="surrogateescape")
        image = ImageRef(path, path, checked_id=int(self.image_ids[index]))
        return PhotoText(image, self._texts[index].as_py())

    def texts(self) -> Iterator[str]:
        return (text.as_py() for text in self._texts)


def list_photos(path: str) -> list[ImageRef]:
    """Each photo is named by its path relative to the folder that was given."""
    root = Path(path).expanduser()
    files = find_images([root])
    return [ImageRef.of(each, each.relative_to(root).as_posix() if each != root else None) for each in files]


def read_photos(listed: Sequence[ImageRef], args: PhotoOptions) -> Scan:
    found = {image.path: image for image in listed}
    scan = Scan([], [], [])
    images = tqdm(found.values(), desc="Reading EXIF", unit=" photos", delay=2, leave=False, disable=None)
    for image, facts in zip(images, check_images(found.values(), len(found)), strict=True):
        if isinstance(facts, BadExample):
            scan.broken.append(BadExample(image.path, facts.reason))
            continue
        image = replace(image, checked_id=facts.id)
        try:
            # Most values recur in thousands of photos.
            values = {name: sys.intern(value) for name, value in read_tags(image, args.encoding).items()}
        except BadExample as bad:
            scan.broken.append(BadExample(bad.file, bad.reason, bad.row))
            continue
        photo = Photo(image, facts, values)
        if reason := _why_unsuited(photo, args):
            scan.unsuited.append(BadExample(image.path, reason))
        else:
            scan.photos.append(photo)
    return scan


def _why_unsuited(photo: Photo, args: PhotoOptions) -> str | None:
    width, height = photo.facts.width, photo.facts.height
    if _CAMERA_TAGS.isdisjoint(photo.values):
        return "has no EXIF that describes a camera, and no JSON beside it that does"
    if min(width, height) < args.patch_side:
        return f"is {width}x{height}, smaller than a patch (--patch_size {args.patch_side})"
    if len(photo.values) < args.min_tags:
        return f"has {len(photo.values)} usable EXIF tags, fewer than --min_tags {args.min_tags}"
    return None


def count_tags(photos: Sequence[Photo]) -> Counter[str]:
    return Counter(name for photo in photos for name in photo.values)


def choose_tags(photos: Sequence[Photo], args: PhotoOptions, usual: Sequence[str] = ()) -> tuple[str, ...]:
    """`--tags`, or else the `usual` ones (a saved model's), or else the frequent ones; in the fixed order."""
    counts = count_tags(photos)
    frequent = [tag for tag in TAGS if counts[tag.name] >= max(1, args.min_tag_share * len(photos))]
    chosen = named_tags(args.tags) or usual or [tag.name for tag in frequent if tag.kind != "date"]
    if photos and not chosen:
        raise UserError(f"No EXIF tag is in {args.min_tag_share:.0%} of the photos. Lower --min_tag_share.")
    if args.dates and _DATE_TAGS.isdisjoint(chosen):
        chosen = [*chosen, *(name for name in _DATE_TAGS if counts[name])]
    return tuple(tag.name for tag in TAGS if tag.name in chosen)
