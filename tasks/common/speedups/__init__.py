"""What changes the speed and, beyond rounding, never the result. `--no_speedups` turns all of it off."""

from typing import Any

from samestep.tasks.common.speedups.onednn_linear import speed_up_linear_layers


def use_speedups(model: Any, enabled: bool) -> None:
    """Once the model has its adapters. It is built and loaded with the fast losses and linear layers on."""
    model.speedups = enabled
    speed_up_linear_layers(model, enabled)
