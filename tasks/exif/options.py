"""The options of EXIF models."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from samestep.readers.exif.options import PhotoTrainOptions
from samestep.tasks.common.dual_encoder.options import DualEncoderOptions


@dataclass
class ExifOptions(PhotoTrainOptions, DualEncoderOptions):
    help_groups: ClassVar[dict[str, str]] = {"patches_per_photo": "patch and EXIF tag"}

    image_model: str | None = None
    """A transformers vision model (Hub name or folder). Default: tiny, a small network for the pixels' fine noise."""
    text_model: str | None = None
    """A transformers text encoder (Hub name or folder). Default: tiny, a small BERT that learns from scratch."""
    embed_dim: int | None = None  # type: ignore[assignment]
    """The dimension of the shared embedding space. Default: the text tower's own, and the text has no head."""
    head: Literal["linear", "mlp"] = "mlp"
    """The projection head on the towers."""
    patches_per_photo: int = 1
    """Patches cut from each photo, which is decoded once. --batch_size counts photos."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "patches_per_photo")
        if not self.pretrained_weights:
            self.image_model, self.text_model = self.image_model or "tiny", self.text_model or "tiny"
