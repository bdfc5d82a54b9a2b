"""The options of contrastive models."""

from dataclasses import dataclass
from typing import Literal

from samestep.tasks.common.dual_encoder.options import DualEncoderOptions
from samestep.utils.errors import UserError


@dataclass
class ContrastiveOptions(DualEncoderOptions):
    """Adds the options for CLIP models, image size and augmentation."""

    model: str | None = None
    """A CLIP or SigLIP model (Hub name or folder), in place of --image_model and --text_model."""
    image_size: int | None = None
    """The side of the square that the image tower sees. Default: its own."""
    whole_picture: bool = False
    """Resize each image to that square, ignoring its aspect ratio, where the image model would crop its centre."""
    augment: tuple[Literal["crop", "flip"], ...] = ()
    """Data augmentation: random crops and horizontal flips of the training images."""
    min_crop_area: float = 0.7
    """The smallest fraction of an image's area that a random crop keeps."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "image_size")
        if not 0 < self.min_crop_area <= 1:
            raise UserError(f"--min_crop_area is a fraction, such as 0.7, not {self.min_crop_area}.")
        if self.model and {self.image_model, self.text_model} - {None, "tiny"}:
            raise UserError("--model brings both towers. Leave out --image_model and --text_model, or --model.")
