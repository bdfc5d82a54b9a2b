"""The options of every task that trains on image files."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from samestep.utils.options import OptionGroup, option


@dataclass
class ImageFileOptions(OptionGroup):
    help_groups: ClassVar[dict[str, str]] = {"near_copies": "data"}

    near_copies: Literal["together", "ignore"] = "together"
    """Resized and re-saved copies of an image stay on one side of the hold-out. ignore knows only equal files."""
    white_level: int | Literal["auto", "each"] = option("auto", least=1)
    """The value that is white in images of more than 8 bits, such as 4095. It is saved with the model.
    auto takes it from the training data's brightest pixel, and each scales every image by its own."""
