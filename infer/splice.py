"""Find regions of photos that may have come from another photo. A heat map is a lead, not proof."""

import glob
import hashlib
import json
import os
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tyro.conf import Positional

from samestep import __version__
from samestep.readers.exif.options import FALSE_ALARM_RATE, MIN_PATCH_SIZE
from samestep.utils.csv_output import csv_text
from samestep.utils.errors import BadExample, UserError
from samestep.utils.files import replacing_file, write_if_changed
from samestep.utils.options import OptionGroup, option
from samestep.utils.outputs import check_outputs, claim_folder
from samestep.utils.script import run_script

if TYPE_CHECKING:
    from samestep.readers.exif.splice_sets import Case
    from samestep.tasks.exif.localization.calibration import Calibration
    from samestep.tasks.exif.localization.finder import Finder
    from samestep.tasks.exif.localization.metrics import PhotoScores

MAX_STRIDES = 60
_HEADER = ("photo", "stem", "score", "spliced", "average_precision", "ciou")
_ADDED_COLUMNS = ("pixel_auroc", "f1", "mcc", "found")
_LABELS = {
    "p_map": "p-mAP",
    "ciou": "cIoU",
    "detection_ap": "detection AP",
    "detection_auroc": "detection AUROC",
    "pixel_auroc": "pixel AUROC",
    "f1": "F1",
    "mcc": "MCC",
    "spliced_marked": "spliced photos marked",
    "authentic_marked": "authentic photos marked",
}
_SUMMARIES = ("scores.csv", "skipped.csv", "results.json")
_SUFFIXES = (".npy", ".mask.png", ".overlay.jpg", ".score.json")


@dataclass
class Options(OptionGroup):
    """Find regions of photos that may have come from another photo. A heat map is a lead, not proof."""

    model: Positional[str]
    """A run folder of the exif task, or a checkpoint file in the EXIF as Language authors' layout."""
    photos: Positional[tuple[str, ...]] = ()
    """Photos, folders, or a table with masks. Masks in a metadata.csv or a public set's layout are scored."""
    out: str | None = None
    """The folder for each photo's STEM.npy, STEM.mask.png, STEM.overlay.jpg and STEM.score.json."""
    patch_size: int | None = option(None, least=MIN_PATCH_SIZE, most=2**16, is_size=True)
    """A patch's side in pixels. Default: the size that the model was trained on."""
    strides: int = option(30, least=1, most=MAX_STRIDES)
    """Steps of the patch grid along a photo's longer side. More is finer and slower."""
    batch_size: int = option(64, least=1, is_size=True)
    """Patches per forward pass."""
    device: str | None = None
    """Such as cpu or cuda:1. Default: the accelerator, if there is one."""
    mixed_precision: Literal["no", "bf16"] = "no"
    """bf16 is faster where the hardware has it, and changes the maps slightly."""
    image_column: str | None = None
    """The table's column of photos."""
    mask_column: str | None = None
    """The table's column of masks."""
    calibrate: str | None = None
    """A folder of untouched photos, like those to examine. Their scores are saved with the model, as its threshold."""
    false_alarm_rate: float | None = option(None, least=1e-6, most=0.5)
    """The share of untouched photos that may be marked. Default: the calibration's own, or 0.05 for a new one."""
    localiser: Literal["paper", "weighted"] | None = None
    """weighted discounts patches that can tell little. Default: that for a model trained with --agreement."""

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
    cases = find_cases(args.photos, args.image_column, args.mask_column, ignore=out)
    examples = find_cases([args.calibrate], args.image_column, ignore=out) if args.calibrate else []

    from samestep.tasks.exif.localization.finder import load_finder

    finder = load_finder(
        args.model, args.device, args.localiser, args.patch_size, args.strides, args.mixed_precision, args.batch_size
    )
    calibration = _calibrate(finder, examples, args) if examples else _saved_calibration(finder, args)
    if out:
        _examine_all(cases, finder, calibration, out, inputs)


