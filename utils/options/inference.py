"""The options of every command that runs a trained model."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from samestep.utils.options.fields import OptionGroup, option


@dataclass(kw_only=True)
class DeviceOptions(OptionGroup):
    help_groups: ClassVar[dict[str, str]] = {"device": "speed"}

    device: str | None = None
    """Such as cpu or cuda:1. Default: the accelerator, if there is one."""
    mixed_precision: Literal["no", "bf16", "fp16", "auto"] | None = None
    """bf16 is faster where the hardware has it, and changes the results slightly; auto is bf16 on such hardware.
    Default: what `accelerate launch` was told, or else auto on a GPU and no on a CPU."""


@dataclass(kw_only=True)
class ArchOptions(OptionGroup):
    arch: str | None = None
    """open_clip's architecture, if the model is a bare checkpoint: a name such as ViT-B-32, or a .json file."""


@dataclass(kw_only=True)
class EmbeddingOptions(DeviceOptions, ArchOptions):
    """For a command that embeds many images."""

    help_groups: ClassVar[dict[str, str]] = {"num_workers": "speed"}

    num_workers: int | None = option(None, least=0, most=2**10, is_size=True)
    """Threads that decode images ahead of the model; 0 uses none. Default: from the CPU cores and the device."""
