"""The vision-language task's own options."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from samestep.readers.image_text.options import ImagePromptOptions
from samestep.tasks.common.adapters.options import LoraOptions
from samestep.utils.errors import UserError
from samestep.utils.options import OptionGroup, option
from samestep.utils.options.training import everyday_options

TINY = "tiny"
HEAD_WIDTH = 16
# Of generated answers.
SCORES = ("exact_match", "cider", "bleu4", "iou", "map50", "map", "json_valid", "json_match", "json_fields")
PREFERENCE_SCORES = ("reward_accuracy", "reward_margin", "preference_accuracy", "chosen_logp", "rejected_logp", "kl")
BoxFormat = Literal["loc", "qwen2_vl", "json_pixels", "json_1000"]
_OF_AN_OBJECTIVE = {
    "beta": ("dpo", "kto", "simpo"),
    "simpo_gamma": ("simpo",),
    **dict.fromkeys(("desirable_weight", "undesirable_weight"), ("kto",)),
}
Flips = Literal["none", "horizontal", "both"]


@dataclass(kw_only=True)
class VlmModelOptions(OptionGroup):
    help_groups: ClassVar[dict[str, str]] = {"model": "model"}
    new_model_options: ClassVar[tuple[str, ...]] = (
        *("image_model", "text_model", "image_grid", "image_layers", "box_pointer"),
        *("width", "layers", "mlp_ratio", "vocab_size"),
    )

    model: str | None = None
    """A pretrained model (Hub name or folder): PaliGemma, a chat model such as SmolVLM, or a language model."""
    image_model: str | None = None
    """Without --model: a new model's image tower (Hub name or folder), or tiny. Default: facebook/dinov2-small."""
    text_model: str | None = None
    """Without --model: a new model's causal language model (Hub name or folder). Default: tiny, a new one."""
    image_size: int | None = option(None, least=1, most=2**16, is_size=True)
    """The side of the square that a new model sees, or the longer side for SmolVLM. Default: the model's own."""
    image_grid: int | None = option(None, least=0, most=2**10, is_size=True)
    """A new model pools the tower's tokens to a grid of this side. 0 keeps only the token for the whole image."""
    max_pixels: int | None = option(None, least=1)
    """The largest area of an image that Qwen or SmolVLM sees, such as 262144 for 512 x 512. Default: the model's."""
    image_layers: int | None = option(None, least=1)
    """A new model keeps only the tower's first layers, or a ResNet's first stages, whose grid is finer."""
    box_pointer: bool = False
    """The tiny language model writes a box by pointing at the tower's grid, which it learns from far fewer images."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model and {self.image_model, self.text_model} - {None, TINY}:
            raise UserError("--model brings both parts. Leave out --image_model and --text_model, or --model.")


@dataclass(kw_only=True)
class TinyDecoderOptions(OptionGroup):
    width: int = option(128, least=1, most=2**16, is_size=True)
    """The tiny language model's hidden size."""
    layers: int = option(2, least=1, most=2**10, is_size=True)
    """The tiny language model's depth."""
    mlp_ratio: float = option(2.0, least=0, most=2**10, is_size=True)
    """The width of its feed-forward layers over --width."""
    vocab_size: int = option(3000, least=1, most=2**22, is_size=True)
    """The size of the tiny language model's vocabulary, which is learned from the training texts."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % HEAD_WIDTH:
            raise UserError(f"--width must be a multiple of {HEAD_WIDTH}, not {self.width}.")


@dataclass(kw_only=True)
class TuningOptions(LoraOptions):
    image_cache: bool = option(True, resume="free")
    """Keep a frozen image tower's output on disk, so that each image is embedded once."""
    merge_lora: bool = option(True, resume="free")
    """Save --model with LoRA merged, and the adapter in a subfolder. Turn it off to save the adapter alone."""
    continue_adapter: bool = option(True, resume="free")
    """Go on training a --model that is a LoRA adapter. --no_continue_adapter merges it, and starts a new one."""
    tower_lr: float | None = option(None, least=0, resume="free")
    """The peak learning rate of a new model's pretrained parts. Default: --base_lr / 10, or --base_lr for LoRA."""
    projector_lr: float | None = option(None, least=0, resume="free")
    """The peak learning rate of a new model's projector. Default: --base_lr, or a fifth of it for the tiny decoder."""
    embedding_lr: float | None = option(None, least=0, resume="free")
    """The peak learning rate of the tiny language model's token embeddings. Default: ten times --base_lr."""
    dropout: float | None = option(None, least=0, below=1)
    """Replaces the model's dropout rates. Default: the model's own, but 0 in preference tuning."""
    image_dropout: float = option(0.0, least=0, below=1)
    """Dropout on the image's features in a new model."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.merge_lora and not self.lora_rank:
            raise UserError("--no_merge_lora saves only the adapter, and there is none. Add --lora_rank 8.")


@dataclass(kw_only=True)
class PreferenceOptions(OptionGroup):
    help_groups: ClassVar[dict[str, str]] = {"beta": "preference tuning"}

    beta: float = option(0.1, above=0, resume="reported")
    """The scale of the reward. In dpo and kto, a larger one keeps the model closer to where it began."""
    simpo_gamma: float = option(0.5, least=0, resume="reported")
    """The margin by which simpo wants the chosen answer's reward to lead."""
    desirable_weight: float = option(1.0, least=0, resume="reported")
    """The weight of a good answer's loss in kto."""
    undesirable_weight: float = option(1.0, least=0, resume="reported")
    """The weight of a bad answer's loss in kto."""