def _calibrate(finder: "Finder", cases: list["Case"], args: Options) -> "Calibration":
    if not os.access(finder.calibration_file.parent, os.W_OK):
        raise UserError(f"{finder.calibration_file} cannot be written. Calibrate a copy of the model.")
    earlier, untouched = finder.calibration(), [case.photo for case in cases if not case.spliced]
    if spliced := len(cases) - len(untouched):
        _warn(f"{spliced:,} photos in {args.calibrate} are listed as spliced, and are left out of the calibration.")
    source = Path(str(args.calibrate)).expanduser().resolve().name
    calibration, unusable = finder.calibrate(untouched, args.false_alarm_rate or FALSE_ALARM_RATE, f"in {source}")
    for bad in unusable:
        _warn(str(bad))
    replaced = f", in place of the one on {len(earlier.scores):,} photos ({earlier.source})" if earlier else ""
    print(f"Calibrated {calibration.describe()}.\nSaved in {finder.calibration_file}{replaced}.")
    return calibration


def _saved_calibration(finder: "Finder", args: Options) -> "Calibration | None":
    if calibration := finder.calibration():
        calibration = replace(calibration, false_alarm_rate=args.false_alarm_rate or calibration.false_alarm_rate)
        print(f"Calibrated {calibration.describe()}.", file=sys.stderr)
        return calibration
    others = " or ".join(each.settings.flags_unlike(finder.settings) for each in finder.calibrations())
    cause = f"{args.model} is calibrated only for {others}" if others else f"{args.model} is not calibrated"
    advice = "Add --calibrate FOLDER, with untouched photos."
    if args.false_alarm_rate:
        raise UserError(f"{cause}, so --false_alarm_rate cannot be kept. {advice}")
    print(f"{cause}, so a region is marked in nearly every photo. {advice}", file=sys.stderr)
    return None


def _examine_all(
    cases: list["Case"], finder: "Finder", calibration: "Calibration | None", out: Path, inputs: list[str]
) -> None:
    from samestep.tasks.exif.localization.metrics import summarise

    stems = _stems(cases)
    _guard(out, stems, [*inputs, *(path for case in cases for path in (case.photo, case.mask) if path)])
    scored, rows, skipped, uncovered = [], [], [], 0
    try:
        for case, stem in zip(cases, stems, strict=True):
            try:
                scores, longer_side = _examine(case, finder, calibration, out / stem)
            except BadExample as bad:
                if len(cases) == 1:
                    raise
                _warn(str(bad))
                skipped.append((bad.file, bad.row, bad.reason))
                continue
            verdict = {None: "", True: "  region marked", False: "  nothing found"}[scores.found]
            print(f"{scores.score:.4f}  {case.photo}{verdict}", flush=True)
            scored.append(scores)
            rows.append({"photo": str(case.photo), "stem": stem, **asdict(scores)})
            uncovered += bool(calibration and not calibration.covers(longer_side))
        results = {"photos": len(scored), "skipped": len(skipped), **(metrics := summarise(scored))}
        if calibration:
            results |= {"found": sum(bool(each.found) for each in scored), "threshold": calibration.threshold}
        columns = (*_HEADER, *_ADDED_COLUMNS)
        write_if_changed(out / "scores.csv", csv_text(columns, [[row[name] for name in columns] for row in rows]))
        write_if_changed(out / "skipped.csv", csv_text(("file", "row", "reason"), skipped))
        write_if_changed(out / "results.json", json.dumps(results, indent=2) + "\n")
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(f"{out} cannot be written: {error.strerror}. Check --out.") from None
    if not scored:
        raise UserError(f"None of the {len(cases):,} photos can be used; {out / 'skipped.csv'} says why.")
    if calibration and uncovered:
        _warn(
            f"{uncovered:,} of the photos are much larger or smaller than the calibration's, whose longer sides are "
            f"{calibration.longer_sides[0]:,} to {calibration.longer_sides[1]:,} pixels. The false alarm rate may "
            "not hold for them: --calibrate on photos of their size."
        )
    for name, label in _LABELS.items():
        if name in metrics:
            print(f"{label}: {metrics[name]:.4f}")
    left_out = f" ({len(skipped):,} more left out; see skipped.csv)" if skipped else ""
    print(f"Results for {len(scored):,} of the photos are in {out}{left_out}. A heat map is a lead, not proof.")


