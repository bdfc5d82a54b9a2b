"""Train on three quarters of a folder's camera models, and localise splices made between the other quarter.

Each figure comes with the same for a random map, for the same tower before training and, if named, for another model.
"""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.exif_scores import TREATMENTS, SpliceSet, figures_of, score_set
from samestep.readers.exif.metadata import to_text
from samestep.readers.exif.photos import Photo, Photos, list_photos, read_photos
from samestep.readers.exif.reader import PhotoSplits, held_out_photos
from samestep.readers.images.files import open_image
from samestep.readers.splits.hold_out import select
from samestep.tasks.exif.simulated import write_splice_set
from samestep.train import exif as training
from samestep.utils.errors import UserError
from samestep.utils.options.parsing import parse_options
from samestep.utils.script import run_script

HELD_OUT, FLAT_PATCHES = 0.25, 16


@dataclass
class Options:
    """Train the EXIF task with a quarter of the camera models held out, and score it on splices between those."""

    photos: str
    """A folder of photos with EXIF."""
    out: Path = Path("runs/exif-splices")
    """For the run, the splices and figures.json. The same command again continues the run."""
    recipe: str = "recipes/exif_small.yaml"
    splices: str | None = None
    """Another set of splices with masks, as `samestep splice` reads them."""
    flat_fields: str | None = None
    """Featureless photos with EXIF, to see whether a camera is recognised without a scene."""
    robustness: bool = False
    """Also score the photos after saving them as JPEG and after resizing, and splices that keep their JPEG blocks."""
    rounds: int = 1
    """How often each held-out camera model hosts a splice."""
    seed: int = 0
    """Of the splices and the random maps."""


def link_photos(photos: Sequence[Photo], folder: Path) -> str:
    """Named by content, with any JSON that lies beside them."""
    folder.mkdir(parents=True, exist_ok=True)
    for photo in photos:
        path, stem = Path(photo.image.path), f"{photo.facts.id:016x}"
        for source in (path, path.with_suffix(".json"), path.with_name(f"{path.name}.json")):
            link = folder / f"{stem}{source.suffix}"
            if source.exists() and not link.exists():
                link.symlink_to(source)
    return str(folder)


def make_splices(
    photos: Sequence[Photo], folder: Path, rounds: int, random: np.random.Generator, grid: int = 1
) -> SpliceSet:
    """In each round, one photo of each camera model hosts a region from a photo of another.

    Every photo is also there untouched, decoded and saved as the splices are.
    """
    cameras = sorted({photo.camera for photo in photos})
    if len(cameras) < 2:
        raise UserError("A splice needs two held-out camera models. Name a folder with at least eight models.")

    def draw(camera: str) -> Any:
        own = [photo for photo in photos if photo.camera == camera]
        return np.asarray(open_image(own[random.integers(len(own))].image))

    orders = [random.permutation(cameras).tolist() for _ in range(rounds)]
    pairs = [(host, order[place - 1]) for order in orders for place, host in enumerate(order)]
    write_splice_set(folder, ((draw(host), draw(guest)) for host, guest in pairs), random, grid)
    with (folder / "metadata.csv").open("a", encoding="utf-8") as table:
        for number, photo in enumerate(photos):
            name = f"untouched_{number:03}.png"
            Image.fromarray(np.asarray(open_image(photo.image))).save(folder / name, compress_level=1)
            table.write(f"{name},\n")
    return SpliceSet(str(folder), [host for host, _ in pairs] + [photo.camera for photo in photos])


