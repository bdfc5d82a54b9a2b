"""A threshold on the score, from untouched photos, by split conformal prediction.

If a new untouched photo is exchangeable with the n of the calibration, its score is equally likely to take each of
n + 1 ranks. Marking the highest floor(rate x (n + 1)) ranks keeps the chance of a false alarm within the rate.
"""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from math import ceil, floor, inf
from pathlib import Path

from tqdm import tqdm

from samestep.readers.exif.splice_sets import Case
from samestep.readers.images.files import ImageRef
from samestep.tasks.exif.localization.finder import Finder, Settings, load_finder, sha256
from samestep.tasks.exif.localization.likeness import Appearance, Likeness
from samestep.tasks.exif.options import CalibrationOptions, FinderOptions
from samestep.utils.errors import BadExample, UserError
from samestep.utils.files import write_if_changed
from samestep.utils.logger import Logger
from samestep.utils.saved import saved_model
from samestep.utils.text.terminal import say

_FILE = "calibration.json"
_HELD_OUT = "held out from training"
# With ten times the photos that a rate needs, more change the threshold little, and each costs a thousand patches.
_AMPLE = 10


@dataclass(frozen=True)
class Calibration:
    settings: Settings
    false_alarm_rate: float
    scores: tuple[float, ...]  # all are kept, so that any other rate has its threshold too
    likeness: Likeness
    source: str

    def __post_init__(self) -> None:
        _check_enough(len(self.scores), self.false_alarm_rate)

    @property
    def threshold(self) -> float:
        """A photo is marked if its score is above this."""
        ranks = floor(_exact(self.false_alarm_rate) * (len(self.scores) + 1))
        return sorted(self.scores)[-ranks]

    def p_value(self, score: float) -> float:
        """The lowest false alarm rate at which this score would be marked."""
        return (1 + sum(each >= score for each in self.scores)) / (len(self.scores) + 1)

    def describe(self) -> str:
        return (
            f"on {len(self.scores):,} untouched photos ({self.source}): a score above {self.threshold:.4f} is marked, "
            f"for a false alarm rate of at most {self.false_alarm_rate:g} on photos like those"
        )


def calibrate_run(args: CalibrationOptions, photos: Sequence[ImageRef], logger: Logger) -> None:
    """Calibrate best/ and model/. One that has a calibration keeps it."""
    if not logger.accelerator.is_main_process:
        return
    rate = args.false_alarm_rate
    paths = photos[: max(args.calibration_photos, _AMPLE * _photos_needed(rate))]
    measured: dict[Settings, Calibration] = {}  # the two are often one model
    try:
        _check_enough(len(paths), rate)
        for folder in filter(saved_model, (logger.folder / "best", logger.folder / "model")):
            finder = load_finder(folder, FinderOptions(device=str(logger.accelerator.device)))
            made = find_calibration(finder) or measured.get(finder.settings)
            made = made or _measure(finder, paths, rate, _HELD_OUT)[0]
            if made.source == _HELD_OUT:
                made = measured[finder.settings] = replace(made, false_alarm_rate=rate)
                _save(finder, made)
            logger.log_messages(f"{folder.name}/: Calibrated {made.describe()}.")
    except UserError as error:
        logger.log_messages(f"Not calibrated: {error} `samestep splice RUN --calibrate FOLDER` does it later.")


def calibrate_on(finder: Finder, cases: Sequence[Case], source: str, rate: float) -> Calibration:
    """For `samestep splice --calibrate SOURCE`, whose photos are the `cases`."""
    if not os.access(_file_of(finder).parent, os.W_OK):
        raise UserError(f"{_file_of(finder)} cannot be written. Calibrate a copy of the model.")
    earlier = find_calibration(finder)
    untouched = [case.photo for case in cases if not case.spliced]
    if spliced := len(cases) - len(untouched):
        warn(f"{spliced:,} photos in {source} are listed as spliced, and are left out of the calibration.")
    made, unusable = _measure(finder, untouched, rate, f"in {Path(source).expanduser().resolve().name}")
    _save(finder, made)
    for bad in unusable:
        warn(bad)
    replaced = f", in place of the one on {len(earlier.scores):,} photos ({earlier.source})" if earlier else ""
    say(f"Calibrated {made.describe()}.\nSaved in {_file_of(finder)}{replaced}.")
    return made


