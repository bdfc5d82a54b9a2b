"""A threshold on the score, from untouched photos, by split conformal prediction.

If a new untouched photo is exchangeable with the n of the calibration, its score is equally likely to take each of
n + 1 ranks. Marking the highest floor(rate x (n + 1)) ranks keeps the chance of a false alarm within the rate.
"""

import json
from dataclasses import asdict, dataclass
from fractions import Fraction
from math import ceil, floor
from pathlib import Path

from samestep.utils.errors import UserError
from samestep.utils.files import write_if_changed

FILE = "calibration.json"
# Scores depend on a photo's size, because the grid of patches does.
_SIZE_FACTOR = 1.5


@dataclass(frozen=True)
class Settings:
    """All that a photo's score depends on. But for the weights' hash, each is an option of `samestep splice`."""

    weights_sha256: str
    localiser: str
    patch_size: int
    strides: int
    mixed_precision: str

    def flags_unlike(self, other: "Settings") -> str:
        theirs = asdict(other)
        return " ".join(f"--{name} {value}" for name, value in asdict(self).items() if value != theirs[name])


@dataclass(frozen=True)
class Calibration:
    settings: Settings
    false_alarm_rate: float
    scores: tuple[float, ...]  # all are kept, so that any other rate has its threshold too
    longer_sides: tuple[int, int]  # the least and the greatest
    source: str

    def __post_init__(self) -> None:
        check_enough(len(self.scores), self.false_alarm_rate)

    @property
    def threshold(self) -> float:
        """A photo is marked if its score is above this."""
        ranks = floor(_exact(self.false_alarm_rate) * (len(self.scores) + 1))
        return sorted(self.scores)[-ranks]

    def p_value(self, score: float) -> float:
        """The lowest false alarm rate at which this score would be marked."""
        return (1 + sum(each >= score for each in self.scores)) / (len(self.scores) + 1)

    def covers(self, longer_side: int) -> bool:
        return self.longer_sides[0] / _SIZE_FACTOR <= longer_side <= self.longer_sides[1] * _SIZE_FACTOR

    def describe(self) -> str:
        return (
            f"on {len(self.scores):,} untouched photos ({self.source}): a score above {self.threshold:.4f} is marked, "
            f"for a false alarm rate of at most {self.false_alarm_rate:g} on photos like those"
        )


def photos_needed(rate: float) -> int:
    return ceil(1 / _exact(rate)) - 1


def check_enough(count: int, rate: float) -> None:
    if count < photos_needed(rate):
        other = f", or raise the rate to {ceil(1000 / (count + 1)) / 1000:g}" if count else ""
        raise UserError(
            f"--false_alarm_rate {rate:g} needs at least {photos_needed(rate):,} different untouched photos to "
            f"calibrate on, and there are {count:,}. Calibrate on more{other}."
        )


def calibration_file(model: Path) -> Path:
    """In a saved model's folder, or beside a checkpoint file."""
    return model / FILE if model.is_dir() else model.with_name(f"{model.name}.{FILE}")


def read_calibrations(path: Path) -> list[Calibration]:
    if not path.exists():
        return []
    try:
        return [
            Calibration(
                Settings(**each["settings"]),
                float(each["false_alarm_rate"]),
                tuple(map(float, each["scores"])),
                (int(each["longer_sides"][0]), int(each["longer_sides"][1])),
                each["source"],
            )
            for each in json.loads(path.read_bytes())["calibrations"]
        ]
    except (OSError, ValueError, TypeError, LookupError, ArithmeticError, UserError):
        raise UserError(f"{path} is damaged or unreadable. Delete it, and calibrate again with --calibrate.") from None


def save_calibration(path: Path, calibration: Calibration) -> None:
    """It replaces the one with the same settings. Those with other settings stay."""
    others = [each for each in read_calibrations(path) if each.settings != calibration.settings]
    entries = [asdict(each) for each in (*others, calibration)]
    try:
        write_if_changed(path, json.dumps({"calibrations": entries}, indent=1) + "\n")
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}. Calibrate a copy of the model.") from None


def _exact(rate: float) -> Fraction:
    """As it was typed. In floating point, 0.29 x 100 is below 29."""
    return Fraction(str(rate))
