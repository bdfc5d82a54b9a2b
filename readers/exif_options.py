"""The options that decide which photos are used and what their text says. Training and inspection share them."""

from dataclasses import dataclass

from samestep.utils.errors import UserError

MIN_PATCH_SIZE = 16


@dataclass
class PhotoOptions:
    patch_size: int = 124
    """The side of a patch, in the photo's own pixels. Nothing is resized, and smaller photos are left out."""
    tags: tuple[str, ...] = ()
    """The EXIF tags to write, such as Make Model ExposureTime. Default: the frequent ones."""
    min_tag_share: float = 0.49
    """Without --tags, a tag is written if at least this share of the training photos has it."""
    min_tags: int = 1
    """Leave out photos with fewer usable tags."""
    dates: bool = False
    """Also write when each photo was taken."""

    def check_photo_options(self) -> None:
        if self.patch_size < MIN_PATCH_SIZE:
            raise UserError(f"--patch_size must be at least {MIN_PATCH_SIZE}, not {self.patch_size}.")
        if not 0 <= self.min_tag_share <= 1:
            raise UserError(f"--min_tag_share is a fraction, such as 0.49, not {self.min_tag_share}.")
        if self.tags:
            from samestep.readers.exif_tags import named_tags

            named_tags(self.tags)
