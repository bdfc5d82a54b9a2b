"""The --max_bad_fraction rule, for the checks before training and for the examples that fail during it."""

from pathlib import Path

from samestep.utils.errors import BadExample, UserError


def check_bad_fraction(
    bad: int,
    total: int,
    max_bad_fraction: float,
    what: str = "examples",
    listing: Path | None = None,
    first: BadExample | None = None,
) -> str:
    """Raise if `bad` of `total` are too many, and else return the text of a warning. `listing` is skipped.csv."""
    count = f"{bad:,} of {total:,} {what} cannot be used" + (f"; {listing} lists them." if listing else ".")
    example = f" The first is {first}" if first else ""
    if bad > max_bad_fraction * total:
        raise UserError(f"{count} That is above --max_bad_fraction {max_bad_fraction}: fix them, or raise it.{example}")
    return count + example
