"""From --train_data, --val_data and --test_data to training, validation and test photos with their EXIF text."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from samestep.readers.exif.options import PhotoTrainOptions
from samestep.readers.exif.photos import Photo, Photos, Scan, choose_tags, count_tags, scan_photos
from samestep.readers.images.checks import content_id
from samestep.readers.split_names import SPLIT_WORDS, SPLITS, split_name
from samestep.readers.splits import hold_out
from samestep.utils.logger import Logger


@dataclass
class PhotoSplits:
    tags: tuple[str, ...]
    train: Photos | None = None
    val: Photos | None = None
    test: Photos | None = None


def load_photo_splits(args: PhotoTrainOptions, logger: Logger, usual_tags: Sequence[str] = ()) -> PhotoSplits:
    """Says what was read and what was left out. The training photos alone decide the tags."""
    paths = dict(zip(SPLITS, (args.train_data, args.val_data, args.test_data), strict=True))
    scans = {name: scan_photos(each, args) for name, each in paths.items() if each}
    first = next(iter(scans.values()))
    tags = choose_tags(_by_subfolder(first.photos)["train"], args, usual_tags)
    for name, scan in scans.items():
        scan.keep_those_with(tags)
        _report(scan, paths[name], args.max_bad_fraction, logger)

    parts = {name: scan.photos for name, scan in scans.items()}
    if "train" in parts:
        parts = parts | {name: own for name, own in _by_subfolder(parts["train"]).items() if name not in parts}
        parts["train"] = _by_subfolder(parts["train"])["train"]
    if held_out := "train" in parts and "val" not in parts:
        parts["train"], parts["val"] = split_photos(parts["train"], args.val_fraction, args.hold_out == "cameras")
        if args.val_fraction and not parts["val"]:
            logger.warn(f"There are too few different {args.hold_out} to hold any out, so nothing is validated.")
    parts = {name: parts[name] for name in SPLITS if parts.get(name)}

    notes = {"val": f", held out by {args.hold_out}"} if held_out else {}
    counts = (f"{_count(photos, SPLIT_WORDS[name])}{notes.get(name, '')}" for name, photos in parts.items())
    logger.log_messages(f"Data: {'; '.join(counts)}.\nTags: {', '.join(tags)}.")
    if absent := [name for name in tags if args.tags and not count_tags(first.photos)[name]]:
        logger.warn(f"No photo has {', '.join(absent)}, which --tags names.")
    splits = PhotoSplits(tags, **{name: Photos(photos, tags) for name, photos in parts.items()})
    _warn_of_flaws(splits, logger)
    return splits


def split_photos(photos: Sequence[Photo], fraction: float, by_camera: bool) -> tuple[list[Photo], list[Photo]]:
    """Those kept and those held out. Copies of a photo stay together, and neither order nor seed plays a part."""
    ids = [content_id(photo.camera.encode()) if by_camera else photo.facts.id for photo in photos]
    held = hold_out(np.array(ids, np.int64), fraction)
    return list(compress(photos, ~held)), list(compress(photos, held))


def _by_subfolder(photos: list[Photo]) -> dict[str, list[Photo]]:
    """A folder with a train/ subfolder brings its own splits."""
    parts: dict[str | None, list[Photo]] = {}
    for photo in photos:
        folder, slash, _ = photo.image.name.partition("/")
        parts.setdefault(split_name(folder) if slash else None, []).append(photo)
    if "train" not in parts:
        return {"train": photos}
    parts["train"] += parts.get(None, [])
    return {name: parts[name] for name in SPLITS if name in parts}


def _report(scan: Scan, paths: Sequence[str], max_bad_fraction: float, logger: Logger) -> None:
    logger.note_skipped([*scan.unsuited, *scan.broken])
    if not scan.photos:
        logger.write_skipped()
        raise scan.nothing_usable(paths)
    logger.log_skipped(scan.broken, scan.total, max_bad_fraction)
    if scan.unsuited:
        logger.warn(
            f"{len(scan.unsuited):,} of {scan.total:,} photos lack EXIF or are too small, and are left out; "
            f"{logger.folder / 'skipped.csv'} lists them. The first is {scan.unsuited[0]}"
        )


def _count(photos: Sequence[Photo], word: str) -> str:
    return f"{len(photos):,} {word} photos from {len({photo.camera for photo in photos}):,} camera models"


def _warn_of_flaws(splits: PhotoSplits, logger: Logger) -> None:
    if splits.train is None:
        return
    if len(np.unique(splits.train.text_ids)) == 1:
        logger.warn("All training photos have the same text, so there is nothing to learn. Add cameras, or --tags.")
    for word, photos in (("validation", splits.val), ("test", splits.test)):
        if photos and (shared := int(np.isin(photos.image_ids, splits.train.image_ids).sum())):
            logger.warn(
                f"{shared:,} of {len(photos):,} {word} photos also occur in the training data, "
                "so the scores will flatter the model."
            )