def saved_calibration(finder: Finder, name: str, rate: float | None) -> Calibration | None:
    """That of the model `name`, for another `rate` if one is given. Says which it is, or why there is none."""
    if found := find_calibration(finder):
        found = replace(found, false_alarm_rate=rate or found.false_alarm_rate)
        say(f"Calibrated {found.describe()}.", file=sys.stderr)
        return found
    saved = [each.settings for each in _read(finder)]
    others = [
        each.flags_unlike(finder.settings) for each in saved if each.weights_sha256 == finder.settings.weights_sha256
    ]
    cause = f"{name} is calibrated only for {' or '.join(others)}" if others else f"{name} is not calibrated"
    advice = "Add --calibrate FOLDER, with untouched photos."
    if rate:
        raise UserError(f"{cause}, so --false_alarm_rate cannot be kept. {advice}")
    say(f"{cause}, so it gives heat maps and no verdict. {advice}", file=sys.stderr)
    return None


def in_calibrated_precision(finder: Finder) -> Finder:
    """A threshold holds only for the precision that it was found in, so that comes before the device's default."""
    for precision in (finder.settings.mixed_precision, "no", "bf16"):
        other = replace(finder, settings=replace(finder.settings, mixed_precision=precision))
        if find_calibration(other):
            return other
    return finder


def find_calibration(finder: Finder) -> Calibration | None:
    return next((each for each in _read(finder) if each.settings == finder.settings), None)


def warn(message: object) -> None:
    say(f"warning: {message}", file=sys.stderr)


def _measure(
    finder: Finder, photos: Sequence[Path | ImageRef], rate: float, source: str
) -> tuple[Calibration, list[BadExample]]:
    """Score untouched photos. Also returns those that could not be used."""
    _check_enough(len(photos), rate)
    scores, appearances, unusable = {}, [], []
    for photo in tqdm(photos, desc="Calibrating", unit=" photos", delay=2, leave=False, disable=None):
        try:
            pixels = finder.read(photo)
        except BadExample as bad:
            unusable.append(bad)
            continue
        # A copy is no further evidence, and would make the threshold look better founded than it is.
        if (digest := sha256([pixels])) not in scores:
            scores[digest] = finder.examine(pixels).score
            appearances.append(Appearance.of(photo, pixels))
    _check_enough(len(scores), rate, " Copies count once." + (f" Left out: {unusable[0]}" if unusable else ""))
    made = Calibration(finder.settings, rate, tuple(sorted(scores.values())), Likeness.of(appearances), source)
    return made, unusable


def _photos_needed(rate: float) -> int:
    return ceil(1 / _exact(rate)) - 1


def _check_enough(count: int, rate: float, why_so_few: str = "") -> None:
    if count < _photos_needed(rate):
        other = f", or raise the rate to {ceil(1000 / (count + 1)) / 1000:g}" if count else ""
        raise UserError(
            f"--false_alarm_rate {rate:g} needs at least {_photos_needed(rate):,} different untouched photos to "
            f"calibrate on, and there are {count:,}. Calibrate on more{other}.{why_so_few}"
        )


def _file_of(finder: Finder) -> Path:
    """In a saved model's folder, or beside a checkpoint file."""
    model = finder.model
    return model / _FILE if model.is_dir() else model.with_name(f"{model.name}.{_FILE}")


def _read(finder: Finder) -> list[Calibration]:
    path = _file_of(finder)
    if not path.exists():
        return []
    try:
        return [
            Calibration(
                Settings(**each["settings"]),
                float(each["false_alarm_rate"]),
                tuple(map(float, each["scores"])),
                Likeness(
                    (int(each["longer_sides"][0]), int(each["longer_sides"][1])),
                    float(each.get("coarsest", Likeness.coarsest)),
                    tuple(each.get("usual_signs", Likeness.usual_signs)),
                ),
                each["source"],
            )
            for each in json.loads(path.read_bytes())["calibrations"]
        ]
    except (OSError, ValueError, TypeError, LookupError, ArithmeticError, UserError):
        raise UserError(f"{path} is damaged or unreadable. Delete it, and calibrate again with --calibrate.") from None


def _save(finder: Finder, calibration: Calibration) -> None:
    """It replaces the one with the same settings. Those with other settings stay."""
    path = _file_of(finder)
    others = [each for each in _read(finder) if each.settings != calibration.settings]
    entries = [asdict(each) for each in (*others, calibration)]
    for entry in entries:
        entry |= {name: value for name, value in entry.pop("likeness").items() if value != inf}
    try:
        write_if_changed(path, json.dumps({"calibrations": entries}, indent=1) + "\n")
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}. Calibrate a copy of the model.") from None


def _exact(rate: float) -> Fraction:
    """As it was typed. In floating point, 0.29 x 100 is below 29."""
    return Fraction(str(rate))
