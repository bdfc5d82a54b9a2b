"""Photos with their EXIF text, as the split policy reads them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samestep.readers.exif.metadata import to_text
from samestep.readers.exif.options import PhotoTrainOptions
from samestep.readers.exif.photos import Photo, Photos, choose_tags, count_tags, list_photos, read_photos
from samestep.readers.images.checks import content_id
from samestep.readers.images.depth import Levels
from samestep.readers.images.seen import SeenImages, copies_note
from samestep.readers.splits.hold_out import hold_out, hold_out_groups, linked_ids, select
from samestep.readers.splits.names import split_name
from samestep.readers.splits.policy import Listed, Reader, Records, Splits, load
from samestep.readers.splits.stored import Mask
from samestep.utils.errors import BadExample
from samestep.utils.logger import Logger
from samestep.utils.named_sets import role_of


@dataclass
class PhotoSplits:
    tags: tuple[str, ...]
    train: Photos | None = None
    val: Photos | None = None
    test: Photos | None = None
    named: dict[str, Photos] = field(default_factory=dict)
    calibration: list[Photo] = field(default_factory=list)  # the validation photos, and any held out besides
    peaks: Levels = field(default_factory=Levels)  # of the training photos of more than 8 bits


def load_photo_splits(args: PhotoTrainOptions, logger: Logger, usual_tags: Sequence[str] = ()) -> PhotoSplits:
    """Says what was read and what was left out. `usual_tags` are a saved model's."""
    reader = PhotoReader(args, usual_tags=usual_tags)
    splits = load(reader)
    splits.report(logger, args)
    parts = {key: Photos(photos, reader.tags) for key, photos in splits.parts.items()}
    named = {key: parts[key] for key in splits.named}
    peaks = SeenImages(photo.facts for photo in splits.as_read.get("train", ())).peaks
    train, val, test = map(parts.get, ("train", "val", "test"))
    return PhotoSplits(reader.tags, train, val, test, named, reader.calibration, peaks)


def held_out_photos(photos: Sequence[Photo], fraction: float, by_camera: bool) -> Mask:
    ids = [content_id(photo.camera.encode()) if by_camera else photo.facts.id for photo in photos]
    return hold_out(np.array(ids, np.int64), fraction)


def rarest_cameras(photos: Sequence[Photo], count: int) -> set[str]:
    """Camera models that have `count` photos together. The rarest give the most cameras for the fewest photos."""
    sizes, chosen = Counter(photo.camera for photo in photos), set()
    for camera in sorted(sizes, key=lambda camera: (sizes[camera], content_id(camera.encode()))):
        if count > 0:
            chosen.add(camera)
            count -= sizes[camera]
    return chosen


