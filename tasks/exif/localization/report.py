"""What `samestep splice` writes and prints: each photo's heat map, mask and score, and the scores of the set."""

import hashlib
import json
from dataclasses import asdict, astuple, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from samestep.readers.exif.splice_sets import Case, read_mask
from samestep.tasks.exif.localization.calibration import Calibration, warn
from samestep.tasks.exif.localization.finder import Finder
from samestep.tasks.exif.localization.likeness import Appearance
from samestep.tasks.exif.localization.overlay import overlay
from samestep.tasks.exif.metrics import PhotoScores, score_photo, summarise
from samestep.utils.errors import BadExample, UserError
from samestep.utils.outputs import check_replaceable, replacing_output, write_output
from samestep.utils.outputs.commands import distinct_stems
from samestep.utils.text.csv_output import csv_text
from samestep.utils.text.terminal import say

_COLUMNS = ("photo", "stem", *(each.name for each in fields(PhotoScores)), "cannot_judge")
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


def examine_all(
    cases: list[Case],
    finder: Finder,
    calibration: Calibration | None,
    out: Path,
    inputs: list[str],
    version: str,
    always_judge: bool = False,
) -> None:
    """No output may replace one of the `inputs`. samestep's `version` is recorded with each score."""
    stems = _stems(cases)
    names = [*(stem + suffix for stem in stems for suffix in _SUFFIXES), *_SUMMARIES]
    files = [path for case in cases for path in (case.photo, case.mask) if path]
    check_replaceable("--out", "splice", [out / name for name in names], [*inputs, *files])

    scored, rows, skipped, unlike = [], [], [], 0
    try:
        for case, stem in zip(cases, stems, strict=True):
            try:
                scores, why_not = _examine(case, finder, calibration, out / stem, version, always_judge)
            except BadExample as bad:
                if len(cases) == 1:
                    raise
                warn(bad)
                skipped.append((bad.file, bad.row, bad.reason))
                continue
            verdict = {
                None: why_not and f"  cannot judge: {why_not}",
                True: "  region marked",
                False: "  nothing found",
            }[scores.found]
            say(f"{scores.score:.4f}  {case.photo}{verdict}", flush=True)
            scored.append(scores)
            rows.append((str(case.photo), stem, *astuple(scores), why_not))
            unlike += bool(why_not)
        metrics = summarise(scored)
        results = {"photos": len(scored), "skipped": len(skipped), **metrics}
        if calibration:
            results |= {"found": sum(bool(each.found) for each in scored), "threshold": calibration.threshold}
            results["cannot_judge"] = unlike
        write_output("--out", "splice", out / "scores.csv", csv_text(_COLUMNS, rows))
        write_output("--out", "splice", out / "skipped.csv", csv_text(("file", "row", "reason"), skipped))
        write_output("--out", "splice", out / "results.json", json.dumps(results, indent=2) + "\n")
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(f"{out} cannot be written: {error.strerror}. Check --out.") from None
    if not scored:
        raise UserError(f"None of the {len(cases):,} photos can be used; {out / 'skipped.csv'} says why.")
    if unlike:
        say(
            f"{unlike:,} of the photos cannot be judged, and have only a heat map. For a verdict, use the camera's own "
            "file, or --calibrate on untouched photos that were treated like these."
        )
    for name, label in _LABELS.items():
        if name in metrics:
            say(f"{label}: {metrics[name]:.4f}")
    left_out = f" ({len(skipped):,} more left out; see skipped.csv)" if skipped else ""
    say(f"Results for {len(scored):,} of the photos are in {out}{left_out}. A heat map is a lead, not proof.")


def _examine(
    case: Case, finder: Finder, calibration: Calibration | None, stem: Path, version: str, always_judge: bool
) -> tuple[PhotoScores, str]:
    """Write a photo's files. Returns its scores and why the calibration cannot judge it, if so."""
    pixels = finder.read(case.photo)
    height, width = pixels.shape[:2]
    truth = read_mask(case, height, width) if case.mask else None
    if case.spliced and truth is None:
        warn(f"{case.photo} has no mask, so it counts for detection only.")
    finding = finder.examine(pixels)
    score, heat_map = finding.score, finding.heat_map()
    why_not = (
        calibration.likeness.why_unlike(Appearance.of(case.photo, pixels)) if calibration and not always_judge else ""
    )
    found = score > calibration.threshold if calibration and not why_not else None
    is_judged = found is not None or always_judge
    mask = finding.mask() if is_judged and found is not False else np.zeros((height, width), bool)
    # Only the weighted localiser's score is a heat, with a place on the colour bar.
    on_bar = calibration.threshold if calibration and is_judged and finder.settings.localiser == "weighted" else None
    with replacing_output("--out", "splice", Path(f"{stem}.npy")) as path:
        np.save(path, heat_map)
    with replacing_output("--out", "splice", Path(f"{stem}.mask.png")) as path:
        Image.fromarray(mask).convert("L").save(path)
    with replacing_output("--out", "splice", Path(f"{stem}.overlay.jpg")) as path:
        overlay(pixels, heat_map, mask, on_bar).save(path, quality=90)
    record = {
        "photo": str(case.photo),
        "score": score,
        "found": found,
        "cannot_judge": why_not or None,
        "samestep": version,
    }
    record |= _provenance(case.photo, score, finder, calibration)
    write_output("--out", "splice", Path(f"{stem}.score.json"), json.dumps(record) + "\n")
    del pixels
    scores = PhotoScores(score, case.spliced)
    if truth is not None:
        scores = score_photo(score, heat_map, truth, mask if is_judged else None)
    return replace(scores, found=found), why_not


def _provenance(photo: Path, score: float, finder: Finder, calibration: Calibration | None) -> dict[str, Any]:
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
    return {"sha256": digest, "model": str(finder.model), "settings": asdict(finder.settings), "calibration": against}


def _stems(cases: list[Case]) -> list[str]:
    """The first photo with a stem keeps it. Later ones take their folder's name too, and then a number."""

    def with_folder(photo: Path, attempt: int) -> str:
        return f"{photo.absolute().parent.name}_{photo.stem}{f'_{attempt}' if attempt > 1 else ''}"

    return distinct_stems([case.photo for case in cases], with_folder)
