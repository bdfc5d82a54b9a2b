"""The options that decide which photos are used and what their text says. Training and inspection share them."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from samestep.readers.images.options import ImageFileOptions
from samestep.utils.options import TextOptions, TrainOptions, option

MIN_PATCH_SIZE, PAPER_PATCH_SIZE = 16, 124


@dataclass
class PhotoOptions(TextOptions):
    help_groups: ClassVar[dict[str, str]] = {"patch_size": "patch and EXIF tag"}

    patch_size: int | None = option(None, least=MIN_PATCH_SIZE, most=2**16, is_size=True)
    """A patch's side in the photo's own pixels; smaller photos are left out. Default: a saved model's, or 124."""
    tags: tuple[str, ...] = ()
    """The EXIF tags to write, such as Make Model ExposureTime. Default: the frequent ones."""
    min_tag_share: float = option(0.49, least=0, most=1)
    """Without --tags, a tag is written if at least this fraction of the training photos has it."""
    min_tags: int = 1
    """Leave out photos with fewer usable tags."""
    dates: bool = False
    """Also write when each photo was taken."""
    hold_out: Literal["photos", "cameras"] = "photos"
    """What --val_fraction holds out. With cameras, validation sees only camera models that training does not."""
    calibration_photos: int = option(0, least=0)
    """Calibration uses the validation photos. If they are fewer than this, more camera models are held out for it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tags:
            from samestep.readers.exif.tags import named_tags

            named_tags(self.tags)

    @property
    def patch_side(self) -> int:
        return PAPER_PATCH_SIZE if self.patch_size is None else self.patch_size


@dataclass
class PhotoTrainOptions(PhotoOptions, ImageFileOptions, TrainOptions):
    pass


@dataclass(kw_only=True)
class SpliceSetOptions(TextOptions):
    help_groups: ClassVar[dict[str, str]] = {"image_column": "data"}

    image_column: str | None = None
    """The table's column of photos."""
    mask_column: str | None = None
    """The table's column of masks."""
