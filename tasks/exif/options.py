"""The options of EXIF models."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from samestep.readers.exif.options import FALSE_ALARM_RATE, PhotoTrainOptions, check_false_alarm_rate
from samestep.tasks.common.dual_encoder.options import DualEncoderOptions
from samestep.utils.errors import UserError
from samestep.utils.old_runs import began_in_0_1

_SINCE_0_1 = ("agreement", "resave_share", "resize_share", "flip", "calibration_photos")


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
    agreement: float = 0.0
    """The weight of a second loss, which draws the patches of one photo together whatever they show."""
    resave_share: float = 0.0
    """The share of training photos that are saved again as JPEG, at a quality of 70 to 100."""
    resize_share: float = 0.0
    """The share of training photos that are resized, by a factor of 0.5 to 1.3."""
    flip: bool = False
    """Mirror and turn each training photo at random. Its pixels keep their values."""
    false_alarm_rate: float = FALSE_ALARM_RATE
    """The share of untouched photos that `samestep splice` may mark. The run ends by calibrating for it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "patches_per_photo")
        self.at_least(0, "agreement", "resave_share", "resize_share")
        check_false_alarm_rate(self.false_alarm_rate)
        if max(self.resave_share, self.resize_share) > 1:
            raise UserError("--resave_share and --resize_share are fractions, such as 0.3.")
        if self.agreement and self.patches_per_photo < 2 and not self.test_only:
            raise UserError("--agreement compares the patches of a photo, so it needs --patches_per_photo 2 or more.")
        if not self.pretrained_weights:
            self.image_model, self.text_model = self.image_model or "tiny", self.text_model or "tiny"

    def continues_0_1(self) -> bool:
        return self.start_epoch != 0 and not self.test_only and began_in_0_1(Path(self.checkpoint_dir).expanduser())

    def drop_options_since_0_1(self) -> list[str]:
        """The recipe of such a run may have gained them since. Returns those that were set."""
        dropped = [name for name in _SINCE_0_1 if getattr(self, name)]
        for name in dropped:
            setattr(self, name, getattr(ExifOptions, name))
        return dropped
