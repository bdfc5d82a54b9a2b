"""The options that every dual encoder has."""

from dataclasses import dataclass
from typing import Literal

from samestep.utils.errors import UserError
from samestep.utils.options import TrainOptions


@dataclass
class DualEncoderOptions(TrainOptions):
    """Two towers, their heads and the loss."""

    image_model: str | None = None
    """A transformers vision model (Hub name or folder), or tiny. Default: facebook/dinov2-small."""
    text_model: str | None = None
    """A transformers text encoder (Hub name or folder), or tiny. Default: sentence-transformers/all-MiniLM-L6-v2."""
    image_pooling: Literal["own", "mean", "own_and_mean"] = "own"
    """Image pooling: the model's own vector, the mean of its patches, or both concatenated."""
    text_pooling: Literal["own", "mean", "cls"] = "own"
    """own is CLIP's or SigLIP's pooling for those models, and the mean of the tokens for all others."""
    max_text_length: int | None = None
    """Texts are truncated to this many tokens. Default: the text model's limit."""
    embed_dim: int = 256
    """The dimension of the embedding space that both towers are projected into."""
    head: Literal["linear", "mlp"] = "linear"
    """The projection head on each tower."""
    head_dropout: float = 0.0
    """Dropout inside an mlp head."""
    text_head_dropout: float | None = None
    """Another dropout rate for the text head, which overfits less where an image has several captions."""
    freeze: Literal["none", "image", "text", "both"] = "none"
    """Towers that are not trained. Without augmentation, each of their inputs is embedded only once."""
    lora_rank: int = 0
    """Above 0, the towers that are not frozen train LoRA adapters of this rank instead of their own weights."""
    lora_alpha: float | None = None
    """LoRA's alpha. Default: twice the rank."""
    load_in_4bit: bool = False
    """QLoRA: store the weights under LoRA's adapters as 4-bit NormalFloat. It needs bitsandbytes."""
    tower_lr: float | None = None
    """The peak learning rate of pretrained towers. Default: --base_lr / 10, or --base_lr for LoRA and --model."""
    dropout: float | None = None
    """Replaces every dropout rate in the model."""
    batch_norm: Literal["fixed", "batch"] = "fixed"
    """BatchNorm's statistics. batch uses each micro-batch's own, so that the micro-batch size changes the step."""
    loss: Literal["infonce", "sigmoid"] | None = None
    """The contrastive loss. Default: sigmoid for a SigLIP model, and otherwise infonce."""
    temperature: float | None = None
    """The initial temperature. Default: the model's own, or 0.07 for infonce and 0.1 for sigmoid."""
    fixed_temperature: bool = False
    """Do not learn the temperature."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "embed_dim")
        self.at_least(3, "max_text_length")
        self.at_least(0, "lora_rank", "lora_alpha", "tower_lr", "dropout", "head_dropout", "text_head_dropout")
        if max(self.dropout or 0, self.head_dropout, self.text_head_dropout or 0) >= 1:
            raise UserError("Dropout rates are fractions below 1, such as 0.1.")
        if self.temperature is not None and not 0.001 <= self.temperature <= 1:
            raise UserError(f"--temperature must be between 0.001 and 1, not {self.temperature}.")
        if self.load_in_4bit and not self.lora_rank:
            raise UserError("--load_in_4bit freezes the weights that it quantises. Add --lora_rank 16 to train QLoRA.")
        if self.lora_rank and self.freeze == "both":
            raise UserError("--lora_rank adapts the towers that are not frozen, and --freeze both leaves none.")
