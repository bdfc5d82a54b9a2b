"""One scale for a run's images of more than 8 bits."""

from typing import Any

from samestep.readers.images.depth import Levels, white_for_run
from samestep.utils.logger import Logger


def choose_white(args: Any, saved: Levels, peaks: Levels, logger: Logger) -> Levels:
    """`saved` is the starting model's scale, and `peaks` are the training data's brightest pixels."""
    if args.test_only and args.white_level == "auto":
        return saved
    white = white_for_run(args.white_level, saved, peaks)
    if any(white) and any(peaks):
        logger.log_messages(f"White is {white}. That is saved with the model; --white_level sets another.")
    return white
