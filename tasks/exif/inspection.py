"""`samestep inspect exif`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from samestep.readers.exif.options import PhotoOptions
from samestep.tasks.common.inspection import InspectOptions, print_problems, save_sheet, say, spread
from samestep.utils.errors import UserError

if TYPE_CHECKING:
    from PIL.Image import Image

    from samestep.readers.exif.photos import Photo

_SHOWN, _SHEET_CELLS = 20, 24


@dataclass
class Options(PhotoOptions, InspectOptions):
    """Show the EXIF text that training would see for each photo, and the photos that it would leave out."""

    def __post_init__(self) -> None:
        if not self.path:
            raise UserError("Name the photos to inspect: a folder, or some files.")
        self.check_photo_options()


def main(args: Options) -> None:
    from samestep.readers.exif.metadata import to_text
    from samestep.readers.exif.photos import choose_tags, scan_photos

    scan = scan_photos(args.path, args)
    tags = choose_tags(scan.photos, args)
    scan.keep_those_with(tags)
    texts = [to_text(photo.values, tags) for photo in scan.photos]
    if args.jsonl:
        for photo, text in zip(scan.photos, texts, strict=True):
            print(json.dumps({"image": photo.image.name, "text": text}))
    elif texts:
        _describe(scan.photos, texts, tags)
    if scan.unsuited:
        say(
            f"{len(scan.unsuited):,} of {scan.total:,} photos lack EXIF or are too small, and would be left out:",
            args.jsonl,
        )
        for each in scan.unsuited[: None if args.jsonl else _SHOWN]:
            say(f"  {each}", args.jsonl)
        if len(scan.unsuited) > _SHOWN and not args.jsonl:
            say(f"  ... and {len(scan.unsuited) - _SHOWN:,} more; --jsonl lists them all on standard error")
    if scan.broken or not scan.unsuited:
        print_problems(scan.broken, scan.total, to_stderr=args.jsonl)
    if not scan.photos:
        raise scan.nothing_usable(args.path)
    if args.sheet or not args.jsonl:
        shown = range(0, len(texts), -(-len(texts) // _SHEET_CELLS))
        cells = [(_centre(scan.photos[index], args.patch_side), texts[index]) for index in shown]
        say(f"Contact sheet of central patches: {save_sheet(cells, args.sheet)}", args.jsonl)


def _describe(photos: Sequence["Photo"], texts: Sequence[str], tags: Sequence[str]) -> None:
    from samestep.readers.exif.photos import count_tags

    cameras, counts = {photo.camera for photo in photos}, count_tags(photos)
    say(f"{len(photos):,} usable photos from {len(cameras):,} camera models, with {len(set(texts)):,} different texts")
    widths, heights = (spread(getattr(photo.facts, side) for photo in photos) for side in ("width", "height"))
    say(f"  width: {widths}; height: {heights}")
    say(f"  words in a text: {spread(len(text.split()) for text in texts)}")
    for title, names in (("Tags written", tags), ("Other tags", [name for name in counts if name not in tags])):
        if names:
            say(f"{title}: {', '.join(f'{name} ({counts[name] / len(photos):.0%})' for name in names)}")
    say(f"The text of {photos[0].image.name}: {texts[0]}")


def _centre(photo: "Photo", side: int) -> "Image":
    from samestep.readers.images.files import open_image

    left, top = (photo.facts.width - side) // 2, (photo.facts.height - side) // 2
    return open_image(photo.image).crop((left, top, left + side, top + side))
