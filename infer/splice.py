"""Find regions of photos that may have come from another photo. A heat map is a lead, not proof."""

import glob
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from tyro.conf import Positional

from samestep.readers.exif.options import MIN_PATCH_SIZE
from samestep.utils.csv_output import csv_text
from samestep.utils.errors import BadExample, UserError
from samestep.utils.files import read_json, replacing_file, write_if_changed
from samestep.utils.option_values import check_at_least
from samestep.utils.outputs import check_outputs, claim_folder, starts_with
from samestep.utils.script import run_script

if TYPE_CHECKING:
    from samestep.readers.exif.splice_sets import Case
    from samestep.tasks.exif.localise import Embed
    from samestep.tasks.exif.metrics import PhotoScores

MAX_STRIDES = 60
_HEADER = ("photo", "stem", "score", "spliced", "average_precision", "ciou")
_SUMMARIES = ("scores.csv", "skipped.csv", "results.json")
_SUFFIXES = (".npy", ".mask.png", ".overlay.jpg", ".score.json")


@dataclass
class Options:
    """Find regions of photos that may have come from another photo. A heat map is a lead, not proof."""

    model: Positional[str]
    """A run folder of the exif task, or a checkpoint file in the EXIF as Language authors' layout."""
    photos: Positional[tuple[str, ...]]
    """Photos, folders, or a table with masks. Masks in a metadata.csv or a public set's layout are scored."""
    out: str
    """The folder for each photo's STEM.npy, STEM.mask.png, STEM.overlay.jpg and STEM.score.json."""
    patch_size: int | None = None
    """A patch's side in pixels. Default: the size that the model was trained on."""
    strides: int = 30
    """Steps of the patch grid along a photo's longer side. More is finer and slower."""
    batch_size: int = 64
    """Patches per forward pass."""
    device: str | None = None
    """Such as cpu or cuda:1. Default: the accelerator, if there is one."""
    mixed_precision: Literal["no", "bf16"] = "no"
    """bf16 is faster where the hardware has it, and changes the maps slightly."""
    image_column: str | None = None
    """The table's column of photos."""
    mask_column: str | None = None
    """The table's column of masks."""

    def __post_init__(self) -> None:
        if not self.photos:
            raise UserError("Name the photos after the model: samestep splice MODEL PHOTO... --out DIR")
        check_at_least(self, MIN_PATCH_SIZE, "patch_size")
        if not 1 <= self.strides <= MAX_STRIDES:
            raise UserError(f"--strides must be from 1 to {MAX_STRIDES}, not {self.strides}.")
        check_at_least(self, 1, "batch_size")


def main(args: Options) -> None:
    from samestep.readers.exif.splice_sets import find_cases

    out = Path(args.out).expanduser()
    if any(out.resolve() == Path(path).expanduser().resolve() for path in args.photos):
        raise UserError(f"--out {out} is also an input, so the results would be taken for photos. Name another folder.")
    cases = find_cases(args.photos, args.image_column, args.mask_column, ignore=out)

    from samestep.tasks.exif.building import load_embedder
    from samestep.tasks.exif.metrics import summarise

    embed = load_embedder(args.model, args.patch_size, args.device, args.mixed_precision == "bf16")
    stems = _stems(cases)
    _guard(out, stems, [*args.photos, *(path for case in cases for path in (case.photo, case.mask) if path)])
    scored, rows, skipped = [], [], []
    try:
        for case, stem in zip(cases, stems, strict=True):
            try:
                scores = _examine(case, embed, embed.tower.preprocessing.height, args, out / stem)
            except BadExample as bad:
                if len(cases) == 1:
                    raise
                print(f"warning: {bad}", file=sys.stderr)
                skipped.append((bad.file, bad.row, bad.reason))
                continue
            print(f"{scores.score:.4f}  {case.photo}", flush=True)
            scored.append(scores)
            rows.append((case.photo, stem, scores.score, scores.spliced, scores.average_precision, scores.ciou))
        results = {"photos": len(scored), "skipped": len(skipped), **(metrics := summarise(scored))}
        write_if_changed(out / "scores.csv", csv_text(_HEADER, [(str(photo), *rest) for photo, *rest in rows]))
        write_if_changed(out / "skipped.csv", csv_text(("file", "row", "reason"), skipped))
        write_if_changed(out / "results.json", json.dumps(results, indent=2) + "\n")
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(f"{out} cannot be written: {error.strerror}. Check --out.") from None
    if not scored:
        raise UserError(f"None of the {len(cases):,} photos can be used; {out / 'skipped.csv'} says why.")
    for name, label in {"p_map": "p-mAP", "ciou": "cIoU", "detection_ap": "detection AP"}.items():
        if name in metrics:
            print(f"{label}: {metrics[name]:.4f}")
    left_out = f" ({len(skipped):,} more left out; see skipped.csv)" if skipped else ""
    print(f"Results for {len(scored):,} of the photos are in {out}{left_out}. A heat map is a lead, not proof.")


def _guard(out: Path, stems: list[str], inputs: list[str | Path]) -> None:
    def names(stems: list[str], summaries: bool) -> list[str]:
        return [stem + suffix for stem in stems for suffix in _SUFFIXES] + list(_SUMMARIES if summaries else ())

    check_outputs("--out", [out / name for name in names(stems, True)], inputs)
    # Release 0.1 left no mark, so its results are known by their contents.
    examined = [stem for stem in stems if read_json(out / f"{stem}.score.json").keys() == {"photo", "score"}]
    earlier = names(examined, starts_with(out / "scores.csv", ",".join(_HEADER)))
    claim_folder("--out", out, "splice", list(map(glob.escape, earlier)), adopt=True)
    claim_folder("--out", out, "splice", list(map(glob.escape, names(stems, True))))


def _examine(case: "Case", embed: "Embed", patch_size: int, args: Options, stem: Path) -> "PhotoScores":
    import numpy as np
    from PIL import Image

    from samestep.readers.exif.splice_sets import read_mask
    from samestep.readers.images.files import open_image
    from samestep.tasks.exif.localise import localise
    from samestep.tasks.exif.metrics import PhotoScores, score_photo
    from samestep.tasks.exif.overlay import overlay

    pixels = np.asarray(open_image(case.photo))
    height, width = pixels.shape[:2]
    if min(height, width) < patch_size:
        reason = f"is {width}x{height}, smaller than a patch of {patch_size} pixels; lower --patch_size"
        raise BadExample(str(case.photo), reason)
    truth = read_mask(case, height, width) if case.mask else None
    if case.spliced and truth is None:
        print(f"warning: {case.photo} has no mask, so it counts for detection only.", file=sys.stderr)
    finding = localise(pixels, embed, patch_size, args.strides, args.batch_size)
    heat_map, mask = finding.heat_map(), finding.mask()
    with replacing_file(Path(f"{stem}.npy")) as path:
        np.save(path, heat_map)
    with replacing_file(Path(f"{stem}.mask.png")) as path:
        Image.fromarray(mask).convert("L").save(path)
    with replacing_file(Path(f"{stem}.overlay.jpg")) as path:
        overlay(pixels, heat_map, mask).save(path, quality=90)
    write_if_changed(Path(f"{stem}.score.json"), json.dumps({"photo": str(case.photo), "score": finding.score}) + "\n")
    del pixels, mask
    return PhotoScores(finding.score, case.spliced) if truth is None else score_photo(finding.score, heat_map, truth)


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
