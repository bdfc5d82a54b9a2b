"""The options of EXIF models."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from samestep.readers.exif.options import MIN_PATCH_SIZE, PhotoOptions, PhotoTrainOptions
from samestep.tasks.common.dual_encoder.options import DualEncoderOptions
from samestep.utils.errors import UserError
from samestep.utils.options import DeviceOptions, OptionGroup, option

FALSE_ALARM_RATE = 0.05
STRIDES = 30


@dataclass
class TowerOptions(PhotoTrainOptions, DualEncoderOptions):
    image_model: str | None = None
    """A transformers vision model (Hub name or folder). Default: tiny, a small network for the pixels' fine noise."""
    text_model: str | None = None
    """A transformers text encoder (Hub name or folder). Default: tiny, a small BERT that learns from scratch."""
    embed_dim: int | None = None  # type: ignore[assignment]
    """The dimension of the shared embedding space. Default: the text tower's own, and the text has no head."""
    head: Literal["linear", "mlp"] = "mlp"
    """The projection head on the towers."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.pretrained_weights:
            self.image_model, self.text_model = self.image_model or "tiny", self.text_model or "tiny"


@dataclass
class PatchOptions(OptionGroup):
    help_groups: ClassVar[dict[str, str]] = {"patches_per_photo": "patch and EXIF tag"}

    patches_per_photo: int = option(1, least=1, most=2**16, is_size=True)
    """Patches cut from each photo, which is decoded once. --batch_size counts photos."""
    agreement: float = option(0.0, least=0)
    """The weight of a second loss, which draws the patches of one photo together whatever they show."""
    resave_share: float = option(0.0, least=0, most=1)
    """The share of training photos that are saved again as JPEG, at a quality of 70 to 100."""
    resize_share: float = option(0.0, least=0, most=1)
    """The share of training photos that are resized, by a factor of 0.5 to 1.3."""
    flip: bool = False
    """Mirror and turn each training photo at random. Its pixels keep their values."""


@dataclass
class CalibrationOptions(PhotoOptions):
    help_groups: ClassVar[dict[str, str]] = {"false_alarm_rate": "patch and EXIF tag"}

    false_alarm_rate: float = option(FALSE_ALARM_RATE, least=1e-6, most=0.5, resume="free")
    """The share of untouched photos that `samestep splice` may mark. The run ends by calibrating for it."""


@dataclass
class ExifOptions(CalibrationOptions, PatchOptions, TowerOptions):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.agreement and self.patches_per_photo < 2 and not self.test_only:
            raise UserError("--agreement compares the patches of a photo, so it needs --patches_per_photo 2 or more.")


@dataclass(kw_only=True)
class FinderOptions(DeviceOptions):
    """How a trained model examines a photo."""

    help_groups: ClassVar[dict[str, str]] = {"localiser": "localization", "batch_size": "speed"}

    localiser: Literal["paper", "weighted"] | None = None
    """weighted discounts patches that can tell little. Default: that for a model trained with --agreement."""
    patch_size: int | None = option(None, least=MIN_PATCH_SIZE, most=2**16, is_size=True)
    """A patch's side in pixels. Default: the size that the model was trained on."""
    strides: int = option(STRIDES, least=1, most=60)
    """Steps of the patch grid along a photo's longer side. More is finer and slower."""
    batch_size: int = option(64, least=1, is_size=True)
    """Patches per forward pass."""
