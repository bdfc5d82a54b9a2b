"""What changes the speed and, beyond rounding, never the result. `--no_speedups` turns all of it off."""

from typing import Any

from samestep.tasks.common.speedups.winograd import speed_up_convolutions


def use_speedups(model: Any, enabled: bool) -> None:
    """A model is built and loaded with them on."""
    if model.speedups != enabled:
        model.speedups = enabled
        speed_up_convolutions(model, enabled)
