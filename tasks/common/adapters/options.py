"""The options of LoRA and QLoRA."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from samestep.utils.errors import UserError
from samestep.utils.options import OptionGroup, option


@dataclass(kw_only=True)
class LoraOptions(OptionGroup):
    help_groups: ClassVar[dict[str, str]] = {"freeze": "tuning"}

    freeze: Literal["none", "image", "text", "both"] = "none"
    """The parts that are not trained. Without augmentation, a frozen tower embeds each input only once."""
    lora_rank: int = option(0, least=0, most=2**16, is_size=True)
    """Above 0, the pretrained parts that are not frozen train LoRA adapters of this rank instead of their weights."""
    lora_alpha: float | None = option(None, least=0)
    """LoRA's alpha. Default: twice the rank."""
    load_in_4bit: bool = False
    """QLoRA: store the weights under LoRA's adapters as 4-bit NormalFloat. It needs bitsandbytes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.load_in_4bit and not self.lora_rank:
            raise UserError("--load_in_4bit freezes the weights that it quantises. Add --lora_rank 16 to train QLoRA.")
        if self.lora_rank and self.freeze == "both":
            raise UserError("--lora_rank adapts the parts that are not frozen, and --freeze both leaves none.")
