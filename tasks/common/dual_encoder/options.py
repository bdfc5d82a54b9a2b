"""The options that every dual encoder has."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from samestep.tasks.common.adapters.options import LoraOptions
from samestep.utils.options import TrainOptions, option


@dataclass
class DualEncoderOptions(LoraOptions, TrainOptions):
    """Two towers, their heads and the loss."""

    new_model_options: ClassVar[tuple[str, ...]] = (
        *("image_model", "text_model", "image_pooling", "text_pooling", "max_text_length", "whole_picture"),
        *("embed_dim", "head", "head_dropout", "text_head_dropout"),
    )

    image_model: str | None = None
    """A transformers vision model (Hub name or folder), or tiny. Default: facebook/dinov2-small."""
    text_model: str | None = None
    """A transformers text encoder (Hub name or folder), or tiny. Default: sentence-transformers/all-MiniLM-L6-v2."""
    image_pooling: Literal["own", "mean", "own_and_mean"] = "own"
    """Image pooling: the model's own vector, the mean of its patches, or both concatenated."""
    text_pooling: Literal["own", "mean", "cls"] = "own"
    """own is CLIP's or SigLIP's pooling for those models, and the mean of the tokens for all others."""
    max_text_length: int | None = option(None, least=3)
    """Texts are truncated to this many tokens. Default: the text model's limit."""
    embed_dim: int = option(256, least=1, most=2**16, is_size=True)
    """The dimension of the embedding space that both towers are projected into."""
    head: Literal["linear", "mlp"] = "linear"
    """The projection head on each tower."""
    head_dropout: float = option(0.0, least=0, below=1)
    """Dropout inside an mlp head."""
    text_head_dropout: float | None = option(None, least=0, below=1)
    """Another dropout rate for the text head, which overfits less where an image has several captions."""
    tower_lr: float | None = option(None, least=0, resume="free")
    """The peak learning rate of pretrained towers. Default: --base_lr / 10, or --base_lr for LoRA and --model."""
    dropout: float | None = option(None, least=0, below=1)
    """Replaces every dropout rate in the model."""
    batch_norm: Literal["fixed", "batch"] = "fixed"
    """BatchNorm's statistics. batch uses each micro-batch's own, so that the micro-batch size changes the step."""
    loss: Literal["infonce", "sigmoid"] | None = None
    """The contrastive loss. Default: sigmoid for a SigLIP model, and otherwise infonce."""
    temperature: float | None = option(None, least=0.001, most=1)
    """The initial temperature. Default: the model's own, or 0.07 for infonce and 0.1 for sigmoid."""
    fixed_temperature: bool = False
    """Do not learn the temperature."""
