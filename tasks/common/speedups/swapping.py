"""Giving one layer another `forward`, and taking it away again."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn


def swap_forward(layer: nn.Module, forward: Callable[..., Any], enabled: bool) -> None:
    """`forward` takes the layer first. A layer whose `forward` something else has replaced is left alone."""
    own = vars(layer).get("forward")
    if own is None and enabled:
        layer.forward = partial(forward, layer)
    elif getattr(own, "func", None) is forward and not enabled:
        del layer.forward
