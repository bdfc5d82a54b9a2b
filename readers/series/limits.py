"""Past these, a file is refused at once. Below them, time and memory grow in proportion to its size."""

from samestep.utils.errors import UserError

MOST_RECORDINGS = 1_000_000  # in one file; each costs about a kilobyte, however short it is
MOST_CHANNELS = 4096


def check_size(file: object, count: int, most: int, what: str, fix: str) -> None:
    if count > most:
        raise UserError(f"{file} has {count:,} {what}, and the limit is {most:,}. {fix}.")
