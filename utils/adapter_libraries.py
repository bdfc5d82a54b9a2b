"""peft and bitsandbytes, imported without the kernel that bitsandbytes would download from the Hub and run."""

import logging
import sys
from importlib.util import find_spec
from typing import Any

from samestep.utils.errors import require


def import_peft(purpose: str) -> Any:
    """It imports bitsandbytes wherever that is installed."""
    if find_spec("bitsandbytes"):
        import_bitsandbytes(purpose)
    return require("peft", "peft", purpose)


def import_bitsandbytes(purpose: str) -> Any:
    """On a CPU with bf16 it asks the `kernels` package for that kernel, and does without where that is missing."""
    if "bitsandbytes" in sys.modules:
        return require("bitsandbytes", "bitsandbytes", purpose)
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    modules: dict[str, Any] = sys.modules
    kernels, modules["kernels"] = modules.get("kernels"), None
    try:
        return require("bitsandbytes", "bitsandbytes", purpose)
    finally:
        del modules["kernels"]
        modules.update({"kernels": kernels} if kernels else {})
