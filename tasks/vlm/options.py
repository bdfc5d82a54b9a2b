"""The vision-language task's own options."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from samestep.readers.image_text.options import ImagePromptOptions
from samestep.utils.errors import UserError

TINY = "tiny"
HEAD_WIDTH = 16
# Of generated answers.
SCORES = ("exact_match", "cider", "bleu4", "iou", "map50", "map", "json_valid", "json_match", "json_fields")
BoxFormat = Literal["loc", "qwen2_vl", "json_pixels", "json_1000"]
Flips = Literal["none", "horizontal", "both"]


@dataclass
class VlmOptions(ImagePromptOptions):
    task: ClassVar[str] = "vlm"
    default_epochs: ClassVar[int] = 3
    help_groups: ClassVar[dict[str, str]] = {"model": "model", "freeze": "tuning", "prompt": "generation"}
    demo: ClassVar[dict[str, Any]] = {
        "image_model": TINY,
        "image_grid": 0,
        "width": 96,
        "vocab_size": 1000,
        "batch_size": 64,
        "max_epoch": 6,
    }
    may_change: ClassVar[tuple[str, ...]] = (
        *("tower_lr", "projector_lr", "embedding_lr", "image_root", "image_cache", "merge_lora"),
        *("max_new_tokens", "num_beams", "length_penalty", "val_answers", "shuffled_images"),
    )

    model: str | None = None
    """A pretrained model (Hub name or folder): PaliGemma 1 or 2, or one with a chat template, such as SmolVLM."""
    image_model: str | None = None
    """Without --model: a new model's image tower (Hub name or folder), or tiny. Default: facebook/dinov2-small."""
    text_model: str | None = None
    """Without --model: a new model's causal language model (Hub name or folder). Default: tiny, a new one."""
    image_size: int | None = None
    """The side of the square that a new model sees, or the longer side for SmolVLM. Default: the model's own."""
    image_grid: int | None = None
    """A new model pools the tower's tokens to a grid of this side. 0 keeps only the token for the whole image."""
    max_pixels: int | None = None
    """The largest area of an image that Qwen or SmolVLM sees, such as 262144 for 512 x 512. Default: the model's."""
    image_layers: int | None = None
    """A new model keeps only the tower's first layers, or a ResNet's first stages, whose grid is finer."""
    box_pointer: bool = False
    """The tiny language model writes a box by pointing at the tower's grid, which it learns from far fewer images."""
    width: int = 128
    """The tiny language model's hidden size."""
    layers: int = 2
    """The tiny language model's depth."""
    mlp_ratio: float = 2.0
    """The width of its feed-forward layers over --width."""
    vocab_size: int = 3000
    """The size of the tiny language model's vocabulary, which is learned from the training texts."""

    freeze: Literal["none", "image", "text", "both"] = "none"
    """Parts that are not trained. With both, only the projector between them trains."""
    image_cache: bool = True
    """Keep a frozen image tower's output on disk, so that each image is embedded once."""
    lora_rank: int = 0
    """Above 0, the pretrained parts that are not frozen train LoRA adapters of this rank instead of their weights."""
    lora_alpha: float | None = None
    """LoRA's alpha. Default: twice the rank."""
    load_in_4bit: bool = False
    """QLoRA: store the weights under LoRA's adapters as 4-bit NormalFloat. It needs bitsandbytes."""
    merge_lora: bool = True
    """Save --model with LoRA merged, and the adapter in a subfolder. Turn it off to save the adapter alone."""
    tower_lr: float | None = None
    """The peak learning rate of a new model's pretrained parts. Default: --base_lr / 10, or --base_lr for LoRA."""
    projector_lr: float | None = None
    """The peak learning rate of a new model's projector. Default: --base_lr, or a fifth of it for the tiny decoder."""
    embedding_lr: float | None = None
    """The peak learning rate of the tiny language model's token embeddings. Default: ten times --base_lr."""
    dropout: float | None = None
    """Replaces the model's dropout rates."""
    image_dropout: float = 0.0
    """Dropout on the image's features in a new model."""
    min_crop_area: float = 1.0
    """Below 1, training images are cropped at random to at least this fraction of their area. Their boxes move too."""
    box_flips: Flips = "none"
    """Training images with boxes are flipped at random: left to right, or also upside down."""

    prompt: str | None = None
    """The prompt of examples without one. Default: 'caption en'; for chats, 'Describe this image in one sentence.'"""
    prompt_template: str | None = None
    """Wraps each example's prompt. Default: '{}', but 'answer en {}' for PaliGemma on a question column."""
    system: str | None = None
    """The system prompt of examples without one, saved with the model. Default: the training data's commonest."""
    box_format: BoxFormat | None = None
    """How boxes are written in answers. Default: the model's own convention, or json_1000 where it has none."""
    max_length: int = 512
    """The most tokens of prompt and answer together, or of a whole chat. The images' tokens come on top."""
    max_new_tokens: int | None = None
    """The most tokens of a generated answer. Default: those of the longest training answer, and at least 32."""
    num_beams: int | None = None
    """The number of beams in beam search. Default: 1, which is greedy."""
    length_penalty: float | None = None
    """A beam's log-probability is divided by its length to this power. Default: 1."""
    val_answers: int = 500
    """How many answers are generated at each validation. The loss covers all examples, and so does the test."""
    shuffled_images: bool = False
    """Score the test data again with each image swapped for another, to show how much the model uses the image."""

    batch_size: int = 16
    """The global batch size: examples per optimizer step, over all processes."""
    base_lr: float | None = None  # type: ignore[assignment]
    """The peak learning rate. Default: 5e-4; for a --model 1e-5, or 2e-4 with LoRA."""

    def __post_init__(self) -> None:
        if self.base_lr is None:
            self.base_lr = (2e-4 if self.lora_rank else 1e-5) if self.model else 1.5e-3 if self.is_demo else 5e-4
        super().__post_init__()
        self.at_least(1, "max_pixels", "image_size", "width", "layers", "vocab_size", "max_new_tokens", "num_beams")
        self.at_least(0, "image_grid", "lora_rank", "lora_alpha", "tower_lr", "dropout", "image_dropout", "val_answers")
        self.at_least(0, "mlp_ratio", "projector_lr", "embedding_lr")
        self.at_least(2, "max_length")
        self.at_least(1, "image_layers")
        if abs(self.length_penalty or 0) > 50:
            raise UserError(f"--length_penalty is an exponent from -50 to 50, such as 1, not {self.length_penalty}.")
        if self.width % HEAD_WIDTH:
            raise UserError(f"--width must be a multiple of {HEAD_WIDTH}, not {self.width}.")
        if max(self.dropout or 0, self.image_dropout) >= 1 or not 0 < self.min_crop_area <= 1:
            raise UserError("--dropout, --image_dropout and --min_crop_area are fractions, such as 0.5.")
        if self.model and {self.image_model, self.text_model} - {None, TINY}:
            raise UserError("--model brings both parts. Leave out --image_model and --text_model, or --model.")
        if self.box_pointer and (self.text_model not in (None, TINY) or self.box_format not in (None, "loc")):
            raise UserError("--box_pointer needs the tiny language model and its location tokens. Leave it out.")
        if self.load_in_4bit and not self.lora_rank:
            raise UserError("--load_in_4bit freezes the weights that it quantises. Add --lora_rank 16 to train QLoRA.")
        if self.lora_rank and self.freeze == "both":
            raise UserError("--lora_rank adapts the parts that are not frozen, and --freeze both leaves none.")
        if not self.merge_lora and not self.lora_rank:
            raise UserError("--no_merge_lora saves only the adapter, and there is none. Add --lora_rank 8.")
        if self.prompt_template is not None and "{}" not in self.prompt_template:
            raise UserError("--prompt_template needs {} where the prompt goes, as in 'answer en {}'.")
        if not self.val_answers and self.criterion.removeprefix("val/") in SCORES:
            raise UserError(f"--criterion {self.criterion} needs answers to score. Raise --val_answers.")
