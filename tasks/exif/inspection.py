"""`samestep inspect exif`."""

from collections.abc import Iterator
from dataclasses import dataclass

from samestep.readers.exif.metadata import to_text
from samestep.readers.exif.options import PhotoOptions, PhotoTrainOptions
from samestep.readers.exif.photos import Photo, count_tags
from samestep.readers.exif.reader import PhotoReader
from samestep.readers.images.files import open_image
from samestep.readers.splits.policy import load
from samestep.tasks.common.inspection import Cell, InspectOptions, inspect, shown, spread


@dataclass
class Options(PhotoOptions, InspectOptions):
    """Show the EXIF text that training would see for each photo, and the photos that it would leave out."""


def main(args: Options) -> None:
    reader = PhotoReader(args.for_training(PhotoTrainOptions), args.limit)
    splits = load(reader)

    def text(photo: Photo) -> str:
        return to_text(photo.values, reader.tags)

    def describe(photos: list[Photo]) -> Iterator[str]:
        widths, heights = (spread(getattr(photo.facts, side) for photo in photos) for side in ("width", "height"))
        texts, counts = list(map(text, photos)), count_tags(photos)
        yield f"width: {widths}; height: {heights}"
        yield f"{len(set(texts)):,} different texts; words in a text: {spread(len(each.split()) for each in texts)}"
        for title, names in (("tags written", reader.tags), ("other tags", sorted(counts.keys() - reader.tags))):
            if names:
                yield f"{title}: {', '.join(f'{name} ({counts[name] / len(photos):.0%})' for name in names)}"
        yield f"the text of {photos[0].image.name}: {texts[0]}"

    def central_patch(photo: Photo) -> Cell:
        side = args.patch_side
        left, top = (photo.facts.width - side) // 2, (photo.facts.height - side) // 2
        return open_image(photo.image).crop((left, top, left + side, top + side)), text(photo)

    inspect(
        args,
        splits,
        lambda photos: ({"image": photo.image.name, "text": text(photo)} for photo in photos),
        describe,
        lambda photos: [central_patch(photos[index]) for index in shown(len(photos))],
        (photo.image.path for photos in splits.as_read.values() for photo in photos),
    )
