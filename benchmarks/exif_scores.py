"""The scores of several splice finders on one set of photos, with 95% intervals."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from PIL import Image
from scipy.stats import binomtest

from samestep.readers.exif.options import SpliceSetOptions
from samestep.readers.exif.splice_sets import find_cases, read_mask
from samestep.readers.images.files import open_image
from samestep.tasks.exif.localization.calibration import find_calibration
from samestep.tasks.exif.localization.finder import Finder
from samestep.tasks.exif.metrics import PhotoScores, score_photo, summarise

Treatment = Callable[[Image.Image], Image.Image]
RESAMPLES = 2000


@dataclass
class SpliceSet:
    folder: str
    cameras: Sequence[str] = ()  # of each photo, or of its host


def resaved(image: Image.Image, quality: int) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def resized(image: Image.Image, scale: float) -> Image.Image:
    return image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)


TREATMENTS: dict[str, Treatment] = {
    "JPEG at quality 90": partial(resaved, quality=90),
    "JPEG at quality 75": partial(resaved, quality=75),
    "resized to 75%": partial(resized, scale=0.75),
}


def score_set(
    photos: SpliceSet,
    finders: dict[str, Finder],
    treatment: Treatment = lambda image: image,
    random: np.random.Generator | None = None,
) -> dict[str, list[PhotoScores]]:
    """Spliced and untouched photos get the same treatment. With `random`, a random map is scored too."""
    scores: dict[str, list[PhotoScores]] = {}
    calibrations = {name: find_calibration(finder) for name, finder in finders.items()}
    for case in find_cases([photos.folder], SpliceSetOptions()):
        pixels = np.asarray(treatment(open_image(case.photo)))
        truth = read_mask(case, *pixels.shape[:2]) if case.mask else np.zeros(pixels.shape[:2], bool)
        if random:
            guess = score_photo(random.random(), random.random(truth.shape, np.float32), truth)
            scores.setdefault("random map", []).append(replace(guess, spliced=case.spliced))
        for name, finder in finders.items():
            finding, calibration = finder.examine(pixels), calibrations[name]
            found = finding.score > calibration.threshold if calibration else None
            mask = finding.mask() if case.mask and found is not False else np.zeros_like(truth)
            own = score_photo(finding.score, finding.heat_map(), truth, mask)
            scores.setdefault(name, []).append(replace(own, spliced=case.spliced, found=found))
    return scores


def figures_of(scores: dict[str, list[PhotoScores]], photos: SpliceSet) -> dict[str, dict[str, float]]:
    """Photos of one camera are alike, so the bootstrap draws cameras."""
    trained = scores["trained"]
    cameras = np.array(photos.cameras or range(len(trained)))
    groups = [np.flatnonzero(cameras == camera) for camera in np.unique(cameras)]
    draws = np.random.default_rng(0).integers(len(groups), size=(RESAMPLES, len(groups)))
    samples = [np.concatenate([groups[index] for index in draw]) for draw in draws]

    def resampled(name: str, metric: str) -> np.ndarray:
        return np.array([summarise([scores[name][i] for i in sample]).get(metric, np.nan) for sample in samples])

    def with_interval(value: float, values: np.ndarray) -> dict[str, float]:
        low, high = np.nanpercentile(values, [2.5, 97.5])
        return {"value": value, "low": low, "high": high}

    figures = {name: summarise(each) for name, each in scores.items()}
    for name in sorted(scores.keys() & {"untrained", "baseline"}):
        gain = figures["trained"]["p_map"] - figures[name]["p_map"]
        figures[f"p_map over {name}"] = with_interval(gain, resampled("trained", "p_map") - resampled(name, "p_map"))
    if auroc := figures["trained"].get("detection_auroc"):
        figures["detection AUROC"] = with_interval(auroc, resampled("trained", "detection_auroc"))
    for title, spliced in (("spliced marked", True), ("untouched marked", False)):
        if found := [each.found for each in trained if each.spliced is spliced and each.found is not None]:
            low, high = binomtest(sum(found), len(found)).proportion_ci()
            figures[title] = {"count": sum(found), "of": len(found), "low": low, "high": high}
    return figures