def _warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _guard(out: Path, stems: list[str], inputs: list[str | Path]) -> None:
    names = [*(stem + suffix for stem in stems for suffix in _SUFFIXES), *_SUMMARIES]
    check_outputs("--out", [out / name for name in names], inputs)
    claim_folder("--out", out, "splice", list(map(glob.escape, names)))


def _examine(
    case: "Case", finder: "Finder", calibration: "Calibration | None", stem: Path
) -> tuple["PhotoScores", int]:
    """Write a photo's files. Returns its scores and its longer side."""
    import numpy as np
    from PIL import Image

    from samestep.readers.exif.splice_sets import read_mask
    from samestep.tasks.exif.localization.metrics import PhotoScores, score_photo
    from samestep.tasks.exif.localization.overlay import overlay

    pixels = finder.read(case.photo)
    height, width = pixels.shape[:2]
    truth = read_mask(case, height, width) if case.mask else None
    if case.spliced and truth is None:
        _warn(f"{case.photo} has no mask, so it counts for detection only.")
    finding = finder.examine(pixels)
    score, heat_map = finding.score, finding.heat_map()
    found = score > calibration.threshold if calibration else None
    mask = np.zeros((height, width), bool) if found is False else finding.mask()
    # Only the weighted localiser's score is a heat, with a place on the colour bar.
    on_bar = calibration.threshold if calibration and finder.settings.localiser == "weighted" else None
    with replacing_file(Path(f"{stem}.npy")) as path:
        np.save(path, heat_map)
    with replacing_file(Path(f"{stem}.mask.png")) as path:
        Image.fromarray(mask).convert("L").save(path)
    with replacing_file(Path(f"{stem}.overlay.jpg")) as path:
        overlay(pixels, heat_map, mask, on_bar).save(path, quality=90)
    record = {"photo": str(case.photo), "score": score, "found": found}
    record |= _provenance(case.photo, score, finder, calibration)
    write_if_changed(Path(f"{stem}.score.json"), json.dumps(record) + "\n")
    del pixels
    scores = PhotoScores(score, case.spliced) if truth is None else score_photo(score, heat_map, truth, mask)
    return replace(scores, found=found), max(height, width)


def _provenance(photo: Path, score: float, finder: "Finder", calibration: "Calibration | None") -> dict[str, Any]:
    """What it takes to repeat a finding."""
    with photo.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    against = calibration and {
        "p_value": calibration.p_value(score),
        "threshold": calibration.threshold,
        "false_alarm_rate": calibration.false_alarm_rate,
        "photos": len(calibration.scores),
        "source": calibration.source,
    }
    model = {"model": str(finder.model), "settings": asdict(finder.settings), "samestep": __version__}
    return {"sha256": digest, **model, "calibration": against}


def _stems(cases: list["Case"]) -> list[str]:
    """The first photo with a stem keeps it. Later ones take their folder's name too, and then a number."""
    own = {case.photo.stem.casefold() for case in cases}
    given: dict[str, str] = {}
    for case in cases:
        stem, attempt = case.photo.stem, 0
        while stem.casefold() in given or (attempt and stem.casefold() in own):
            attempt += 1
            stem = f"{case.photo.absolute().parent.name}_{case.photo.stem}{f'_{attempt}' if attempt > 1 else ''}"
        given[stem.casefold()] = stem
    return list(given.values())


if __name__ == "__main__":
    run_script(main, Options)
