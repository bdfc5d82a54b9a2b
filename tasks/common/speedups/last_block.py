"""Skipping the tokens of a transformer's last block whose output nothing reads."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from samestep.engine.toolkit import blocks

_POOLED_TOKEN = dict.fromkeys(("clip_vision_model", "vit", "dinov2"), slice(1)) | {"siglip_text_model": slice(-1, None)}


def finish_only_class_token(model: Any) -> None:
    """For a tower of which only the pooled vector is used. Its last hidden state then has one token."""
    if token := _POOLED_TOKEN.get(model.config.model_type):
        last = list(blocks(model))[-1]
        for name, layer in last.named_modules():
            if name.rpartition(".")[2] in ("o_proj", "out_proj", "mlp"):
                layer.register_forward_pre_hook(lambda _, inputs: inputs[0][:, token])
        last.register_forward_hook(lambda _, inputs, output: output[:, token])


@contextmanager
def last_mlp_only_at(decoder: Any, positions: Tensor) -> Iterator[None]:
    """Leave the last feed-forward layer's output at zero, except at `positions` of the flattened [batch, tokens]."""
    mlp = getattr(getattr(decoder, "layers", [None])[-1], "mlp", None)
    if mlp is None or not type(mlp).__name__.endswith("MLP") or _has_dropout(mlp):
        yield
        return
    forward = mlp.forward

    def sparse(states: Tensor) -> Tensor:
        rows: Tensor = forward(states.flatten(0, 1).index_select(0, positions))
        return rows.new_zeros(states.shape).flatten(0, 1).index_copy(0, positions, rows).view_as(states)

    mlp.forward = sparse
    try:
        yield
    finally:
        del mlp.forward


def _has_dropout(mlp: nn.Module) -> bool:
    """Its masks go by each token's place in the batch."""
    return mlp.training and any(isinstance(layer, nn.Dropout) and layer.p for layer in mlp.modules())
