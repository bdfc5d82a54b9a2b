"""What changes the speed and, beyond rounding, never the result. `--no_speedups` turns all of it off."""

from typing import Any

from samestep.tasks.common.speedups.lora_update import speed_up_lora
from samestep.tasks.common.speedups.winograd import speed_up_convolutions


def use_speedups(model: Any, enabled: bool) -> None:
    """Once the model has its adapters. It is built and loaded with the fast losses and convolutions on."""
    speed_up_lora(model, enabled)
    if model.speedups != enabled:
        model.speedups = enabled
        speed_up_convolutions(model, enabled)
