"""What using a trained model takes in every task: a device, and inputs as training would have read them."""

import torch

from samestep.utils.errors import UserError


def pick_device(name: str | None) -> torch.device:
    """What --device means. Without it, the accelerator if there is one."""
    try:
        probe = torch.zeros(1, device=name or torch.accelerator.current_accelerator(check_available=True))
        probe.cpu()  # the meta device holds no values
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise UserError(f"--device {name} cannot be used ({cause}). Try --device cpu.") from None
    return probe.device
