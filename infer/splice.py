"""Find regions of photos that may have come from another photo. A heat map is a lead, not proof."""

from dataclasses import dataclass, replace
from pathlib import Path

from tyro.conf import Positional

from samestep import __version__
from samestep.readers.exif.options import SpliceSetOptions
from samestep.tasks.exif.options import FALSE_ALARM_RATE, FinderOptions
from samestep.utils.errors import UserError
from samestep.utils.options import option
from samestep.utils.script import run_script


@dataclass
class Options(FinderOptions, SpliceSetOptions):
    """Find regions of photos that may have come from another photo. A heat map is a lead, not proof."""

    model: Positional[str]
    """A run folder of the exif task, or a checkpoint file in the EXIF as Language authors' layout."""
    photos: Positional[tuple[str, ...]] = ()
    """Photos, folders, or a table with masks. Masks in a metadata.csv or a public set's layout are scored."""
    out: str | None = None
    """The folder for each photo's STEM.npy, STEM.mask.png, STEM.overlay.jpg and STEM.score.json."""
    calibrate: str | None = None
    """A folder of untouched photos, like those to examine. Their scores are saved with the model, as its threshold."""
    false_alarm_rate: float | None = option(None, least=1e-6, most=0.5)
    """The share of untouched photos that may be marked. Default: the calibration's own, or 0.05 for a new one."""
    always_judge: bool = False
    """Mark a region even without a calibration, or in a photo unlike the calibration's. No false alarm rate holds."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.out is not None and not self.photos:
            raise UserError("--out is for photos to examine. Name them after the model, or leave it out.")


def main(args: Options) -> None:
    from samestep.readers.exif.splice_sets import find_cases

    if not args.photos and not args.calibrate:
        raise UserError("Name the photos after the model: samestep splice MODEL PHOTO... --out DIR")
    if args.photos and args.out is None:
        raise UserError("Name a folder for the results with --out.")
    out = Path(args.out).expanduser() if args.out is not None else None
    inputs = [*args.photos, *([args.calibrate] if args.calibrate else [])]
    if out and any(out.resolve() == Path(path).expanduser().resolve() for path in inputs):
        raise UserError(f"--out {out} is also an input, so the results would be taken for photos. Name another folder.")
    cases = find_cases(args.photos, args, ignore=out)
    untouched = find_cases([args.calibrate], replace(args, mask_column=None), ignore=out) if args.calibrate else []

    from samestep.tasks.exif.localization.calibration import calibrate_on, in_calibrated_precision, saved_calibration
    from samestep.tasks.exif.localization.finder import load_finder
    from samestep.tasks.exif.localization.report import examine_all

    finder = load_finder(args.model, args)
    if not (args.calibrate or args.mixed_precision):
        finder = in_calibrated_precision(finder)
    calibration = (
        calibrate_on(finder, untouched, args.calibrate, args.false_alarm_rate or FALSE_ALARM_RATE)
        if args.calibrate
        else saved_calibration(finder, args.model, args.false_alarm_rate)
    )
    if out:
        examine_all(cases, finder, calibration, out, inputs, __version__, args.always_judge)


if __name__ == "__main__":
    run_script(main, Options)
