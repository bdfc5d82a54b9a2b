"""The options of contrastive models."""

from dataclasses import dataclass
from typing import Literal

from samestep.tasks.common.dual_encoder.options import DualEncoderOptions
from samestep.utils.errors import UserError
from samestep.utils.options import option

PUBLISHED_MODEL = "google/siglip2-base-patch16-224"
TEMPLATES = ("a photo of a {}.", "a close-up of a {}.", "a picture of the {}.")


@dataclass
class ContrastiveOptions(DualEncoderOptions):
    """Adds the options for CLIP models, image size and augmentation."""

    model: str | None = None
    """The image-text model to tune: CLIP or SigLIP by Hub name or folder, one of open_clip's, or an earlier run.
    Default: SigLIP 2, unless towers, heads or --freeze are named."""
    arch: str | None = None
    """open_clip's architecture, if --model is a bare checkpoint: a name such as ViT-B-32, or a .json file."""
    full_tuning: bool = False
    """Train all parameters. Default: as many last blocks as suit the device, or what the earlier run trained."""
    image_size: int | None = option(None, least=1, most=2**16, is_size=True)
    """The side of the square that the image tower sees. Default: its own."""
    whole_picture: bool = False
    """Resize each image to that square, ignoring its aspect ratio, where the image model would crop its centre."""
    augment: tuple[Literal["crop", "flip"], ...] = ()
    """Data augmentation: random crops and horizontal flips of the training images."""
    min_crop_area: float = option(0.7, above=0, most=1)
    """The smallest fraction of an image's area that a random crop keeps."""
    train_last_blocks: tuple[int, ...] = option((), least=0)
    """Train only so many of each tower's last blocks, and what follows them; two numbers are for image and text.
    Without augmentation, the frozen blocks run once for each input."""
    patch_dropout: float = option(0.0, least=0, below=1)
    """The fraction of each training image's patches that the trained blocks do not see, such as 0.5."""
    matryoshka_dims: tuple[int, ...] = option((), least=1)
    """Also train and score the embeddings' first so many dimensions, such as 64 128, so that they can be truncated."""
    zero_shot_templates: tuple[str, ...] = option(TEMPLATES, resume="free")
    """For top1 and top5 on a set of classes: a class's embedding is the mean over these captions and its own."""

    @property
    def start(self) -> str | None:
        """The trained image-text model that the run starts from."""
        return self.pretrained_weights or self.model

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.train_last_blocks) > 2:
            raise UserError("--train_last_blocks takes one number, or one for image and one for text.")
        if self.train_last_blocks and (self.lora_rank or self.freeze == "both"):
            raise UserError("--train_last_blocks does not go with --lora_rank or --freeze both. Choose one.")
        if self.full_tuning and (self.train_last_blocks or self.lora_rank or self.freeze != "none"):
            raise UserError("--full_tuning does not go with --train_last_blocks, --lora_rank or --freeze. Choose one.")
        if not all("{}" in each for each in self.zero_shot_templates):
            raise UserError("Each of --zero_shot_templates needs {} where the class goes, as in 'a photo of a {}'.")
        if self.model and {self.image_model, self.text_model} - {None, "tiny"}:
            raise UserError("--model brings both towers. Leave out --image_model and --text_model, or --model.")
