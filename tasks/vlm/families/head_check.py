"""The loss makes its own logits, so a model that makes them another way would be trained wrongly."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from samestep.engine.toolkit import evaluation_mode, values_of
from samestep.tasks.vlm.families.masks import can_pack
from samestep.tasks.vlm.objectives.cross_entropy import Head
from samestep.utils.errors import UserError

_TOKENS = slice(1024)


@torch.no_grad()
def check_head(network: Any, name: str) -> None:
    ids, decoder = torch.arange(1, 4)[None], network.get_decoder()
    try:
        with evaluation_mode(network), _abridged(network, decoder):
            ours = Head.of(network).logits(decoder(input_ids=ids, use_cache=False).last_hidden_state)
            theirs = network(input_ids=ids, use_cache=False).logits
        same = ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=1e-3, atol=1e-3)
    except (AttributeError, TypeError, ValueError):
        same = False
    if not same:
        raise UserError(
            f"{name} does not end in a decoder and one linear layer, so samestep cannot compute its loss. "
            "Name a decoder-only model, such as one of the Gemma, Llama, Qwen or GPT-2 families."
        )


@contextmanager
def _abridged(network: Any, decoder: Any) -> Iterator[None]:
    """A decoder of a known kind keeps one block and its first tokens. All of it would be read from disk twice."""
    with ExitStack() as stack:

        def replace(owner: Any, name: str, value: Any) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        if can_pack(decoder.config) and hasattr(decoder, "layers"):
            replace(decoder, "layers", decoder.layers[:1])
            for layer in (network.get_input_embeddings(), network.get_output_embeddings()):
                for name, whole in list(layer.named_parameters(recurse=False)):
                    replace(layer, name, nn.Parameter(values_of(whole, _TOKENS)))
            replace(network.get_input_embeddings(), "padding_idx", None)  # which may lie beyond them
        yield