def match_flat_fields(photos: Sequence[Photo], known: set[str], model: Any, seed: int) -> dict[str, float]:
    """How often the text nearest to a patch, of all these photos' texts, is one of its own camera model."""
    random, side = np.random.default_rng(seed), model.image_tower.preprocessing.height
    texts = model.encode_texts([to_text(photo.values, model.tags) for photo in photos])
    cameras, hits = np.array([photo.camera for photo in photos]), []
    for photo in photos:
        pixels = np.asarray(open_image(photo.image))
        corners = random.integers(np.array(pixels.shape[:2]) - side + 1, size=(FLAT_PATCHES, 2))
        patches = model.encode_patches(np.stack([pixels[y : y + side, x : x + side] for y, x in corners]))
        hits.append(np.mean(cameras[(patches @ texts.T).argmax(1).numpy()] == photo.camera))
    seen = np.isin(cameras, list(known))
    parts = {"all": np.ones_like(seen), "trained_on": seen, "not_trained_on": ~seen}
    shares = {name: float(np.array(hits)[part].mean()) for name, part in parts.items() if part.any()}
    chance = float(np.mean(cameras[:, None] == cameras))
    return shares | {"chance": chance, "models": len(set(cameras)), "models_trained_on": len(set(cameras[seen]))}


def main(options: Options) -> None:
    from samestep.engine.randomness.seeding import seed_globals
    from samestep.readers.exif.reader import PhotoReader
    from samestep.readers.splits.policy import load as load_splits
    from samestep.tasks.exif.building import build_model
    from samestep.tasks.exif.localization.finder import load_finder
    from samestep.tasks.exif.options import FinderOptions
    from samestep.tasks.exif.saving import load
    from samestep.utils.saved import find_model

    run, train_folder = options.out / "run", options.out / "training_photos"
    flags = ["--config", options.recipe, "--train_data", str(train_folder), "--checkpoint_dir", str(run)]
    args = parse_options(training.Options, flags)
    scanned = read_photos(list_photos(options.photos), args).photos
    is_held = held_out_photos(scanned, HELD_OUT, by_camera=True)
    kept, held = select(scanned, ~is_held), select(scanned, is_held)
    link_photos(kept, train_folder)
    started = time.process_time()
    training.main(args)
    print(f"Training and calibration took {time.process_time() - started:.0f} s of CPU time.")

    # The run's own photos, tags and seed, and so its first weights.
    reader = PhotoReader(args)
    learned = load_splits(reader).train or []
    seed_globals(args.seed, "model")
    models = {"untrained": build_model(args, None, PhotoSplits(reader.tags, Photos(learned, reader.tags))).eval()}
    models["trained"] = load(find_model(run)).eval()

    finders = {"trained": load_finder(run, FinderOptions(device="cpu"))}

    untrained = replace(
        finders["trained"],
        tower=models["untrained"].image_tower,
        head=models["untrained"].image_head,
        settings=replace(finders["trained"].settings, weights_sha256=""),  # and so without its calibration
    )
    figures: dict[str, Any] = {}

    def report(title: str, rows: dict[str, dict[str, float]]) -> None:
        figures[title] = rows
        (options.out / "figures.json").write_text(json.dumps(figures, indent=1) + "\n")
        print(f"\n{title}")
        for name, values in rows.items():
            print(f"  {name:15}", "  ".join(f"{key} {value:.3g}" for key, value in values.items()), flush=True)

    random = np.random.default_rng(options.seed)
    scripted = make_splices(held, options.out / "splices", options.rounds, random)
    sets = {"held-out cameras": scripted} | ({options.splices: SpliceSet(options.splices)} if options.splices else {})
    for title, photos in sets.items():
        report(title, figures_of(score_set(photos, {"untrained": untrained} | finders, random=random), photos))
    if options.flat_fields:
        flat, known = read_photos(list_photos(options.flat_fields), args).photos, {photo.camera for photo in learned}
        report("flat fields", {name: match_flat_fields(flat, known, m, options.seed) for name, m in models.items()})
    if options.robustness:
        random = np.random.default_rng(options.seed)
        aligned = make_splices(held, options.out / "aligned_splices", options.rounds, random, grid=16)
        report("pasted on the JPEG blocks", figures_of(score_set(aligned, finders), aligned))
        for title, treatment in TREATMENTS.items():
            report(title, figures_of(score_set(scripted, finders, treatment), scripted))


if __name__ == "__main__":
    run_script(main, Options)
