"""What an evaluation finds beside its metrics. It is kept back until it is known to describe a final model."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from samestep.engine.data.fingerprints import describe_data, describe_examples
from samestep.engine.data.order import LoaderSpec
from samestep.utils.logger import Logger
from samestep.utils.uncertainty import Uncertainty, jackknife_file


@dataclass
class Findings:
    """Of one data set, whose scores are called PREFIXnameSUFFIX."""

    source: LoaderSpec
    prefix: str
    suffix: str = ""
    # Whether a model with these metrics may be final, for intervals that need the model once more.
    may_be_final: Callable[[Mapping[str, float]], bool] = lambda metrics: True
    uncertainty: Uncertainty = field(default_factory=Uncertainty)
    reports: list[Callable[[], None]] = field(default_factory=list)  # each writes an image or a table

    def numbers(self) -> dict[str, float]:
        if not self.uncertainty.examples:
            self.uncertainty.examples = f"{describe_data(self.source)} {describe_examples(self.source, 0)}"
        return self.uncertainty.numbers(self.prefix, self.suffix)


def intervals_of(findings: Sequence[Findings]) -> dict[str, float]:
    """With the chance levels, as results.json has them."""
    return {key: value for each in findings for key, value in each.numbers().items()}


def write_findings(findings: Sequence[Findings], logger: Logger, split: str | None) -> None:
    """The images and tables and, for a `split`, what `samestep compare` needs for paired intervals."""
    for each in findings:
        for write in each.reports:
            write()
    if split and intervals_of(findings):
        estimates = {
            f"{each.prefix}{name}{each.suffix}": estimate._asdict()
            for each in findings
            for name, estimate in each.uncertainty.estimates().items()
        }
        logger.log_file(jackknife_file(split), json.dumps(estimates) + "\n")