class PhotoReader(Reader[list[Photo]]):
    args: PhotoTrainOptions
    noun, why_filtered, pools_sources = "photos", "lack EXIF or are too small", True
    advice = (
        "Use the cameras' own files, since editors and websites often strip EXIF and shrink photos; "
        "check also --patch_size, --tags and --min_tags."
    )

    def __init__(self, args: PhotoTrainOptions, limit: int | None = None, usual_tags: Sequence[str] = ()) -> None:
        super().__init__(args, limit)
        self.usual_tags = usual_tags
        self.tags: tuple[str, ...] = ()  # the first split that is read decides them
        self.calibration: list[Photo] = []
        self._train_listings = {source: _with_split_labels(source) for source in args.train_data}
        self._train_labels = {label for listed in self._train_listings.values() for label, _ in listed}

    def list_source(self, source: str, splits: list[str]) -> Listed:
        listed = self._train_listings[source] if splits[0] == "train" else _with_split_labels(source)
        labels = self._train_labels if splits[0] == "train" else {label for label, _ in listed}
        if labels in ({None, "val"}, {None, "test"}):
            self.warnings.append(
                "There is no train folder, so a lone val or test folder is read like any other folder."
            )
        elif labels == {"val", "test"} and splits[0] == "train" and self.args.resumes:
            # A new run is refused such a folder, so one that goes on has been training on all of it.
            self.warnings.append(f"There is no train folder, so the run goes on with all photos in {source}.")
        else:
            return listed
        return [(None, image) for _, image in listed]

    def read(self, listed: Listed, split: str) -> Records:
        # The order is part of a run's identity: the photos of train/ come before those of no split.
        images = [image for _, image in sorted(listed, key=lambda each: each[0] is None)]
        photos, bad, unsuited = read_photos(images, self.args)
        if photos and not self.tags:
            self.tags, counts = choose_tags(photos, self.args, self.usual_tags), count_tags(photos)
            self.notes.append(f"Tags: {', '.join(self.tags)}.")
            if absent := [name for name in self.tags if self.args.tags and not counts[name]]:
                self.warnings.append(f"No photo has {', '.join(absent)}, which --tags names.")
        usable = []
        for photo in photos:
            if photo.values.keys().isdisjoint(self.tags):
                unsuited.append(BadExample(photo.image.path, "has none of the chosen EXIF tags"))
            else:
                usable.append(photo)
        return Records(usable, bad, unsuited)

    def identities(self, examples: list[Photo]) -> dict[str, NDArray[Any]]:
        return {"photos": np.array([photo.facts.id for photo in examples], np.int64)}

    def name(self, examples: list[Photo], index: int) -> str:
        return examples[index].image.name

    def choose_validation(self, train: list[Photo]) -> Mask:
        ids, fraction, by_camera = self.content_ids(train), self.args.val_fraction, self.args.hold_out == "cameras"
        originals = self._originals(train) if fraction else ids
        if not (copies := len(np.unique(ids)) - len(np.unique(originals))):
            return held_out_photos(train, fraction, by_camera)
        self.notes.append(copies_note(copies))
        own = np.array([content_id(photo.camera.encode()) for photo in train], np.int64) if by_camera else ids
        return hold_out_groups(linked_ids(own, np.arange(len(train)), originals), fraction)

    def comparable(self, seen: list[Photo], scored: list[Photo]) -> dict[str, tuple[NDArray[Any], NDArray[Any]]]:
        ids, both = self.content_ids(scored), self._originals(seen + scored, len(seen))
        return {"photos": (ids[np.isin(both[len(seen) :], both[: len(seen)])], ids)}

    def _originals(self, photos: list[Photo], scored_from: int = 0) -> NDArray[np.int64]:
        ids = self.content_ids(photos)
        if self.args.near_copies == "ignore":
            return ids
        return SeenImages(photo.facts for photo in photos).originals(ids, lambda at: photos[at].image, scored_from)

    def details(self, examples: list[Photo]) -> str:
        return f" from {len({photo.camera for photo in examples}):,} camera models"

    def review(self, splits: Splits[list[Photo]]) -> None:
        self._hold_out_for_calibration(splits)
        learns_from_texts = not (self.args.test_only or self.limit or getattr(self.args, "agreement", 0))
        if learns_from_texts and len({to_text(photo.values, self.tags) for photo in splits.train or ()}) == 1:
            self.refuse_new_run("All training photos have the same text, so nothing is learned. Add cameras or --tags.")

    def _hold_out_for_calibration(self, splits: Splits[list[Photo]]) -> None:
        validation = (photos for key, photos in splits.parts.items() if role_of(key) == "val")
        self.calibration = [photo for photos in validation for photo in photos]
        missing = self.args.calibration_photos - len(self.calibration)
        if missing <= 0 or not splits.train:
            return
        train, name = splits.train, f"calibration, {missing} photos"
        is_held = self.stored.choose(name, self.content_ids(train), lambda: self._choose_calibration(train, missing))
        splits.train, held = select(train, ~is_held), select(train, is_held)
        self.calibration += held
        if held:
            self.notes.append(f"{len(held):,} photos{self.details(held)} are held out for calibration alone.")

    def _choose_calibration(self, train: list[Photo], count: int) -> Mask:
        cameras = rarest_cameras(train, count)
        is_held = np.array([photo.camera in cameras for photo in train])
        if is_held.sum() > len(train) / 3:
            self.warnings.append(
                f"--calibration_photos {self.args.calibration_photos} would take over a third of the training photos, "
                "so none are held out for it. Add photos from more camera models."
            )
            return np.zeros_like(is_held)
        return is_held


def _with_split_labels(source: str) -> Listed:
    return [(split_name(image.name.partition("/")[0]), image) for image in list_photos(source)]
