"""Frozen weights that are stored in fewer bits than float32, and the weights that an export gets.

A model is float32 to whatever identifies it. So its fingerprint does not depend on --mixed_precision.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from samestep.engine import internals
from samestep.engine.weights.deferred import Deferred, computed, replace_values, values_of
from samestep.utils.errors import UserError

# Smaller embeddings are tables of positions, which models read and interpolate outside autocast.
_SMALLEST_VOCABULARY = 8192


@dataclass(frozen=True)
class Compression:
    """The attribute `compression` of a layer whose `weight` is stored in fewer bits."""

    shape: torch.Size
    read_source: Callable[[], Tensor]  # the float32 weight that the model was built with
    decompress: Callable[[Tensor], Tensor] | None = None  # for quantised weights

    def in_float32(self, stored: Tensor) -> Tensor:
        """Rounding to bf16 is undone from the source, so an export loses nothing, unless the weight has changed."""
        stored = stored.full_tensor() if isinstance(stored, DTensor) else values_of(stored)
        if self.decompress is not None:
            return self.decompress(stored).cpu()
        source, stored = self.read_source(), stored.cpu()
        return source if torch.equal(source.to(stored.dtype), stored) else stored.float()


def reader_of(weight: Tensor) -> Callable[[], Tensor]:
    """A function, because a copy of the model shares those. It would load a deferred tensor."""
    source = weight.detach()
    return lambda: values_of(source)


def is_linear(layer: nn.Module) -> bool:
    """transformers' Conv1D is a linear layer. Subclasses are left out: their weights may be read directly."""
    return type(layer) is nn.Linear or type(layer).__name__ == "Conv1D"


def downcast_frozen(module: nn.Module) -> None:
    """Store in bf16 the frozen matrices that are still deferred. Autocast would round them at each use anyway."""
    holders: dict[Tensor, list[nn.Module]] = {}
    for layer in module.modules():
        for parameter in layer.parameters(recurse=False):
            holders.setdefault(parameter, []).append(layer)
    for weight, layers in holders.items():
        can_downcast = not weight.requires_grad and weight.dtype == torch.float32 and all(map(_can_downcast, layers))
        if isinstance(weight, Deferred) and can_downcast:
            compression = Compression(weight.shape, reader_of(weight))
            replace_values(weight, weight.as_dtype(torch.bfloat16))
            for layer in layers:
                vars(layer).update(compression=compression, forward=partial(_downcast_forward, layer, layer.forward))


def _can_downcast(layer: nn.Module) -> bool:
    return is_linear(layer) or (isinstance(layer, nn.Embedding) and layer.num_embeddings >= _SMALLEST_VOCABULARY)


def _downcast_forward(layer: Any, forward: Callable[..., Tensor], inputs: Tensor) -> Tensor:
    """The output has the dtype that it would have with a float32 weight, inside autocast and outside."""
    if isinstance(layer, nn.Embedding):
        return forward(inputs).float()
    if torch.is_autocast_enabled(inputs.device.type) or layer.weight.dtype == torch.float32:
        return forward(inputs)
    with torch.autocast(inputs.device.type, torch.bfloat16):
        return forward(inputs).float()


def upcast(module: nn.Module, names: Collection[str]) -> None:
    """Bring these weights back to float32, because they are no longer frozen."""
    for name, layer in compressed_layers(module).items():
        if name in names and layer.weight.dtype != torch.float32:
            if isinstance(layer.weight, DTensor) or layer.compression.decompress is not None:
                raise UserError(
                    f"{name} was frozen when the run began, is stored in fewer bits, and cannot be unfrozen. "
                    "Train without --load_in_4bit, and under FSDP with --mixed_precision no."
                )
            layer.weight.data = layer.compression.in_float32(layer.weight).to(layer.weight.device)


def compressed_layers(module: nn.Module) -> dict[str, Any]:
    """By the name of their weight."""
    layers = module.named_modules(remove_duplicate=False)
    return {
        internals.uncompiled_name(f"{prefix}.weight".lstrip(".")): layer
        for prefix, layer in layers
        if isinstance(vars(layer).get("compression"), Compression)
    }


def count_parameters(module: nn.Module) -> int:
    """A byte of a quantised weight holds two."""
    sizes = {layer.weight: layer.compression.shape.numel() for layer in compressed_layers(module).values()}
    return sum(sizes.get(each, each.numel()) for each in module.parameters())


def identifying_values(module: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[Tensor]:
    """Unsharded, one at a time, and the same whichever precision the run has and whichever device quantised them."""
    layers = compressed_layers(module)
    for name, tensor in tensors.items():
        if name not in layers:
            yield tensor.full_tensor() if isinstance(tensor, DTensor) else values_of(tensor)
        elif layers[name].compression.decompress is None:
            yield layers[name].compression.in_float32(tensor)
        else:
            yield from (layers[name].compression.read_source(), torch.tensor(tensor.shape))


def float32_state(module: nn.Module) -> dict[str, Any]:
    """The state dict of the float32 model that computes the same. What had to be converted is deferred."""
    state = module.state_dict()
    for name, layer in compressed_layers(module).items():
        if name in state:
            state[name] = computed(
                partial(layer.compression.in_float32, state[name]), layer.compression.shape, torch.float32
            )
    return state


def set_export_dtype(module: nn.Module, dtype: torch.dtype) -> None:
    for layer in module.modules():
        vars(layer)["export_dtype"] = dtype


def exported_state(module: nn.Module, state: dict[str, Any] | None = None) -> dict[str, Any]:
    """`float32_state`, or a `state` with its names, in the dtypes that --export_dtype asks for."""
    state = float32_state(module) if state is None else dict(state)
    for prefix, layer in module.named_modules(remove_duplicate=False):
        if (dtype := vars(layer).get("export_dtype", torch.float32)) == torch.float32:
            continue
        for own, _ in layer.named_parameters(recurse=False):
            if (name := f"{prefix}.{own}".lstrip(".")) in state:
                state[name] = computed(partial(values_of, state[name]), state[name].shape, dtype)
    return state