@dataclass(kw_only=True)
class AugmentationOptions(OptionGroup):
    min_crop_area: float = option(1.0, above=0, most=1)
    """Below 1, training images are cropped at random to at least this fraction of their area. Their boxes move too."""
    box_flips: Flips = "none"
    """Training images with boxes are flipped at random: left to right, or also upside down."""


@dataclass(kw_only=True)
class PromptOptions(OptionGroup):
    prompt: str | None = None
    """The prompt of examples without one. Default: 'caption en'; for chats, 'Describe this image in one sentence.'"""
    prompt_template: str | None = None
    """Wraps each example's prompt. Default: '{}', but 'answer en {}' for PaliGemma on a question column."""
    system: str | None = None
    """The system prompt of examples without one, saved with the model. Default: the training data's commonest."""
    box_format: BoxFormat | None = None
    """How boxes are written in answers. Default: the model's own convention, or json_1000 where it has none."""
    max_length: int = option(512, least=2)
    """The most tokens of prompt and answer together, or of a whole chat. The images' tokens come on top."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prompt_template is not None and "{}" not in self.prompt_template:
            raise UserError("--prompt_template needs {} where the prompt goes, as in 'answer en {}'.")


@dataclass(kw_only=True)
class GenerationOptions(OptionGroup):
    max_new_tokens: int | None = option(None, least=1, resume="free")
    """The most tokens of a generated answer. Default: those of the longest training answer, and at least 32."""
    num_beams: int | None = option(None, least=1, most=2**10, is_size=True, resume="free")
    """The number of beams in beam search. Default: 1, which is greedy."""
    length_penalty: float | None = option(None, least=-50, most=50, resume="free")
    """A beam's log-probability is divided by its length to this power. Default: 1."""
    val_answers: int = option(500, least=0, resume="free")
    """How many answers are generated at each validation. The loss covers all examples, and so does the test."""
    shuffled_images: bool = option(False, resume="free")
    """Score the test data again with each image swapped for another, to show how much the model uses the image."""


@dataclass
class VlmOptions(
    GenerationOptions,
    PromptOptions,
    AugmentationOptions,
    PreferenceOptions,
    TuningOptions,
    TinyDecoderOptions,
    VlmModelOptions,
    ImagePromptOptions,
):
    task: ClassVar[str] = "vlm"
    everyday: ClassVar[tuple[str, ...]] = everyday_options(
        "model", "lora_rank", "freeze", "image_size", "objective", "system"
    )
    default_epochs: ClassVar[int] = 3
    demo: ClassVar[dict[str, Any]] = {
        "image_model": TINY,
        "image_grid": 0,
        "width": 96,
        "vocab_size": 1000,
        "batch_size": 64,
        "max_epoch": 6,
    }

    batch_size: int = 16
    """The global batch size: examples per optimizer step, over all processes."""
    base_lr: float | None = None  # type: ignore[assignment]
    """The peak learning rate. Default: 5e-4; for a --model 1e-5, or 2e-4 with LoRA; for preferences 1e-6, or 5e-5."""
    max_length: int | None = None  # type: ignore[assignment]
    """The most tokens of prompt and answer together, or of a chat. The images' tokens come on top.
    Default: 512, or 1024 in preference tuning."""
    val_answers: int | None = None  # type: ignore[assignment]
    """How many answers are generated at each validation. The loss covers all examples, and so does the test.
    Default: 500, or 24 in preference tuning."""
    criterion: str = ""
    """The validation metric that picks best/. Default: loss, or reward_accuracy in preference tuning."""

    def __post_init__(self) -> None:
        if self.base_lr is None:
            self.base_lr = self._default_lr()
        is_supervised = self.objective == "sft"
        if self.max_length is None:
            self.max_length = 512 if is_supervised else 1024
        if self.val_answers is None:
            self.val_answers = 500 if is_supervised else 24
        if self.dropout is None and not is_supervised:
            self.dropout = 0.0
        self.criterion = self.criterion or ("loss" if is_supervised else "reward_accuracy")
        super().__post_init__()
        self._check_objective()
        if self.box_pointer and (self.text_model not in (None, TINY) or self.box_format not in (None, "loc")):
            raise UserError("--box_pointer needs the tiny language model and its location tokens. Leave it out.")
        if not self.val_answers and self.criterion.removeprefix("val/") in SCORES:
            raise UserError(f"--criterion {self.criterion} needs answers to score. Raise --val_answers.")

    def _check_objective(self) -> None:
        for name, objectives in _OF_AN_OBJECTIVE.items():
            if self.objective not in objectives and getattr(self, name) != getattr(PreferenceOptions, name):
                raise UserError(f"--{name} goes with --objective {' or '.join(objectives)}. Add that, or leave it out.")
        if self.objective == "sft" and self.criterion.rpartition("/")[2] in PREFERENCE_SCORES:
            raise UserError(f"--criterion {self.criterion} is a score of preference tuning. Add --objective dpo.")
        unstored = {"streaming": self.streaming, "min_crop_area": self.min_crop_area < 1}
        if self.objective in ("dpo", "kto") and (flag := next(filter(unstored.get, unstored), None)):
            raise UserError(
                f"--objective {self.objective} scores each example once with the starting model, which --{flag} rules "
                "out. Leave it out, or pass --objective simpo, which needs no such scores."
            )

    def _default_lr(self) -> float:
        if self.objective != "sft" and (self.model or self.pretrained_weights):
            return 5e-5 if self.lora_rank else 1e-6
        if self.model:
            return 2e-4 if self.lora_rank else 1e-5
        return 1.5e-3 if self.is_demo else 5e-4
