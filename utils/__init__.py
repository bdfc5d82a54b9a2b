"""Options, logging and errors. Importing this package does not import torch."""

from samestep.utils.errors import UserError
from samestep.utils.logger import Logger

__all__ = ["Logger", "UserError"]
