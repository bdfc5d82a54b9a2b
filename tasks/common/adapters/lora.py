"""LoRA through peft, added in place and saved without touching the model that is being trained."""

import copy
import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from samestep.engine.toolkit import computed, exported_state, float32_state, values_of, write_tensors
from samestep.tasks.common.pretrained import name_and_revision
from samestep.utils.adapter_libraries import import_peft
from samestep.utils.errors import UserError


def add_lora(model: nn.Module, rank: int, alpha: float | None = None, within: str = "", dropout: float = 0.0) -> None:
    """Freeze `model`, and adapt the linear layers of its repeated blocks whose names start with `within`."""
    peft = import_peft("LoRA")
    # A number in the name marks a block. That leaves out poolers and heads, whose weights may be read directly.
    in_blocks = (each for each in model.named_modules() if re.search(r"\.\d+\.", each[0]))
    layers = {name: layer for name, layer in in_blocks if name.startswith(within)}
    linear = [name for name, layer in layers.items() if type(layer).__name__ in ("Linear", "Conv1D")]
    convolutions = [name for name, layer in layers.items() if isinstance(layer, nn.Conv2d) and layer.groups == 1]
    targets = linear or convolutions
    if not targets:
        raise UserError(f"{type(model).__name__} has no layers that LoRA can adapt. Train all of it, or freeze it.")
    pattern = "|".join(sorted({re.sub(r"\\\.\d+(?=\\\.|$)", r"\\.\\d+", re.escape(name)) for name in targets}))
    # In a Sequential, a number may also be that of a norm or an activation.
    kinds = {type(layer).__name__ for name, layer in layers.items() if re.fullmatch(pattern, name)}
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=alpha or 2 * rank,
        lora_dropout=dropout,
        target_modules=pattern if kinds == {type(layers[name]).__name__ for name in targets} else targets,
        fan_in_fan_out=type(layers[targets[0]]).__name__ == "Conv1D",
    )
    peft.inject_adapter_in_model(config, model)


def has_lora(model: nn.Module) -> bool:
    return any("lora_" in name for name, _ in model.named_parameters())


def weights_to_export(model: nn.Module) -> dict[str, Tensor]:
    """The state dict of the plain model that computes the same, with or without LoRA.

    Each weight is merged only when it is read, so that there is no second copy of the model.
    """
    state = float32_state(model)
    for prefix, layer in model.named_modules():
        if hasattr(layer, "lora_A"):
            base = state[name := f"{prefix}.base_layer.weight"]
            state[name] = computed(partial(_merged, layer, base), base.shape, base.dtype)
    state = exported_state(model, state)
    return {name.replace(".base_layer.", "."): each for name, each in state.items() if ".lora_" not in name}


@torch.no_grad()
def _merged(layer: Any, base: Tensor) -> Tensor:
    delta: Tensor = layer.get_delta_weight("default")
    return values_of(base).to(delta.device) + delta


def save_adapter(model: Any, folder: Path, base_model: str | None = None) -> None:
    """What `PeftModel.from_pretrained(base, folder)` reads. `model` is the one that `add_lora` was given."""
    config = copy.deepcopy(model.peft_config["default"])
    config.base_model_name_or_path, config.revision = name_and_revision(base_model) if base_model else (None, None)
    config.inference_mode = True
    config.save_pretrained(str(folder))
    weights = {
        f"base_model.model.{name.replace('.default.', '.')}": tensor.contiguous()
        for name, tensor in model.state_dict().items()
        if ".lora_" in name
    }
    write_tensors(weights, folder / "adapter_model.safetensors")
