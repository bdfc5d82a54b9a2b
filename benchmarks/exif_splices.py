"""Train on three quarters of a folder's camera models, and localise splices made between the other quarter.

Each figure comes with the same for a random map, and for the same tower before training.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from samestep.readers.exif.metadata import to_text
from samestep.readers.exif.photos import Photo, Photos, choose_tags, scan_photos
from samestep.readers.exif.reader import PhotoSplits, split_photos
from samestep.readers.exif.splice_sets import find_cases, read_mask
from samestep.readers.images.files import open_image
from samestep.tasks.exif.localise import Embed, localise
from samestep.tasks.exif.metrics import PhotoScores, score_photo, summarise
from samestep.tasks.exif.simulated import write_splice_set
from samestep.train import exif as training
from samestep.utils.config import parse_options
from samestep.utils.errors import UserError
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


def make_splices(photos: Sequence[Photo], folder: Path, rounds: int, random: np.random.Generator) -> str:
    """In each round, one photo of each camera model hosts a region from a photo of another."""
    cameras = sorted({photo.camera for photo in photos})
    if len(cameras) < 2:
        raise UserError("A splice needs two held-out camera models. Name a folder with at least eight models.")

    def draw(camera: str) -> Any:
        own = [photo for photo in photos if photo.camera == camera]
        return np.asarray(open_image(own[random.integers(len(own))].image))

    orders = [random.permutation(cameras).tolist() for _ in range(rounds)]
    pairs = [(host, order[place - 1]) for order in orders for place, host in enumerate(order)]
    write_splice_set(folder, ((draw(host), draw(guest)) for host, guest in pairs), random)
    return str(folder)


def score_splices(folder: str, embedders: dict[str, Embed], side: int, random: np.random.Generator) -> dict[str, Any]:
    scores: dict[str, list[PhotoScores]] = {name: [] for name in ("random map", *embedders)}
    for case in find_cases([folder]):
        pixels = np.asarray(open_image(case.photo))
        truth = read_mask(case, *pixels.shape[:2]) if case.mask else None
        findings = {name: localise(pixels, embed, side) for name, embed in embedders.items()}
        maps = {name: (each.score, each.heat_map()) for name, each in findings.items()}
        maps["random map"] = (random.random(), random.random(pixels.shape[:2], np.float32))
        for name, (score, heat) in maps.items():
            scores[name].append(PhotoScores(score, case.spliced) if truth is None else score_photo(score, heat, truth))
    figures = {name: summarise(each) for name, each in scores.items()}
    before, after = (np.array([p.average_precision for p in scores[name]], float) for name in ("untrained", "trained"))
    gains = (after - before)[~np.isnan(after)]
    error = float(gains.std(ddof=1) / len(gains) ** 0.5)
    return figures | {"gain in p_map": {"mean": gains.mean(), "standard_error": error, "splices": len(gains)}}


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
    from samestep.engine.data.seeding import seed_globals
    from samestep.tasks.exif.building import build_model
    from samestep.tasks.exif.embedding import PatchEmbedder
    from samestep.tasks.exif.saving import load
    from samestep.utils.saved import find_model

    run, train_folder = options.out / "run", options.out / "training_photos"
    flags = ["--config", options.recipe, "--train_data", str(train_folder), "--checkpoint_dir", str(run)]
    args = parse_options(training.Options, flags)
    kept, held = split_photos(scan_photos([options.photos], args).photos, HELD_OUT, by_camera=True)
    random = np.random.default_rng(options.seed)
    sets = {"held-out cameras": make_splices(held, options.out / "splices", options.rounds, random)}
    sets |= {options.splices: options.splices} if options.splices else {}
    link_photos(kept, train_folder)
    training.main(args)

    # The run's own photos, tags and seed, and so its first weights.
    kept = scan_photos([str(train_folder)], args).photos
    tags, learned = choose_tags(kept, args), split_photos(kept, args.val_fraction, args.hold_out == "cameras")[0]
    seed_globals(args.seed, "model")
    models = {"untrained": build_model(args, None, PhotoSplits(tags, Photos(learned, tags))).eval()}
    models["trained"] = load(find_model(run)).eval()

    embedders: dict[str, Embed] = {n: PatchEmbedder(m.image_tower, m.image_head) for n, m in models.items()}
    figures = {name: score_splices(folder, embedders, args.patch_side, random) for name, folder in sets.items()}
    if options.flat_fields:
        flat, known = scan_photos([options.flat_fields], args).photos, {photo.camera for photo in learned}
        figures["flat fields"] = {n: match_flat_fields(flat, known, m, options.seed) for n, m in models.items()}
    (options.out / "figures.json").write_text(json.dumps(figures, indent=1) + "\n")
    for title, rows in figures.items():
        print(f"\n{title}")
        for name, values in rows.items():
            print(f"  {name:15}", "  ".join(f"{key} {value:.3g}" for key, value in values.items()))


if __name__ == "__main__":
    run_script(main, Options)
