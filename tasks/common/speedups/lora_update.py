"""LoRA's update, scaled while it has the adapter's rank and added by the matrix product that widens it.

peft writes the update at full width, scales it and adds it: three passes over the layer's output, and one in backward.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn


def speed_up_lora(model: nn.Module, enabled: bool) -> None:
    layer: Any
    for layer in model.modules():
        if hasattr(layer, "lora_A") and type(layer).__name__ == "Linear":
            layer.forward = partial(_forward if enabled else type(layer).forward, layer)


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    outputs: Tensor = (_updated_in_place if _is_plain(layer, inputs) else type(layer).forward)(layer, inputs)
    return outputs


def _is_plain(layer: Any, inputs: Tensor) -> bool:
    """One active adapter, of no variant such as DoRA, whose second matrix can be read directly."""
    if layer.disable_adapters or layer.merged or layer.lora_variant or layer.active_adapters != ["default"]:
        return False
    widen = layer.lora_B["default"]
    return type(widen) is nn.Linear and widen.bias is None and inputs.ndim > 1


def _updated_in_place(layer: Any, inputs: Tensor) -> Tensor:
    narrow, widen = layer.lora_A["default"], layer.lora_B["default"]
    low = narrow(layer.lora_dropout["default"](inputs.to(narrow.weight.dtype))).flatten(0, -2)
    outputs: Tensor = layer.base_layer(inputs.flatten(0, -2))  # flat, since autograd copies a view that is written to
    outputs.addmm_((low * layer.scaling["default"]).to(outputs.dtype), widen.weight.T.to(outputs.dtype))
    return outputs.view(*inputs.shape[:-1], outputs.shape[-1])
